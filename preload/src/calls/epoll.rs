//! `epoll_create`, `epoll_ctl`, `epoll_wait` and their kin.

use std::ffi::c_int;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, epoll_event};
use rustix::event::epoll;
use rustix::io::Errno;
use smallvec::SmallVec;

use super::transfer::shortcut;
use super::{hold, own_process, with_socket};
use crate::descriptors::{ENTRIES, Entries, File, Reason};
use crate::engine::{Epoll, Open, Process};
use crate::readiness::{
    Change, Collected, Condition, EpollSet, KernelFds, OUR_MEMBER, SourceSet, Watch, multiplex,
};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::signals::WaitMask;
use crate::sys::{self, Instant, kernel};

pub fn create(close_on_exec: bool) -> Outcome<usize> {
    let process = Process::get().and(own_process());
    let process = process
        .filter(|it| !it.is_forbidden() || it.local.policy.is_on())
        .ok_or(Stop::Kernel)?;
    let mut flags = epoll::CreateFlags::empty();
    flags.set(epoll::CreateFlags::CLOEXEC, close_on_exec);
    let fd = epoll::create(flags)?.into_raw_fd();
    if Entries::objection(fd) != Some(Reason::Limit) {
        let file = File::new(fd, false, process.placeholders.forks());
        (process.table).install(&Open::Epoll(Epoll::new(process, file)));
    }
    Ok(fd as usize)
}

#[inline]
pub fn control(set_fd: RawFd, operation: c_int, fd: RawFd, events: u32, data: u64) -> Outcome<()> {
    try_control(set_fd, operation, fd, events, data)
        .unwrap_or_else(|| control_slowly(set_fd, operation, fd, events, data))
}

/// The fast path, for a connection that we carry. It never waits, so it need not hold the set.
#[inline(always)]
fn try_control(
    set_fd: RawFd,
    operation: c_int,
    fd: RawFd,
    events: u32,
    data: u64,
) -> Option<Outcome<()>> {
    let (transport, to) = shortcut(fd)?;
    own_process()?.table.inspect(set_fd, |open| match open {
        Open::Epoll(epoll) if epoll.is_claimed() && epoll.set.file.entry().is_claimed() => {
            let watch = Watch::new(&epoll.set, fd, events, data);
            transport.try_change_watch(fd, to, &Change { operation, watch })
        }
        _ => None,
    })?
}

#[inline(never)]
fn control_slowly(
    set_fd: RawFd,
    operation: c_int,
    fd: RawFd,
    events: u32,
    data: u64,
) -> Outcome<()> {
    let Ok((process, Open::Epoll(epoll))) = hold(set_fd) else {
        return control_unknown_set(set_fd, operation, fd);
    };
    epoll.claim();
    let change = || Change {
        operation,
        watch: Watch::new(&epoll.set, fd, events, data),
    };
    let ours = match ENTRIES.is_claimed(fd) {
        false => Err(Stop::Kernel),
        true => with_socket(fd, |held| {
            if held.socket.is_listener() {
                // A forked child may be using the listener for the first time.
                process.warm();
            }
            let outcome = held.socket.change_watch(&change());
            process.serve_same_host();
            outcome
        }),
    };
    if ours != Err(Stop::Kernel) {
        return ours;
    }
    epoll.set.control(operation, fd, events, data)?;
    if ENTRIES.is_claimed(fd)
        && let Some(Open::Epoll(inner)) = process.table.hold(fd)
    {
        inner.claim();
        epoll.set.has_inner_sets.store(true, SeqCst);
        inner.set.expose(&process.sources);
    }
    Ok(())
}

/// The set was inherited across an exec, or received, or is no set at all.
fn control_unknown_set(set_fd: RawFd, operation: c_int, fd: RawFd) -> Outcome<()> {
    match hold(fd).ok().filter(|_| operation == EPOLL_CTL_ADD) {
        Some((process, Open::Epoll(inner))) => {
            // No thread of ours would poll shared memory during the kernel's wait on that set.
            process.local.policy.switch_off();
            process.local.evacuate(Reason::Epoll);
            inner.set.expose(&process.sources);
        }
        // Only a set answers a change of a non-member with ENOENT.
        Some((process, open))
            if kernel::epoll_control(set_fd, EPOLL_CTL_MOD, fd, 0, 0) == Err(Errno::NOENT) =>
        {
            open.hand_off(process, Reason::Epoll);
        }
        _ => {}
    }
    Err(Stop::Kernel)
}

