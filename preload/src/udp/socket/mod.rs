//! A UDP socket: what the kernel's socket is, and what it has on the lanes.

mod binding;
mod control;
mod groups;
mod hand_back;
mod interface;
mod kernel_queue;
mod membership_limits;
mod paths;
mod receive;
mod send;
mod sharing;
mod stamps;
mod steering;
mod switch;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::IntoRawFd;

pub use binding::Pacing;
pub use receive::try_receive;
use rustc_hash::FxHashMap;
use rustix::io::Result;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
pub use send::try_send;
pub use sharing::hand_off;
pub use steering::{Steered, by_lane, served_addresses};
pub use switch::Turns;
use warmwire_host::diag::DatagramSocket;
use warmwire_host::stats::ByPath;

use super::address::{End, Ip};
use super::lane::{Locked, Terms};
use super::options::Options;
use super::{Udp, UdpLane};
use crate::descriptors::{Entry, File, Holders, Reason, Shortcut};
use crate::readiness::{SourceSet, Waiters, Watches};
use crate::sys::Instant;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::{Arc, Mutex, MutexGuard};

/// After this many calls in a row on another lane, the fast path moves there.
const CALLS_TO_MOVE: u32 = 8;

/// Dropping it closes the socket. The service thread refers only to the state.
pub struct UdpSocket {
    udp: &'static Udp,
    file: Arc<File>,
    state: Arc<Mutex<State>>,
}

pub struct State {
    udp: &'static Udp,
    /// Its place among the transport's sockets, and its endpoints' on the lanes.
    key: u32,
    file: Arc<File>,
    is_v6: bool,
    standing: Standing,
    options: Options,
    place: Place,
    /// They are in the kernel's sets, and each endpoint has copies.
    watches: Watches,
    /// The threads to wake when it gains a lane.
    waiters: Waiters,
    /// Where it has endpoints, and which of them the fast path uses.
    lanes: SourceSet,
    home: Option<u8>,
    calls_elsewhere: u32,
    /// When it got its port, and whether that is to be steered by now.
    bound_at: Instant,
    is_due: bool,
    /// It has not been reviewed since it could use the lanes.
    is_stale: bool,
    /// Its unicast rules, the ends that it takes datagrams for by them, and why there are no more.
    rules: Vec<Steered>,
    takes: Vec<(u8, End)>,
    obstacle: Option<Reason>,
    /// `None` if the kernel would not list them.
    rivals: Option<Vec<DatagramSocket>>,
    inode: Option<u64>,
    groups: BTreeMap<Ip, groups::Group>,
    /// For each family: holds the memberships of the groups that rings carry.
    twins: [Option<Descriptor>; 2],
    /// The lane for each destination that it has used; `None` for the kernel.
    ways: FxHashMap<paths::Way, Option<u8>>,
    /// Which state of the host's memberships those hold for.
    members_seen: u64,
    /// Until when the kernel's queue is likely to have datagrams.
    mixed_until: Instant,
    holders: Option<Holders>,
    stamping: stamps::Stamping,
    /// Without what its present endpoints have counted.
    received: ByPath,
    sent: ByPath,
    drops: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Alone,
    /// Another process may use it, so the kernel carries it for now.
    Shared,
    /// It is closed, or the kernel's for good.
    Gone,
}

/// What the kernel says of the socket. IPv4-mapped addresses are given as IPv4.
#[derive(Clone, Copy, Default)]
struct Place {
    /// `None` until it has a port.
    local: Option<SocketAddr>,
    peer: Option<End>,
    /// The interface that it is bound to, or zero.
    device: u32,
    is_v6_only: bool,
}

impl UdpSocket {
    pub fn open(udp: &'static Udp, is_v6: bool, flags: SocketFlags) -> Result<Self> {
        let family = if is_v6 {
            AddressFamily::INET6
        } else {
            AddressFamily::INET
        };
        let fd = net::socket_with(family, SocketType::DGRAM, flags, None)?.into_raw_fd();
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let file = File::new(fd, is_nonblocking, udp.placeholders.forks());
        Ok(Self::new(udp, file.for_datagrams(), is_v6))
    }

    fn new(udp: &'static Udp, file: File, is_v6: bool) -> Self {
        let (file, mut sockets) = (Arc::new(file), udp.sockets.lock());
        let entry = sockets.vacant_entry();
        let state = Arc::new(Mutex::new(State {
            udp,
            key: entry.key() as u32,
            file: Arc::clone(&file),
            is_v6,
            standing: Standing::Alone,
            options: Options::default(),
            place: Place::default(),
            watches: Watches::default(),
            waiters: Waiters::default(),
            lanes: SourceSet::default(),
            home: None,
            calls_elsewhere: 0,
            bound_at: Instant::default(),
            is_due: false,
            is_stale: true,
            rules: Vec::new(),
            takes: Vec::new(),
            obstacle: None,
            rivals: Some(Vec::new()),
            inode: None,
            groups: BTreeMap::new(),
            twins: [None, None],
            ways: FxHashMap::default(),
            members_seen: 0,
            mixed_until: Instant::default(),
            holders: None,
            stamping: Default::default(),
            received: ByPath::default(),
            sent: ByPath::default(),
            drops: 0,
        }));
        entry.insert(Arc::clone(&state));
        Self { udp, file, state }
    }

