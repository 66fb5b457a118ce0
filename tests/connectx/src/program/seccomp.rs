//! Catching the two system calls through which libibverbs reaches the kernel's RDMA code.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use anyhow::Context;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};
use rustix::io::{Errno, Result};

use super::Caller;

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// Receives the caught calls. Each caller sleeps until its call is answered.
pub struct Listener(OwnedFd);

#[derive(Clone, Copy)]
pub struct Notification {
    id: u64,
    pub caller: Caller,
    pub call: Call,
}

#[derive(Clone, Copy)]
pub enum Call {
    /// `socket(AF_NETLINK, _, NETLINK_RDMA)`, with which every listing of the devices starts.
    RdmaNetlink,
    /// `ioctl(fd, RDMA_VERBS_IOCTL, header)`.
    Verbs { fd: RawFd, header: u64 },
}

impl Listener {
    /// Filters this thread, and every process that it starts from now on.
    pub fn install() -> anyhow::Result<Self> {
        let filter = filter();
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_ptr().cast_mut(),
        };
        let install = |flags: libc::c_ulong| {
            let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            // SAFETY: the kernel only reads the program.
            check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) } as i32)
        };
        // The flag, new in Linux 5.19, keeps a signal from restarting a command that has been run.
        let fd = match install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(Errno::INVAL) => install(0),
            outcome => outcome,
        }
        .context("cannot install a seccomp listener (a process can have only one above it)")?;
        // SAFETY: the call has just made it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Call it when the listener is readable. `None` if the caller was interrupted meanwhile.
    pub fn receive(&self) -> Option<Notification> {
        // SAFETY: it holds only integers.
        let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the argument suits the request.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) }.ok()?;
        let [fd, _, header, ..] = notice.data.args;
        let fd = fd as RawFd;
        Some(Notification {
            id: notice.id,
            caller: Caller(notice.pid),
            call: match notice.data.nr.into() {
                libc::SYS_ioctl => Call::Verbs { fd, header },
                _ => Call::RdmaNetlink,
            },
        })
    }

    pub fn answer(&self, notification: Notification, outcome: Result<()>) {
        let mut answer = libc::seccomp_notif_resp {
            id: notification.id,
            val: 0,
            error: outcome.map_or_else(|errno| -errno.raw_os_error(), |()| 0),
            flags: 0,
        };
        // SAFETY: the argument suits the request. It fails only if the caller is gone.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }

    /// Gives the caller a close-on-exec copy of `file`: in place of `number`, or else at the
    /// lowest free one.
    pub fn give(&self, to: Notification, file: impl AsFd, number: Option<RawFd>) -> Result<RawFd> {
        let mut request = libc::seccomp_notif_addfd {
            id: to.id,
            flags: number.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD as u32),
            srcfd: file.as_fd().as_raw_fd() as u32,
            newfd: number.unwrap_or(0) as u32,
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        // SAFETY: the argument suits the request.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }

    /// # Safety
    /// `argument` must be of the type that `request` takes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32> {
        // SAFETY: the caller's promise.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument as *mut T) })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn check(result: i32) -> Result<i32> {
    match result {
        0.. => Ok(result),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jf: usize| sock_filter {
        code: code as u16,
        jt: 0,
        jf: jf as u8,
        k,
    };
    let number = offset_of!(seccomp_data, nr);
    // The low half, on a little-endian machine.
    let argument = |index: usize| offset_of!(seccomp_data, args) + 8 * index;
    let calls = [
        &[
            (number, libc::SYS_ioctl as u32),
            (argument(1), RDMA_VERBS_IOCTL),
        ][..],
        &[
            (number, libc::SYS_socket as u32),
            (argument(0), libc::AF_NETLINK as u32),
            (argument(2), libc::NETLINK_RDMA as u32),
        ],
    ];
    let mut program = Vec::new();
    for conditions in calls {
        for (index, &(offset, value)) in conditions.iter().enumerate() {
            let to_next_call = 2 * (conditions.len() - index) - 1;
            program.push(step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0));
            program.push(step(BPF_JMP | BPF_JEQ, value, to_next_call));
        }
        program.push(step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0));
    }
    program.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    program
}
