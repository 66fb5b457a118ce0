//! poll, select and epoll. Arguments that the kernel would reject go to the kernel.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, size_t, timespec, timeval};
use rustix::io::Result;

use super::{is_claimed, memory, opening};
use crate::calls::select::clamp;
use crate::calls::{self, epoll};
use crate::descriptors::ENTRIES;
use crate::engine;
use crate::sys::call::{aside, call, cancellable};
use crate::sys::kernel;
use crate::sys::outcome::Outcome;
use crate::sys::signals::WaitMask;

/// The kernel refuses more, before it reads them. A lower limit on open files it checks itself.
const MOST_POLLED: nfds_t = 1 << 20;

fn millis(timeout: c_int) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

fn masked(
    mask: Option<u64>,
    mut body: impl FnMut(&mut WaitMask) -> Outcome<usize>,
) -> Option<isize> {
    let mut mask = WaitMask::new(mask);
    let result = cancellable(|| body(&mut mask));
    mask.restore();
    result
}

#[inline(always)]
unsafe fn any_claimed(fds: *mut pollfd, count: nfds_t) -> bool {
    // SAFETY: see the hooks.
    count <= MOST_POLLED
        && unsafe { memory::array(fds, count as usize) }
            .is_some_and(|fds| fds.iter().any(|fd| is_claimed(fd.fd)))
}

pub(super) unsafe fn poll_for(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: Option<Duration>,
    mask: Option<u64>,
) -> Option<isize> {
    // SAFETY: see the hooks.
    let fds = unsafe { memory::array_mut(fds, count as usize) }?;
    masked(mask, |mask| {
        calls::poll::require_ours(fds.iter().map(|fd| fd.fd))?;
        calls::poll::poll(fds, timeout, mask)
    })
}

pub(super) unsafe fn select_for(
    count: c_int,
    given: [*mut fd_set; 3],
    timeout: &mut Option<Duration>,
    mask: Option<u64>,
) -> Option<isize> {
    let count = usize::try_from(clamp(count)).ok()?;
    // SAFETY: see the hooks. Cells allow the sets to overlap.
    let words = given.map(|set| unsafe {
        memory::array(
            set.cast::<Cell<u64>>(),
            if set.is_null() { 0 } else { count.div_ceil(64) },
        )
    });
    let sets = calls::select::Sets {
        words: [words[0]?, words[1]?, words[2]?],
        count,
    };
    sets.members().find(|member| is_claimed(member.fd))?;
    masked(mask, |mask| calls::select::select(&sets, timeout, mask))
}

unsafe fn wait_on(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: Result<Option<Duration>>,
    mask: *const sigset_t,
    real: impl Fn(*mut epoll_event) -> c_int,
) -> Option<c_int> {
    let room = usize::try_from(room)
        .ok()
        .filter(|&room| room > 0 && room <= c_int::MAX as usize / size_of::<epoll_event>())?;
    // SAFETY: see the hooks.
    let (events, mask) = unsafe { (memory::array_mut(events, room), memory::mask(mask).ok()?) };
    let Some(events) = events else {
        // A bad buffer matters only once there is an event, which then stays in the set.
        let mut set = kernel::readable(fd);
        // SAFETY: `set` is one entry.
        return match unsafe { poll_for(&raw mut set, 1, timeout.ok()?, mask) }? {
            1.. => super::fail(libc::EFAULT).map(|result| result as c_int),
            result => Some(result as c_int),
        };
    };
    let mut wait = epoll::Wait::new(fd, timeout.ok()?);
    loop {
        if let Some(result) = masked(mask, |mask| wait.begin(events, mask)) {
            return Some(result as c_int);
        }
        let count = real(events.as_mut_ptr());
        if !wait.is_counted() {
            return Some(count);
        }
        let found = &mut events[..count.max(0) as usize];
        match aside(|| wait.after_real_call(found)) {
            Some(None) => {}
            Some(Some(kept)) if count > 0 => return Some(kept as c_int),
            _ => return Some(count),
        }
    }
}

fn create(close_on_exec: bool, real: impl FnOnce() -> c_int) -> Option<isize> {
    call(|| epoll::create(close_on_exec)).or_else(|| Some(opening::made(real()) as isize))
}

hooks! {
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int where any_claimed(fds, count) => {
        poll_for(fds, count, millis(timeout), None)
    }
    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, size: size_t) -> c_int where size / size_of::<pollfd>() >= count as usize => {
        Some(poll(fds, count, timeout))
    }
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int where any_claimed(fds, count) => {
        memory::timeout(timeout).ok().zip(memory::mask(mask).ok()).and_then(|(timeout, mask)| poll_for(fds, count, timeout, mask))
    }
    fn __ppoll_chk(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, size: size_t) -> c_int where size / size_of::<pollfd>() >= count as usize => {
        Some(ppoll(fds, count, timeout, mask))
    }
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int where ENTRIES.is_used() || count as usize > libc::FD_SETSIZE => {
        let normal = |time: timeval| memory::duration(time.tv_sec.saturating_add(time.tv_usec / 1_000_000), time.tv_usec % 1_000_000 * 1000);
        let ours = memory::read_optional(timeout).and_then(|time| time.map(normal).transpose()).ok().and_then(|mut left| {
            let result = select_for(count, [read, write, except], &mut left, None)?;
            if let Some(left) = left {
                let _ = memory::write(timeout, timeval { tv_sec: left.as_secs() as i64, tv_usec: left.subsec_micros().into() });
            }
            Some(result)
        });
        ours.or_else(|| Some(select::real(clamp(count), read, write, except, timeout) as isize))
    }
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int where ENTRIES.is_used() || count as usize > libc::FD_SETSIZE => {
        let ours = memory::timeout(timeout).ok().zip(memory::mask(mask).ok()).and_then(|(mut left, mask)| select_for(count, [read, write, except], &mut left, mask));
        ours.or_else(|| Some(pselect::real(clamp(count), read, write, except, timeout, mask) as isize))
    }
    fn epoll_create(size: c_int) -> c_int where size > 0 && engine::is_active() => {
        create(false, || epoll_create::real(size))
    }
    fn epoll_create1(flags: c_int) -> c_int where flags & !libc::EPOLL_CLOEXEC == 0 && engine::is_active() => {
        create(flags != 0, || epoll_create1::real(flags))
    }
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int where is_claimed(set) || is_claimed(fd) => {
        call(|| {
            let event = if operation == libc::EPOLL_CTL_DEL { epoll_event { events: 0, u64: 0 } } else { memory::read(event)? };
            epoll::control(set, operation, fd, event.events, event.u64).map(|()| 0)
        })
    }
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int where is_claimed(set) => {
        wait_on(set, events, room, Ok(millis(timeout)), std::ptr::null(), |events| epoll_wait::real(set, events, room, timeout))
    }
    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int where is_claimed(set) => {
        wait_on(set, events, room, Ok(millis(timeout)), mask, |events| epoll_pwait::real(set, events, room, timeout, mask))
    }
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int where is_claimed(set) => {
        wait_on(set, events, room, memory::timeout(timeout), mask, |events| epoll_pwait2::real(set, events, room, timeout, mask))
    }
}
