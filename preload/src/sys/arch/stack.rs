//! Calls a function on another stack.

use std::arch::naked_asm;
use std::mem::{ManuallyDrop, MaybeUninit};

/// A function that [`call_on_stack`] can call.
pub type Callee<A, T> = unsafe extern "C-unwind" fn(&mut A) -> T;

/// Calls `function` on `argument`, with the stack pointer at `top`. The call frame
/// information lets debuggers and unwinders cross from one stack to the other.
///
/// # Safety
/// `top` must be the 16-byte aligned end of enough memory that nothing else uses. `T` must be
/// returned in a register.
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn call_on_stack<A, T>(
    argument: &mut A,
    function: Callee<A, T>,
    top: usize,
) -> T {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// Runs `body` on the stack that ends at `top`.
///
/// # Safety
/// As for [`call_on_stack`].
#[inline(always)]
pub unsafe fn on_stack<T, F: FnOnce() -> T>(top: usize, body: F) -> T {
    unsafe extern "C-unwind" fn run<T, F: FnOnce() -> T>(
        (body, result): &mut (ManuallyDrop<F>, MaybeUninit<T>),
    ) {
        // SAFETY: the closure is taken only here.
        result.write(unsafe { ManuallyDrop::take(body) }());
    }
    let mut frame = (ManuallyDrop::new(body), MaybeUninit::<T>::uninit());
    // SAFETY: the caller vouches for the stack, and `run` writes the result before it returns.
    unsafe {
        call_on_stack(&mut frame, run::<T, F>, top);
        frame.1.assume_init()
    }
}
