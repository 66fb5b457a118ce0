//! System calls on bare descriptor numbers. They bypass libc, and so our hooks, `errno` and
//! cancellation.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use libc::{epoll_event, pollfd};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, FdFlags, Result};
use rustix::process::Uid;
use rustix::thread::{CapabilitySet, capabilities, futex};
use warmwire_ring::descriptor;
pub use warmwire_ring::descriptor::Descriptor;

use super::arch::syscall;

/// Signals 32 and 33, as bits of a mask.
pub const GLIBC_SIGNALS: u64 = 0b11 << 31;

/// Lends one of the program's descriptors to rustix. If it is not open, calls fail with `EBADF`.
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number is only ever passed to the kernel, on the program's behalf. No process can
    // have the largest one open.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

/// Closes a descriptor on the program's behalf.
pub fn close(fd: RawFd) -> Result<usize> {
    // SAFETY: no pointers.
    unsafe { syscall(libc::SYS_close, [fd as usize]) }
}

/// A copy at the lowest free number.
pub fn duplicate(fd: impl AsFd, close_on_exec: bool) -> Result<OwnedFd> {
    match close_on_exec {
        true => rustix::io::fcntl_dupfd_cloexec(fd, 0),
        false => rustix::io::dup(fd),
    }
}

/// A copy for the library's own use, beyond the program's soft limit if need be.
pub fn private_copy(fd: RawFd) -> Option<Descriptor> {
    let copy = descriptor::make_past_soft_limit(|| duplicate(borrow(fd), true));
    Descriptor::keep(copy.ok()?).ok()
}

/// A copy at the lowest free number from `lowest` on.
pub fn duplicate_from(fd: RawFd, lowest: c_int, close_on_exec: bool) -> Result<RawFd> {
    let command = if close_on_exec {
        libc::F_DUPFD_CLOEXEC
    } else {
        libc::F_DUPFD
    };
    // SAFETY: no pointers.
    let copy = unsafe { syscall(libc::SYS_fcntl, [fd, command, lowest].map(|n| n as usize))? };
    Ok(copy as RawFd)
}

/// `dup3`, with `O_CLOEXEC` if asked for.
pub fn duplicate_onto(old: RawFd, new: RawFd, close_on_exec: bool) -> Result<usize> {
    let flags = if close_on_exec { libc::O_CLOEXEC } else { 0 };
    // SAFETY: no pointers.
    unsafe { syscall(libc::SYS_dup3, [old, new, flags].map(|n| n as usize)) }
}

pub fn is_open(fd: RawFd) -> bool {
    rustix::io::fcntl_getfd(borrow(fd)).is_ok()
}

