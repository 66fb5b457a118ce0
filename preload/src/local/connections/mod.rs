//! A process's connections in shared memory, and who waits for them.
//!
//! A connection in use is *active*: waiting threads read its ring's head. The others are *armed*: the
//! peer writes a byte to the channel, which is in an epoll set of ours with each TCP socket. All are
//! armed before a thread sleeps.

mod leaving;

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLIN, EPOLLPRI, EPOLLRDHUP};
use rustix::event::epoll;
use rustix::io::{Errno, Result};
use slab::Slab;
use smallvec::SmallVec;

use crate::descriptors::{Entry, Reason, Shortcut, totals};
use crate::local::Local;
use crate::local::connection::{Connection, Departure, WRITABLE};
use crate::local::followed::Followed;
use crate::local::meeting::Met;
use crate::local::socket::Slot;
use crate::local::tap::{Capture, Tap};
use crate::readiness::{Change, Collected, EpollSet, READABLE, Target, Waiting, Watched, Watches};
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::Arc;
use crate::sys::thread::{self, Thread};
use crate::sys::{self, Instant};

/// How often our epoll set is asked while a connection depends on it, and while none does.
const KERNEL_PERIOD: Duration = Duration::from_micros(20);
const QUIET_KERNEL_PERIOD: Duration = Duration::from_millis(1);
/// A connection that has been idle for this long is armed, unless there are only a few.
const IDLE: Duration = Duration::from_millis(10);
const FEW: usize = 16;
/// In an event's data: it is the TCP socket's, not the channel's.
const TCP_SOCKET: u64 = 1 << 32;

pub struct Connections {
    local: &'static Local,
    source: u8,
    pub all: All,
    active: Vec<u32>,
    pub waiting: Waiting,
    /// The threads that may be asleep on `events`. While there are any, no connection may be active.
    pub sleepers: SmallVec<[&'static Thread; 2]>,
    events: Descriptor,
    /// A second set, which reports only peers that leave or die.
    departures: Descriptor,
    /// Some connection is armed, or [needs the kernel](Connection::needs_kernel).
    needs_kernel: bool,
    asked_kernel: Instant,
    next_idle_check: Instant,
    next_tick: Instant,
    transfers: u64,
    /// That count, and the time, when the firewall was last looked at.
    at_firewall_look: (u64, Instant),
}

#[derive(Default)]
pub struct All(pub Slab<Connection>);

impl Watched for All {
    #[inline]
    fn examine(&mut self, target: Target) -> Option<(&mut Watches, u32)> {
        let connection = self.0.get_mut(target.key as usize)?;
        let events = connection.events();
        Some((&mut connection.followed.watches, events))
    }
}

fn target(key: u32) -> Target {
    Target {
        protocol: 0,
        is_listener: false,
        key,
    }
}

impl Connections {
    /// The two epoll sets.
    pub fn descriptors() -> Result<[Descriptor; 2]> {
        let make =
            || Descriptor::keep(epoll::create(epoll::CreateFlags::CLOEXEC)?).or(Err(Errno::MFILE));
        Ok([make()?, make()?])
    }

    pub fn new(local: &'static Local, source: u8, [events, departures]: [Descriptor; 2]) -> Self {
        Self {
            local,
            source,
            all: All::default(),
            active: Vec::new(),
            waiting: Waiting::new(source),
            sleepers: SmallVec::new(),
            events,
            departures,
            needs_kernel: true,
            asked_kernel: Instant::default(),
            next_idle_check: Instant::default(),
            next_tick: Instant::default(),
            transfers: 0,
            at_firewall_look: Default::default(),
        }
    }

    #[inline(always)]
    pub fn get(&mut self, key: u32) -> &mut Connection {
        &mut self.all.0[key as usize]
    }

    pub fn contains(&self, key: u32) -> bool {
        self.all.0.contains(key as usize)
    }

    pub fn keys_where(&self, choose: impl Fn(&Connection) -> bool) -> Vec<u32> {
        let chosen = self.all.0.iter().filter(|(_, it)| choose(it));
        chosen.map(|(key, _)| key as u32).collect()
    }

    pub fn events_descriptor(&self) -> RawFd {
        self.events.as_raw_fd()
    }

    pub fn departures_descriptor(&self) -> RawFd {
        self.departures.as_raw_fd()
    }

