//! TCP between two preloaded ends on one host, through shared memory. `docs/same-host.md` explains it.
//!
//! It needs no privilege, lane or keeper. Locks are taken in this order: a socket's slot while it is
//! full, the connections, a slot that is empty, a socket's file.

mod budget;
mod churn;
mod connection;
mod connections;
mod followed;
#[cfg(test)]
mod fuzzing;
mod heirs;
mod interface;
mod kernel_socket;
mod meeting;
mod memory;
mod policy;
mod ring;
mod socket;
mod source;
mod stand_in;
mod tap;

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::time::Duration;

use connection::Departure;
use connections::Connections;
use followed::{Followed, Role};
use socket::LocalSocket;
use source::SharedSource;
pub use tap::Capture;
use warmwire_host::diag::Diag;
use warmwire_host::network::Flow;

use crate::descriptors::{File, Reason, totals};
use crate::readiness::{Sources, Watches};
use crate::sys::kernel::{self, LazyEvent};
use crate::sys::sync::{Arc, Mutex};
use crate::transport::{Socket, Transport};

/// After how many calls a connection counts as busy: at first, at least and at most. A move costs
/// about as much as thirty calls on the kernel, so the number follows how past moves have paid.
const BUSY_AFTER: [u32; 3] = [64, 16, 1024];
/// A stay in shared memory has paid if it served this many calls.
const WORTHWHILE: u64 = 64;
/// How often rings that are full, or have spread beyond their first page, are looked at.
pub const TICK: Duration = Duration::from_millis(50);

pub struct Local {
    /// Its place among the process's transports.
    index: u8,
    pub policy: policy::Policy,
    pub heirs: heirs::Heirs,
    sources: OnceLock<&'static Sources>,
    /// Made for the first connection whose peer has the library.
    source: OnceLock<Option<&'static SharedSource>>,
    budget: budget::Budget,
    churn: Mutex<churn::Churn>,
    diag: Mutex<Option<Diag>>,
    busy_after: AtomicU32,
    empty_receives: AtomicU32,
    /// A connection has met its peer since this was last cleared.
    wants_thread: AtomicBool,
    /// [`tick`](Self::tick) is due every [`TICK`].
    needs_ticks: AtomicBool,
    /// A thread serves the transport. Otherwise the program's own waits do.
    pub has_thread: AtomicBool,
    capture: Mutex<Option<Capture>>,
    /// Readable when the thread that serves the transport has something new to do.
    pub alarm: LazyEvent,
    /// A warning that matters only once the process talks to another host.
    withheld_warning: Mutex<Option<String>>,
}

impl Local {
    pub fn new(index: u8) -> Self {
        Self {
            index,
            policy: Default::default(),
            heirs: Default::default(),
            sources: OnceLock::new(),
            source: OnceLock::new(),
            budget: Default::default(),
            churn: Mutex::default(),
            diag: Mutex::default(),
            busy_after: AtomicU32::new(BUSY_AFTER[0]),
            empty_receives: AtomicU32::new(0),
            wants_thread: AtomicBool::new(false),
            needs_ticks: AtomicBool::new(false),
            has_thread: AtomicBool::new(false),
            capture: Mutex::default(),
            alarm: LazyEvent::default(),
            withheld_warning: Mutex::default(),
        }
    }

    pub fn join(&self, sources: &'static Sources) {
        let _ = self.sources.set(sources);
    }

    /// Takes over from the parent's in a forked child. Gives the descriptors that it must keep.
    pub fn inherit(&self, parent: &Self) -> Vec<RawFd> {
        self.policy.inherit(&parent.policy);
        (self.withheld_warning.lock()).clone_from(&parent.withheld_warning.lock());
        self.heirs.finish_in_child(&parent.heirs)
    }

    /// Whether a new connection is worth following.
    pub fn admits(&self) -> bool {
        self.churn.lock().admits(crate::sys::now())
    }

    /// Follows a socket that is about to connect to this host.
    pub fn adopt_unconnected(&'static self, file: File, watches: Watches) -> Arc<dyn Socket> {
        let mut followed = Followed::new(self, Arc::new(file), Role::Unconnected);
        followed.watches = watches;
        LocalSocket::new(self, followed)
    }

    /// Follows a connection that the kernel has just accepted from this host.
    pub fn adopt_accepted(&'static self, file: File) -> Arc<dyn Socket> {
        totals::left_to_kernel(Reason::Local);
        LocalSocket::new(self, Followed::new(self, Arc::new(file), Role::Server))
    }