/// Whether `fd` is open, and would survive an exec.
pub fn is_inheritable(fd: RawFd) -> bool {
    rustix::io::fcntl_getfd(borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// The device and inode of the file that `fd` refers to.
pub fn identity(fd: RawFd) -> Option<(u64, u64)> {
    let status = rustix::fs::fstat(borrow(fd)).ok()?;
    Some((status.st_dev, status.st_ino))
}

/// The process that made the other end of a Unix socket, and its user. `None` for one outside our PID
/// namespace, whose id reads as zero: rustix's own call cannot represent that.
pub fn peer_credentials(channel: RawFd) -> Option<(c_int, Uid)> {
    let mut ucred = [[0; 4]; 3];
    let bytes = ucred.as_flattened_mut();
    get_option(channel, libc::SOL_SOCKET, libc::SO_PEERCRED, bytes).ok()?;
    let (process, user) = (c_int::from_ne_bytes(ucred[0]), u32::from_ne_bytes(ucred[1]));
    (process != 0).then(|| (process, Uid::from_raw(user)))
}

/// Zero if it is unknown.
pub fn peer_process(channel: RawFd) -> c_int {
    peer_credentials(channel).map_or(0, |(process, _)| process)
}

pub fn has_capability(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(capability))
}

/// Ends the process, without running the program's handlers.
pub fn exit(status: u8) {
    // SAFETY: no pointers.
    let _ = unsafe { syscall(libc::SYS_exit_group, [status.into()]) };
}

pub fn close_range(first: u32, last: u32, flags: c_int) -> Result<usize> {
    // SAFETY: no pointers.
    unsafe {
        syscall(
            libc::SYS_close_range,
            [first as usize, last as usize, flags as usize],
        )
    }
}

pub fn process_id() -> c_int {
    rustix::process::getpid().as_raw_nonzero().get()
}

pub fn thread_id() -> c_int {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Whether the calling thread is under `SCHED_DEADLINE`.
pub fn has_deadlines() -> bool {
    // SAFETY: it takes no pointer.
    let policy = unsafe { syscall(libc::SYS_sched_getscheduler, [0]) };
    policy.is_ok_and(|policy| policy as c_int & !libc::SCHED_RESET_ON_FORK == libc::SCHED_DEADLINE)
}

/// How often the calling thread has blocked.
pub fn voluntary_switches() -> Option<u64> {
    // SAFETY: all zeroes is a valid `rusage`, and the kernel writes no more than one.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        let arguments = [libc::RUSAGE_THREAD as usize, &raw mut usage as usize];
        syscall(libc::SYS_getrusage, arguments).ok()?;
        Some(usage.ru_nvcsw as u64)
    }
}

/// Signals a thread of this process. False if there is no such thread.
pub fn signal_thread(thread: c_int, signal: c_int) -> bool {
    // SAFETY: no pointers.
    unsafe {
        syscall(
            libc::SYS_tgkill,
            [process_id(), thread, signal].map(|n| n as usize),
        )
        .is_ok()
    }
}

/// Blocks all signals but glibc's own two, which `setuid` and `pthread_cancel` wait for. Gives the
/// previous mask.
pub fn block_signals() -> u64 {
    change_signal_mask(libc::SIG_BLOCK, !GLIBC_SIGNALS)
}

pub fn set_signal_mask(mask: u64) {
    change_signal_mask(libc::SIG_SETMASK, mask);
}

/// Gives the thread's alternate signal stack, after which `new` takes its place.
pub fn signal_stack(new: Option<&libc::stack_t>) -> libc::stack_t {
    let mut old = libc::stack_t {
        ss_sp: std::ptr::null_mut(),
        ss_flags: libc::SS_DISABLE,
        ss_size: 0,
    };
    let new = new.map_or(0, |new| std::ptr::from_ref(new) as usize);
    // SAFETY: both structures are valid.
    let _ = unsafe { syscall(libc::SYS_sigaltstack, [new, &raw mut old as usize]) };
    old
}

fn change_signal_mask(how: c_int, mask: u64) -> u64 {
    let mut old = 0u64;
    let arguments = [
        how as usize,
        &raw const mask as usize,
        &raw mut old as usize,
        8,
    ];
    // SAFETY: both masks are eight bytes.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

pub fn readable(fd: RawFd) -> pollfd {
    pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    }
}

/// Has a timerfd expire once, after `delay`.
pub fn set_timer(timer: &Descriptor, delay: Duration) -> Result<()> {
    let schedule = rustix::time::Itimerspec {
        it_interval: timespec(Duration::ZERO),
        it_value: timespec(delay),
    };
    rustix::time::timerfd_settime(timer, rustix::time::TimerfdTimerFlags::empty(), &schedule)
        .map(drop)
}

pub fn timespec(duration: Duration) -> rustix::time::Timespec {
    rustix::time::Timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as i64,
        tv_nsec: duration.subsec_nanos().into(),
    }
}

/// Counts the ready descriptors. An interruption counts as none.
pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>) -> Result<usize> {
    let mut timeout = timeout.map(timespec);
    let timeout = timeout.as_mut().map_or(0, |time| time as *mut _ as usize);
    // SAFETY: the array and the timeout are valid and writable.
    match unsafe {
        syscall(
            libc::SYS_ppoll,
            [fds.as_mut_ptr() as usize, fds.len(), timeout],
        )
    } {
        Err(Errno::INTR) => Ok(0),
        result => result,
    }
}

/// A signal may cut it short.
pub fn sleep(time: Duration) {
    let _ = rustix::thread::nanosleep(&timespec(time));
}

/// Sleeps while `word` is `expected`. It may return early.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    // With a timeout the kernel never restarts the call after a signal.
    let timeout = timespec(timeout.unwrap_or(Duration::MAX));
    let _ = futex::wait(word, futex::Flags::PRIVATE, expected, Some(&timeout));
}

pub fn futex_wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, 1);
}

/// An eventfd that is made on first use.
#[derive(Default)]
pub struct LazyEvent(OnceLock<Descriptor>);

impl LazyEvent {
    /// `None` if the process has run out of descriptors.
    pub fn descriptor(&self) -> Option<RawFd> {
        if self.0.get().is_none() {
            let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
            let _ = self.0.set(Descriptor::keep(event).ok()?);
        }
        self.0.get().map(AsRawFd::as_raw_fd)
    }

    /// Makes it readable, if it exists.
    pub fn signal(&self) {
        if let Some(event) = self.0.get() {
            let _ = rustix::io::write(event, &1u64.to_ne_bytes());
        }
    }

    pub fn clear(&self) {
        if let Some(event) = self.0.get() {
            let _ = rustix::io::read(event, &mut [0; 8]);
        }
    }
}

/// Whether `fd` has one of `events`, or an error, right now.
pub fn is_ready(fd: RawFd, events: i16) -> bool {
    ready_events(fd, events) != 0
}

