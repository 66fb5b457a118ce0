//! Starting the keeper so that the program does not notice.
//!
//! `exec` turns any child into one that `wait` sees. So a first child, which raises no signal,
//! starts the keeper and leaves it an orphan. Both borrow our memory while this thread is suspended,
//! as after `vfork`: they make raw system calls and nothing else.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::process::{self, Pid, Resource, WaitOptions};
use rustix::thread::{self, CapabilitySet};
use syscalls::{Sysno, syscall};

use crate::seccomp;

/// Where the keeper finds its end of the door.
pub const DOOR: RawFd = 3;
/// All that the keeper keeps. The last is for restoring a connection on a port below 1024.
pub const CAPABILITIES: [CapabilitySet; 3] = [
    CapabilitySet::NET_ADMIN,
    CapabilitySet::NET_RAW,
    CapabilitySet::NET_BIND_SERVICE,
];
/// In 16-byte units, which is also the alignment that a stack needs.
const STACK_LEN: usize = 4096;

unsafe extern "C" {
    /// glibc's `clone`, by the name that no preloaded library replaces.
    fn __clone(
        run: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
}

/// A command that calls [`serve`](super::serve).
#[derive(Clone, Debug)]
pub struct Launcher {
    /// The path of the executable, which is also its `argv[0]`.
    pub program: CString,
    /// The arguments after `argv[0]`.
    pub arguments: Vec<CString>,
}

struct Plan {
    /// Ends with a null pointer.
    arguments: Vec<*const c_char>,
    door: RawFd,
    keeper_stack: *mut c_void,
    errno: AtomicI32,
}

pub fn spawn(launcher: &Launcher, door: BorrowedFd<'_>) -> io::Result<()> {
    let mut stacks = Vec::<u128>::with_capacity(2 * STACK_LEN);
    let mut top = |nth: usize| stacks.as_mut_ptr().wrapping_add(nth * STACK_LEN).cast();
    let words = [&launcher.program].into_iter().chain(&launcher.arguments);
    let plan = Plan {
        arguments: words
            .map(|word| word.as_ptr())
            .chain([ptr::null()])
            .collect(),
        door: door.as_raw_fd(),
        keeper_stack: top(1),
        errno: AtomicI32::new(0),
    };
    // No handler of the program may run in the children. The keeper never unblocks them.
    let mask = set_signal_mask(u64::MAX);
    // A subreaper would adopt the orphan.
    let is_subreaper = matches!(process::child_subreaper(), Ok(Some(_)));
    if is_subreaper {
        let _ = process::set_child_subreaper(None);
    }
    if let Some(child) = start(&plan, orphan_the_keeper, top(2), 0) {
        let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
        let _ = process::waitpid(Some(child), any_kind);
    }
    if is_subreaper {
        let _ = process::set_child_subreaper(Some(Pid::INIT));
    }
    set_signal_mask(mask);
    match plan.errno.into_inner() {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Returns when the child has ended or called `exec`.
fn start(
    plan: &Plan,
    run: extern "C" fn(*mut c_void) -> c_int,
    stack: *mut c_void,
    flags: c_int,
) -> Option<Pid> {
    let flags = flags | libc::CLONE_VM | libc::CLONE_VFORK;
    // SAFETY: the stack is unused, and it and the plan outlive the child's use of our memory.
    // `errno` is this thread's, and is put back for the program.
    unsafe {
        let errno = libc::__errno_location();
        let saved = *errno;
        let child = __clone(run, stack, flags, ptr::from_ref(plan).cast_mut().cast());
        if child < 0 {
            plan.errno.store(errno.replace(saved), Ordering::Relaxed);
        }
        Pid::from_raw(child.max(0))
    }
}

extern "C" fn orphan_the_keeper(plan: *mut c_void) -> c_int {
    // SAFETY: `start` passed a plan.
    let plan = unsafe { &*plan.cast::<Plan>() };
    start(plan, become_the_keeper, plan.keeper_stack, libc::SIGCHLD);
    0
}

extern "C" fn become_the_keeper(plan: *mut c_void) -> c_int {
    // SAFETY: `start` passed a plan.
    let plan = unsafe { &*plan.cast::<Plan>() };
    let _ = process::setsid();
    pass_capabilities_on();
    let (arguments, environment) = (plan.arguments.as_ptr(), [ptr::null::<c_char>()]);
    // SAFETY: this process has its own descriptor table, and both lists end with a null pointer.
    let outcome = unsafe {
        keep_only_the_door(plan.door)
            .and_then(|()| syscall!(Sysno::execve, *arguments, arguments, environment.as_ptr()))
    };
    plan.errno.store(
        outcome.map_or_else(syscalls::Errno::into_raw, |_| 0),
        Ordering::Relaxed,
    );
    127
}

/// Only root keeps its capabilities across `exec` unasked, and it would regain those it gave up.
///
/// Hardened systemd units forbid `capset`. With ambient capabilities neither side of the `exec` needs it.
fn pass_capabilities_on() {
    let _ = thread::set_no_new_privs(true);
    let Ok(mut sets) = thread::capabilities(None) else {
        return;
    };
    let kept = sets.permitted & CapabilitySet::from_iter(CAPABILITIES);
    let is_root = process::geteuid().is_root()
        && thread::capabilities_secure_bits().is_ok_and(|bits| bits.is_empty())
        && (kept.iter()).all(|it| thread::capability_is_in_bounding_set(it) == Ok(true));
    if !is_root && !sets.inheritable.contains(kept) && !seccomp::is_fatal(libc::SYS_capset) {
        sets.inheritable |= kept;
        let _ = thread::set_capabilities(None, sets);
    }
    let _ = thread::clear_ambient_capability_set();
    for capability in kept {
        let _ = thread::configure_capability_in_ambient_set(capability, true);
    }
}

/// # Safety
/// Nothing in this process may use a descriptor afterwards.
unsafe fn keep_only_the_door(door: RawFd) -> Result<(), syscalls::Errno> {
    // SAFETY: the caller's promise; the only pointers are string literals.
    unsafe {
        if door == DOOR {
            syscall!(Sysno::fcntl, DOOR, libc::F_SETFD, 0)?;
        } else {
            syscall!(Sysno::dup3, door, DOOR, 0)?;
        }
        if syscall!(Sysno::close_range, DOOR + 1, u32::MAX, 0).is_err() {
            for fd in DOOR as u64 + 1..process::getrlimit(Resource::Nofile).current.unwrap_or(0) {
                let _ = syscall!(Sysno::close, fd);
            }
        }
        for fd in 0..DOOR {
            let _ = syscall!(Sysno::close, fd);
            // Takes the number just freed. In a chroot any harmless descriptor will do.
            syscall!(
                Sysno::openat,
                libc::AT_FDCWD,
                c"/dev/null".as_ptr(),
                libc::O_RDWR
            )
            .or_else(|_| syscall!(Sysno::eventfd2, 0, libc::EFD_NONBLOCK))?;
        }
    }
    Ok(())
}

/// Returns the former mask. Unlike libc's call, this covers the signals that libc uses itself.
pub(crate) fn set_signal_mask(mask: u64) -> u64 {
    let mut former = 0_u64;
    // SAFETY: both sets have the size that we name.
    let _ = unsafe {
        syscall!(
            Sysno::rt_sigprocmask,
            libc::SIG_SETMASK,
            &raw const mask,
            &raw mut former,
            size_of::<u64>()
        )
    };
    former
}
