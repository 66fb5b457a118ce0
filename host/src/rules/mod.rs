//! Which sockets the operator wants offloaded, from a file in the format of `libvma.conf`.
//!
//! `docs/migrating.md` has the grammar.

mod file;
mod glob;
mod parse;
mod pattern;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use pattern::Endpoint;

use crate::settings::{RuleFile, Settings};

/// A larger file is refused.
pub const MAX_FILE_SIZE: usize = 1 << 20;

/// Where libvma and XLIO look.
const DEFAULT_FILES: [&str; 2] = ["/etc/libvma.conf", "/etc/libxlio.conf"];

/// The rules that apply to one program. The first match wins; no match means offload.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    rules: Vec<Rule>,
    for_datagrams: Vec<Rule>,
    file: Option<PathBuf>,
    /// The line of the first group that comes after the one for every program.
    hidden_group: Option<usize>,
}

/// Whom the rules are read for.
#[derive(Clone, Copy, Debug)]
pub struct Application<'a> {
    /// The program's base name, or `None` to take the rules of every program.
    pub program: Option<&'a str>,
    /// `VMA_APPLICATION_ID`.
    pub id: Option<&'a str>,
}

/// One `use` line. It displays as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Its number in the file, from 1.
    pub line: usize,
    /// Whether the sockets that it matches are offloaded.
    pub offload: bool,
    role: Role,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Role {
    Server { local: Endpoint },
    Client { remote: Endpoint, local: Endpoint },
    Receiver { local: Endpoint },
    Sender { remote: Endpoint },
    Connected { remote: Endpoint, local: Endpoint },
}

/// Why nothing may be offloaded. It displays as one line, with outside text escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RulesError {
    /// The file cannot be had.
    #[error("{}: {cause}; nothing is offloaded", escape(.file))]
    Unreadable {
        /// The file.
        file: PathBuf,
        /// What stood in the way.
        cause: String,
    },
    /// It has a bad line, which may have been meant to keep traffic on the kernel.
    #[error("{}:{}: {}; nothing is offloaded", escape(.file), .bad.line, .bad.cause)]
    Invalid {
        /// The file.
        file: PathBuf,
        /// The first bad line.
        bad: BadLine,
    },
    /// The environment says so.
    #[error(
        "VMA_OFFLOADED_SOCKETS, XLIO_OFFLOADED_SOCKETS or EF_TCP is not 1, or EF_DONT_ACCELERATE is not 0, so nothing is offloaded"
    )]
    SwitchedOff,
}

/// A line that is not valid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadLine {
    /// Its number, from 1.
    pub line: usize,
    /// What is wrong with it.
    pub cause: String,
}

impl Rules {
    /// Reads the file that the settings name, for `program`, which is a base name.
    pub fn load(settings: &Settings, program: Option<&str>) -> Result<Rules, RulesError> {
        if !settings.offloaded_sockets {
            return Err(RulesError::SwitchedOff);
        }
        let (file, contents) = match &settings.rules {
            RuleFile::None => return Ok(Rules::default()),
            RuleFile::Named(path) => (path.as_path(), file::read(path)),
            RuleFile::Auto => {
                let mut tries = DEFAULT_FILES
                    .iter()
                    .map(|path| (Path::new(path), file::read(Path::new(path))));
                match tries
                    .find(|(_, contents)| !contents.as_ref().is_err_and(file::Error::is_absence))
                {
                    Some(found) => found,
                    None => return Ok(Rules::default()),
                }
            }
        };
        let contents = contents.map_err(|error| RulesError::Unreadable {
            file: file.into(),
            cause: error.to_string(),
        })?;
        let application = Application {
            program,
            id: settings.application_id.as_deref(),
        };
        let rules = Rules::parse(&contents, application).map_err(|bad| RulesError::Invalid {
            file: file.into(),
            bad,
        })?;
        let rules = Rules {
            file: Some(file.into()),
            ..rules
        };
        if let Some(notice) = rules.notice() {
            tracing::warn!("{notice}");
        }
        Ok(rules)
    }