/// One call of `epoll_wait`.
///
/// A set without watches is left to the real call, which costs no system call of ours. If the set
/// gains a watch meanwhile, a member of ours ends that call, and we go on.
pub struct Wait {
    pub fd: RawFd,
    pub timeout: Option<Duration>,
    /// The set that the real call is, or was, waiting on. The call cannot hold it, since a
    /// cancellation or a `longjmp` may end it.
    real: Option<RealWait>,
}

#[derive(Clone, Copy)]
struct RealWait {
    key: u32,
    serial: u64,
    began: Instant,
    is_counted: bool,
}

impl Wait {
    pub fn new(fd: RawFd, timeout: Option<Duration>) -> Self {
        let real = None;
        Self { fd, timeout, real }
    }

    /// After [`Stop::Kernel`], the caller makes the real call, and then calls
    /// [`after_real_call`](Self::after_real_call) if [`is_counted`](Self::is_counted).
    #[inline]
    pub fn begin(&mut self, events: &mut [epoll_event], mask: &mut WaitMask) -> Outcome<usize> {
        let held = hold(self.fd);
        let is_same = |epoll: &Epoll| self.real.is_none_or(|it| it.serial == epoll.set.serial);
        let (process, epoll) = match held {
            Ok((process, Open::Epoll(epoll))) if is_same(&epoll) => (process, epoll),
            _ if self.real.is_some() => return Err(Errno::BADF.into()),
            _ => return Err(Stop::Kernel),
        };
        epoll.claim();
        let set = &*epoll.set;
        if set.sources().is_empty() && !set.has_inner_sets.load(Relaxed) {
            // Whoever adds the first watch either sees us, and adds a notifier, or is seen.
            set.real_waiters.fetch_add(1, SeqCst);
            if set.sources().is_empty() {
                self.real = Some(RealWait {
                    key: set.key,
                    serial: set.serial,
                    began: sys::now(),
                    is_counted: true,
                });
                return Err(Stop::Kernel);
            }
            set.real_waiters.fetch_sub(1, SeqCst);
        }
        let mut any_event = AnyEvent {
            process,
            set,
            events,
            inner: SourceSet::default(),
            skips_kernel: set.has_kernel_members()
                && !set.has_one_shots()
                && !set.has_inner_sets.load(Relaxed)
                && set.kernel_checks.may_skip(sys::now),
            will_wait: self.timeout != Some(Duration::ZERO) && !mask.is_given(),
        };
        let skips_kernel = any_event.skips_kernel;
        match multiplex(&process.sources, &mut any_event, self.timeout, mask) {
            // A member that was ready all along comes before the signal.
            Err(stop @ Stop::Interrupted(_)) if skips_kernel => any_event.check(true)?.ok_or(stop),
            outcome => Ok(outcome?.unwrap_or(0)),
        }
    }

    pub fn is_counted(&self) -> bool {
        self.real.is_some_and(|real| real.is_counted)
    }

    /// Takes our own members out of the real call's `events`. Gives how many are left, or `None` if
    /// the wait is to [`begin`](Self::begin) again.
    pub fn after_real_call(&mut self, events: &mut [epoll_event]) -> Option<usize> {
        let kept = retain(events, |_| true);
        let (Some(process), Some(real)) = (Process::current(), &mut self.real) else {
            return Some(kept);
        };
        real.is_counted = false;
        let Some(set) = (process.sets.get(real.key)).filter(|set| set.serial == real.serial) else {
            return Some(kept);
        };
        let kept = match set.has_one_shots() {
            true => set.lock_one_shots().settle(&mut events[..kept], &[]),
            false => kept,
        };
        let _ = (set.real_waiters).fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        if kept > 0 || events.is_empty() || !set.has_had_source() {
            return Some(kept);
        }
        let spent = sys::now().saturating_duration_since(real.began);
        self.timeout = self.timeout.map(|timeout| timeout.saturating_sub(spent));
        None
    }
}

/// Keeps the program's own events that are `wanted`, and counts them.
fn retain(events: &mut [epoll_event], mut wanted: impl FnMut(epoll_event) -> bool) -> usize {
    let mut kept = 0;
    for index in 0..events.len() {
        if events[index].u64 != OUR_MEMBER && wanted(events[index]) {
            events[kept] = events[index];
            kept += 1;
        }
    }
    kept
}

