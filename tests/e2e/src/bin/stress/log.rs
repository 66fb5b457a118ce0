//! One number to which every worker and every signal handler writes, while workers `dup2` new
//! connections onto it. The peer counts what arrives on all of them.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, Signal};
use warmwire_e2e::identity::LOG_BYTE;

use crate::calls;

/// The first restarts the calls that it interrupts, and the second does not.
pub const SIGNALS: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

static NUMBER: AtomicI32 = AtomicI32::new(-1);
static WRITTEN: AtomicUsize = AtomicUsize::new(0);
/// The `errno` of a failed write, which a handler cannot report itself.
static FAILURE: AtomicI32 = AtomicI32::new(0);

/// Takes a number and installs the handlers. Nothing may be written before [`replace`].
pub fn open() {
    NUMBER.store(calls::memory_file().expect("a file").into_raw_fd(), SeqCst);
    for (signal, flags) in SIGNALS
        .into_iter()
        .zip([SaFlags::SA_RESTART, SaFlags::empty()])
    {
        calls::handle(signal, flags, on_signal).expect("sigaction");
    }
}

pub fn replace(connection: &impl AsRawFd, closes_on_exec: bool) -> std::io::Result<()> {
    calls::copy_onto(connection, NUMBER.load(SeqCst), closes_on_exec)
}

/// One byte at a time, since the kernel may interleave longer writes.
pub fn write() {
    match calls::uninterrupted(|| calls::write(NUMBER.load(SeqCst), &[LOG_BYTE])) {
        Ok(len) => _ = WRITTEN.fetch_add(len, SeqCst),
        Err(error) => FAILURE.store(error.raw_os_error().unwrap_or(-1), SeqCst),
    }
}

extern "C" fn on_signal(_: c_int) {
    let errno = Errno::last_raw();
    write();
    Errno::set_raw(errno);
}

pub fn assert_no_write_failed() {
    let (errno, number) = (FAILURE.load(SeqCst), NUMBER.load(SeqCst));
    assert!(
        errno == 0,
        "a write to the log, number {number}, gave {}",
        Errno::from_raw(errno)
    );
}

/// Returns how many bytes were written.
pub fn close() -> usize {
    assert_no_write_failed();
    nix::unistd::close(NUMBER.load(SeqCst)).expect("closing the log");
    WRITTEN.load(SeqCst)
}