    #[inline(always)]
    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Takes in a connection whose ends have met. The caller has locked `slot`. On failure it is left
    /// to the kernel.
    pub fn add(&mut self, met: Met, followed: Box<Followed>, slot: Arc<Slot>) -> Option<u32> {
        let key = self.all.0.vacant_key() as u32;
        // A review of the firewall during the meeting did not include it.
        let verdict = (followed.flow).map_or(Ok(()), |flow| self.local.policy.judge(&flow));
        let register = |()| self.register(key, &met, &followed).or(Err(Reason::Limit));
        if let Err(reason) = verdict.and_then(register) {
            followed.with_fd(|fd| crate::local::kernel_socket::set_mark(fd, None));
            followed.leave_to_kernel(reason);
            thread::wake_all();
            return None;
        }
        followed.watches.mirror(EPOLL_CTL_DEL, &followed.file);
        totals::taken_over(Reason::Local);
        let mut connection = Connection::new(met, followed, slot);
        connection.tap = Tap::new(self.local.capture.lock().as_ref(), &connection.followed);
        connection.refresh();
        let followed = &mut connection.followed;
        // Whatever holds: a thread in the kernel's `epoll_wait` must come back to poll the rings.
        (followed.watches).start(target(key), u32::MAX, &mut self.waiting);
        let shortcut = Shortcut::new(self.local.index, self.source, key);
        followed.file.publish(Entry::Connected(shortcut));
        self.all.0.insert(connection);
        self.activate(key);
        self.waiting.ready.tidy(&mut self.all);
        thread::wake_all();
        Some(key)
    }

    fn register(&self, key: u32, met: &Met, followed: &Followed) -> Result<()> {
        let add = |set: &Descriptor, fd, events: i32, data| {
            let events = (events | EPOLLRDHUP | EPOLLET) as u32;
            match kernel::epoll_control(set.as_raw_fd(), EPOLL_CTL_ADD, fd, events, data) {
                Err(Errno::EXIST) => {
                    kernel::epoll_control(set.as_raw_fd(), libc::EPOLL_CTL_MOD, fd, events, data)
                }
                outcome => outcome,
            }
        };
        let (channel, data) = (met.channel.as_raw_fd(), u64::from(key));
        add(&self.events, channel, EPOLLIN, data)?;
        add(&self.departures, channel, 0, data)?;
        let events = (READABLE | WRITABLE) as i32 | EPOLLPRI;
        (followed.file).with_fd(|fd| add(&self.events, fd, events, data | TCP_SOCKET))
    }

    #[inline]
    fn activate(&mut self, key: u32) {
        let connection = &mut self.all.0[key as usize];
        if !std::mem::replace(&mut connection.is_active, true) {
            connection.reader.disarm();
            self.active.push(key);
        }
    }

    /// Ends a call on a connection, which may be gone afterwards.
    #[inline(always)]
    pub fn after_call(&mut self, key: u32) {
        let connection = &mut self.all.0[key as usize];
        connection.was_used = true;
        if connection.needs_ticks() {
            self.local.request_ticks();
        }
        if !connection.is_active || connection.needs_kernel() {
            self.review(key);
        }
    }

    #[inline(never)]
    fn review(&mut self, key: u32) {
        let connection = &mut self.all.0[key as usize];
        self.needs_kernel = true;
        if connection.is_over()
            && (connection.is_corrupt || !connection.followed.watches.has_spent())
        {
            self.release(key);
        } else if self.sleepers.is_empty() || connection.is_active || !connection.arm() {
            // While another thread sleeps, it is cheaper to stay armed than to wake that.
            self.activate(key);
        }
    }

    /// Tells a connection's waiters of what the peer has done, and of the kernel's `events`.
    #[inline]
    fn announce(&mut self, key: u32, mut events: u32) {
        let connection = &mut self.all.0[key as usize];
        let activity = connection.reader.activity();
        if std::mem::replace(&mut connection.announced, activity) != activity {
            events |= READABLE;
        }
        connection.refresh();
        let writer = &mut connection.writer;
        if connection.wants_room && !(writer.is_open() && writer.is_writable() == Ok(false)) {
            connection.wants_room = false;
            events |= WRITABLE;
        }
        if events != 0 {
            (self.waiting.wakeups).take_from(&mut connection.waiters);
            (connection.followed.watches).notify(target(key), events, &mut self.waiting);
        }
        self.after_call(key);
    }