struct AnyEvent<'a> {
    process: &'static Process,
    set: &'a EpollSet,
    events: &'a mut [epoll_event],
    /// The sources of the sets inside it.
    inner: SourceSet,
    /// The first check need not ask the kernel, if it finds other events or a wait follows it.
    skips_kernel: bool,
    will_wait: bool,
}

/// Adds the events of the kernel's set, merged with those of sockets that a source has reported too.
fn collect_from_kernel(set: &EpollSet, result: &mut Collected) -> Outcome<()> {
    let (reported, room) = result.events.split_at_mut(result.filled);
    if !room.is_empty() {
        let count = set.file.with_fd(|fd| kernel::epoll_take(fd, room))?;
        match count {
            0 => set.kernel_checks.note_empty(sys::now),
            _ => set.kernel_checks.note_activity(),
        }
        let is_new = |new: epoll_event| {
            let same = (result.listeners.iter()).find(|&&at| { reported[at].u64 } == { new.u64 });
            same.map(|&at| reported[at].events |= new.events).is_none()
        };
        result.filled += retain(&mut room[..count], is_new);
    }
    Ok(())
}

impl AnyEvent<'_> {
    /// Checks a set that has a one-shot watch on a listener.
    #[cold]
    fn check_one_shots(&mut self, thorough: bool) -> Outcome<Option<usize>> {
        let mut one_shots = self.set.lock_one_shots();
        let mut is_first = true;
        loop {
            let result = self.collect(thorough)?;
            // A lane reports a spent watch once. What it reports again is another with the same data.
            let from_lanes = if std::mem::take(&mut is_first) {
                &result.listeners[..]
            } else {
                &[]
            };
            let kept = one_shots.settle(&mut result.events[..result.filled], from_lanes);
            // A source wakes us later only if it had nothing to report.
            if kept > 0 || result.filled == 0 {
                return Ok((kept > 0).then_some(kept));
            }
        }
    }

    #[inline(always)]
    fn collect(&mut self, mut thorough: bool) -> Outcome<Collected<'_>> {
        let (set, sources) = (self.set, &self.process.sources);
        if set.has_inner_sets.load(Relaxed) {
            (self.inner, thorough) = (self.process.sets.expose_inner(sources), true);
        }
        let asks_kernel = thorough && set.has_kernel_members();
        let kernel_first = set.kernel_first.load(Relaxed);
        let mut result = Collected {
            events: self.events,
            filled: 0,
            listeners: SmallVec::new(),
        };
        if asks_kernel && kernel_first {
            collect_from_kernel(set, &mut result)?;
        }
        // Starting at a different source each time keeps a busy one from starving the rest.
        let all = set.sources();
        let first = match kernel_first {
            true => SourceSet(all.0 & all.0.wrapping_sub(1)),
            false => all,
        };
        for source in sources.of(first).chain(sources.of(all.without(first))) {
            source.collect(set, &mut result);
        }
        // Polling a source may have given the kernel's set its first member.
        if thorough && set.has_kernel_members() && !(asks_kernel && kernel_first) {
            collect_from_kernel(set, &mut result)?;
        }
        if result.filled == result.events.len() {
            set.kernel_first.store(!kernel_first, Relaxed);
        }
        Ok(result)
    }
}

impl Condition for AnyEvent<'_> {
    type Found = usize;

    #[inline]
    fn check(&mut self, thorough: bool) -> Outcome<Option<usize>> {
        if self.set.has_one_shots() {
            return self.check_one_shots(thorough);
        }
        let skips = std::mem::take(&mut self.skips_kernel);
        let mut filled = self.collect(thorough && !skips)?.filled;
        if skips && filled == 0 && !self.will_wait {
            filled = self.collect(thorough)?.filled;
        }
        Ok((filled > 0).then_some(filled))
    }

    fn sources(&self) -> SourceSet {
        SourceSet(self.set.sources().0 | self.inner.0)
    }

    fn kernel_fds(&self, fds: &mut KernelFds) {
        fds.push(kernel::readable(self.set.file.fd_to_poll()));
    }

    fn has_kernel_part(&self) -> bool {
        self.set.has_kernel_members()
    }

    fn use_idle_time(&self, is_spinning: bool) {
        self.process.use_idle_time(is_spinning);
    }
}
