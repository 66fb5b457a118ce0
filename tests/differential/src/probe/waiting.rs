//! Waiting for conditions, so that no result depends on the machine's speed.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use super::sys::*;

/// After this long without progress, a scenario has hung.
pub fn patience() -> Duration {
    Duration::from_secs(super::setting("PATIENCE").unwrap_or(60))
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < patience(), "gave up waiting until {what}");
        thread::sleep((start.elapsed() / 4).min(Duration::from_millis(10)));
    }
}

/// Runs a call that must not return before `least`, and tells whether it kept to that.
pub fn lasting<T>(least_millis: u64, call: impl FnOnce() -> T) -> (T, &'static str) {
    // The kernel counts socket timeouts in ticks, and may be one short.
    const TICK: u64 = 10;
    let start = Instant::now();
    let result = call();
    let early = start.elapsed() < Duration::from_millis(least_millis - TICK);
    (result, if early { "early" } else { "on time" })
}

fn spins_long() -> bool {
    std::env::var("WARMWIRE_SPIN_US").is_ok_and(|span| span != "0")
}

/// A thread that is inside a blocking call.
#[derive(Clone, Copy)]
pub struct Blocked {
    pub thread: pthread_t,
    pub id: i64,
}

impl Blocked {
    pub fn this_thread() -> Self {
        Self {
            // SAFETY: takes nothing and cannot fail.
            thread: unsafe { pthread_self() },
            id: unseen!(SYS_gettid).must(),
        }
    }

    /// Waits until the thread sleeps, spins or has ended.
    pub fn wait(&self) {
        // Far more than any call needs before it starts to wait. By default a spin soon ends in sleep,
        // so much more can be allowed, as an emulated or preempted virtual processor needs.
        let spinning = Duration::from_millis(if spins_long() { 5 } else { 2000 });
        let read = |file| std::fs::read_to_string(format!("/proc/self/task/{}/{file}", self.id));
        let start = self.processor_time();
        until("the thread blocks", || {
            // A wait for a lock, a futex with no timeout, is not yet the wait that the call is about.
            let call = read("syscall").unwrap_or_default();
            let words: Vec<_> = call.split(' ').collect();
            let on_lock = words[0] == SYS_futex.to_string() && words[4] == "0x0";
            let sleeps = read("stat").map_or(true, |stat| stat.contains(") S "));
            sleeps && !on_lock || self.processor_time().saturating_sub(start) > spinning
        });
    }

    /// Waits until the thread uses no processor, unless the library has been told to spin.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        let read = || std::fs::read_to_string(format!("/proc/self/task/{}/stat", self.id));
        until("the thread sleeps", || {
            spins_long() || (0..10).all(|_| read().is_ok_and(|stat| stat.contains(") S ")))
        });
    }

    fn processor_time(&self) -> Duration {
        // The kernel's encoding of another thread's clock, which is safe to read after its end.
        let clock = (!self.id << 3 | 6) as clockid_t;
        let mut time = millis(0);
        unseen!(SYS_clock_gettime, clock, &raw mut time);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

/// Makes `call` on another thread, runs `action` once that blocks, and returns the call's result.
pub fn while_blocked<T: Send, U>(
    call: impl FnOnce() -> T + Send,
    action: impl FnOnce(Blocked) -> U,
) -> T {
    let started = OnceLock::new();
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            started.get_or_init(Blocked::this_thread);
            call()
        });
        let blocked = *started.wait();
        blocked.wait();
        let _kept = action(blocked);
        thread.join().expect("a panic ends the process")
    })
}
