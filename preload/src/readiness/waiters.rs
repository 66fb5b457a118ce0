//! A list of threads to wake once.

use smallvec::SmallVec;

use crate::sys::thread::{self, Thread};

/// A thread that has stopped waiting stays listed, and gets a spurious wake-up.
#[derive(Default)]
pub struct Waiters(SmallVec<[&'static Thread; 2]>);

impl Waiters {
    #[inline]
    pub fn add_current(&mut self) {
        let thread = thread::current();
        if !self.0.iter().any(|listed| std::ptr::eq(*listed, thread)) {
            self.0.push(thread);
        }
    }

    pub(super) fn add(&mut self, thread: &'static Thread) {
        self.0.push(thread);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Like [`is_empty`](Self::is_empty) in one comparison, but false of a list that has been long.
    #[inline(always)]
    pub fn is_unused(&self) -> bool {
        !self.0.spilled() && self.0.is_empty()
    }

    /// Moves the threads of `other` here. The calling thread is woken at once, which costs nothing.
    #[inline(always)]
    pub fn take_from(&mut self, other: &mut Waiters) {
        if !other.is_empty() {
            self.take_all_from(other);
        }
    }

    #[inline(never)]
    fn take_all_from(&mut self, other: &mut Waiters) {
        while let Some(thread) = other.0.pop() {
            match thread.is_current() {
                true => thread.waker.wake_self(),
                false => self.0.push(thread),
            }
        }
    }

    pub fn wake(self) {
        self.0.into_iter().for_each(Thread::wake);
    }
}
