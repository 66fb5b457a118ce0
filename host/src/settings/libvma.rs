//! The variables of libvma and XLIO, translated into ours.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::alias::Alias;
use super::value::{MAX_SPIN_MICROS, word};

/// In the order in which they count.
pub(super) const PREFIXES: &[&str] = &["VMA_", "XLIO_"];

/// These two choose rules, and have no variable of ours.
pub(super) const APPLICATION_ID: &str = "APPLICATION_ID";
pub(super) const OFFLOADED_SOCKETS: &str = "OFFLOADED_SOCKETS";
pub(super) const OTHERS: [&str; 2] = [APPLICATION_ID, OFFLOADED_SOCKETS];

pub(super) const SPEC: &str = "SPEC";

pub(super) static ALIASES: [Alias; 9] = [
    Alias {
        theirs: SPEC,
        ours: "WARMWIRE_PROFILE",
        values: "the name or number of a libvma or XLIO profile",
        translate: |text| word(SPECS, &spec_name(text)?).map(Into::into),
    },
    Alias {
        theirs: "TCP_NODELAY",
        ours: "WARMWIRE_TCP_NODELAY",
        values: "0 or 1",
        translate: |text| Some(text.into()),
    },
    Alias {
        theirs: "SELECT_POLL",
        ours: "WARMWIRE_SPIN_US",
        values: "-1, or 0 to 100000000",
        translate: spin,
    },
    Alias {
        theirs: "RX_POLL",
        ours: "WARMWIRE_SPIN_US",
        values: "-1, or 0 to 100000000",
        translate: spin,
    },
    Alias {
        theirs: "INTERNAL_THREAD_AFFINITY",
        ours: "WARMWIRE_SERVICE_CPU",
        values: "-1, a hexadecimal mask or a list of CPUs",
        translate: first_cpu,
    },
    Alias {
        theirs: "CONFIG_FILE",
        ours: "WARMWIRE_RULES",
        values: "a path",
        translate: |text| Some(text.into()),
    },
    Alias {
        theirs: "TRACELEVEL",
        ours: "WARMWIRE_LOG",
        values: "a level from `none` to `all`, or -1 to 8",
        translate: |text| word(LEVELS, text).map(Into::into),
    },
    Alias {
        theirs: "LOG_FILE",
        ours: "WARMWIRE_LOG_FILE",
        values: "a path",
        translate: |text| Some(with_pid(text.as_bytes())),
    },
    Alias {
        theirs: "EXCEPTION_HANDLING",
        ours: "WARMWIRE_REQUIRE",
        values: "-2 to 1, since a call that warmwire lacks always goes to the kernel",
        translate: |text| {
            word(&[("-2", "1"), ("-1", "0"), ("0", "0"), ("1", "0")], text).map(Into::into)
        },
    },
];

/// Numbers 1 to 5 are XLIO's, and the larger ones libvma's.
#[rustfmt::skip]
const SPECS: &[(&str, &str)] = &[
    ("none", "default"), ("0", "default"),
    ("latency", "latency"), ("15", "latency"), ("2", "latency"),
    ("ultra_latency", "latency"), ("10", "latency"), ("1", "latency"),
    ("multi_ring_latency", "latency"),
    ("rti", "latency"), ("784", "latency"),
    ("7750", "latency"),
    ("29west", "default"), ("29", "default"),
    ("mcd", "default"), ("623", "default"),
    ("mcd_irq", "efficient"), ("624", "efficient"),
    ("wombat_fh", "efficient"), ("554", "efficient"),
    ("nginx", "throughput"), ("3", "throughput"),
    ("nginx_dpu", "throughput"), ("4", "throughput"),
    ("nvme_bf3", "throughput"), ("5", "throughput"),
];

#[rustfmt::skip]
const LEVELS: &[(&str, &str)] = &[
    ("none", "off"), ("-1", "off"),
    ("panic", "error"), ("0", "error"), ("error", "error"), ("1", "error"),
    ("warn", "warn"), ("warning", "warn"), ("2", "warn"),
    ("info", "info"), ("3", "info"), ("details", "info"), ("4", "info"),
    ("debug", "debug"), ("5", "debug"),
    ("fine", "trace"), ("6", "trace"), ("finer", "trace"), ("7", "trace"), ("all", "trace"), ("8", "trace"),
];

/// Whether the profile with this name or number sets `TCP_NODELAY`.
pub(super) fn implies_nodelay(spec: &OsStr) -> bool {
    let specs = [
        "latency",
        "15",
        "2",
        "ultra_latency",
        "10",
        "1",
        "nvme_bf3",
        "5",
    ];
    spec_name(spec).is_some_and(|spec| specs.iter().any(|it| spec.eq_ignore_ascii_case(it)))
}

fn spec_name(text: &OsStr) -> Option<OsString> {
    Some(text.to_str()?.replace('-', "_").into())
}

fn spin(text: &OsStr) -> Option<OsString> {
    match text.to_str()?.parse::<i64>().ok()? {
        -1 => Some("forever".into()),
        micros @ 0..=100_000_000 => Some(
            micros
                .unsigned_abs()
                .min(MAX_SPIN_MICROS)
                .to_string()
                .into(),
        ),
        _ => None,
    }
}

fn first_cpu(text: &OsStr) -> Option<OsString> {
    let text = text.to_str()?.to_ascii_lowercase();
    if text == "-1" {
        return Some("any".into());
    }
    let Some(mask) = text.strip_prefix("0x") else {
        let cpus = text
            .split([',', '-'])
            .map(|cpu| cpu.trim().parse::<usize>().ok());
        return Some(
            cpus.collect::<Option<Vec<_>>>()?
                .first()?
                .to_string()
                .into(),
        );
    };
    let digits = mask
        .chars()
        .rev()
        .map(|digit| digit.to_digit(16))
        .collect::<Option<Vec<_>>>()?;
    let lowest = digits.iter().position(|&digit| digit != 0)?;
    Some(
        (4 * lowest + digits[lowest].trailing_zeros() as usize)
            .to_string()
            .into(),
    )
}

fn with_pid(path: &[u8]) -> OsString {
    OsString::from_vec(match path.windows(2).position(|pair| pair == b"%d") {
        Some(at) => {
            let pid = rustix::process::getpid().as_raw_nonzero().to_string();
            [&path[..at], pid.as_bytes(), &path[at + 2..]].concat()
        }
        None => path.into(),
    })
}
