//! UDP on the lanes. `docs/udp.md` describes the design.
//!
//! The program's socket stays a whole kernel socket, which has every datagram that no ring takes.
//! Locks are taken in this order: the filling of the port pool or else a socket, the turn to change a shared
//! port, a lane's rules, a lane, the network.

mod address;
mod events;
#[cfg(test)]
mod fuzzing;
mod lane;
mod options;
mod port_pool;
mod reassembly;
mod rivals;
mod socket;
mod source_filter;
mod wire;

use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::*};

use lane::{Datagrams, Locked};
use rustc_hash::FxHashSet;
use rustix::net::SocketFlags;
use slab::Slab;
use socket::{State, UdpSocket};
use warmwire_host::network::LocalMembers;
use warmwire_host::stats::UdpCounters;

use crate::descriptors::{ENTRIES, File, Placeholders, Reason, Records, Shortcut};
use crate::lane::{Attached, Host, Lane};
use crate::readiness::{SourceSet, Sources, Watches};
use crate::sys::outcome::{Attempt, Outcome};
use crate::sys::settings::settings;
use crate::sys::sync::{Arc, Mutex};
use crate::transport::{Arrival, Event, Socket, Transport};

pub struct Udp {
    /// Its place among the process's transports.
    index: u8,
    placeholders: &'static Placeholders,
    host: OnceLock<&'static Host>,
    /// By their index as sources.
    lanes: [OnceLock<UdpLane>; Sources::MOST],
    attached: AtomicU64,
    /// By their keys. Nothing is locked while this is.
    sockets: Mutex<Slab<Arc<Mutex<State>>>>,
    pool: port_pool::PortPool,
    rivals: rivals::Rivals,
    timer: events::Timer,
    pacing: socket::Pacing,
    turns: socket::Turns,
    local_members: Mutex<LocalMembers>,
    /// The destinations whose paths have proved narrower than their routes.
    narrow: Mutex<FxHashSet<IpAddr>>,
    holders: Mutex<Records>,
    /// As in [`Event::NewestChild`].
    newest_child: AtomicU64,
}

pub struct UdpLane {
    lane: &'static Lane,
    /// Added by the first socket that needs it, so that TCP alone pays nothing for it.
    protocol: OnceLock<Attached<Datagrams>>,
}

impl Deref for UdpLane {
    type Target = Lane;

    fn deref(&self) -> &Lane {
        self.lane
    }
}

impl UdpLane {
    #[inline]
    fn attached(&self) -> &Attached<Datagrams> {
        self.protocol.get_or_init(|| {
            self.lane.attach(|index| {
                let mut datagrams = Datagrams::new(self.lane, index);
                datagrams.read_addresses();
                datagrams
            })
        })
    }

    /// Locks the lane for the program, and brings it up to date.
    #[inline]
    fn lock(&self) -> Locked {
        self.attached().lock()
    }

    /// Locks it for housekeeping, and takes in every frame that waits.
    fn lock_drained(&self) -> Locked {
        let mut locked = self.attached().lock_for_service();
        locked.drain();
        locked
    }

    /// `None` if no socket has used the lane.
    fn lock_if_used(&self) -> Option<Locked> {
        self.protocol.get().map(Attached::lock_for_service)
    }
}

impl Udp {
    pub fn new(index: u8, placeholders: &'static Placeholders) -> Self {
        Self {
            index,
            placeholders,
            host: OnceLock::new(),
            lanes: [const { OnceLock::new() }; Sources::MOST],
            attached: AtomicU64::new(0),
            sockets: Mutex::default(),
            pool: Default::default(),
            rivals: Default::default(),
            timer: Default::default(),
            pacing: Default::default(),
            turns: Default::default(),
            local_members: Mutex::default(),
            narrow: Mutex::default(),
            holders: Mutex::default(),
            newest_child: AtomicU64::new(0),
        }
    }

