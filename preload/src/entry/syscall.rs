//! `syscall()`, which leads to the same hooks.

#![allow(non_upper_case_globals, reason = "libc names them so")]

use std::ffi::{c_int, c_long};

use libc::*;

use super::process::{before_exit, before_leaving, before_thread_exit};
use super::{
    closing, descriptor, exec, fail, fork, io, is_claimed, memory, message, opening, process,
};
use super::{io_uring, socket, wait};
use crate::descriptors::{ENTRIES, Reason};
use crate::engine::Process;
use crate::sys::signals::{self, KernelAction};
use crate::sys::{self, kernel, thread};

/// libuv passes `epoll_ctl` through io_uring if it can, and does without if the kernel has none.
fn is_libuv_loaded() -> bool {
    // SAFETY: the name is a C string. A failure must not show in the program's `dlerror`.
    unsafe { !dlsym(RTLD_DEFAULT, c"uv_version".as_ptr()).is_null() || dlerror().is_null() }
}

fn may_offload() -> bool {
    crate::engine::is_active() && Process::current().is_none_or(|it| !it.is_forbidden())
}

/// `None` for the real call.
unsafe fn dispatch(
    number: c_long,
    [a, b, c, d, e, f]: [usize; 6],
    real: impl FnOnce() -> c_long,
) -> Option<c_long> {
    macro_rules! to {
        ($hook:path: $($argument:expr),*) => {
            $hook($($argument as _),*) as c_long
        };
    }
    // SAFETY: each hook takes the system call's own arguments, and answers as `syscall()` does.
    Some(unsafe {
        match number {
            SYS_execve | SYS_execveat => exec::replacing(real)?,
            SYS_read => to!(io::read: a, b, c),
            SYS_write => to!(io::write: a, b, c),
            SYS_readv => to!(io::readv: a, b, c),
            SYS_writev => to!(io::writev: a, b, c),
            SYS_preadv2 if is_claimed(a as c_int) => to!(io::preadv2: a, b, c, d, f),
            SYS_pwritev2 if is_claimed(a as c_int) => to!(io::pwritev2: a, b, c, d, f),
            SYS_recvfrom => to!(io::recvfrom: a, b, c, d, e, f),
            SYS_sendto => to!(io::sendto: a, b, c, d, e, f),
            SYS_sendfile => to!(io::sendfile: a, b, c, d),
            SYS_splice => to!(io::splice: a, b, c, d, e, f),
            SYS_recvmsg => to!(message::recvmsg: a, b, c),
            SYS_sendmsg => to!(message::sendmsg: a, b, c),
            SYS_recvmmsg => to!(message::recvmmsg: a, b, c, d, e),
            SYS_sendmmsg => to!(message::sendmmsg: a, b, c, d),
            SYS_socket => to!(socket::socket: a, b, c),
            SYS_bind => to!(socket::bind: a, b, c),
            SYS_connect => to!(socket::connect: a, b, c),
            SYS_listen => to!(socket::listen: a, b),
            SYS_accept => to!(socket::accept: a, b, c),
            SYS_accept4 => to!(socket::accept4: a, b, c, d),
            SYS_shutdown => to!(socket::shutdown: a, b),
            SYS_getsockname => to!(socket::getsockname: a, b, c),
            SYS_getpeername => to!(socket::getpeername: a, b, c),
            SYS_getsockopt => to!(socket::getsockopt: a, b, c, d, e),
            SYS_setsockopt => to!(socket::setsockopt: a, b, c, d, e),
            SYS_close => to!(closing::close: a),
            SYS_close_range => to!(closing::close_range: a, b, c),
            SYS_dup => to!(descriptor::dup: a),
            SYS_dup2 => to!(descriptor::dup2: a, b),
            SYS_dup3 => to!(descriptor::dup3: a, b, c),
            SYS_fcntl => to!(descriptor::fcntl: a, b, c),
            SYS_ioctl => to!(descriptor::ioctl: a, b, c),
            SYS_poll => to!(wait::poll: a, b, c),
            SYS_select => to!(wait::select: a, b, c, d, e),
            SYS_epoll_create => to!(wait::epoll_create: a),
            SYS_epoll_create1 => to!(wait::epoll_create1: a),
            SYS_epoll_ctl => to!(wait::epoll_ctl: a, b, c, d),
            SYS_epoll_wait => to!(wait::epoll_wait: a, b, c, d),
            SYS_epoll_pwait if e == 0 || f == 8 => to!(wait::epoll_pwait: a, b, c, d, e),
            SYS_epoll_pwait2 if e == 0 || f == 8 => to!(wait::epoll_pwait2: a, b, c, d, e),
            // Unlike libc's functions, these two say how much time is left.
            SYS_ppoll if ENTRIES.is_used() && (d == 0 || e == 8) => {
                let (timeout, start) = (memory::timeout(c as _).ok()?, sys::now());
                let result = wait::poll_for(a as _, b as _, timeout, memory::mask(d as _).ok()?)?;
                let spent = sys::now().saturating_duration_since(start);
                timeout.map(|timeout| {
                    memory::write(c as _, kernel::timespec(timeout.saturating_sub(spent)))
                });
                result as c_long
            }
            SYS_pselect6 if ENTRIES.is_used() => {
                let [mask, _] = memory::read_optional(f as *const [usize; 2])
                    .ok()?
                    .unwrap_or_default();
                let mut left = memory::timeout(e as _).ok()?;
                let result = wait::select_for(
                    a as _,
                    [b as _, c as _, d as _],
                    &mut left,
                    memory::mask(mask as _).ok()?,
                )?;
                left.map(|left| memory::write(e as _, kernel::timespec(left)));
                result as c_long
            }
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat | SYS_eventfd2 | SYS_memfd_create
            | SYS_timerfd_create | SYS_signalfd4 | SYS_inotify_init1 | SYS_pidfd_open => {
                opening::made(real() as c_int).into()
            }
            SYS_rt_sigaction => {
                let result = real();
                if let (0, Ok(mut old)) = (result, memory::read(c as *const KernelAction)) {
                    signals::hide_wrapper(a as c_int, &mut old);
                    let _ = memory::write(c as _, old);
                }
                result
            }
            SYS_prctl => process::control([a, b, c, d, e], real),
            SYS_unshare => process::enter(a as _, real),
            SYS_setns => process::enter(process::kinds_of(a as _, b as _), real),
            SYS_capset | SYS_setuid | SYS_setreuid | SYS_setresuid => {
                process::before_privilege_drop();
                if number != SYS_capset {
                    sys::user::stop_tracking();
                }
                process::change_privileges(number, [a, b, c, d, e], real)
            }
            SYS_setgid
            | SYS_setregid
            | SYS_setresgid
            | SYS_setgroups
            | SYS_landlock_restrict_self => {
                process::change_privileges(number, [a, b, c, d, e], real)
            }
            SYS_io_uring_setup if may_offload() && is_libuv_loaded() => fail(ENOSYS)? as c_long,
            SYS_io_uring_setup => io_uring::setup(b, false, || real() as c_int).into(),
            _ => {
                prepare(number, [a, b, c, d]);
                return None;
            }
        }
    })
}