    /// Its state, unless the kernel has it for good.
    fn lock(&self) -> Outcome<MutexGuard<'_, State>> {
        Some(self.state.lock())
            .filter(|it| it.is_followed())
            .ok_or(Stop::Kernel)
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.close();
        self.file.drop_copy();
        state.udp.sockets.lock().remove(state.key as usize);
    }
}

impl State {
    pub fn is_followed(&self) -> bool {
        self.standing != Standing::Gone
    }

    fn close(&mut self) {
        self.drop_groups();
        self.drop_rules();
        self.remove_endpoints();
        self.standing = Standing::Gone;
        self.watches = Watches::default();
        self.holders.take().into_iter().for_each(Holders::release);
    }

    fn int_option(&self, level: c_int, name: c_int) -> c_int {
        (self
            .file
            .with_fd(|fd| kernel::get_int_option(fd, level, name)))
        .unwrap_or(0)
    }

    /// Whether the kernel tells it of ICMP errors. If not, `POLLERR` can only mean a timestamp.
    fn hears_errors(&self) -> bool {
        let queues_errors = self.options.families.iter().any(|it| it.queues_errors);
        queues_errors || self.place.peer.is_some_and(|it| !it.ip.is_multicast())
    }

    fn terms(&self) -> Terms {
        Terms {
            is_v6: self.is_v6,
            peer: self.place.peer,
            receive_buffer: self.int_option(libc::SOL_SOCKET, libc::SO_RCVBUF) as usize,
            has_urgent_errors: self.options.has_urgent_errors,
            hears_errors: self.hears_errors(),
        }
    }

    /// A server or subscriber with more room than a small ring has expects bursts from the start.
    fn make_room(&self, lane: &UdpLane, terms: &Terms) {
        const SMALL_RING_HOLDS: usize = 512 << 10;
        match terms.receive_buffer {
            ..=SMALL_RING_HOLDS => {}
            _ if self.is_due || !self.groups.is_empty() => lane.grow_now(),
            // A client's first query must not wait.
            _ => lane.grow_soon(),
        }
    }

    fn own_lanes(&self) -> impl Iterator<Item = &'static UdpLane> + use<> {
        self.udp.lanes_in(self.lanes)
    }

    /// Tells the endpoints of a change to the socket's options or addresses.
    fn update_endpoints(&mut self) {
        self.ways.clear();
        let mut terms = None;
        for lane in self.own_lanes() {
            let terms = *terms.get_or_insert_with(|| self.terms());
            self.make_room(lane, &terms);
            let mut locked = lane.lock();
            if let Some(endpoint) = locked.endpoint(self.key) {
                endpoint.terms = terms;
                endpoint.forget_paths();
            }
            self.start_stamping(locked.port());
            self.update_takers(&mut locked);
        }
    }

    fn add_endpoint(&mut self, lane: &UdpLane) {
        if SourceSet::of(lane.index).without(self.lanes).is_empty() {
            return;
        }
        let terms = self.terms();
        self.make_room(lane, &terms);
        let mut locked = lane.attached().lock_only();
        locked.add_endpoint(self.key, terms);
        self.start_stamping(locked.port());
        self.lanes |= SourceSet::of(lane.index);
        self.copy_watches(&mut locked);
        if self.home.is_none() {
            self.make_home(&locked);
        }
        drop(locked);
        std::mem::take(&mut self.waiters).wake();
    }

    fn make_home(&mut self, locked: &Locked) {
        let shortcut = Shortcut::new(self.udp.index, locked.lane.index, self.key);
        self.file.publish(Entry::Connected(shortcut));
        self.home = Some(locked.lane.index);
    }

    fn leave_home(&mut self) {
        if let Some(lane) = self.home.take().and_then(|index| self.udp.lane(index)) {
            let _locked = lane.attached().lock_only();
            self.file.publish(Entry::Open);
        }
    }

    /// Notes that a call has used a lane, which the caller has unlocked.
    fn note_use(&mut self, lane: &UdpLane) {
        // A child names the socket by its home when it asks for it.
        if self.home == Some(lane.index) || self.holders.is_some() {
            self.calls_elsewhere = 0;
        } else if self.calls_elsewhere < CALLS_TO_MOVE {
            self.calls_elsewhere += 1;
        } else {
            self.leave_home();
            self.make_home(&lane.attached().lock_only());
        }
    }

    fn copy_watches(&self, locked: &mut Locked) {
        let target = locked.target(self.key);
        let (datagrams, port) = locked.parts();
        if let Some(endpoint) = datagrams.endpoint(self.key) {
            let events = endpoint.events();
            (endpoint.watches).replace(self.watches.iter(), (target, events), &mut port.waiting);
        }
        locked.tidy_ready_lists();
    }

    /// Gives what they had queued. The socket must have no rule or group left on a lane.
    fn remove_endpoints(&mut self) -> Vec<hand_back::Unread> {
        self.leave_home();
        self.ways.clear();
        let mut unread = Vec::new();
        for lane in self.udp.lanes_in(std::mem::take(&mut self.lanes)) {
            let mut locked = lane.attached().lock_only();
            let (datagrams, port) = locked.parts();
            if let Some(mut endpoint) = datagrams.remove_endpoint(self.key) {
                endpoint.watches.stop(&mut port.waiting);
                port.waiting.wakeups.take_from(&mut endpoint.waiters);
                self.received.ring += endpoint.received;
                self.sent.ring += endpoint.sent;
                self.drops = self.drops.wrapping_add(endpoint.queue.drops);
                unread.push((lane.interface.index, endpoint.queue.take_all()));
            }
        }
        unread
    }
}
