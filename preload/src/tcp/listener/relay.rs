//! Serves the clients of a member that has been stopped, as by a debugger.
//!
//! Such a member keeps its slices and its rules, and its connections must survive. So a sibling steers
//! the same slices, and relays to the kernel their SYNs and the flows that the kernel then has. The
//! owner answers no SYN of those slices until the relay has ended and it has emptied its rings.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Group;
use crate::lane::{Host, Topic};
use crate::sys::kernel::{self, Descriptor};
use crate::tcp::Tcp;
use crate::tcp::lane::{GroupPage, Slices};

/// With [`MISSED`], a stop is noticed within 0.6 s: before a client's SYN comes again.
const PERIOD: Duration = Duration::from_millis(150);
const MISSED: u8 = 3;

/// Wakes the service thread for heartbeats, while the process has siblings.
#[derive(Default)]
pub struct Timer(Option<Descriptor>);

impl Timer {
    pub fn start(&mut self, host: &Host) {
        let make = || {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags).ok()?;
            let schedule = Itimerspec {
                it_interval: kernel::timespec(PERIOD),
                it_value: kernel::timespec(PERIOD),
            };
            time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &schedule).ok()?;
            let timer = Descriptor::keep(timer).ok()?;
            host.service.watch(timer.as_raw_fd(), Topic::Heartbeat);
            Some(timer)
        };
        self.0 = self.0.take().or_else(make);
    }

    /// Whether a period has passed. The next one starts only now.
    pub fn has_expired(&self) -> bool {
        (self.0.as_ref()).is_some_and(|timer| rustix::io::read(timer, &mut [0; 8]).is_ok())
    }
}

/// What one process has seen of its siblings' heartbeats, by slot: the count, and for how many
/// periods it has stood still. It counts periods, so a pause of the whole host stalls nobody.
pub struct Heartbeats([(u64, u8); 64]);

impl Default for Heartbeats {
    fn default() -> Self {
        Self([(0, 0); 64])
    }
}

impl Heartbeats {
    /// Call it once a period. `others` has a bit for each sibling's slot.
    pub fn observe(&mut self, page: &GroupPage, others: u64) {
        for (slot, (seen, missed)) in self.0.iter_mut().enumerate() {
            let count = page.heartbeats()[slot].load(Relaxed);
            let is_still = std::mem::replace(seen, count) == count && others >> slot & 1 != 0;
            *missed = if is_still {
                missed.saturating_add(1)
            } else {
                0
            };
        }
    }

    /// The slices that the member in `own` slot must relay. The running member with the lowest slot
    /// does it; if there is none, every holder does.
    pub fn duty(&self, page: &GroupPage, others: u64, own: Option<u32>) -> Slices {
        let mut slices = 0;
        for slot in (0..64).filter(|slot| others >> slot & 1 != 0) {
            let (seen, missed) = self.0[slot];
            if missed >= MISSED && page.heartbeats()[slot].load(Relaxed) == seen {
                slices |= page.steered()[slot].load(Relaxed);
            } else if own.is_none_or(|own| slot < own as usize) {
                return Slices(0);
            }
        }
        Slices(slices)
    }
}

/// Gives those of `wanted` that this process may now relay, with those in `held`.
pub fn begin(group: &Group, held: Slices, wanted: Slices) -> Slices {
    let new = group.share.lock_relays(Slices(wanted.0 & !held.0));
    group.share.page.relayed().fetch_or(new.0, SeqCst);
    Slices(held.0 | new.0)
}

/// Has the group's queues relay exactly `slices`.
pub fn steer(group: &Group, tcp: &Tcp, slices: Slices) {
    let mut interfaces = Vec::new();
    for lane in tcp.lanes() {
        // One lane of an interface is enough, and the first has a queue if any has.
        if interfaces.contains(&lane.interface.index) {
            continue;
        }
        interfaces.push(lane.interface.index);
        let has_changed = (lane.lock_for_service().queues.get(group.key))
            .is_some_and(|queue| queue.want_relay(slices));
        if has_changed {
            lane.steer_or_log();
            // Only now is the ring free of frames that the kernel would answer with resets.
            if let Some(queue) = lane.lock_for_service().queues.get(group.key) {
                queue.finish_relay();
            }
        }
    }
}

/// Lets this process answer the SYNs of its `own` slices again, as far as nobody relays them.
pub fn recover(group: &Group, tcp: &Tcp, own: Slices) {
    let relayed = group.share.page.relayed();
    let due = Slices(relayed.load(SeqCst) & own.0);
    if due.0 != 0 {
        group.share.without_relays(due, |free| {
            tcp.lanes().for_each(|lane| lane.lock_for_service().drain());
            relayed.fetch_and(!free.0, SeqCst);
        });
    }
}