    /// Keeps a warning until the process talks to another host.
    pub fn withhold(&self, warning: String) {
        if !self.policy.is_on() {
            return tracing::warn!("{warning}");
        }
        tracing::info!("{warning}");
        *self.withheld_warning.lock() = Some(warning);
    }

    /// Notes that the process talks to another host.
    pub fn note_remote_peer(&self) {
        if let Some(warning) = self.withheld_warning.lock().take() {
            tracing::warn!("{warning}");
        }
    }

    #[inline(always)]
    fn source(&self) -> Option<&'static SharedSource> {
        *self.source.get()?
    }

    fn open_source(&'static self) -> Option<&'static SharedSource> {
        self.wants_thread.store(true, Relaxed);
        *self.source.get_or_init(|| {
            let sets = Connections::descriptors().ok()?;
            let make = |index| SharedSource::new(index, Connections::new(self, index, sets));
            self.sources.get()?.add(make)
        })
    }

    /// Whether a connection's peer has ever had the library.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.source().is_some()
    }

    /// The mark on the socket at the other end of `fd`'s connection.
    fn peer_mark(&self, fd: RawFd, flow: &Flow) -> Option<u64> {
        let mut slot = self.diag.lock();
        let diag = match &mut *slot {
            Some(diag) => diag,
            None => slot.insert(Diag::open().ok()?),
        };
        // A link-local address binds both ends to its interface.
        let interface = kernel::get_int_option(fd, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);
        let mut find = |flow| (diag.established(&flow, interface.unwrap_or(0) as u32)).ok()?;
        // An inherited socket may belong to another namespace, and a stranger here have its addresses.
        let (own, inode) = (find(*flow)?, kernel::identity(fd)?.1);
        let (local, remote) = (flow.remote, flow.local);
        let peer = find(Flow { local, remote })?;
        (u64::from(own.inode) == inode).then_some(peer.max_pacing_rate)
    }

    /// Learns from a connection that has left shared memory after so many calls. True if it paid.
    fn note_stay(&self, calls: u64) -> bool {
        let (has_paid, old) = (calls >= WORTHWHILE, self.busy_after.load(Relaxed));
        let new = if has_paid { old / 2 } else { old + old / 4 };
        (self.busy_after).store(new.clamp(BUSY_AFTER[1], BUSY_AFTER[2]), Relaxed);
        has_paid
    }

    /// True once for each time that a thread to serve the transport has become desirable.
    #[inline(always)]
    pub fn take_thread_request(&self) -> bool {
        self.wants_thread.load(Relaxed) && self.wants_thread.swap(false, Relaxed)
    }

    #[inline(always)]
    fn request_ticks(&self) {
        if !self.needs_ticks.load(Relaxed) {
            self.needs_ticks.store(true, Relaxed);
            self.alarm.signal();
        }
    }

    pub fn needs_ticks(&self) -> bool {
        self.needs_ticks.load(Relaxed)
    }

    pub fn tick(&self) {
        if let Some(mut locked) = self.source().map(SharedSource::lock_for_service) {
            let needs_more = locked.tick();
            self.needs_ticks.store(needs_more, Relaxed);
        }
    }

    /// Readable when [`serve_departures`](Self::serve_departures) is due.
    pub fn departures(&self) -> Option<RawFd> {
        Some(self.source()?.lock_for_service().departures_descriptor())
    }

    pub fn serve_departures(&self) {
        (self.source().into_iter()).for_each(|it| it.lock_for_service().serve_departures());
    }

    /// Sends the connections that a rule could now act on back to the kernel.
    pub fn review_firewall(&self) {
        (self.source().into_iter()).for_each(|it| it.lock_for_service().review_firewall());
    }

    pub fn set_capture(&self, capture: Option<Capture>) {
        let has_changed = std::mem::replace(&mut *self.capture.lock(), capture.clone()).is_some()
            != capture.is_some();
        if let Some(source) = self.source().filter(|_| has_changed) {
            source.lock_for_service().set_capture(capture.as_ref());
        }
    }

    /// Moves every connection back to the kernel, and waits for that.
    pub fn evacuate(&self, reason: Reason) {
        self.hand_off(reason, &|_, _| true);
    }

    /// Gives the kernel what the process has written, as it is about to end or to call `exec`.
    pub fn before_end(&self, reason: Reason) {
        if let Some(mut locked) = self.source().map(SharedSource::lock) {
            for key in locked.keys_where(|_| true) {
                if reason == Reason::Exit {
                    // Other threads may use the socket until the process has ended.
                    locked.get(key).before_close();
                    locked.get(key).depart(Departure::for_good(reason));
                }
                locked.depart(key, Departure::for_now(reason));
            }
        }
    }
}
