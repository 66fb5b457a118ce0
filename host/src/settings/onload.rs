//! Onload's variables, translated into ours.

use std::ffi::{OsStr, OsString};

use super::alias::Alias;
use super::value::{MAX_SPIN_MICROS, word};

pub(super) const PREFIXES: &[&str] = &["EF_"];

/// With 0, Onload reads none of its other variables.
pub(super) const LOAD_ENV: &str = "LOAD_ENV";
/// With 0 for the first, or 1 for the second, nothing is offloaded.
pub(super) const TCP: &str = "TCP";
pub(super) const DONT_ACCELERATE: &str = "DONT_ACCELERATE";
/// Those that have a meaning, and no variable of ours.
pub(super) const OTHERS: [&str; 3] = [LOAD_ENV, TCP, DONT_ACCELERATE];

pub(super) static ALIASES: [Alias; 8] = [
    Alias {
        theirs: "UDP",
        ours: "WARMWIRE_UDP",
        values: "0 or 1",
        translate: |text| word(&[("0", "0"), ("1", "1")], text).map(Into::into),
    },
    Alias {
        theirs: "SPIN_USEC",
        ours: "WARMWIRE_SPIN_US",
        values: "-1, or 0 to 4294967295",
        translate: spin,
    },
    Alias {
        theirs: "POLL_USEC",
        ours: "WARMWIRE_SPIN_US",
        values: "-1, or 0 to 4294967295",
        translate: spin,
    },
    Alias {
        theirs: "FORCE_TCP_NODELAY",
        ours: "WARMWIRE_TCP_NODELAY",
        values: "0 or 1, since a program can always set TCP_NODELAY itself",
        translate: |text| word(&[("0", "0"), ("1", "1")], text).map(Into::into),
    },
    Alias {
        theirs: "INTERFACE_WHITELIST",
        ours: "WARMWIRE_INTERFACES",
        values: "a list of interface names",
        translate: |text| Some(text.into()),
    },
    Alias {
        theirs: "PERIODIC_TIMER_CPU",
        ours: "WARMWIRE_SERVICE_CPU",
        values: "-1, or a CPU number from 0 to 1023",
        translate: |text| {
            Some(if text == "-1" {
                "any".into()
            } else {
                text.into()
            })
        },
    },
    Alias {
        theirs: "LOG_FILE",
        ours: "WARMWIRE_LOG_FILE",
        values: "a path",
        translate: |text| Some(text.into()),
    },
    Alias {
        theirs: "NO_FAIL",
        ours: "WARMWIRE_REQUIRE",
        values: "0 or 1",
        translate: |text| word(&[("0", "1"), ("1", "0")], text).map(Into::into),
    },
];

/// Onload keeps the time in 32 bits, where -1 is the largest number.
fn spin(text: &OsStr) -> Option<OsString> {
    let text = text.to_str()?;
    match if text == "-1" {
        u32::MAX
    } else {
        text.parse().ok()?
    } {
        u32::MAX => Some("forever".into()),
        micros => Some(u64::from(micros).min(MAX_SPIN_MICROS).to_string().into()),
    }
}
