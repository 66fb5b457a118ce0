//! What one process owns: its descriptor table, transports and lanes; the service thread; fork, exec
//! and exit; statistics.

mod ancestors;
mod changes;
mod children;
pub mod confinement;
pub mod exec;
pub mod fork;
mod interfaces;
mod late_warming;
mod open;
mod process;
pub mod retire;
pub mod same_host;
mod service;
pub mod spawn;
mod statistics;
mod verbs_privileges;
mod warm;

use std::net::IpAddr;
use std::sync::OnceLock;

pub use interfaces::{could_hand_off, may_open_rings};
pub use open::{Epoll, Open};
pub use process::{Process, has_warmed, is_active};
pub use warm::refuse;
use warmwire_host::icmp;
use warmwire_host::network::RouteQuery;
use warmwire_ring::Interface;

use crate::descriptors::Reason;
use crate::lane::{Host, Lane};
use crate::readiness::Sources;
use crate::sys::sync::Mutex;
use crate::transport::Event;

/// What a process has once it has warmed. A forked child leaks its parent's, and makes its own.
pub struct Engine {
    process: &'static Process,
    host: &'static Host,
    /// In the order in which they were opened.
    lanes: [OnceLock<&'static Lane>; Sources::MOST],
    /// Interfaces that gave no lane, which are not tried again while they stay as they are.
    refused: Mutex<Vec<Interface>>,
    /// Held while a lane is added.
    opening: Mutex<()>,
    icmp: Mutex<icmp::Listener>,
    service: service::Service,
    statistics: statistics::Statistics,
    /// An ancestor had warmed, and may have the rings that this process would like.
    is_child: bool,
}

impl Engine {
    /// The lanes that take sockets.
    fn lanes(&self) -> impl Iterator<Item = &'static Lane> {
        self.all_lanes().filter(|lane| !lane.is_closed())
    }

    /// With the closed ones, which may hold connections that could not be handed off.
    fn all_lanes(&self) -> impl Iterator<Item = &'static Lane> {
        self.lanes.iter().map_while(|lane| lane.get().copied())
    }

    /// Whether it takes new sockets.
    pub fn is_open(&self) -> bool {
        self.host.is_open()
    }

    /// Whether the routes say that `ip` is this host.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.host.route(&RouteQuery::to(ip)).err() == Some(Reason::Local)
    }

    /// Runs the code of a connection, so that the next real one finds it in the caches.
    pub fn warm_caches(&self) {
        self.process.tell(Event::WarmCaches);
        (self.lanes()).for_each(|lane| lane.ring().lock_only().port().ring.rehearse());
    }
}