/// For the calls that we only need to get ready for.
unsafe fn prepare(number: c_long, [a, b, c, d]: [usize; 4]) {
    let forks = |flags: usize| flags & CLONE_VM as usize == 0 && ENTRIES.is_used();
    match number {
        SYS_exit_group => before_exit(),
        SYS_exit => before_thread_exit(),
        // SAFETY: these are the calls' own arguments.
        SYS_setrlimit => unsafe { process::before_limit(0, a as _, b as _) },
        // SAFETY: as above.
        SYS_prlimit64 => unsafe { process::before_limit(a as _, b as _, c as _) },
        SYS_fork if forks(0) => fork::before_bare_fork(),
        SYS_clone if forks(a) => fork::before_bare_fork(),
        // SAFETY: `struct clone_args` starts with the flags.
        SYS_clone3 if unsafe { memory::read(a as *const usize) }.is_ok_and(forks) => {
            fork::before_bare_fork()
        }
        // libseccomp probes with arguments that the kernel refuses.
        SYS_seccomp
            if (a, b) == (SECCOMP_SET_MODE_STRICT as usize, 0)
                || (a == SECCOMP_SET_MODE_FILTER as usize && c != 0) =>
        {
            before_leaving(Reason::Sandbox)
        }
        // SAFETY: these take the system calls' own arguments.
        SYS_io_uring_enter => unsafe { io_uring::before_enter(a as _, b as _, d as _) },
        // SAFETY: as above.
        SYS_io_uring_register => unsafe { io_uring::before_register(a as _, b as _, c, d as _) },
        _ => {}
    }
}

hooks! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long where number != SYS_futex && !thread::is_inside() => {
        dispatch(number, [a, b, c, d, e, f], || syscall::real(number, a, b, c, d, e, f))
    }
}
