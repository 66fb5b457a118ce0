//! A call that blocks on one socket, and goes on with the kernel if that is handed off meanwhile.

use std::time::Duration;

use rustix::net::sockopt;

use super::Held;
use super::socket_sleep::SocketSleep;
use crate::descriptors::File;
use crate::readiness::{self, Condition, KernelFds, SourceSet, Timeout};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::shared_futex::SharedFutex;
use crate::sys::{self, Instant, kernel};
use crate::transport::Blocked;

/// Each step does what it can without waiting.
pub trait Operation {
    /// What to wait for on a kernel socket.
    const EVENTS: i16;

    /// Gives `None` when the operation is over.
    fn on_socket(&mut self, held: Held, thorough: bool) -> Outcome<Option<Blocked>>;

    /// True when the operation is over.
    fn on_kernel(&mut self, held: Held) -> Outcome<bool>;

    /// As [`Condition::spin`]. True when the operation is over.
    fn spin(&mut self, _held: Held, _has_slept: bool) -> Option<(Instant, bool)> {
        None
    }

    /// Whether the kernel's socket is ready although the operation cannot go on.
    fn must_poll(&self) -> bool {
        false
    }
}

const POLL_PERIOD: Duration = Duration::from_millis(1);

/// Runs an operation to its end, waiting if `may_wait` and the socket allow. False if it is not over.
///
/// `has_begun` says that the call has already had an effect, so the real call cannot replace it.
#[inline]
pub fn run<O: Operation>(
    held: Held,
    operation: &mut O,
    may_wait: bool,
    has_begun: bool,
) -> Outcome<bool> {
    let file = held.socket.file();
    let blocked = match operation.on_socket(held, true) {
        Ok(None) => return Ok(true),
        Err(Stop::Kernel) if has_begun => match operation.on_kernel(held)? {
            true => return Ok(true),
            false => None,
        },
        outcome => outcome?,
    };
    if !may_wait || file.is_nonblocking() {
        return Ok(false);
    }
    let duration = blocked.map_or_else(|| kernel_timeout(file, O::EVENTS), |it| it.timeout);
    let deadline = duration.map(|duration| sys::now() + duration);
    let (sources, mut timeout) = (&held.process.sources, Timeout::of_socket(duration));
    let mut waiting = Waiting {
        held,
        operation,
        blocked,
        sleep: SocketSleep::default(),
    };
    loop {
        match readiness::until(sources, &mut waiting, timeout)? {
            Some(End::HandedOff) if !waiting.operation.on_kernel(held)? => {}
            end => return Ok(end.is_some()),
        }
        timeout.duration = deadline.map(|deadline| deadline.saturating_duration_since(sys::now()));
    }
}

enum End {
    Done,
    /// The thread must stop polling the socket's sources, since a step on the kernel may block.
    HandedOff,
}

fn kernel_timeout(file: &File, events: i16) -> Option<Duration> {
    let which = match events {
        libc::POLLIN => sockopt::Timeout::Recv,
        _ => sockopt::Timeout::Send,
    };
    (file.with_fd(|fd| sockopt::socket_timeout(kernel::borrow(fd), which))).ok()?
}

struct Waiting<'a, O> {
    held: Held<'a>,
    operation: &'a mut O,
    /// `None` once the kernel carries the socket.
    blocked: Option<Blocked>,
    sleep: SocketSleep,
}

impl<O> Waiting<'_, O> {
    fn is_on_kernel(&self) -> bool {
        self.blocked.is_none_or(|it| it.sources.is_empty())
    }
}

impl<O: Operation> Condition for Waiting<'_, O> {
    type Found = End;

    #[inline]
    fn check(&mut self, thorough: bool) -> Outcome<Option<End>> {
        if thorough {
            self.sleep.acknowledge();
        }
        if self.blocked.is_none() {
            return Ok(self.operation.on_kernel(self.held)?.then_some(End::Done));
        }
        let outcome = self.operation.on_socket(self.held, thorough);
        self.blocked = outcome.unwrap_or(None);
        match outcome {
            Err(Stop::Kernel) => Ok(Some(End::HandedOff)),
            outcome => Ok(outcome?.is_none().then_some(End::Done)),
        }
    }

    #[inline]
    fn spin(&mut self, has_slept: bool) -> Option<(Instant, Option<End>)> {
        let (now, is_over) = self.operation.spin(self.held, has_slept)?;
        Some((now, is_over.then_some(End::Done)))
    }

    fn sources(&self) -> SourceSet {
        self.blocked.map_or(SourceSet::default(), |it| it.sources)
    }

    fn kernel_fds(&self, fds: &mut KernelFds) {
        if self.has_kernel_part() && self.recheck().is_none() {
            fds.push(self.sleep.target(self.held.socket.file(), O::EVENTS));
            fds.extend(
                self.blocked
                    .and_then(|it| it.overflow)
                    .map(kernel::readable),
            );
        }
    }

    fn has_kernel_part(&self) -> bool {
        self.is_on_kernel() || self.blocked.is_some_and(|it| it.overflow.is_some())
    }

    fn expects_kernel(&self) -> bool {
        self.blocked.is_some_and(|it| it.expects_kernel)
    }

    fn recheck(&self) -> Option<Duration> {
        (self.is_on_kernel() && self.operation.must_poll()).then_some(POLL_PERIOD)
    }

    fn futex(&self) -> Option<SharedFutex> {
        let is_reading = O::EVENTS == libc::POLLIN && !self.is_on_kernel();
        is_reading.then(|| self.held.socket.arm_futex())?
    }

    fn use_idle_time(&self, is_spinning: bool) {
        self.held.process.use_idle_time(is_spinning);
    }
}
