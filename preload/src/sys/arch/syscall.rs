//! The system call instruction.

use std::arch::{asm, global_asm, naked_asm};
use std::ffi::c_long;
use std::sync::atomic::AtomicBool;

use rustix::io::{Errno, Result};

/// # Safety
/// The arguments must be what the call expects, with every pointer valid or at least unmapped.
#[inline]
pub unsafe fn syscall<const N: usize>(number: c_long, given: [usize; N]) -> Result<usize> {
    let argument = |index: usize| given.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: the x86-64 convention; the rest is the caller's promise.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    decode(result)
}

#[inline]
fn decode(result: isize) -> Result<usize> {
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

// Between the first two labels the call has not been made, or the kernel is about to restart it.
global_asm!(
    ".pushsection .text.warmwire_interruptible,\"ax\",@progbits",
    ".irp name, warmwire_interruptible, warmwire_syscall_made, warmwire_syscall_interrupted",
    ".globl \\name",
    ".hidden \\name",
    ".endr",
    "warmwire_interruptible:",
    "cmp byte ptr [rdx], 0",
    "jne warmwire_syscall_interrupted",
    "mov rax, rdi",
    "mov r11, rsi",
    "mov rdi, [r11]",
    "mov rsi, [r11 + 8]",
    "mov rdx, [r11 + 16]",
    "mov r10, [r11 + 24]",
    "mov r8, [r11 + 32]",
    "mov r9, [r11 + 40]",
    "syscall",
    "warmwire_syscall_made:",
    "ret",
    "warmwire_syscall_interrupted:",
    "mov rax, {error}",
    "ret",
    ".popsection",
    error = const -libc::EINTR,
);

unsafe extern "C" {
    fn warmwire_interruptible(number: c_long, given: &[usize; 6], stop: &AtomicBool) -> isize;
    static warmwire_syscall_made: u8;
    static warmwire_syscall_interrupted: u8;
}

/// A blocking call that fails with `EINTR` if `stop` is set, or once a signal handler has called
/// [`interrupt_syscall`]. `SA_RESTART` does not apply to it.
///
/// # Safety
/// As for [`syscall`].
pub unsafe fn interruptible_syscall(
    number: c_long,
    given: [usize; 6],
    stop: &AtomicBool,
) -> Result<usize> {
    // SAFETY: the function follows the C convention; the rest is the caller's promise.
    decode(unsafe { warmwire_interruptible(number, &given, stop) })
}

/// Ends the [`interruptible_syscall`] that a signal found in `context`, if there is one.
pub fn interrupt_syscall(context: &mut libc::mcontext_t) {
    let start = warmwire_interruptible as *const () as usize;
    let next = &mut context.gregs[libc::REG_RIP as usize];
    if (start..(&raw const warmwire_syscall_made).addr()).contains(&(*next as usize)) {
        *next = (&raw const warmwire_syscall_interrupted).addr() as i64;
    }
}

/// Where a signal handler returns to. Unwinders know a signal frame by these very instructions.
#[unsafe(naked)]
pub unsafe extern "C" fn signal_return() {
    naked_asm!("mov rax, {number}", "syscall", number = const libc::SYS_rt_sigreturn)
}
