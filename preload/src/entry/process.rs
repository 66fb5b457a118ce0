//! Exec, exit, and changes of privilege or namespace.

use std::ffi::{c_int, c_ulong, c_void};

use libc::{CLONE_FILES, CLONE_NEWNET, CLONE_NEWPID, CLONE_NEWTIME};

use crate::descriptors::{ENTRIES, Reason};
use crate::engine::{self, retire};
use crate::sys::arch::syscall;
use crate::sys::call::aside;

/// After these, the old rings are out of reach, or no service thread can be started.
const OUT_OF_REACH: c_int = CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWTIME | CLONE_FILES;

preludes! {
    execl, execle, execlp, execv, execve, execveat, execvp, execvpe, fexecve => |_| before_exec();
    _exit, _Exit, quick_exit => |_| before_exit();
    daemon => |_| if_warm(|| retire::before_unseen_end(Reason::Fork));
    pthread_exit, thrd_exit => |_| before_thread_exit();
    setuid, seteuid, setreuid, setresuid => |_| before_privilege_drop();
}

fn if_warm(action: impl FnOnce()) {
    if engine::has_warmed() {
        aside(action);
    }
}

pub(super) fn before_exec() {
    if engine::has_warmed() || (ENTRIES.is_used() && engine::is_active()) {
        aside(retire::before_exec);
    }
}

pub(super) fn before_exit() {
    if_warm(retire::before_exit);
}

pub(super) fn before_thread_exit() {
    if_warm(retire::before_thread_exit);
}

pub(super) fn before_privilege_drop() {
    if engine::is_active() && !engine::has_warmed() {
        aside(engine::before_privilege_drop);
    }
}

pub(super) fn before_leaving(reason: Reason) {
    if engine::is_active() {
        aside(|| retire::before_leaving(reason));
    }
}

/// Makes a call that must find the process without our thread, or that changes a thread's privileges.
pub(super) fn without_service_thread<T>(real: impl FnOnce() -> T) -> T {
    let was_running = engine::has_warmed() && aside(retire::stop_service_thread) == Some(true);
    let result = real();
    if was_running {
        aside(retire::restart_service_thread);
    }
    result
}

/// Makes a `prctl` call, in whichever form.
pub(super) fn control<T>(
    option: c_int,
    first: c_ulong,
    second: c_ulong,
    real: impl FnOnce() -> T,
) -> T {
    match option {
        // Without a filter, it only asks whether the kernel has seccomp.
        libc::PR_SET_SECCOMP if first == libc::SECCOMP_MODE_STRICT.into() || second != 0 => {
            before_leaving(Reason::Sandbox)
        }
        libc::PR_CAP_AMBIENT if first == libc::PR_CAP_AMBIENT_IS_SET as c_ulong => {}
        libc::PR_SET_KEEPCAPS
        | libc::PR_SET_SECUREBITS
        | libc::PR_SET_NO_NEW_PRIVS
        | libc::PR_CAPBSET_DROP
        | libc::PR_CAP_AMBIENT => {
            return without_service_thread(real);
        }
        _ => {}
    }
    real()
}

/// Makes an `unshare` or `setns` call for these kinds of namespace.
pub(super) fn enter<T>(kinds: c_int, real: impl FnOnce() -> T) -> T {
    if kinds & OUT_OF_REACH != 0 {
        before_leaving(Reason::Sandbox);
    }
    without_service_thread(real)
}

/// The kinds that `setns` may change: any, if the caller names none.
pub(super) fn kinds_of(fd: c_int, named: c_int) -> c_int {
    const NS_GET_NSTYPE: usize = 0xb703;
    // SAFETY: this request takes no argument.
    let ask = || unsafe { syscall(libc::SYS_ioctl, [fd as usize, NS_GET_NSTYPE]) };
    if named != 0 {
        named
    } else {
        ask().map_or(0, |kind| kind as c_int)
    }
}

hooks! {
    fn prctl(option: c_int, first: c_ulong, second: c_ulong, third: c_ulong, fourth: c_ulong) -> c_int where true => {
        Some(control(option, first, second, || prctl::real(option, first, second, third, fourth)))
    }
    fn capset(header: *mut c_void, data: *const c_void) -> c_int where true => {
        before_privilege_drop();
        Some(without_service_thread(|| capset::real(header, data)))
    }
    fn unshare(kinds: c_int) -> c_int where true => {
        Some(enter(kinds, || unshare::real(kinds)))
    }
    fn setns(fd: c_int, kinds: c_int) -> c_int where true => {
        Some(enter(kinds_of(fd, kinds), || setns::real(fd, kinds)))
    }
}
