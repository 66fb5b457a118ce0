//! Waiting: spin on the sources for a while, then sleep in the kernel.

use std::time::Duration;

use libc::pollfd;
use smallvec::SmallVec;

use super::polling::Polling;
use super::source::count;
use super::spin::Spinner;
use super::{SourceSet, Sources};
use crate::sys::outcome::{Outcome, Restart, Stop};
use crate::sys::shared_futex::SharedFutex;
use crate::sys::signals::WaitMask;
use crate::sys::{self, Instant, cancel, thread};

/// How often a spinning thread looks at the kernel's descriptors.
const KERNEL_PERIOD: Duration = Duration::from_micros(20);
/// A sleep on a peer's futex costs far less than one on descriptors, but misses what the kernel and
/// other threads announce. So a wait has at most one, of this length.
const FUTEX_SLEEP: Duration = Duration::from_millis(10);

pub type KernelFds = SmallVec<[pollfd; 8]>;

/// What a call waits for.
pub trait Condition {
    type Found;

    /// Checks once. If it finds nothing, any later change on a source must wake the thread. It may
    /// skip the kernel's descriptors unless it is `thorough`.
    fn check(&mut self, thorough: bool) -> Outcome<Option<Self::Found>>;

    /// Takes the place of a poll of its one source, unless it declines. Gives the time, and what it
    /// has found without being woken. If it `has_slept`, more may have come, and it must take all of that in.
    fn spin(&mut self, _has_slept: bool) -> Option<(Instant, Option<Self::Found>)> {
        None
    }

    fn sources(&self) -> SourceSet;

    /// Adds the kernel's descriptors that it also waits for.
    fn kernel_fds(&self, fds: &mut KernelFds);

    /// Whether the kernel is worth asking while spinning.
    fn has_kernel_part(&self) -> bool;

    /// Whether it is worth asking on every turn of a spin.
    fn expects_kernel(&self) -> bool {
        false
    }

    /// How soon to check again, for a change that nothing announces.
    fn recheck(&self) -> Option<Duration> {
        None
    }

    /// A word that the one peer it waits for will change, if nothing else is likely to end the wait.
    fn futex(&self) -> Option<SharedFutex> {
        None
    }

    /// Called before each sleep, and about once a millisecond during an endless spin.
    fn use_idle_time(&self, _is_spinning: bool) {}
}

/// How long a call waits, and what a signal does to it.
#[derive(Clone, Copy)]
pub struct Timeout {
    pub duration: Option<Duration>,
    pub restart: Restart,
}

impl Timeout {
    /// For a socket call, which is never restarted if it has a timeout.
    pub fn of_socket(duration: Option<Duration>) -> Self {
        let restart = match duration {
            None => Restart::IfAsked,
            Some(_) => Restart::Never,
        };
        Self { duration, restart }
    }
}

/// Checks, and then waits, as `poll` and its kin do.
pub fn multiplex<C: Condition>(
    sources: &Sources,
    condition: &mut C,
    duration: Option<Duration>,
    mask: &mut WaitMask,
) -> Outcome<Option<C::Found>> {
    let found = condition.check(true)?;
    if found.is_some() || (duration == Some(Duration::ZERO) && !mask.is_given()) {
        return Ok(found);
    }
    mask.apply()?;
    let restart = Restart::Never;
    let outcome = until(sources, condition, Timeout { duration, restart });
    mask.withdraw();
    outcome
}

/// Waits for a condition whose last check found nothing. Gives `None` when the time is up.
pub fn until<C: Condition>(
    sources: &Sources,
    condition: &mut C,
    timeout: Timeout,
) -> Outcome<Option<C::Found>> {
    let thread = thread::current();
    let mut polling = Polling::default();
    let start = (polling.join(sources, condition.sources())).unwrap_or_else(sys::now);
    let deadline = timeout.duration.map(|duration| start + duration);
    let mut spinner = Spinner::new(start);
    let (mut now, mut kernel_due) = (start, start + KERNEL_PERIOD);
    let (mut thorough, mut has_slept) = (false, false);
    let found = loop {
        if thread.waker.take_wake() | thorough {
            if let Some(found) = condition.check(std::mem::take(&mut thorough))? {
                break found;
            }
            polling.join(sources, condition.sources());
        }
        if thread.deferred.is_pending() || cancel::is_due() {
            return Err(Stop::Interrupted(timeout.restart));
        }
        if deadline.is_some_and(|deadline| now >= deadline) {
            return condition.check(true);
        }
        if !condition.sources().is_empty()
            && spinner.goes_on(now, &mut polling, || condition.use_idle_time(true))
        {
            if now >= kernel_due || condition.expects_kernel() {
                (kernel_due, thorough) = (now + KERNEL_PERIOD, condition.has_kernel_part());
            }
            thread.allow_pause();
            let spun = polling
                .may_poll_alone()
                .then(|| condition.spin(false))
                .flatten();
            let (time, found) =
                spun.unwrap_or_else(|| (polling.poll().unwrap_or_else(sys::now), None));
            now = time;
            if let Some(found) = found {
                break found;
            }
        } else {
            (polling.sources()).for_each(|source| count(&source.counts().sleeps));
            let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
            if !std::mem::replace(&mut has_slept, true)
                && let Some(futex) = condition.futex()
            {
                // Another thread must watch the sources meanwhile.
                polling = Polling::default();
                futex.wait(left.map_or(FUTEX_SLEEP, |left| left.min(FUTEX_SLEEP)));
                (thorough, now) = (true, sys::now());
                continue;
            }
            condition.use_idle_time(false);
            let mut fds = KernelFds::new();
            condition.kernel_fds(&mut fds);
            let recheck = condition.recheck();
            let limit = left.into_iter().chain(recheck).min();
            let mut spun = None;
            let poll_first = || {
                spun = condition.spin(true);
                spun.is_some()
            };
            let is_ready = cancel::shielded(|| polling.sleep(thread, fds, limit, poll_first))?;
            if let Some((_, Some(found))) = spun {
                break found;
            }
            (thorough, now) = (is_ready || recheck.is_some(), sys::now());
        }
    };
    if !has_slept && now > start {
        spinner.succeed();
        (polling.sources()).for_each(|source| count(&source.counts().spin_hits));
    }
    Ok(Some(found))
}
