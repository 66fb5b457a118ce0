//! Exit, and changes of privilege, limit or namespace.

use std::ffi::{c_int, c_long, c_ulong, c_void};

use libc::{CLONE_FILES, CLONE_NEWNET, CLONE_NEWPID, CLONE_NEWTIME, CLONE_NEWUSER, uid_t};

use super::memory;
use crate::descriptors::Reason;
use crate::engine::confinement::{self, PrivilegeChange};
use crate::engine::{self, Process, retire, same_host};
use crate::sys::arch::syscall;
use crate::sys::call::aside;
use crate::sys::{kernel, user};

/// After these, the old rings are out of reach, or no service thread can be started.
const OUT_OF_REACH: c_int = CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWTIME | CLONE_FILES;

preludes! {
    _exit, _Exit, quick_exit => |_| before_exit();
    daemon => |_| if_warm(|| retire::before_unseen_end(Reason::Fork));
    pthread_exit, thrd_exit => |_| before_thread_exit();
}

fn if_warm(action: impl FnOnce()) {
    finish_warming();
    if engine::has_warmed() {
        aside(action);
    }
}

/// A thread that is warming the process has the privileges that it started with.
fn finish_warming() {
    if let Some(process) = Process::current().filter(|process| process.may_be_warming()) {
        aside(|| process.finish_warming());
    }
}

pub(super) fn before_exit() {
    if let Some(process) = same_host::user() {
        aside(|| process.local.before_end(Reason::Exit));
    }
    if_warm(retire::before_exit);
}

pub(super) fn before_thread_exit() {
    if engine::is_active() {
        aside(same_host::before_thread_exit);
    }
    if_warm(retire::before_thread_exit);
}

pub(super) fn before_privilege_drop() {
    finish_warming();
    if engine::is_active() && !engine::has_warmed() {
        aside(confinement::before_privilege_drop);
    }
}

/// Makes a libc call that changes the user of every thread.
fn change_user(real: impl FnOnce() -> c_int) -> Option<c_int> {
    before_privilege_drop();
    let result = real();
    user::note_change();
    Some(result)
}

pub(super) fn before_leaving(reason: Reason) {
    finish_warming();
    if engine::is_active() {
        aside(|| retire::before_leaving(reason));
    }
}

/// Makes a call that must find the process without our thread.
fn without_service_thread<T>(real: impl FnOnce() -> T) -> T {
    finish_warming();
    let was_running = engine::has_warmed() && aside(retire::stop_service_thread) == Some(true);
    let result = without_same_host_thread(real);
    if was_running {
        aside(retire::restart_service_thread);
    }
    result
}

/// The thread that follows the call has the caller's privileges and namespaces.
fn without_same_host_thread<T>(real: impl FnOnce() -> T) -> T {
    let stopped = same_host::user().filter(|it| aside(|| it.stop_same_host_thread()) == Some(true));
    let result = real();
    stopped.map(|process| aside(|| process.start_same_host_thread()));
    result
}

/// Makes a system call that changes the calling thread's privileges, and has our thread follow.
pub(super) unsafe fn change_privileges(
    number: c_long,
    arguments: [usize; 5],
    real: impl FnOnce() -> c_long,
) -> c_long {
    let result = without_same_host_thread(real);
    if result >= 0 {
        if_warm(|| {
            confinement::after_privilege_change(match number {
                libc::SYS_capset => PrivilegeChange::to_own_capabilities(),
                // SAFETY: these calls only read, from memory that the waiting caller has lent.
                _ => Some(unsafe { PrivilegeChange::call(number, arguments) }),
            })
        });
    }
    result
}

/// Comes before `setrlimit` or `prlimit`, in whichever form.
pub(super) unsafe fn before_limit(process: c_int, resource: c_int, new: *const libc::rlimit) {
    if resource == libc::RLIMIT_NPROC as c_int
        && engine::is_active()
        && !engine::has_warmed()
        && (process == 0 || process == kernel::process_id())
        // SAFETY: the caller's promise.
        && let Ok(new) = unsafe { memory::read(new) }
    {
        aside(|| confinement::before_thread_limit(new.rlim_cur));
    }
}

/// Makes a `prctl` call, in whichever form.
pub(super) unsafe fn control(arguments: [usize; 5], real: impl FnOnce() -> c_long) -> c_long {
    let [option, first, second, ..] = arguments.map(|argument| argument as c_ulong);
    match option as c_int {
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
            // SAFETY: these options take no pointer.
            return unsafe { change_privileges(libc::SYS_prctl, arguments, real) };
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
    if kinds & CLONE_NEWUSER != 0 {
        user::stop_tracking();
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
        let arguments = [option as c_ulong, first, second, third, fourth].map(|it| it as usize);
        Some(control(arguments, || prctl::real(option, first, second, third, fourth).into()))
    }
    fn setuid(id: uid_t) -> c_int where true => {
        change_user(|| setuid::real(id))
    }
    fn seteuid(id: uid_t) -> c_int where true => {
        change_user(|| seteuid::real(id))
    }
    fn setreuid(real: uid_t, effective: uid_t) -> c_int where true => {
        change_user(|| setreuid::real(real, effective))
    }
    fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int where true => {
        change_user(|| setresuid::real(real, effective, saved))
    }
    fn capset(header: *mut c_void, data: *const c_void) -> c_int where true => {
        before_privilege_drop();
        Some(change_privileges(libc::SYS_capset, [0; 5], || capset::real(header, data).into()))
    }
    fn setrlimit(resource: c_int, new: *const libc::rlimit) -> c_int where true => {
        before_limit(0, resource, new);
        None::<c_int>
    }
    fn prlimit(process: c_int, resource: c_int, new: *const libc::rlimit, old: *mut libc::rlimit) -> c_int where true => {
        before_limit(process, resource, new);
        None::<c_int>
    }
    fn setrlimit64(resource: c_int, new: *const libc::rlimit) -> c_int where true => {
        before_limit(0, resource, new);
        None::<c_int>
    }
    fn prlimit64(process: c_int, resource: c_int, new: *const libc::rlimit, old: *mut libc::rlimit) -> c_int where true => {
        before_limit(process, resource, new);
        None::<c_int>
    }
    fn unshare(kinds: c_int) -> c_int where true => {
        Some(enter(kinds, || unshare::real(kinds)))
    }
    fn setns(fd: c_int, kinds: c_int) -> c_int where true => {
        Some(enter(kinds_of(fd, kinds), || setns::real(fd, kinds)))
    }
}
