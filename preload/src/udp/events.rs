//! What UDP does about the engine's news.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use rustix::time::{self, TimerfdClockId, TimerfdFlags};
use warmwire_host::network::Changes;

use super::socket::State;
use super::{Udp, UdpLane};
use crate::descriptors::Reason;
use crate::lane::{Host, Topic};
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::Mutex;
use crate::sys::{self, Instant};
use crate::transport::Event;

/// Steering one takes about a millisecond, for which TCP's timers wait.
const MOST_STEERED_AT_ONCE: usize = 8;
const MOST_NARROW_PATHS: usize = 4096;

pub fn handle(udp: &Udp, event: Event) {
    match event {
        Event::Started(host) => _ = udp.host.set(host),
        Event::WarmCaches => udp.pool.fill_once(udp),
        Event::Work(_) => udp.pool.remove_retired(udp),
        Event::Datagrams => {
            udp.timer.clear();
            steer_lasting(udp);
            udp.rivals.check(udp);
        }
        Event::Sweep | Event::Resumed => {
            steer_lasting(udp);
            udp.pool.fill(udp);
            for mut locked in udp.lanes().filter_map(UdpLane::lock_if_used) {
                (locked.endpoints()).for_each(|endpoint| endpoint.queue.shrink());
            }
        }
        Event::Network(changes) => follow_network(udp, changes),
        Event::PathMtu { destination } => {
            let mut narrow = udp.narrow.lock();
            if narrow.len() == MOST_NARROW_PATHS {
                narrow.clear();
            }
            narrow.insert(destination);
            drop(narrow);
            udp.for_each_socket(State::forget_paths);
        }
        Event::ConfirmNeighbours => confirm_paths(udp),
        Event::LaneClosed(lane, _) => {
            udp.pool.empty(udp);
            udp.for_each_socket(|state| state.leave_lane(lane.index));
            udp.pool.remove_retired(udp);
        }
        Event::Forking => {
            udp.newest_child.store(u64::MAX, Release);
            udp.for_each_socket(State::add_heir);
        }
        Event::NewestChild(fork) => udp.newest_child.store(fork, Release),
        Event::Evacuate(reason) | Event::Retiring(reason) => {
            udp.for_each_socket(|state| state.hand_off(reason));
        }
        Event::Ending => udp.for_each_socket(|state| state.hand_off(Reason::Exit)),
        _ => {}
    }
}

fn steer_lasting(udp: &Udp) {
    let (now, mut count) = (sys::now(), 0);
    udp.for_each_socket(|state| {
        if count < MOST_STEERED_AT_ONCE {
            count += usize::from(state.steer_if_lasting(now));
        }
    });
    if count == MOST_STEERED_AT_ONCE {
        udp.wake_in(Duration::from_millis(2));
    }
}

fn follow_network(udp: &Udp, changes: Changes) {
    let concerns_rules = changes.links || changes.addresses || changes.firewall;
    if concerns_rules {
        udp.pool.empty(udp);
        (udp.all_lanes().filter_map(UdpLane::lock_if_used)).for_each(|mut it| it.read_addresses());
    }
    if changes != Changes::default() {
        udp.for_each_socket(|state| {
            state.forget_paths();
            if concerns_rules {
                state.review_thoroughly();
            }
        });
    }
    if concerns_rules {
        udp.pool.fill(udp);
    }
}

/// The kernel sees none of our traffic, so it neither checks the next hops nor widens a path again.
fn confirm_paths(udp: &Udp) {
    for lane in udp.lanes() {
        let hops = (lane.lock_if_used()).map(|mut locked| std::mem::take(&mut locked.hops));
        let mut network = lane.host.network.lock();
        (hops.into_iter().flatten()).for_each(|hop| network.resolve(lane.interface.index, hop));
    }
    // The paths that are still in use are made again, and list their hops anew.
    udp.for_each_socket(State::forget_paths);
}

/// Raises [`Event::Datagrams`] on the service thread.
#[derive(Default)]
pub struct Timer(Mutex<Option<(Descriptor, Option<Instant>)>>);

impl Timer {
    fn set(&self, host: &Host, delay: Duration) {
        let mut timer = self.0.lock();
        if timer.is_none() {
            let made = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
            let made = made.ok().and_then(|fd| Descriptor::keep(fd).ok());
            (made.iter()).for_each(|fd| host.service.watch(fd.as_raw_fd(), Topic::Datagrams));
            *timer = made.map(|fd| (fd, None));
        }
        let due = sys::now() + delay;
        if let Some((fd, old)) = timer.as_mut().filter(|it| it.1.is_none_or(|old| due < old)) {
            let _ = kernel::set_timer(fd, delay.max(Duration::from_nanos(1)));
            *old = Some(due);
        }
    }

    /// Whoever needs a later turn must then ask again.
    fn clear(&self) {
        (self.0.lock().iter_mut()).for_each(|(_, due)| *due = None);
    }
}

impl Udp {
    /// Has the service thread look at the sockets after `delay`, or sooner.
    pub(super) fn wake_in(&self, delay: Duration) {
        (self.open_host().into_iter()).for_each(|host| self.timer.set(host, delay));
    }
}