    /// Brings one connection's watches up to date. False if it has gone back to the kernel.
    pub fn catch_up(&mut self, key: u32) -> bool {
        if self.get(key).has_news() {
            self.announce(key, 0);
        }
        self.contains(key)
    }

    /// Polls the active connections, and now and then the kernel.
    #[inline]
    pub fn poll(&mut self, now: Instant) {
        let mut index = 0;
        while let Some(&key) = self.active.get(index) {
            index += usize::from(self.catch_up(key));
        }
        let period = if self.needs_kernel {
            KERNEL_PERIOD
        } else {
            QUIET_KERNEL_PERIOD
        };
        if now >= self.asked_kernel + period {
            self.ask_kernel(now);
        }
    }

    /// Takes in wake-ups, and the events of the TCP sockets.
    #[inline(never)]
    pub fn ask_kernel(&mut self, now: Instant) {
        self.take_events(self.events.as_raw_fd());
        if now >= self.next_idle_check {
            self.next_idle_check = now + IDLE;
            self.watch_firewall(now);
            let has_few = self.active.len() <= FEW;
            self.arm_where(|it| !std::mem::take(&mut it.was_used) && !has_few);
        }
        let needs_kernel = |&key: &u32| self.all.0[key as usize].needs_kernel();
        self.needs_kernel =
            self.active.len() < self.all.0.len() || self.active.iter().any(needs_kernel);
        self.asked_kernel = now;
    }

    fn take_events(&mut self, set: RawFd) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        // A peer that floods its channel must not keep us here.
        for _ in 0..=self.all.0.len() / events.len() {
            let count = kernel::epoll_take(set, &mut events).unwrap_or(0);
            (events[..count].iter()).for_each(|event| self.handle(event.u64, event.events));
            if count < events.len() {
                break;
            }
        }
    }

    /// An event may be of a connection that had the key before, so it only prompts a look.
    fn handle(&mut self, data: u64, events: u32) {
        let key = data as u32;
        let Some(connection) = self.all.0.get_mut(key as usize) else {
            return;
        };
        if data & TCP_SOCKET != 0 {
            connection.has_kernel_news = true;
            let events = connection.events() & events;
            return self.announce(key, events);
        }
        connection.take_wake_ups();
        let channel = connection.channel.as_raw_fd();
        if events & EPOLLRDHUP as u32 != 0 && kernel::is_ready(channel, libc::POLLRDHUP) {
            connection.refresh();
            connection.depart(Departure::for_now(Reason::PeerLeft));
        }
        self.announce(key, 0);
    }

    /// Arms the active connections that `choose` picks, but for those with news.
    pub fn arm_where(&mut self, mut choose: impl FnMut(&mut Connection) -> bool) {
        self.active.retain(|&key| {
            let connection = &mut self.all.0[key as usize];
            connection.is_active = !(choose(connection) && connection.arm());
            self.needs_kernel |= !connection.is_active;
            connection.is_active
        });
    }

    #[inline]
    pub fn collect(&mut self, set: &EpollSet, result: &mut Collected) {
        let (now, before) = (sys::now(), result.filled);
        self.poll(now);
        self.waiting.ready.collect(set, &mut self.all, result);
        if result.filled == before && self.needs_kernel && self.asked_kernel != now {
            self.ask_kernel(now);
            self.waiting.ready.collect(set, &mut self.all, result);
        }
    }

    pub fn change_watch(&mut self, key: u32, change: &Change) -> Result<()> {
        // Whatever holds, as in `add`. An item is dropped when it is found not to.
        let watches = &mut self.all.0[key as usize].followed.watches;
        watches.change_on_source(change, (target(key), u32::MAX), &mut self.waiting)?;
        self.waiting.ready.tidy(&mut self.all);
        self.after_call(key);
        Ok(())
    }

    /// What holds for a connection. Any change wakes the calling thread.
    #[inline]
    pub fn poll_and_wait(&mut self, key: u32) -> u32 {
        let connection = self.get(key);
        let events = connection.events();
        connection.waiters.add_current();
        self.after_call(key);
        events
    }

    /// Follows a `shutdown` of the connection's writing side.
    pub fn after_shutdown(&mut self, key: u32) {
        self.get(key).has_kernel_news = true;
        self.announce(key, WRITABLE);
    }

    pub fn set_capture(&mut self, capture: Option<&Capture>) {
        for (_, connection) in &mut self.all.0 {
            connection.tap = Tap::new(capture, &connection.followed);
        }
    }
}
