//! liburing's functions, which enter the kernel without libc.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::mapped::{self, Parameters};
use super::queue::Queue;
use super::{before_enter, before_register, before_registering, before_setup, is_watching};
use crate::descriptors::ENTRIES;
use crate::entry::{errno, memory};
use crate::sys::call::aside;
use crate::sys::objects;

/// The start of liburing 2's `struct io_uring`.
#[repr(C)]
struct Ring {
    head: usize,
    tail: usize,
    _mask: usize,
    entries: *const u32,
    _flags_and_dropped: [usize; 2],
    array: usize,
    requests: usize,
    /// The requests from here to `prepared` have yet to be published.
    published: u32,
    prepared: u32,
    _rest_of_both_queues: [usize; 15],
    flags: u32,
    fd: c_int,
}

impl Ring {
    /// Field by field, since another thread may be changing the completion queue's.
    unsafe fn queue(ring: *const Ring) -> Queue {
        // SAFETY: see the hooks.
        unsafe {
            Queue {
                head: (*ring).head,
                tail: (*ring).tail,
                array: (*ring).array,
                requests: (*ring).requests,
                entries: *(*ring).entries,
                flags: (*ring).flags,
            }
        }
    }
}

unsafe fn before_submit(ring: usize) {
    if ENTRIES.is_used() && is_watching() {
        // SAFETY: see the hooks.
        unsafe {
            let ring = ring as *const Ring;
            let queue = Ring::queue(ring);
            let prepared = queue.between((*ring).published, (*ring).prepared);
            super::review(&queue, queue.published().chain(prepared));
        }
    }
}

/// Makes a call that maps `ring`, for a program that may go on to `io_uring_enter` it.
unsafe fn map(ring: usize, flags: u32, real: impl FnOnce() -> c_int) -> c_int {
    before_setup(flags, true);
    let (result, ring) = (real(), ring as *const Ring);
    if result >= 0 && is_watching() {
        // SAFETY: liburing has filled it in.
        aside(|| unsafe { mapped::note_mapped((*ring).fd, Ring::queue(ring)) });
    }
    result
}

unsafe fn flags_of(parameters: usize) -> u32 {
    // SAFETY: see the hooks.
    unsafe { memory::read(parameters as *const Parameters) }.map_or(0, |it| it.flags)
}

/// The function that the caller would have reached without us, if there is one yet.
#[cold]
fn resolve(name: &CStr, hook: usize) -> Option<usize> {
    // SAFETY: the names are C strings, and only objects that are loaded already are opened. A
    // failure must not show in the program's `dlerror`.
    let within = |handle| unsafe {
        let found = libc::dlsym(handle, name.as_ptr()) as usize;
        libc::dlerror();
        Some(found).filter(|&found| found != 0 && found != hook)
    };
    // SAFETY: as above.
    let open = |path| unsafe { libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let saved = errno().get();
    let paths = aside(objects::library_paths).unwrap_or_default();
    // A plug-in's liburing is not among the definitions that follow ours.
    let found = within(libc::RTLD_NEXT).or_else(|| {
        let mut handles = paths.iter().map(|path| open(path.as_ptr()));
        handles.find_map(|handle| {
            let found = (!handle.is_null()).then(|| within(handle))?;
            // SAFETY: it was opened just now.
            unsafe { libc::dlclose(handle) };
            found
        })
    });
    aside(|| drop(paths));
    // SAFETY: as above; `dladdr` fills in the structure. The handle is never closed, so that the
    // address stays good after the plug-in is unloaded.
    unsafe {
        let mut object = std::mem::zeroed();
        if found.is_some_and(|found| libc::dladdr(found as _, &raw mut object) != 0) {
            open(object.dli_fname);
        }
        libc::dlerror();
    }
    errno().set(saved);
    found
}

/// Defines hooks for functions that take up to six words and give an `int`. The body gets the
/// words and the real call. Without a liburing that has the function, it gives `-ENOSYS`.
macro_rules! liburing_hooks {
    ($($($name:ident),+ => |$words:pat_param, $real:ident| $body:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
            type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> c_int;
            static NEXT: AtomicUsize = AtomicUsize::new(0);
            const NAME: &CStr = match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            };
            if NEXT.load(Relaxed) == 0 {
                match resolve(NAME, $name as Function as usize) {
                    Some(found) => NEXT.store(found, Relaxed),
                    None => return -libc::ENOSYS,
                }
            }
            // SAFETY: the caller keeps the C function's contract, and spare arguments do no harm.
            unsafe {
                let $real = || std::mem::transmute::<usize, Function>(NEXT.load(Relaxed))(a, b, c, d, e, f);
                let $words = [a, b, c, d, e, f];
                $body
            }
        }
    )+)*};
}

// The waiting functions submit only on kernels before 5.11.
liburing_hooks! {
    io_uring_setup => |[_, parameters, ..], real| super::setup(parameters, true, real);
    io_uring_queue_init => |[_, ring, flags, ..], real| map(ring, flags as u32, real);
    io_uring_queue_init_params, io_uring_queue_init_mem
        => |[_, ring, parameters, ..], real| map(ring, flags_of(parameters), real);
    io_uring_queue_mmap => |[fd, parameters, ring, ..], real| {
        before_setup(flags_of(parameters), true);
        let result = real();
        // It leaves the flags and the descriptor to its caller.
        if result >= 0 && is_watching() {
            let flags = flags_of(parameters);
            let queue = Queue { flags, ..Ring::queue(ring as *const Ring) };
            aside(|| mapped::note_mapped(fd as c_int, queue));
        }
        result
    };
    io_uring_resize_rings => |[ring, ..], real| map(ring, 0, real);
    io_uring_submit, io_uring_submit_and_get_events, io_uring_submit_and_wait,
    io_uring_submit_and_wait_min_timeout, io_uring_submit_and_wait_reg,
    io_uring_submit_and_wait_timeout => |[ring, ..], real| {
        before_submit(ring);
        real()
    };
    __io_uring_get_cqe => |[ring, _, to_submit, ..], real| {
        if to_submit as u32 != 0 {
            before_submit(ring);
        }
        real()
    };
    io_uring_enter, io_uring_enter2 => |[fd, to_submit, _, flags, ..], real| {
        before_enter(fd as c_int, to_submit as u32, flags as u32);
        real()
    };
    io_uring_register => |[fd, operation, argument, count, ..], real| {
        before_register(fd as c_int, operation as u32, argument, count as u32);
        real()
    };
    io_uring_register_files => |[_, files, count, ..], real| {
        before_registering(files, count as u32);
        real()
    };
    io_uring_register_files_tags => |[_, files, _, count, ..], real| {
        before_registering(files, count as u32);
        real()
    };
    io_uring_register_files_update => |[_, _, files, count, ..], real| {
        before_registering(files, count as u32);
        real()
    };
    io_uring_register_files_update_tag => |[_, _, files, _, count, _], real| {
        before_registering(files, count as u32);
        real()
    };
}
