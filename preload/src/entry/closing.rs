//! The functions that close descriptors. To the program, the library's own do not exist.

use std::ffi::{c_char, c_int, c_uint, c_void};

use warmwire_ring::descriptor::{self as own, is_kept};

use super::fail;
use super::opening::number_of;
use crate::calls::descriptors;
use crate::descriptors::ENTRIES;
use crate::engine;
use crate::sys::call::{aside, cancellable};
use crate::sys::{cancel, kernel, thread};

type Pointer = *mut c_void;

/// Closes `first..=last` around our own descriptors.
fn close_between(
    first: c_uint,
    last: c_uint,
    real: impl Fn(c_uint, c_uint) -> rustix::io::Result<usize>,
) -> Option<isize> {
    let around = || {
        let mut next = first;
        while let Some(fd) = own::next_kept(next).filter(|&fd| fd <= last) {
            if fd > next {
                real(next, fd - 1)?;
            }
            next = fd + 1;
        }
        if next <= last {
            real(next, last)
        } else {
            Ok(0)
        }
    };
    let outcome = match engine::is_active() {
        true => aside(|| {
            descriptors::close_all(first..=last);
            around()
        })?,
        false => around(),
    };
    outcome.map_or_else(|error| fail(error.raw_os_error()), |_| Some(0))
}

/// For a function of libc that closes `fd` without calling `close`.
fn before_inner_close<T>(fd: c_int) -> Option<T> {
    if ENTRIES.is_known(fd) {
        aside(|| descriptors::before_close_by_libc(fd));
    }
    None
}

hooks! {
    fn close(fd: c_int) -> c_int where ENTRIES.is_known(fd) || is_kept(fd) || thread::is_inside() => {
        if thread::is_inside() {
            // libc's is a cancellation point.
            own::unprotect(fd);
            kernel::close(fd).map_or_else(|error| fail(error.raw_os_error()), |_| Some(0))
        } else if is_kept(fd) {
            fail(libc::EBADF)
        } else {
            cancellable(|| cancel::shielded(|| descriptors::close(fd)))
        }
    }
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int where first <= last && flags & !(libc::CLOSE_RANGE_UNSHARE as c_int) == 0 => {
        close_between(first, last, |first, last| kernel::close_range(first, last, flags))
    }
    fn closefrom(first: c_int) -> c_int where true => {
        close_between(first.max(0) as c_uint, c_uint::MAX, |first, last| {
            if last == c_uint::MAX {
                closefrom::real(first as c_int);
            } else if kernel::close_range(first, last, 0).is_err() {
                (first..=last).for_each(|fd| _ = kernel::close(fd as c_int));
            }
            Ok(0)
        })
    }
    fn fclose(stream: Pointer) -> c_int where ENTRIES.is_used() => {
        before_inner_close::<c_int>(number_of(stream))
    }
    fn pclose(stream: Pointer) -> c_int where ENTRIES.is_used() => {
        before_inner_close::<c_int>(number_of(stream))
    }
    fn freopen(path: *const c_char, mode: *const c_char, stream: Pointer) -> Pointer where ENTRIES.is_used() => {
        before_inner_close::<Pointer>(number_of(stream))
    }
    fn freopen64(path: *const c_char, mode: *const c_char, stream: Pointer) -> Pointer where ENTRIES.is_used() => {
        before_inner_close::<Pointer>(number_of(stream))
    }
    fn closedir(directory: Pointer) -> c_int where ENTRIES.is_used() && !directory.is_null() => {
        before_inner_close::<c_int>(libc::dirfd(directory.cast()))
    }
}
