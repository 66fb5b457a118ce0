//! A lane: one ring, its steering rules, the protocols that use it, and one lock.
//!
//! Whoever takes the lock does the lane's work: frames and timers on the way in, transmission and
//! wake-ups on the way out. The service thread does it when nobody else has for a while.

mod batch;
mod datagram_rules;
mod diversion;
mod firewall;
mod flow_rules;
mod flushing;
mod growth;
mod guard;
mod host;
mod idle_polling;
mod news;
mod priming;
mod protocol;
mod service_events;
mod source;
mod stamping;
mod tap;
mod tick;
mod traffic;

use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

pub use firewall::TRANSLATED;
use growth::Growth;
pub use guard::{Attached, Guard};
pub use host::Host;
pub use idle_polling::IdlePoller;
pub use news::NewsWatch;
pub use priming::{request_a_frame, send_frame_to_self};
pub use protocol::{Port, Protocol, Reader};
pub use service_events::{ServiceEvents, Topic};
pub use stamping::{Ticket, wall_clock};
pub use tap::Tap;
pub use tick::TICK;
use tick::Tick;
use traffic::State;
use warmwire_ring::{
    Capabilities, HardwareStamps, Interface, Opened, RingFailure, Steering, Underlay,
};

use crate::readiness::WaitCounts;
use crate::sys::biased::Biased;
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{Instant, heap, kernel, thread};

pub struct Lane {
    /// Its index among the process's sources.
    pub index: u8,
    /// As it was when the ring opened. Protocols go on writing this MAC address if it changes.
    pub interface: Interface,
    pub capabilities: Capabilities,
    hardware_stamps: HardwareStamps,
    /// The `SO_TIMESTAMPING` flags that the interface's driver has, once a socket has needed to know.
    driver_stamps: OnceLock<u32>,
    pub host: &'static Host,
    /// Its ring is on `verbs`, and the keeper adds the rules that this process lacks the privilege for.
    pub delegates_rules: bool,
    /// Its ring is on `packet`, but the firewall brings it its frames, and the kernel does not see them.
    is_diverted: bool,
    /// A protocol needs the service thread on every tick, so that thread must not go to sleep.
    pub needs_ticks: AtomicBool,
    pub waits: WaitCounts,
    /// Counts the times that the program has polled.
    heartbeat: AtomicU32,
    tick: Tick,
    growth: Growth,
    /// A protocol has work that is too slow for the program's threads.
    has_work: AtomicBool,
    is_closed: AtomicBool,
    /// The MAC address that the ring uses now.
    mac: Mutex<[u8; 6]>,
    steering: Mutex<Box<dyn Steering>>,
    state: Biased<State>,
}

impl Lane {
    pub fn new(host: &'static Host, index: u8, interface: Interface, mut opened: Opened) -> Lane {
        let install =
            Box::new(|device: BorrowedFd<'_>, rule: &_| host.keeper.install(device, rule));
        let delegates_rules = opened.steering.delegate_to(install);
        opened
            .steering
            .delegate_datagrams_to(Box::new(|device, rule| {
                (host.proofs).show(|sockets| host.keeper.install_datagrams(device, sockets, rule))
            }));
        host.has_used_verbs.fetch_or(delegates_rules, Relaxed);
        let growth = Growth::new(opened.ring.can_grow());
        let has_burst = Arc::clone(&growth.is_wanted);
        Lane {
            growth,
            delegates_rules,
            is_diverted: opened.steering.diverts(),
            index,
            mac: Mutex::new(interface.mac),
            interface,
            capabilities: opened.ring.capabilities(),
            driver_stamps: OnceLock::new(),
            hardware_stamps: opened.ring.hardware_stamps(),
            host,
            needs_ticks: AtomicBool::new(false),
            waits: WaitCounts::default(),
            heartbeat: AtomicU32::new(0),
            tick: Tick::new(),
            has_work: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            steering: Mutex::new(opened.steering),
            state: Biased::new(
                State::new(opened.ring, index, has_burst),
                host.has_heavy_fence,
            ),
        }
    }

    /// Whether a rule in the ring keeps its frames from the kernel, even with no silencing.
    pub fn hides_frames(&self) -> bool {
        self.capabilities.steals || self.is_diverted
    }

    /// For a thread that is waiting, and has just polled the lane.
    #[inline]
    pub fn postpone_tick(&self, now: Instant) {
        if self.tick.is_near(now) && !self.needs_service() {
            self.tick.start(now);
        }
    }

    /// Whether the service thread has more to do than to see that the program still polls.
    #[inline(never)]
    fn needs_service(&self) -> bool {
        self.needs_ticks.load(Relaxed) || self.growth.is_due() || heap::is_short()
    }

    /// Whether a thread is waiting for its lock. A spinning thread should let that one in.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.state.is_contended()
    }

    /// Whether it takes no more sockets.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// For a lane that was closed, but still has its ring.
    pub fn reopen(&self) {
        self.is_closed.store(false, Relaxed);
    }

    /// Has the service thread give the transports a turn on this lane.
    pub fn request_work(&self) {
        if !self.has_work.load(Relaxed) {
            self.has_work.store(true, Relaxed);
            self.host.service.wake_soon();
        }
    }

    pub fn take_work_request(&self) -> bool {
        self.has_work.load(Relaxed) && self.has_work.swap(false, Relaxed)
    }

    /// Handles the ring's device events, and recovers from its errors.
    pub fn maintain(&self) -> Result<(), RingFailure> {
        self.ring().lock_for_service().port().ring.maintain()
    }

    /// Has the ring follow its interface through a failover or to a new MAC address. False if it
    /// cannot, and must be replaced.
    pub fn follow_link(&self, mac: [u8; 6], underlay: &Underlay) -> bool {
        let has_new_mac = std::mem::replace(&mut *self.mac.lock(), mac) != mac;
        let mut guard = self.ring().lock_for_service();
        // A bond's member that goes on standby is read no more.
        guard.drain();
        let ring = &mut guard.port().ring;
        let has_followed = ring.follow_ports(underlay) && (!has_new_mac || ring.set_mac(mac));
        if has_followed && has_new_mac {
            drop(guard);
            tracing::info!("following {} to its new MAC address", self.interface.name);
        }
        has_followed
    }

    /// Gives a closed lane's ring back to the kernel. Whatever is still on the lane receives no more.
    pub fn drop_ring(&self) {
        let mut steering = self.steering.lock();
        let mut guard = self.ring().lock_for_service();
        let ring = &mut guard.port().ring;
        let mut old = Opened::in_place_of(&**ring);
        std::mem::swap(&mut old.ring, ring);
        std::mem::swap(&mut old.steering, &mut steering);
        drop((guard, steering));
        for fd in old.ring.descriptors().frames {
            self.host.keeper.let_go(kernel::borrow(fd));
        }
        // A thread that sleeps on the ring's sockets would keep them open.
        thread::wake_all();
    }
}
