//! Recognises a system call in machine code.

/// How far the `syscall` instruction may follow the one that loads its number.
const REACH: usize = 96;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// Whether `code` seems to make system call `number` with an instruction of its own.
pub fn has_system_call(code: &[u8], number: u32) -> bool {
    memchr::memmem::find_iter(code, &number.to_le_bytes()).any(|at| {
        // A move to `eax`, or to a register that keeps a constant for a loop. The others hold a
        // function's arguments, and that is most often a line number.
        let is_loaded = matches!(
            code[..at],
            [.., 0x41, 0xba..=0xbf] | [.., 0xc7, 0xc0] | [.., 0xbb | 0xbd]
        ) || matches!(code[..at], [.., prefix, 0xb8] if prefix != 0x41);
        is_loaded && (code[at..].windows(2).take(REACH)).any(|pair| pair == SYSCALL)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_that_reaches_a_syscall_instruction_counts() {
        let has = |load: &[u8], gap: usize| {
            let number = 426_u32.to_le_bytes();
            let code = [&[0x90], load, &number, &vec![0x90; gap], &SYSCALL].concat();
            has_system_call(&code, 426)
        };
        assert!(has(&[0xb8], 0) && has(&[0x48, 0xc7, 0xc0], 20) && has(&[0x41, 0xbd], 60));
        // `edi` is the first argument of libc's `syscall`, and `r8d` the fifth of any function.
        assert!(!has(&[0xbf], 0) && !has(&[0x41, 0xb8], 0) && !has(&[0xb8], 200));
    }
}