/// Which of them it has.
pub fn ready_events(fd: RawFd, events: i16) -> i16 {
    let mut fds = [pollfd {
        events,
        ..readable(fd)
    }];
    poll(&mut fds, Some(Duration::ZERO)).map_or(0, |_| fds[0].revents)
}

pub fn epoll_control(
    set: RawFd,
    operation: c_int,
    fd: RawFd,
    events: u32,
    data: u64,
) -> Result<()> {
    let event = epoll_event { events, u64: data };
    let arguments = [
        set as usize,
        operation as usize,
        fd as usize,
        &raw const event as usize,
    ];
    // SAFETY: `event` is valid.
    unsafe { syscall(libc::SYS_epoll_ctl, arguments).map(drop) }
}

/// Takes the events that are ready now.
pub fn epoll_take(set: RawFd, events: &mut [epoll_event]) -> Result<usize> {
    let arguments = [set as usize, events.as_mut_ptr() as usize, events.len(), 0];
    // SAFETY: the array is valid and writable.
    unsafe { syscall(libc::SYS_epoll_wait, arguments) }
}

/// Gives the length of the value.
pub fn get_option(fd: RawFd, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize> {
    let mut len = value.len() as u32;
    let [fd, level, name] = [fd, level, name].map(|n| n as usize);
    let arguments = [
        fd,
        level,
        name,
        value.as_mut_ptr() as usize,
        &raw mut len as usize,
    ];
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { syscall(libc::SYS_getsockopt, arguments)? };
    Ok(len as usize)
}

pub fn get_int_option(fd: RawFd, level: c_int, name: c_int) -> Result<c_int> {
    let mut value = [0; 4];
    get_option(fd, level, name, &mut value)?;
    Ok(c_int::from_ne_bytes(value))
}

/// The value must not hold a pointer.
pub fn set_option(fd: RawFd, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
    let [fd, level, name] = [fd, level, name].map(|n| n as usize);
    let arguments = [fd, level, name, value.as_ptr() as usize, value.len()];
    // SAFETY: the kernel only reads `value`.
    unsafe { syscall(libc::SYS_setsockopt, arguments).map(drop) }
}

/// Sends what the socket takes now, without `SIGPIPE`.
pub fn send(fd: RawFd, buffers: &[IoSlice], flags: c_int) -> Result<usize> {
    use rustix::net::{SendFlags, sendmsg};
    let flags = (flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as u32;
    let flags = SendFlags::from_bits_retain(flags);
    match buffers {
        // That spares the kernel a message header.
        [only] => rustix::net::send(borrow(fd), only, flags),
        _ => sendmsg(borrow(fd), buffers, &mut Default::default(), flags),
    }
}

/// Receives what the socket has now.
pub fn receive(fd: RawFd, buffers: &mut [IoSliceMut], flags: c_int) -> Result<usize> {
    use rustix::net::{RecvFlags, recvmsg};
    let flags = RecvFlags::from_bits_retain((flags | libc::MSG_DONTWAIT) as u32);
    Ok(match buffers {
        [only] => rustix::net::recv(borrow(fd), &mut **only, flags)?.0,
        _ => recvmsg(borrow(fd), buffers, &mut Default::default(), flags)?.bytes,
    })
}

/// Drops up to `len` of the bytes that a TCP socket has now.
pub fn discard(fd: RawFd, len: usize, flags: c_int) -> Result<usize> {
    let flags = flags | libc::MSG_DONTWAIT | libc::MSG_TRUNC;
    // SAFETY: with `MSG_TRUNC`, TCP writes nothing, and a null buffer would only give `EFAULT`.
    unsafe { syscall(libc::SYS_recvfrom, [fd as usize, 0, len, flags as usize]) }
}

/// The `ioctl` for the bytes that a socket has yet to send.
pub const SIOCOUTQNSD: libc::c_ulong = 0x894b;

/// The answer to an `ioctl` about a socket's queues. `None` for any other request.
pub fn queue_length(fd: RawFd, request: libc::c_ulong) -> Option<Result<c_int>> {
    let mut bytes: c_int = 0;
    let arguments = [fd as usize, request as usize, &raw mut bytes as usize];
    matches!(request, libc::FIONREAD | libc::TIOCOUTQ | SIOCOUTQNSD)
        // SAFETY: these requests write one `int`.
        .then(|| unsafe { syscall(libc::SYS_ioctl, arguments) })
        .map(|outcome| outcome.map(|_| bytes))
}

/// Sets, clears or tests a record lock on `len` bytes, or on all from `start` if that is zero.
pub fn record_lock(
    fd: RawFd,
    command: c_int,
    kind: c_int,
    start: u64,
    len: u32,
) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start as i64,
        l_len: len.into(),
        l_pid: 0,
    };
    // SAFETY: `lock` is what these commands take.
    unsafe {
        syscall(
            libc::SYS_fcntl,
            [fd as usize, command as usize, &raw mut lock as usize],
        )?
    };
    Ok(lock)
}
