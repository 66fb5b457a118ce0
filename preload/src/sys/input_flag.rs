//! A word of memory that says whether some descriptors have become readable.
//!
//! It is an io_uring that polls them. The kernel marks its work as pending within the very call that
//! makes one readable, and with `IORING_SETUP_DEFER_TASKRUN` it disturbs no thread for that.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::*};

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::arch::syscall;

const ENTRIES: usize = 4;
/// `IORING_SETUP_TASKRUN_FLAG`, `SINGLE_ISSUER` and `DEFER_TASKRUN`.
const SETUP: u32 = 1 << 9 | 1 << 12 | 1 << 13;
/// `IORING_ENTER_GETEVENTS` and `REGISTERED_RING`.
const ENTER: usize = 1 | 1 << 4;
const REGISTER_RING_FDS: usize = 20;
const REQUESTS_AT: u64 = 0x1000_0000;
const POLL_ADD: u8 = 6;
const ASYNC_CANCEL: u8 = 14;
/// `IORING_ASYNC_CANCEL_ALL` and `ANY`.
const EVERYTHING: u32 = 1 | 1 << 2;
const PAGE: usize = 4096;

/// `struct io_uring_params`. The fields after `flags` are offsets in the rings' page.
#[repr(C)]
#[derive(Default)]
struct Parameters {
    _entries: [u32; 2],
    flags: u32,
    _unused: [u32; 8],
    request_tail: u32,
    _request_sizes: [u32; 2],
    pending: u32,
    _dropped: u32,
    request_indices: u32,
    _reserved: [u32; 3],
    result_head: u32,
    result_tail: u32,
    _rest: [u32; 8],
}

/// `struct io_uring_sqe`.
#[repr(C)]
#[derive(Default)]
struct Request {
    operation: u8,
    _flags: [u8; 3],
    fd: i32,
    _unused: [u32; 5],
    argument: u32,
    _rest: [u64; 4],
}

const _: () = assert!(size_of::<Parameters>() == 120 && size_of::<Request>() == 64);

/// Any thread may read it. Only the thread that made it can [`watch`](Self::watch), and it must be
/// dropped before that one ends. It holds no descriptor, and a forked child must not touch it.
pub struct InputFlag {
    rings: Page,
    requests: Page,
    layout: Parameters,
    /// Its index among its maker's registered rings.
    index: u32,
}

impl InputFlag {
    /// Fails before Linux 6.1, and wherever io_uring is, or may be, forbidden.
    pub fn new() -> Result<Self> {
        // SAFETY: takes no pointer.
        let filter = unsafe { syscall(libc::SYS_prctl, [libc::PR_GET_SECCOMP as usize]) };
        if !matches!(filter, Ok(0) | Err(Errno::INVAL)) {
            return Err(Errno::PERM);
        }
        let mut layout = Parameters {
            flags: SETUP,
            ..Parameters::default()
        };
        let arguments = [ENTRIES, (&raw mut layout).expose_provenance()];
        // SAFETY: the structure is the kernel's, and the result a new descriptor.
        let ring =
            unsafe { OwnedFd::from_raw_fd(syscall(libc::SYS_io_uring_setup, arguments)? as i32) };
        if layout.request_indices as usize + 4 * ENTRIES > PAGE {
            return Err(Errno::NOSYS);
        }
        let (rings, requests) = (Page::of(&ring, 0)?, Page::of(&ring, REQUESTS_AT)?);
        // `struct io_uring_rsrc_update`: any index, and the descriptor.
        let mut update = [u64::from(u32::MAX), ring.as_raw_fd() as u64];
        let (fd, address) = (update[1] as usize, (&raw mut update).expose_provenance());
        // SAFETY: the kernel reads and writes that one structure.
        unsafe {
            syscall(
                libc::SYS_io_uring_register,
                [fd, REGISTER_RING_FDS, address, 1],
            )
        }?;
        Ok(Self {
            rings,
            requests,
            layout,
            index: update[0] as u32,
        })
    }

    /// False only if no watched descriptor has been readable since [`watch`](Self::watch).
    #[inline]
    pub fn is_raised(&self) -> bool {
        let read = |at| self.rings.word(at).load(Acquire);
        read(self.layout.pending) != 0
            || read(self.layout.result_head) != read(self.layout.result_tail)
    }

    /// Starts afresh with these descriptors, which stay open until the next call or the drop.
    pub fn watch<'a>(&mut self, mut fds: impl Iterator<Item = BorrowedFd<'a>>) -> Result<()> {
        self.submit(ASYNC_CANCEL, -1, EVERYTHING)?;
        let done = self.rings.word(self.layout.result_tail).load(Acquire);
        self.rings
            .word(self.layout.result_head)
            .store(done, Release);
        fds.try_for_each(|fd| self.submit(POLL_ADD, fd.as_raw_fd(), libc::POLLIN as u32))
    }

    fn submit(&mut self, operation: u8, fd: i32, argument: u32) -> Result<()> {
        let request = Request {
            operation,
            fd,
            argument,
            ..Request::default()
        };
        // SAFETY: the kernel reads it only during the call below. The array of indices stays zero, so
        // every entry of the queue names this first request.
        unsafe { self.requests.0.cast::<Request>().write(request) };
        self.rings
            .word(self.layout.request_tail)
            .fetch_add(1, Release);
        // SAFETY: neither the call nor the request has a pointer.
        match unsafe { syscall(libc::SYS_io_uring_enter, [self.index as usize, 1, 0, ENTER]) }? {
            1 => Ok(()),
            _ => Err(Errno::AGAIN),
        }
    }
}

/// One that is shared with the kernel.
struct Page(*mut libc::c_void);

// SAFETY: a mapping belongs to the whole process.
unsafe impl Send for Page {}

impl Page {
    fn of(ring: &OwnedFd, offset: u64) -> Result<Self> {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::SHARED | MapFlags::POPULATE,
        );
        // SAFETY: the kernel chooses the address, and the advice changes nothing in this process.
        unsafe {
            let page = Self(mm::mmap(
                ptr::null_mut(),
                PAGE,
                access,
                flags,
                ring,
                offset,
            )?);
            mm::madvise(page.0, PAGE, Advice::LinuxDontFork)?;
            Ok(page)
        }
    }

    #[inline]
    fn word(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: the whole page is mapped, and both sides access its words atomically.
        let words = unsafe { &*self.0.cast::<[AtomicU32; PAGE / 4]>() };
        &words[offset as usize / 4]
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: no borrow outlives `self`.
        let _ = unsafe { mm::munmap(self.0, PAGE) };
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn it_is_raised_by_the_time_that_a_write_returns() {
        let mut flag = match InputFlag::new() {
            Err(error @ (Errno::PERM | Errno::NOSYS)) => return eprintln!("no io_uring: {error}"),
            outcome => outcome.unwrap(),
        };
        let pairs = [(); 3].map(|()| UnixStream::pair().unwrap());
        let readers = || pairs.iter().map(|pair| pair.0.as_fd());
        for (reader, writer) in pairs.iter().cycle().take(100) {
            let (mut reader, mut writer) = (reader, writer);
            flag.watch(readers()).unwrap();
            assert!(!flag.is_raised());
            std::thread::scope(|scope| _ = scope.spawn(|| writer.write_all(b"x").unwrap()));
            assert!(flag.is_raised());
            flag.watch(readers()).unwrap();
            assert!(flag.is_raised(), "the byte is still there");
            reader.read_exact(&mut [0]).unwrap();
        }
    }
}
