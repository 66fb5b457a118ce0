//! The plain data that crosses the crate's boundary.

mod config;
mod counters;
mod event;
mod flow;
mod options;
mod progress;
mod sighting;
mod snapshot;
mod status;
mod time;

pub use config::{Config, Defaults, Ecn, Limits, Offloads};
pub use counters::Counters;
pub use event::{ConnectionId, Event, Icmp, ListenerId, Malformed, Transmit, Verdict};
pub use flow::{Flow, ListenAddress, MacAddress, Path, PathUpdate};
pub use options::{Congestion, ExtraOptions, Keepalive, Options};
pub use progress::{Progress, SentData};
pub use sighting::Sighting;
pub use snapshot::{Fin, Snapshot, Timestamps, WindowScale};
pub use status::{
    ConnectError, Failure, ImportError, Info, IoError, ListenError, Phase, Queued, ReadMode,
    Readiness, State,
};
pub use time::Instant;
