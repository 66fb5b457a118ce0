//! Futexes, eventfds and `poll`. A sleep that nothing ends shows as a deadlock.

use std::cell::{Cell, OnceCell};
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{POLLIN, pollfd};
use loom::sync::{Condvar, Mutex};
use rustix::io::Result;

use crate::sys::sync::{AtomicU32, DESCRIPTORS};
use crate::world::world;

#[derive(Default)]
pub struct Sleepers {
    state: Mutex<State>,
    changed: Condvar,
    events: Cell<usize>,
    refuses_events: Cell<bool>,
}

#[derive(Default)]
struct State {
    /// The addresses on which a thread sleeps.
    futexes: Vec<usize>,
    readable_events: Vec<RawFd>,
}

fn sleepers() -> &'static Sleepers {
    &world().kernel.sleepers
}

fn change(action: impl FnOnce(&mut State)) {
    let mut state = sleepers().state.lock().unwrap();
    action(&mut state);
    sleepers().changed.notify_all();
}

pub fn sleep(time: Duration) {
    world().clock.update(|now| now + time);
    loom::thread::yield_now();
}

pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    if let Some(timeout) = timeout {
        return sleep(timeout);
    }
    let address = ptr::from_ref(word).addr();
    let mut state = sleepers().state.lock().unwrap();
    if word.load(Relaxed) == expected {
        state.futexes.push(address);
    }
    while state.futexes.contains(&address) {
        state = sleepers().changed.wait(state).unwrap();
    }
}

pub fn futex_wake(word: &AtomicU32) {
    change(|state| state.futexes.retain(|&it| it != ptr::from_ref(word).addr()));
}

pub fn readable(fd: RawFd) -> pollfd {
    pollfd {
        fd,
        events: POLLIN,
        revents: 0,
    }
}

/// Only eventfds ever become ready.
pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>) -> Result<usize> {
    if let Some(timeout) = timeout {
        sleep(timeout);
        return Ok(0);
    }
    let mut state = sleepers().state.lock().unwrap();
    loop {
        let is_ready = |it: &&mut pollfd| state.readable_events.contains(&it.fd);
        if let Some(ready) = fds.iter_mut().find(is_ready) {
            ready.revents = POLLIN;
            return Ok(1);
        }
        state = sleepers().changed.wait(state).unwrap();
    }
}

/// From now on no eventfd can be made, as when the process has run out of descriptors.
pub fn refuse_events() {
    sleepers().refuses_events.set(true);
}

#[derive(Default)]
pub struct LazyEvent(OnceCell<RawFd>);

impl LazyEvent {
    pub fn descriptor(&self) -> Option<RawFd> {
        let events = &sleepers().events;
        let make = || (DESCRIPTORS + events.replace(events.get() + 1)) as RawFd;
        (!sleepers().refuses_events.get()).then(|| *self.0.get_or_init(make))
    }

    pub fn signal(&self) {
        if let Some(&fd) = self.0.get() {
            change(|state| state.readable_events.push(fd));
        }
    }

    pub fn clear(&self) {
        change(|state| state.readable_events.retain(|it| Some(it) != self.0.get()));
    }
}
