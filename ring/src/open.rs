//! Choosing a backend for an interface.

use std::fmt;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::Obstacle;
use crate::{Diversion, OpenError, Ring, Steering, XdpSurvey, packet, xdp};

/// An Ethernet interface in the calling thread's network namespace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Interface {
    /// The kernel's index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its hardware address.
    pub mac: [u8; 6],
    /// The largest IP packet that it carries.
    pub mtu: u32,
}

/// A way to reach the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// Raw-packet queue pairs of an RDMA NIC.
    Verbs,
    /// `AF_XDP` sockets.
    Xdp,
    /// An `AF_PACKET` socket, which works on any Ethernet interface.
    Packet,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Xdp => "xdp",
            Self::Packet => "packet",
        })
    }
}

/// How much memory a ring spends on absorbing bursts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RingSize {
    /// For requests and replies.
    Small,
    /// For bulk transfers and many connections.
    #[default]
    Large,
}

/// How to open a ring.
#[derive(Debug, Default)]
pub struct RingConfig {
    /// The only backend to try, or `None` for the first that suits.
    pub backend: Option<Backend>,
    /// A library to load in place of `libibverbs.so.1`.
    pub verbs_library: Option<PathBuf>,
    /// The size of its queues.
    pub size: RingSize,
    /// An unbound `AF_PACKET` socket (`SOCK_RAW`, protocol 0), for a process that may not make one.
    pub packet_socket: Option<OwnedFd>,
}

/// A ring that is ready for use, and has no rules yet.
pub struct Opened {
    /// The data path.
    pub ring: Box<dyn Ring>,
    /// Its rules.
    pub steering: Box<dyn Steering>,
    /// Why better backends were not taken.
    pub passed_over: Vec<OpenError>,
}

/// Opens a ring on `interface`. If no backend suits, the error is that of the last resort.
///
/// Unless `xdp` is asked for, this disturbs neither the link nor other programs' traffic. `xdp` may
/// restart the link, and then returns once the carrier is back.
pub fn open(interface: &Interface, config: RingConfig) -> Result<Opened, OpenError> {
    open_or_divert(interface, config, true, &|| None)
}

/// Like [`open`], but does not wait for a carrier. What is sent until there is one is lost.
pub fn open_without_waiting(
    interface: &Interface,
    config: RingConfig,
) -> Result<Opened, OpenError> {
    open_or_divert(interface, config, false, &|| None)
}

/// Like either of those, but asks `divert` before it opens a `packet` ring. That ring then takes its
/// frames from the [`Diversion`], if there is one.
pub fn open_or_divert(
    interface: &Interface,
    config: RingConfig,
    awaits_carrier: bool,
    divert: &dyn Fn() -> Option<Diversion>,
) -> Result<Opened, OpenError> {
    open_to_grow(interface, (config, false), awaits_carrier, divert)
}

/// The same, but if it `starts_small`, a large `packet` ring gets its size only when it
/// [grows](Ring::begin_growth).
pub fn open_to_grow(
    interface: &Interface,
    (config, starts_small): (RingConfig, bool),
    awaits_carrier: bool,
    divert: &dyn Fn() -> Option<Diversion>,
) -> Result<Opened, OpenError> {
    let opened = open_first_that_suits(interface, (config, starts_small), divert)?;
    if awaits_carrier && opened.ring.capabilities().backend == Backend::Xdp {
        xdp::wait_for_carrier(interface);
    }
    Ok(opened)
}

fn open_first_that_suits(
    interface: &Interface,
    (mut config, starts_small): (RingConfig, bool),
    divert: &dyn Fn() -> Option<Diversion>,
) -> Result<Opened, OpenError> {
    let chosen = config.backend;
    let mut attempt = |backend| {
        open_backend(backend, interface, (&mut config, starts_small), divert)
            .map_err(|obstacle| obstacle.locate(backend, interface))
    };
    if let Some(backend) = chosen {
        return attempt(backend);
    }
    attempt(Backend::Verbs).or_else(|no_verbs| {
        let no_xdp = xdp::why_not_by_default(interface).locate(Backend::Xdp, interface);
        Ok(Opened {
            passed_over: vec![no_verbs, no_xdp],
            ..attempt(Backend::Packet)?
        })
    })
}

/// What the `xdp` backend would do on `interface`, found without disturbing it. Opening may still
/// fail for want of locked memory, or where another socket holds a queue.
pub fn survey_xdp(interface: &Interface) -> Result<XdpSurvey, OpenError> {
    xdp::survey(interface).map_err(|obstacle| obstacle.locate(Backend::Xdp, interface))
}

fn open_backend(
    backend: Backend,
    interface: &Interface,
    (config, starts_small): (&mut RingConfig, bool),
    divert: &dyn Fn() -> Option<Diversion>,
) -> Result<Opened, Obstacle> {
    match backend {
        #[cfg(feature = "verbs")]
        Backend::Verbs => {
            crate::verbs::open(interface, config.size, config.verbs_library.as_deref())
        }
        Backend::Packet => packet::open(
            interface,
            (config.size, starts_small),
            config.packet_socket.take(),
            divert(),
        ),
        Backend::Xdp => xdp::open(interface, config.size),
        #[cfg(not(feature = "verbs"))]
        Backend::Verbs => Err(Obstacle::new(
            "it is not part of this build",
            crate::error::ANOTHER_BACKEND,
        )),
    }
}