    /// The host, if it can hide datagrams from the kernel.
    fn host(&self) -> Option<&'static Host> {
        (self.host.get().copied()).filter(|host| host.privileges.net_admin)
    }

    /// The same, while sockets may be offloaded.
    fn open_host(&self) -> Option<&'static Host> {
        self.host().filter(|host| host.is_open())
    }

    #[inline(always)]
    fn lane(&self, index: u8) -> Option<&UdpLane> {
        self.lanes[usize::from(index) % Sources::MOST].get()
    }

    fn lanes_in(&self, set: SourceSet) -> impl Iterator<Item = &UdpLane> {
        set.filter_map(|index| self.lane(index))
    }

    fn all_lanes(&self) -> impl Iterator<Item = &UdpLane> {
        self.lanes_in(SourceSet(self.attached.load(Acquire)))
    }

    /// The first open lane of an interface, which has all of its UDP.
    fn lane_on(&self, interface: u32) -> Option<&UdpLane> {
        (self.all_lanes()).find(|lane| lane.interface.index == interface && !lane.is_closed())
    }

    /// That lane of each interface.
    fn lanes(&self) -> impl Iterator<Item = &UdpLane> {
        self.all_lanes().filter(|lane| {
            (self.lane_on(lane.interface.index)).is_some_and(|first| first.index == lane.index)
        })
    }

    fn all_sockets(&self) -> Vec<Arc<Mutex<State>>> {
        let sockets = self.sockets.lock();
        sockets.iter().map(|(_, it)| Arc::clone(it)).collect()
    }

    /// The sockets that share a port with the one that has `key`, and that the lanes serve too.
    fn siblings(&self, port: u16, key: u32) -> Vec<(u32, Arc<Mutex<State>>)> {
        let others = self
            .rivals
            .ours_on(port)
            .into_iter()
            .filter(|&it| it != key);
        let sockets = self.sockets.lock();
        others
            .filter_map(|it| Some((it, Arc::clone(sockets.get(it as usize)?))))
            .collect()
    }

    /// Visits the sockets that the library still follows.
    fn for_each_socket(&self, mut visit: impl FnMut(&mut State)) {
        for socket in self.all_sockets() {
            let mut state = socket.lock();
            if state.is_followed() {
                visit(&mut state);
            }
        }
    }

    /// Runs a fast path on the socket behind `fd`, with its lane locked.
    #[inline(always)]
    fn follow(
        &self,
        fd: RawFd,
        to: Shortcut,
        action: impl FnOnce(&mut Locked) -> Attempt,
    ) -> Attempt {
        let Some(lane) = self.lane(to.lane()).and_then(|lane| lane.protocol.get()) else {
            return Attempt::DECLINED;
        };
        lane.with_lock_only(
            #[inline(always)]
            |locked| match ENTRIES.leads_to(fd, to) {
                true => action(locked),
                false => Attempt::DECLINED,
            },
        )
    }

    /// The fast path of `sendto`. See [`Transport::try_send`].
    #[inline(always)]
    pub fn try_send_to(
        &self,
        (fd, shortcut): (RawFd, Shortcut),
        buffers: &[IoSlice],
        flags: c_int,
        to: Option<&SocketAddr>,
    ) -> Attempt {
        self.follow(
            fd,
            shortcut,
            #[inline(always)]
            |locked| socket::try_send(locked, shortcut.key(), buffers, flags, to),
        )
    }

    /// The fast path of `recvfrom`. It tells `report` the sender.
    #[inline(always)]
    pub fn try_receive_from(
        &self,
        (fd, shortcut): (RawFd, Shortcut),
        buffers: &mut [IoSliceMut],
        flags: c_int,
        report: impl FnMut(SocketAddr),
    ) -> Attempt {
        self.follow(
            fd,
            shortcut,
            #[inline(always)]
            |locked| socket::try_receive(locked, shortcut.key(), buffers, flags, report),
        )
    }
}

/// It has no `usage`: a UDP socket can always be handed off, so none keeps a lane open.
impl Transport for Udp {
    fn serves(&self, domain: c_int, kind: c_int, protocol: c_int) -> bool {
        matches!(domain, libc::AF_INET | libc::AF_INET6)
            && kind == libc::SOCK_DGRAM
            && matches!(protocol, 0 | libc::IPPROTO_UDP)
            && settings().udp()
            && (self.host.get().is_none() || self.open_host().is_some())
    }

    fn open(&'static self, domain: c_int, flags: SocketFlags) -> Outcome<Arc<dyn Socket>> {
        Ok(Arc::new(UdpSocket::open(
            self,
            domain == libc::AF_INET6,
            flags,
        )?))
    }

    fn can_adopt(&self, _: RawFd) -> bool {
        false
    }

    fn adopt(&'static self, _: RawFd, _: Arrival) -> Result<Arc<dyn Socket>, Reason> {
        Err(Reason::Unseen)
    }

    fn try_send(&self, fd: RawFd, to: Shortcut, buffers: &[IoSlice], flags: c_int) -> Attempt {
        self.try_send_to((fd, to), buffers, flags, None)
    }

    fn try_receive(
        &self,
        fd: RawFd,
        to: Shortcut,
        buffers: &mut [IoSliceMut],
        flags: c_int,
    ) -> Attempt {
        self.try_receive_from((fd, to), buffers, flags, |_| ())
    }

    /// The kernel's socket must be asked too.
    fn try_poll(&self, _: RawFd, _: Shortcut, _: &mut SourceSet) -> Option<u32> {
        None
    }

    fn attach(&self, lane: &'static Lane) -> io::Result<()> {
        if lane
            .ring()
            .lock_for_service()
            .port()
            .ring
            .loses_merged_datagrams()
        {
            let name = &lane.interface.name;
            tracing::info!(
                "UDP on {name} stays on the kernel: a virtual interface needs Linux 6.2"
            );
            return Ok(());
        }
        let protocol = OnceLock::new();
        self.lanes[usize::from(lane.index)].get_or_init(|| UdpLane { lane, protocol });
        self.attached.fetch_or(SourceSet::of(lane.index).0, AcqRel);
        Ok(())
    }

    fn handle(&self, event: Event) {
        if settings().udp() {
            events::handle(self, event);
        }
    }

    fn hand_off(&self, reason: Reason, choose: &dyn Fn(&File, &Watches) -> bool) -> bool {
        for socket in self.all_sockets() {
            if socket.lock().is_chosen(choose) {
                socket::hand_off(&socket, reason);
            }
        }
        true
    }

    fn warm_peer(&self, _: SocketAddr) -> Result<(), Reason> {
        Err(Reason::Call)
    }

    fn udp_counters(&self, lane: &Lane) -> Option<UdpCounters> {
        Some(*self.lane(lane.index)?.lock_if_used()?.counters())
    }
}
