//! Calls made on stacks of a chosen size.

use std::arch::asm;

use super::call::NULL;
use super::sys::*;

/// Larger than any frame, so that none steps over it.
const GUARD: usize = 1 << 20;
/// Above the top, where `syscall` reads a last argument whether or not it was given one.
const HEADROOM: usize = 16;
const PAINT: u64 = 0x5a5a_a5a5_5a5a_a5a5;

/// A stack above a guard area.
pub struct Stack {
    mapping: *mut u8,
    len: usize,
}

impl Stack {
    pub fn new(len: usize) -> Self {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS;
        let mapping = call!(mmap(NULL, GUARD + len, PROT_NONE, flags, -1, 0)).must() as *mut u8;
        let bottom = mapping.wrapping_add(GUARD);
        call!(mprotect(bottom, len, PROT_READ | PROT_WRITE)).must();
        Self { mapping, len }
    }

    /// Runs `work` on this stack, as a coroutine library would.
    pub fn run(&mut self, mut work: &mut dyn FnMut()) {
        // SAFETY: the argument is what the function takes, and outlives the call.
        unsafe { self.call(run_closure as _, &[&raw mut work as usize]) };
    }

    /// Calls a C function on this stack. Returns its result, and how many bytes deep it wrote.
    ///
    /// # Safety
    ///
    /// As for the function itself, which takes at most six integers or pointers.
    pub unsafe fn measure(&mut self, function: *const (), arguments: &[usize]) -> (usize, usize) {
        self.words().fill(PAINT);
        // SAFETY: the caller's concern.
        let result = unsafe { self.call(function, arguments) };
        let untouched = self
            .words()
            .iter()
            .take_while(|&&word| word == PAINT)
            .count();
        (result, self.len - HEADROOM - untouched * size_of::<u64>())
    }

    fn words(&mut self) -> &mut [u64] {
        let bottom = self.mapping.wrapping_add(GUARD).cast();
        // SAFETY: this part of the mapping is writable, and nothing runs on it during the borrow.
        unsafe { std::slice::from_raw_parts_mut(bottom, self.len / size_of::<u64>()) }
    }

    unsafe fn call(&mut self, function: *const (), arguments: &[usize]) -> usize {
        let mut registers = [0; 6];
        registers[..arguments.len()].copy_from_slice(arguments);
        let result;
        // SAFETY: the top is aligned to 16 bytes, and the callee preserves r12, which restores rsp.
        unsafe {
            asm!(
                "mov r12, rsp",
                "mov rsp, r10",
                "call r11",
                "mov rsp, r12",
                in("r10") self.mapping.wrapping_add(GUARD + self.len - HEADROOM),
                in("r11") function,
                in("rdi") registers[0],
                in("rsi") registers[1],
                in("rdx") registers[2],
                in("rcx") registers[3],
                in("r8") registers[4],
                in("r9") registers[5],
                // A variadic function reads the count of its vector arguments here.
                inlateout("rax") 0_usize => result,
                out("r12") _,
                clobber_abi("C"),
            );
        }
        result
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        call!(munmap(self.mapping, GUARD + self.len));
    }
}

extern "C" fn run_closure(work: *mut c_void) -> *mut c_void {
    // SAFETY: both callers pass a pointer to such a reference, and wait until this returns.
    unsafe { (*work.cast::<&mut dyn FnMut()>())() };
    std::ptr::null_mut()
}

/// Runs `work` on a thread with the least stack that POSIX allows. Rust's own threads add to it.
pub fn on_smallest_thread(mut work: &mut (dyn FnMut() + Send)) {
    let (mut attributes, mut thread) = (pthread_attr_t::zeroed(), 0 as pthread_t);
    let attributes = &raw mut attributes;
    let start = run_closure as extern "C" fn(*mut c_void) -> *mut c_void;
    let results = [
        call!(pthread_attr_init(attributes)),
        call!(pthread_attr_setstacksize(attributes, PTHREAD_STACK_MIN)),
        call!(pthread_create(
            &raw mut thread,
            attributes,
            start,
            &raw mut work
        )),
    ];
    assert!(
        results.map(|result| result.count()) == [Some(0); 3],
        "no thread: {results:?}"
    );
    call!(pthread_join(thread, NULL));
    call!(pthread_attr_destroy(attributes));
}