    /// Checks every line of a file, and keeps the rules that apply to `application`.
    pub fn parse(contents: &[u8], application: Application<'_>) -> Result<Rules, BadLine> {
        parse::rules(&file::decode(contents), application)
    }

    /// What is valid in the file, but surely not meant. It is one line, with outside text escaped.
    pub fn notice(&self) -> Option<String> {
        Some(format!(
            "{}:{}: this group never applies, since an earlier one is for every program; put that one last",
            escape(self.file()?),
            self.hidden_group?
        ))
    }

    /// The file that they were loaded from.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// UDP's rules, in order.
    pub fn for_datagrams(&self) -> &[Rule] {
        &self.for_datagrams
    }

    /// TCP's rules, in order.
    pub fn list(&self) -> &[Rule] {
        &self.rules
    }

    /// The rule that keeps a connecting socket on the kernel. The local port is 0 if unbound.
    #[inline]
    pub fn forbid_client(&self, remote: SocketAddr, local: SocketAddr) -> Option<&Rule> {
        forbid(
            &self.rules,
            |role| matches!(role, Role::Client { remote: far, local: near } if far.matches(remote) && near.matches(local)),
        )
    }

    /// The rule that keeps a listener on the kernel. One that is bound to a wildcard matches as
    /// any of the `addresses` that it answers to would.
    pub fn forbid_server(&self, local: SocketAddr, addresses: &[IpAddr]) -> Option<&Rule> {
        forbid(
            &self.rules,
            |role| matches!(role, Role::Server { local: near } if answers(near, local, addresses)),
        )
    }

    /// The same for a UDP socket that is not connected, or for one of its groups.
    pub fn forbid_receiver(&self, local: SocketAddr, addresses: &[IpAddr]) -> Option<&Rule> {
        forbid(
            &self.for_datagrams,
            |role| matches!(role, Role::Receiver { local: near } if answers(near, local, addresses)),
        )
    }

    /// The rule that has the kernel send a datagram which names its destination.
    pub fn forbid_sender(&self, remote: SocketAddr) -> Option<&Rule> {
        forbid(
            &self.for_datagrams,
            |role| matches!(role, Role::Sender { remote: far } if far.matches(remote)),
        )
    }

    /// Like [`forbid_client`](Self::forbid_client), for UDP.
    pub fn forbid_connected(&self, remote: SocketAddr, local: SocketAddr) -> Option<&Rule> {
        forbid(
            &self.for_datagrams,
            |role| matches!(role, Role::Connected { remote: far, local: near } if far.matches(remote) && near.matches(local)),
        )
    }
}

#[inline]
fn forbid(rules: &[Rule], matches: impl Fn(&Role) -> bool) -> Option<&Rule> {
    let first = rules.iter().find(|rule| matches(&rule.role));
    first.filter(|rule| !rule.offload)
}

fn answers(pattern: &Endpoint, local: SocketAddr, addresses: &[IpAddr]) -> bool {
    let aliases = addresses.iter().filter(|_| local.ip().is_unspecified());
    let mut names = aliases.map(|&address| SocketAddr::new(address, local.port()));
    pattern.matches(local) || names.any(|name| pattern.matches(name))
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = if self.offload { "vma" } else { "os" };
        match &self.role {
            Role::Server { local } => write!(f, "use {transport} tcp_server {local}"),
            Role::Client { remote, local } => {
                write!(f, "use {transport} tcp_client {remote}:{local}")
            }
            Role::Receiver { local } => write!(f, "use {transport} udp_receiver {local}"),
            Role::Sender { remote } => write!(f, "use {transport} udp_sender {remote}"),
            Role::Connected { remote, local } => {
                write!(f, "use {transport} udp_connect {remote}:{local}")
            }
        }
    }
}

fn escape(path: &Path) -> String {
    path.to_string_lossy().escape_debug().collect()
}
