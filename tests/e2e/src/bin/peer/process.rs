//! Children and privileges.

use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{self, ForkResult};
use rustix::process::{Resource, getrlimit, setrlimit};
use warmwire_e2e::NOBODY;

pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).expect("the hard limit is allowed");
}

pub fn fork() -> io::Result<ForkResult> {
    // SAFETY: no step that returns leaves a thread of ours running.
    Ok(unsafe { unistd::fork() }?)
}

/// Starts another peer, with `listener` as its standard input. The backend `kernel` means no library.
pub fn spawn<'a>(
    backend: &str,
    listener: &TcpListener,
    steps: impl Iterator<Item = &'a str>,
) -> io::Result<()> {
    let mut peer = Command::new(std::env::current_exe()?);
    match backend {
        "kernel" => peer.env_remove("LD_PRELOAD"),
        _ => peer.env("WARMWIRE_BACKEND", backend),
    };
    peer.args(steps);
    peer.stdin(OwnedFd::from(listener.try_clone()?));
    peer.spawn().map(drop)
}

/// Waits until no child is left. Returns their exit statuses, as a shell gives them.
pub fn wait_for_children() -> io::Result<Vec<i32>> {
    let mut statuses = Vec::new();
    loop {
        match wait() {
            Ok(WaitStatus::Exited(_, status)) => statuses.push(status),
            Ok(WaitStatus::Signaled(_, signal, _)) => statuses.push(128 + signal as i32),
            Ok(_) => {}
            Err(Errno::ECHILD) => return Ok(statuses),
            Err(error) => return Err(error.into()),
        }
    }
}

pub fn drop_root() -> io::Result<()> {
    unistd::setgid(NOBODY.into())?;
    Ok(unistd::setuid(NOBODY.into())?)
}

/// Sets `RLIMIT_NPROC` to 0 for good, by the named call.
pub fn forbid_threads(call: &str) -> io::Result<()> {
    let (resource, old) = (libc::RLIMIT_NPROC, std::ptr::null_mut());
    let none = &libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: each call reads one `rlimit`.
    Errno::result(unsafe {
        match call {
            "setrlimit" => libc::setrlimit(resource, none).into(),
            "prlimit" => libc::prlimit(0, resource, none, old).into(),
            "syscall" => libc::syscall(libc::SYS_prlimit64, 0, resource, none, old),
            _ => return Err(io::Error::other("no such call")),
        }
    })?;
    Ok(())
}

/// Drops root with the calls that act on one thread only, and keeps `CAP_NET_BIND_SERVICE`.
pub fn confine_thread() -> io::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    let kept = rustix::thread::CapabilitySet::NET_BIND_SERVICE.bits() as u32;
    let (header, sets) = (
        [CAPABILITY_VERSION_3, unistd::gettid().as_raw() as u32],
        [kept, kept, 0, 0, 0, 0],
    );
    let (yes, no, cap_sys_admin) = (1_u64, 0_u64, 21_u64);
    // SAFETY: each pointer is to as much as its call reads.
    unsafe {
        Errno::result(libc::prctl(
            libc::PR_CAPBSET_DROP,
            cap_sys_admin,
            no,
            no,
            no,
        ))?;
        Errno::result(libc::prctl(libc::PR_SET_KEEPCAPS, yes, no, no, no))?;
        Errno::result(libc::syscall(libc::SYS_setgroups, 1, &NOBODY))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, NOBODY, NOBODY, NOBODY))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, NOBODY, NOBODY, NOBODY))?;
        Errno::result(libc::syscall(libc::SYS_capset, &header, &sets))?;
        Errno::result(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, yes, no, no, no))?;
    }
    Ok(())
}
