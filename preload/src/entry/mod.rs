//! The exported libc functions and the constructor. Each decodes its arguments, calls one function and sets `errno`.
//!
//! All share one safety contract: the caller keeps the C function's own.

/// Defines hooks. Each has a module of its own name, whose `real` is the next definition.
///
/// The condition is all that a call on a descriptor that is not ours pays for. The body gives
/// `Some` result, or `None` for the real call.
macro_rules! hooks {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty where $condition:expr => $body:block)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments, unused_imports)]
        pub(super) mod $name {
            use super::*;

            $crate::entry::real::declare!(NEXT, $name);

            #[inline(always)]
            pub unsafe fn real($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                #[cold]
                #[inline(never)]
                unsafe extern "C-unwind" fn resolve_and_call($($argument: $type),*) -> $result {
                    // SAFETY: the symbol has the hook's own signature.
                    unsafe { std::mem::transmute::<usize, Function>(NEXT.resolve())($($argument),*) }
                }
                // SAFETY: as above.
                unsafe {
                    match NEXT.known() {
                        0 => resolve_and_call($($argument),*),
                        address => std::mem::transmute::<usize, Function>(address)($($argument),*),
                    }
                }
            }
        }

        #[unsafe(no_mangle)]
        #[allow(non_snake_case, unused_unsafe, clippy::too_many_arguments)]
        pub(super) unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            #[inline(never)]
            unsafe extern "C-unwind" fn ours($($argument: $type),*) -> $result {
                // SAFETY: the caller keeps the C function's contract.
                unsafe {
                    let result: Option<_> = $body;
                    match result {
                        Some(result) => result as $result,
                        None => $name::real($($argument),*),
                    }
                }
            }
            // SAFETY: as above.
            unsafe { if $condition { ours($($argument),*) } else { $name::real($($argument),*) } }
        }
    )*};
}

/// Defines hooks that run `$prelude` on the first argument and then jump to the real function.
/// They keep every argument register and the stack, so they suit variadic functions.
macro_rules! preludes {
    ($($($name:ident),+ => $prelude:expr;)*) => {$($(
        const _: () = {
            $crate::entry::real::declare!(NEXT, $name);

            extern "C" fn prelude(first: usize) -> usize {
                let prelude: fn(usize) = $prelude;
                prelude(first);
                NEXT.resolve()
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            #[allow(non_snake_case)]
            unsafe extern "C" fn $name() {
                $crate::sys::arch::with_prelude!(prelude)
            }
        };
    )+)*};
}

mod alias;
mod api;
mod closing;
mod datagram;
mod descriptor;
mod exec;
mod fork;
mod io;
mod io_uring;
mod kernel_tcp;
mod memory;
mod message;
mod opening;
mod process;
mod real;
mod signal;
mod socket;
mod startup;
mod syscall;
mod wait;

use rustix::io::Errno;

use crate::descriptors::ENTRIES;

#[inline(always)]
fn is_claimed(fd: i32) -> bool {
    ENTRIES.is_claimed(fd)
}

/// The calling thread's `errno`.
fn errno() -> &'static std::cell::Cell<i32> {
    // SAFETY: `errno` lives as long as its thread, which a `Cell` cannot leave, and has its layout.
    unsafe { &*libc::__errno_location().cast() }
}

/// Sets `errno`, and gives libc's result for a failure.
fn fail(error: i32) -> Option<isize> {
    errno().set(error);
    Some(-1)
}

/// Turns the result of a real call into ours.
fn checked(result: i32) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(errno().get()))
}
