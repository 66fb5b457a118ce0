//! One word of thread-local storage, for hooks and signal handlers.
//!
//! It uses the initial-exec model, which stable Rust does not offer. `thread_local!` in a shared
//! library goes through `__tls_get_addr`, and glibc's can call the program's `malloc` and `free`.

use std::arch::{asm, global_asm};

global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 8",
    ".globl warmwire_local",
    ".hidden warmwire_local",
    ".type warmwire_local,@object",
    "warmwire_local: .zero 8",
    ".popsection",
);

// The standard library has thread-locals too, and the compiler computes the address of one wherever
// a panic could be caught. So this library gets a `__tls_get_addr` of its own. It is right because
// the initial-exec variable puts all of our thread-locals at a fixed distance from each other and
// from the thread pointer. The argument's second word is the variable's offset among them.
global_asm!(
    ".pushsection .text.warmwire_tls,\"ax\",@progbits",
    ".globl __tls_get_addr",
    ".hidden __tls_get_addr",
    ".type __tls_get_addr,@function",
    "__tls_get_addr:",
    "mov rax, qword ptr fs:[0]",
    "add rax, qword ptr [rip + warmwire_local@GOTTPOFF]",
    "sub rax, offset warmwire_local@DTPOFF",
    "add rax, qword ptr [rdi + 8]",
    "ret",
    ".size __tls_get_addr, . - __tls_get_addr",
    ".popsection",
);

/// The calling thread's word, which is null in a new thread.
#[inline(always)]
pub fn thread_word() -> *const () {
    let word;
    // SAFETY: this is the ABI's sequence for loading the variable above.
    unsafe {
        asm!(
            "mov {0}, qword ptr [rip + warmwire_local@GOTTPOFF]",
            "mov {0}, qword ptr fs:[{0}]",
            out(reg) word,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    word
}

pub fn set_thread_word(word: *const ()) {
    // SAFETY: this is the ABI's sequence for storing to the variable above.
    unsafe {
        asm!(
            "mov {0}, qword ptr [rip + warmwire_local@GOTTPOFF]",
            "mov qword ptr fs:[{0}], {1}",
            out(reg) _,
            in(reg) word.expose_provenance(),
            options(nostack, preserves_flags),
        );
    }
}
