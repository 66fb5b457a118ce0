//! The descriptors and the timer that wake the service thread.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rustix::event::epoll;
use rustix::time::{self, TimerfdClockId, TimerfdFlags};

use crate::sys::kernel::{self, Descriptor};

/// The delay of a wake-up, which keeps the service thread off the core until the caller's exchange
/// is over.
const SOON: Duration = Duration::from_micros(250);

/// What a watched descriptor stands for. All are edge-triggered, so a stale one does no harm.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Timer,
    Network,
    Icmp,
    RingFault,
    KeeperGone,
    /// One of a transport's own descriptors.
    Transport,
    /// A transport's own timer.
    Heartbeat,
    /// The same for datagrams, which keep their own time.
    Datagrams,
    Children,
    Statistics,
}

const TOPICS: [Topic; 10] = {
    use Topic::*;
    [
        Timer, Network, Icmp, RingFault, KeeperGone, Transport, Heartbeat, Datagrams, Children,
        Statistics,
    ]
};

pub struct ServiceEvents {
    set: Descriptor,
    timer: Descriptor,
}

impl ServiceEvents {
    pub fn new() -> io::Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let events = Self {
            timer: Descriptor::keep(timer)?,
            set: Descriptor::keep(epoll::create(epoll::CreateFlags::CLOEXEC)?)?,
        };
        events.watch(events.timer.as_raw_fd(), Topic::Timer);
        Ok(events)
    }

    pub fn watch(&self, fd: RawFd, topic: Topic) {
        let events = match topic {
            // The keeper's answers make its socket readable too.
            Topic::KeeperGone => libc::EPOLLRDHUP,
            _ => libc::EPOLLIN,
        };
        let (set, events) = (self.descriptor(), (events | libc::EPOLLET) as u32);
        let _ = kernel::epoll_control(set, libc::EPOLL_CTL_ADD, fd, events, topic as u64);
    }

    pub fn wake_soon(&self) {
        self.wake_in(SOON);
    }

    pub fn wake_now(&self) {
        self.wake_in(Duration::from_nanos(1));
    }

    fn wake_in(&self, delay: Duration) {
        let _ = kernel::set_timer(&self.timer, delay);
    }

    /// Readable while [`take`](Self::take) has something.
    pub fn descriptor(&self) -> RawFd {
        self.set.as_raw_fd()
    }

    /// The topics that have had an event, each once.
    pub fn take(&self) -> impl Iterator<Item = Topic> + use<> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 32];
        let count = kernel::epoll_take(self.descriptor(), &mut events).unwrap_or(0);
        let has_event =
            move |&topic: &Topic| (events[..count].iter()).any(|event| event.u64 == topic as u64);
        TOPICS.into_iter().filter(has_event)
    }
}
