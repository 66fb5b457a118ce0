//! A process's connections in shared memory, and who waits for them.
//!
//! A connection in use is *active*: waiting threads read its ring's head. The others are *armed*: the
//! peer writes a byte to the channel, which is in an epoll set of ours with each TCP socket. All are
//! armed before a thread sleeps.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLIN, EPOLLPRI, EPOLLRDHUP};
use rustix::event::epoll;
use rustix::io::{Errno, Result};
use slab::Slab;
use smallvec::SmallVec;

use super::connection::{Connection, Departure, WRITABLE};
use super::followed::Followed;
use super::meeting::Met;
use super::socket::Slot;
use super::tap::{Capture, Tap};
use super::{Local, TICK, stand_in};
use crate::descriptors::{Entry, Reason, Shortcut, totals};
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
/// The longest that a call waits for peers to give back what their rings hold. One that is stopped
/// does so when it goes on.
const PATIENCE: Duration = Duration::from_millis(500);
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

    /// Takes in a connection whose ends have met. The caller has locked `slot`.
    pub fn add(
        &mut self,
        met: Met,
        followed: Box<Followed>,
        slot: Arc<Slot>,
    ) -> std::result::Result<u32, Box<Followed>> {
        let key = self.all.0.vacant_key() as u32;
        if self.register(key, &met, &followed).is_err() {
            followed.with_fd(|fd| super::kernel_socket::set_mark(fd, None));
            return Err(followed);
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
        Ok(key)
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

    /// Takes a connection out. Its watches are then in no set.
    pub fn remove(&mut self, key: u32) -> Connection {
        let mut connection = self.all.0.remove(key as usize);
        if connection.is_active {
            self.active.retain(|&active| active != key);
        }
        connection.unmark();
        // The channel's own members go when it is closed, unless a child still has a copy.
        let forget =
            |set: &Descriptor, fd| kernel::epoll_control(set.as_raw_fd(), EPOLL_CTL_DEL, fd, 0, 0);
        let _ = forget(&self.events, connection.channel.as_raw_fd());
        let _ = forget(&self.departures, connection.channel.as_raw_fd());
        connection.followed.with_fd(|fd| forget(&self.events, fd));
        connection.followed.watches.stop(&mut self.waiting);
        (self.waiting.wakeups).take_from(&mut connection.waiters);
        connection
    }

    /// Gives a connection back to the kernel.
    #[cold]
    fn release(&mut self, key: u32) {
        let connection = self.remove(key);
        let has_paid = self.local.note_stay(connection.calls);
        let departure = (connection.departure).unwrap_or(Departure::for_good(Reason::Local));
        let (mut followed, reason) = (connection.followed, departure.reason);
        totals::handed_off(reason);
        followed.watches.mirror(EPOLL_CTL_ADD, &followed.file);
        self.retire_sets(&followed.watches);
        if departure.is_for_good {
            return followed.leave_to_kernel(reason);
        }
        followed.note_return(self.local, reason, has_paid);
        let file = Arc::clone(&followed.file);
        let mut slot = connection.slot.lock();
        *slot = Some(followed);
        file.publish(Entry::Open);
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

    /// Comes before the kernel's socket is closed. What that could not take stays in the peer's
    /// mapping, as after a kill.
    pub fn close(&mut self, key: u32) {
        self.get(key).before_close(Reason::Local);
        let connection = self.remove(key);
        self.local.note_stay(connection.calls);
        self.retire_sets(&connection.followed.watches);
        (connection.followed.file).publish(Entry::Kernel(Reason::Local));
    }

    /// Lets the sets that have no other watch here go back to the kernel's own `epoll_wait`.
    fn retire_sets(&mut self, watches: &Watches) {
        for watch in watches.iter() {
            (self.waiting.ready).retire_if_unused(&watch.set, &mut self.waiting.wakeups);
        }
    }

    /// Starts to move a connection back to the kernel.
    pub fn depart(&mut self, key: u32, departure: Departure) {
        self.get(key).depart(departure);
        self.announce(key, 0);
    }

    /// Moves connections back to the kernel, and waits until that has their unread bytes. False if
    /// one has to stay.
    #[cold]
    pub fn hand_off(&mut self, keys: &[u32], departure: Departure) -> bool {
        keys.iter().for_each(|&key| self.depart(key, departure));
        let deadline = sys::now() + PATIENCE;
        let mut left = keys.to_vec();
        loop {
            // The peer may be this very process, or be waiting for us in the same way.
            self.ask_kernel(sys::now());
            left.retain(|&key| self.contains(key) && !self.try_release(key));
            if left.is_empty() || sys::now() >= deadline {
                break;
            }
            let mut fds = [kernel::readable(self.events.as_raw_fd())];
            let _ = kernel::poll(&mut fds, Some(Duration::from_millis(1)));
        }
        left.retain(|&key| {
            let connection = self.get(key);
            let must_stay = !connection.writer.is_done() || connection.is_stranded();
            must_stay || {
                self.release(key);
                false
            }
        });
        left.is_empty()
    }

    fn try_release(&mut self, key: u32) -> bool {
        let connection = self.get(key);
        if connection.is_stranded() {
            let (events, connection) = (&self.events, &mut self.all.0[key as usize]);
            if !stand_in::replace(connection, events.as_raw_fd()) {
                return false;
            }
        } else if !connection.is_over() {
            return false;
        }
        self.release(key);
        true
    }

    /// Serves the peers that have left or died, while the program may be making no call.
    pub fn serve_departures(&mut self) {
        self.take_events(self.departures.as_raw_fd());
    }

    /// True if another tick is needed.
    pub fn tick(&mut self) -> bool {
        for key in self.keys_where(|it| it.needs_ticks() || it.departure.is_some()) {
            self.get(key).tick();
            self.announce(key, 0);
        }
        let is_flushing = |it: &Connection| it.departure.is_some() && !it.writer.is_done();
        (self.all.0.iter()).any(|(_, it)| it.needs_ticks() || is_flushing(it))
    }

    pub fn set_capture(&mut self, capture: Option<&Capture>) {
        for (_, connection) in &mut self.all.0 {
            connection.tap = Tap::new(capture, &connection.followed);
        }
    }

    /// Does the ticks of a process that has no thread for them. Gives the time until the next.
    pub fn tick_in_passing(&mut self) -> Option<Duration> {
        if !self.local.needs_ticks() || self.local.has_thread.load(Relaxed) {
            return None;
        }
        let now = sys::now();
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.local.needs_ticks.store(self.tick(), Relaxed);
        }
        Some(self.next_tick.saturating_duration_since(now))
    }
}
