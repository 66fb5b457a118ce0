//! The functions that make descriptors which are not ours.
//!
//! If the kernel gives out a number that we have an entry for, its socket was closed by a system call
//! that did not pass libc. The entry must go, or writes to the new file would reach the old peer.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::errno;
use crate::calls::descriptors;
use crate::descriptors::ENTRIES;
use crate::sys::call::aside;

type Path = *const c_char;
type Pointer = *mut c_void;

/// Takes note of a call's result, and gives it back.
#[inline(always)]
pub(super) fn made(fd: c_int) -> c_int {
    if ENTRIES.is_known(fd) {
        aside(|| descriptors::note_new(fd));
    }
    fd
}

/// The descriptor of a stdio stream, or -1. It leaves `errno` alone.
pub(super) unsafe fn number_of(stream: Pointer) -> c_int {
    let saved = errno().get();
    // SAFETY: see the hooks.
    let fd = (!stream.is_null()).then(|| unsafe { libc::fileno(stream.cast()) });
    errno().set(saved);
    fd.unwrap_or(-1)
}

pub(super) unsafe fn made_stream(stream: Pointer) -> Pointer {
    if ENTRIES.is_used() {
        // SAFETY: see the hooks.
        made(unsafe { number_of(stream) });
    }
    stream
}

unsafe fn made_pair(result: c_int, pair: *mut [c_int; 2]) -> c_int {
    if result == 0 {
        // SAFETY: the kernel has just written it.
        let _ = unsafe { pair.read_unaligned() }.map(made);
    }
    result
}

/// Hooks functions that return a new descriptor.
macro_rules! makers {
    ($($($name:ident),+: $arguments:tt;)*) => {$($(makers!(@one $name $arguments);)+)*};
    (@one $name:ident ($($argument:ident: $type:ty),*)) => {
        hooks! {
            fn $name($($argument: $type),*) -> c_int where ENTRIES.is_used() => {
                Some(made($name::real($($argument),*)))
            }
        }
    };
}

makers! {
    open, open64: (path: Path, flags: c_int, mode: c_uint);
    openat, openat64: (directory: c_int, path: Path, flags: c_int, mode: c_uint);
    __open_2, __open64_2, creat, creat64, memfd_create, mkostemp, mkostemp64: (path: Path, flags: c_int);
    __openat_2, __openat64_2: (directory: c_int, path: Path, flags: c_int);
    mkstemp, mkstemp64: (path: Path);
    shm_open: (name: Path, flags: c_int, mode: c_uint);
    eventfd, timerfd_create: (first: c_int, flags: c_int);
    signalfd: (fd: c_int, mask: Pointer, flags: c_int);
    inotify_init: ();
    inotify_init1: (flags: c_int);
}

hooks! {
    fn pipe(pair: *mut [c_int; 2]) -> c_int where ENTRIES.is_used() => {
        Some(made_pair(pipe::real(pair), pair))
    }
    fn pipe2(pair: *mut [c_int; 2], flags: c_int) -> c_int where ENTRIES.is_used() => {
        Some(made_pair(pipe2::real(pair, flags), pair))
    }
    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int where ENTRIES.is_used() => {
        Some(made_pair(socketpair::real(domain, kind, protocol, pair), pair))
    }
    fn fopen(path: Path, mode: Path) -> Pointer where ENTRIES.is_used() => {
        Some(made_stream(fopen::real(path, mode)))
    }
    fn fopen64(path: Path, mode: Path) -> Pointer where ENTRIES.is_used() => {
        Some(made_stream(fopen64::real(path, mode)))
    }
}
