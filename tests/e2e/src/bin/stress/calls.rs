//! The libc calls that Rust's library does not offer, or not on a bare number.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{ForkResult, Pid};

fn checked(result: i64) -> io::Result<i64> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

fn owned(result: c_int) -> io::Result<OwnedFd> {
    // SAFETY: each caller passes the result of a call that makes a new descriptor.
    checked(result.into()).map(|_| unsafe { OwnedFd::from_raw_fd(result) })
}

/// Repeats a call for as long as signals interrupt it.
pub fn uninterrupted<T, E: Into<io::Error>>(
    mut call: impl FnMut() -> Result<T, E>,
) -> io::Result<T> {
    loop {
        match call().map_err(Into::into) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

pub fn write(fd: RawFd, bytes: &[u8]) -> io::Result<usize> {
    // SAFETY: the pointer and the length are a slice's.
    checked(unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) } as i64)
        .map(|len| len as usize)
}

/// Waits until one of `events` holds, or an error.
pub fn poll(fd: &impl AsRawFd, events: i16) -> io::Result<()> {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events,
        revents: 0,
    };
    // SAFETY: there is one entry.
    uninterrupted(|| checked(unsafe { libc::poll(&raw mut entry, 1, -1) }.into()))?;
    match entry.revents & libc::POLLNVAL {
        0 => Ok(()),
        _ => Err(io::Error::other("POLLNVAL")),
    }
}

/// Makes `target`, which the caller owns or shares by agreement, a copy of `source`.
pub fn copy_onto(source: &impl AsRawFd, target: RawFd, closes_on_exec: bool) -> io::Result<()> {
    // SAFETY: the target stays open, so its owner can go on using it.
    let result = unsafe {
        match closes_on_exec {
            true => libc::dup3(source.as_raw_fd(), target, libc::O_CLOEXEC),
            false => libc::dup2(source.as_raw_fd(), target),
        }
    };
    checked(result.into()).map(drop)
}

pub fn memory_file() -> io::Result<OwnedFd> {
    // SAFETY: the name is a C string.
    owned(unsafe { libc::memfd_create(c"stress".as_ptr(), libc::MFD_CLOEXEC) })
}

/// `handler` must be async-signal-safe.
pub fn handle(signal: Signal, flags: SaFlags, handler: extern "C" fn(c_int)) -> io::Result<()> {
    let action = SigAction::new(SigHandler::Handler(handler), flags, SigSet::empty());
    // SAFETY: the program's one handler only writes and counts.
    unsafe { sigaction(signal, &action) }?;
    Ok(())
}

/// Signals a thread of this process, unless it has not started or has ended.
pub fn signal_thread(thread: i32, signal: Signal) {
    // SAFETY: takes no pointer.
    unsafe {
        libc::syscall(
            libc::SYS_tgkill,
            std::process::id(),
            thread,
            signal as c_int,
        )
    };
}

/// Runs `work` in a child, which then calls `_exit`.
pub fn fork(work: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: the child takes no lock of the program's, and glibc's allocator survives a fork.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            work();
            // SAFETY: takes no pointer.
            unsafe { libc::_exit(0) }
        }
    }
}

/// Becomes `true`, without the library.
pub fn exec_true() -> ! {
    let words = [c"/bin/true".as_ptr(), std::ptr::null()];
    // SAFETY: both lists end with null.
    unsafe {
        libc::execve(words[0], words.as_ptr(), words[1..].as_ptr());
        libc::_exit(127)
    }
}

/// Runs `true` from a child that shares our memory, and may first close what it inherits.
#[inline(never)]
pub fn vfork_and_exec(closes_all: bool) -> io::Result<Pid> {
    unsafe extern "C" {
        fn vfork() -> libc::pid_t;
    }
    // SAFETY: the child never returns, and the parent reads nothing that it wrote.
    let id = unsafe {
        let id = vfork();
        if id == 0 {
            if closes_all {
                libc::close_range(3, u32::MAX, 0);
            }
            exec_true();
        }
        id
    };
    checked(id.into()).map(|_| Pid::from_raw(id))
}

/// The wait status of a shell that does nothing.
pub fn system() -> c_int {
    // SAFETY: the command is a C string.
    unsafe { libc::system(c"exit 0".as_ptr()) }
}

/// Ends the process without the library's help, since that may be what hangs.
pub fn exit_unseen(status: c_int) -> ! {
    // SAFETY: the system call takes no pointer and does not return.
    unsafe {
        std::arch::asm!("syscall", in("rax") libc::SYS_exit_group, in("rdi") status, options(noreturn))
    }
}
