//! The `WARMWIRE_*` environment variables.
//!
//! Each is declared once, in [`ALL`]. The parser, `warmwire config` and `docs/settings.md` all
//! come from there.

mod alias;
mod complaint;
mod configuration;
mod environment;
mod libvma;
mod manual;
mod onload;
mod profile;
mod reading;
mod table;
mod value;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use warmwire_ring::Backend;

pub use complaint::Complaint;
pub(crate) use complaint::excerpt;
pub use configuration::Configuration;
pub use manual::manual;
pub use profile::Profile;
pub use reading::Reading;
pub use table::{ALL, Setting, TABLE};

/// What the name of each of our variables starts with.
const PREFIX: &str = "WARMWIRE_";

/// The settings in effect. [`ALL`] has the full description of each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The defaults that the variables were applied to.
    pub profile: Profile,
    /// `None` takes the first backend that suits each interface.
    pub backend: Option<Backend>,
    /// `None` takes every suitable interface that has an address.
    pub interfaces: Option<Vec<String>>,
    /// When rings are opened.
    pub prewarm: Prewarm,
    /// Addresses whose next hops are resolved at start.
    pub peers: Vec<IpAddr>,
    /// How long a waiting call polls before it sleeps.
    pub spin: Spin,
    /// Lanes for each interface, from 1 to 16.
    pub lanes: usize,
    /// The CPU that the service thread is pinned to.
    pub service_cpu: Option<usize>,
    /// Where the rules are.
    pub rules: RuleFile,
    /// `VMA_APPLICATION_ID`, which chooses among the rules.
    pub application_id: Option<String>,
    /// `VMA_OFFLOADED_SOCKETS`, or `EF_TCP`. Without it, loading the rules fails.
    pub offloaded_sockets: bool,
    /// The least severe messages that are logged.
    pub log: LevelFilter,
    /// `None` logs to standard error.
    pub log_file: Option<PathBuf>,
    /// Fail at start rather than run without offload.
    pub require: bool,
    /// Offload although the host filters or translates traffic.
    pub bypass_firewall: bool,
    /// A library to load in place of libibverbs.
    pub verbs_library: Option<PathBuf>,
}

/// When rings are opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prewarm {
    /// Before `main`, if the program's imports show that it can open a socket.
    Auto,
    /// Before `main`, in every program.
    Always,
    /// On demand.
    Off,
}

/// How long a waiting call polls before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// This long. Zero never spins.
    For(Duration),
    /// It never sleeps.
    Forever,
}

/// The file that [`Rules`](crate::rules::Rules) are loaded from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuleFile {
    /// libvma's or XLIO's own, if there is one.
    Auto,
    /// There are no rules.
    None,
    /// This one, which must exist.
    Named(PathBuf),
}

/// Whether the process has more privilege than whoever set its environment (`AT_SECURE`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    /// It does not.
    Ordinary,
    /// It is setuid or setgid, or has file capabilities.
    Secure,
}

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The built-in default.
    Default,
    /// A profile that differs from the default here.
    Profile(Profile),
    /// The setting's own variable.
    Environment,
    /// This variable of libvma, XLIO or Onload.
    Translated(String),
}

impl Settings {
    /// Reads this process's environment. With none of our variables set, it allocates nothing.
    pub fn from_env() -> (Settings, Vec<Complaint>) {
        let reading = Reading::from_env();
        (reading.settings, reading.complaints)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Profile::Default.settings()
    }
}

fn looks_like_ours(name: &[u8]) -> bool {
    name.get(..PREFIX.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(PREFIX.as_bytes()))
}
