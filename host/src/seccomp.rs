//! System-call filters that the process started under. systemd's kill it for a forbidden call.

use std::ffi::c_long;

use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Pid, WaitOptions};
use syscalls::{Sysno, syscall};

use crate::keeper::set_signal_mask;

/// Whether a filter would kill the caller for this system call, or there is no telling. Only a
/// filter itself knows, so where there is one, a child that the program cannot see tries the call.
///
/// The call must fail harmlessly when all its arguments are -1.
pub fn is_fatal(number: c_long) -> bool {
    // SAFETY: takes no pointer.
    let mode = unsafe { syscall!(Sysno::prctl, libc::PR_GET_SECCOMP) };
    // Any other error is a filter's own answer.
    if matches!(mode, Ok(0) | Err(syscalls::Errno::EINVAL)) {
        return false;
    }
    let Some(call) = Sysno::new(number as usize) else {
        return true;
    };
    // No handler of the program may run in the child.
    let mask = set_signal_mask(u64::MAX);
    // SAFETY: this is a `fork` that raises no signal. The child makes raw system calls and nothing
    // else, with no pointer that it could reach.
    let child = unsafe {
        let child = syscall!(Sysno::clone, 0, 0, 0, 0, 0);
        if child == Ok(0) {
            let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
            let _ = syscall!(call, usize::MAX, usize::MAX, usize::MAX);
            loop {
                let _ = syscall!(Sysno::exit_group, 0);
            }
        }
        child
    };
    let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
    let child = child.ok().and_then(|child| Pid::from_raw(child as i32));
    let outcome = child
        .ok_or(Errno::CHILD)
        .and_then(|it| process::waitpid(Some(it), any_kind));
    set_signal_mask(mask);
    !matches!(outcome, Ok(Some((_, status))) if status.exited())
}
