//! The `SOFTVERBS_*` variables.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use once_cell::race::OnceBox;
use rustix::io::{Errno, Result};

use super::injection::{FailedCall, Fault};
use super::{Counter, FaultKind};
use crate::kernel::complain;

const PREFIX: &str = "SOFTVERBS_";

/// Each variable, with what it accepts.
const VARIABLES: [(&str, &str); 12] = [
    (
        "CHARGES",
        "none, connectx5, or microseconds as in ring=9000,first_rule=17000,rule=200",
    ),
    ("MASKS", "partial or exact"),
    ("OFFLOADS", "none, or a list of checksum and tso"),
    ("INTERFACES", "none, or a list of names"),
    ("MAX_INLINE", "a number of bytes"),
    ("MAX_RULES", "a number"),
    ("MEMLOCK", "a number of bytes"),
    ("OVERSIZE", "drop or error"),
    (
        "FAIL",
        "a list of VERB:N:ERRNO or VERB:N+:ERRNO, as in create_flow:2:ENOMEM",
    ),
    (
        "FAULT",
        "a list of KIND:N or KIND:N+, where KIND is qp_error, cq_error or device_fatal",
    ),
    ("LOG", "a path"),
    ("CABLE", "a path"),
];

/// How long the slow control-path calls take.
#[derive(Default)]
#[doc(hidden)]
pub struct Charges {
    pub ring: Duration,
    pub first_rule: Duration,
    pub rule: Duration,
}

impl Charges {
    /// What a user of libvma measured on a ConnectX-5.
    pub const CONNECTX5: Charges = Charges {
        ring: Duration::from_millis(9),
        first_rule: Duration::from_millis(17),
        rule: Duration::from_micros(200),
    };

    fn parse(text: &str) -> Option<Charges> {
        if text == "connectx5" {
            return Some(Charges::CONNECTX5);
        }
        let mut charges = Charges::default();
        for item in list(text) {
            let (name, micros) = item.split_once('=')?;
            let charge = match name.trim() {
                "ring" => &mut charges.ring,
                "first_rule" => &mut charges.first_rule,
                "rule" => &mut charges.rule,
                _ => return None,
            };
            *charge = Duration::from_micros(micros.trim().parse::<u32>().ok()?.into());
        }
        Some(charges)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Oversize {
    Drop,
    Error,
}

pub struct Settings {
    pub charges: Charges,
    pub partial_masks: bool,
    pub checksum: bool,
    pub tso: bool,
    pub interfaces: Option<Vec<String>>,
    pub max_inline: u32,
    pub max_rules: usize,
    pub memlock: Option<u64>,
    pub oversize: Oversize,
    pub cable: Option<PathBuf>,
    failed_calls: Vec<FailedCall>,
    faults: Vec<Fault>,
    log: Option<PathBuf>,
    assignments: Vec<(String, String)>,
}

thread_local! {
    static OVERRIDDEN: Cell<Option<&'static Settings>> = const { Cell::new(None) };
}

impl Settings {
    /// The settings for devices that this thread lists now.
    pub fn current() -> Result<&'static Settings> {
        // Takes no lock, which a fork could leave held.
        static ENVIRONMENT: OnceBox<Settings> = OnceBox::new();
        if let Some(settings) = OVERRIDDEN.get() {
            return Ok(settings);
        }
        ENVIRONMENT.get_or_try_init(|| {
            let assignments = std::env::vars_os()
                .map(|(name, value)| {
                    (
                        name.to_string_lossy().into_owned(),
                        value.to_string_lossy().into_owned(),
                    )
                })
                .filter(|(name, _)| name.starts_with(PREFIX));
            Settings::parse(assignments.collect()).map(Box::new)
        })
    }

    pub fn override_for_thread(variable: &str, value: &str) -> Result<()> {
        let mut assignments = Settings::current()?.assignments.clone();
        assignments.retain(|(name, _)| name != variable);
        assignments.push((variable.to_owned(), value.to_owned()));
        // Leaked, since devices on any thread may go on using it.
        OVERRIDDEN.set(Some(Box::leak(Box::new(Settings::parse(assignments)?))));
        Ok(())
    }

    /// Counts a call, and fails it if the test asked for that.
    pub fn enter(&self, verb: Counter) -> Result<()> {
        verb.bump();
        if verb.is_control_path() {
            Counter::Control.bump();
            if let Some(path) = &self.log {
                verb.log(path);
            }
        }
        // Every item must see every call, so the search cannot stop at the first hit.
        let injected = self
            .failed_calls
            .iter()
            .fold(None, |hit, item| hit.or(item.on_call(verb)));
        injected.map_or(Ok(()), Err)
    }

    pub fn fault_after_send(&self) -> Option<FaultKind> {
        self.faults.iter().filter_map(Fault::on_send).max()
    }

    fn parse(assignments: Vec<(String, String)>) -> Result<Settings> {
        let mut settings = Settings {
            charges: Charges::CONNECTX5,
            partial_masks: true,
            checksum: true,
            tso: true,
            interfaces: None,
            max_inline: 956,
            max_rules: 65536,
            memlock: None,
            oversize: Oversize::Drop,
            cable: None,
            failed_calls: Vec::new(),
            faults: Vec::new(),
            log: None,
            assignments: Vec::new(),
        };
        for (variable, value) in &assignments {
            let name = variable.strip_prefix(PREFIX);
            let Some((name, expected)) = VARIABLES.iter().find(|entry| Some(entry.0) == name)
            else {
                let names = VARIABLES.map(|entry| entry.0).join(", ");
                complain(&format!(
                    "{variable:?} is not a setting; after {PREFIX} use {names}"
                ));
                return Err(Errno::INVAL);
            };
            if !value.trim().is_empty() && settings.assign(name, value.trim()).is_none() {
                complain(&format!(
                    "{variable}={value:?} is not valid; use {expected}"
                ));
                return Err(Errno::INVAL);
            }
        }
        Ok(Settings {
            assignments,
            ..settings
        })
    }

    fn assign(&mut self, name: &str, exact: &str) -> Option<()> {
        let value = exact.to_ascii_lowercase();
        match (name, value.as_str()) {
            ("CHARGES", text) => self.charges = Charges::parse(text)?,
            ("MASKS", "partial") => self.partial_masks = true,
            ("MASKS", "exact") => self.partial_masks = false,
            ("OFFLOADS", text) if list(text).all(|item| matches!(item, "checksum" | "tso")) => {
                self.checksum = list(text).any(|item| item == "checksum");
                self.tso = list(text).any(|item| item == "tso");
            }
            ("INTERFACES", _) => self.interfaces = Some(list(exact).map(String::from).collect()),
            ("MAX_INLINE", text) => self.max_inline = text.parse().ok()?,
            ("MAX_RULES", text) => self.max_rules = text.parse().ok()?,
            ("MEMLOCK", text) => self.memlock = Some(text.parse().ok()?),
            ("OVERSIZE", "drop") => self.oversize = Oversize::Drop,
            ("OVERSIZE", "error") => self.oversize = Oversize::Error,
            ("FAIL", text) => {
                self.failed_calls = list(text).map(FailedCall::parse).collect::<Option<_>>()?;
            }
            ("FAULT", text) => self.faults = list(text).map(Fault::parse).collect::<Option<_>>()?,
            ("LOG", _) => self.log = Some(exact.into()),
            ("CABLE", _) => self.cable = Some(std::path::absolute(exact).ok()?),
            _ => return None,
        }
        Some(())
    }
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty() && !item.eq_ignore_ascii_case("none"))
}
