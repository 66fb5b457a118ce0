//! What it takes to run inside someone else's program: a heap, stacks, locks, signals and a log.

pub mod ancestry;
pub mod arch;
pub mod biased;
pub mod call;
pub mod cancel;
pub mod channel;
pub mod heap;
pub mod helper;
pub mod input_flag;
pub mod io_uring;
pub mod kernel;
pub mod log;
pub mod marks;
pub mod message;
pub mod objects;
pub mod outcome;
pub mod pause;
pub mod run_delay;
pub mod settings;
pub mod shared_futex;
pub mod shared_words;
pub mod signals;
pub mod sync;
pub mod thread;
pub mod user;
pub mod waker;

use rustix::time::{ClockId, clock_gettime};
pub use warmwire_stack::Instant;

/// Tells the compiler to keep its registers for the way on which there is a value.
#[inline(always)]
pub fn usually<T>(value: Option<T>) -> Option<T> {
    match branches::unlikely(value.is_none()) {
        true => None,
        false => value,
    }
}

/// The monotonic clock.
#[inline]
pub fn now() -> Instant {
    let time = clock_gettime(ClockId::Monotonic);
    Instant::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// `CLOCK_REALTIME`, in nanoseconds since 1970.
pub fn wall_nanos() -> u64 {
    let time = clock_gettime(ClockId::Realtime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Both clocks at one moment. An interrupt between the readings would skew times that are converted.
pub fn now_and_wall_nanos() -> (Instant, u64) {
    const CLOSE_NANOS: u64 = 1000;
    let mut tries = 0;
    loop {
        let (before, wall, after) = (now(), wall_nanos(), now());
        tries += 1;
        if after.as_nanos() - before.as_nanos() < CLOSE_NANOS || tries == 3 {
            return (after, wall);
        }
    }
}

pub fn random_bytes<const N: usize>() -> rustix::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // The kernel never cuts a request of up to 256 bytes short.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
