//! Function bodies that Rust cannot express. Each macro but the last is a naked function's body.

/// Jumps to another exported function.
macro_rules! alias {
    ($target:path) => {
        std::arch::naked_asm!("jmp {target}@PLT", target = sym $target)
    };
}

/// Calls `$prelude` with the first argument, and then jumps to the address that it returns. Every
/// argument register and the stack are kept, so this suits variadic functions.
macro_rules! with_prelude {
    ($prelude:path) => {
        std::arch::naked_asm!(
            ".irp r, rdi, rsi, rdx, rcx, r8, r9, rax", "push \\r", ".endr",
            "sub rsp, 128",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps [rsp + 16 * \\n], xmm\\n", ".endr",
            "call {prelude}",
            "mov r11, rax",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps xmm\\n, [rsp + 16 * \\n]", ".endr",
            "add rsp, 128",
            ".irp r, rax, r9, r8, rcx, rdx, rsi, rdi", "pop \\r", ".endr",
            "jmp r11",
            prelude = sym $prelude,
        )
    };
}

/// Calls `$target` with the first argument, and the address of an array of all the others. Those in
/// registers take the return address's place, next to those on the stack.
macro_rules! with_list_as_array {
    ($target:path) => {
        std::arch::naked_asm!(
            "pop rax",
            ".irp r, r9, r8, rcx, rdx, rsi", "push \\r", ".endr",
            "mov rsi, rsp",
            "push rax",
            "call {target}",
            "pop rcx",
            "add rsp, 40",
            "push rcx",
            "ret",
            target = sym $target,
        )
    };
}

/// Calls `$before`, makes the `vfork` system call, and returns what `$after` makes of its result.
/// The child overwrites the stack, so the return address waits in a register.
macro_rules! vfork {
    ($before:path, $after:path) => {
        std::arch::naked_asm!(
            "push rax",
            "call {before}",
            "pop rax",
            "pop rdi",
            "mov eax, {number}",
            "syscall",
            "push rdi",
            "mov rdi, rax",
            "jmp {after}",
            before = sym $before,
            after = sym $after,
            number = const libc::SYS_vfork,
        )
    };
}

/// Defines the symbol at which the library starts when it is run as a program.
macro_rules! program_entry {
    ($main:path) => {
        std::arch::global_asm!(
            ".pushsection .text.warmwire_keeper_entry,\"axR\",@progbits",
            ".globl warmwire_keeper_entry",
            ".hidden warmwire_keeper_entry",
            "warmwire_keeper_entry:",
            "xor ebp, ebp",
            "and rsp, -16",
            "call {main}",
            ".popsection",
            main = sym $main,
        );
    };
}

pub(crate) use {alias, program_entry, vfork, with_list_as_array, with_prelude};
