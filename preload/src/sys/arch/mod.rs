//! All of the library's assembly. It is for x86-64.

mod machine_code;
mod stack;
mod syscall;
mod thread_local;
mod trampolines;

pub use machine_code::has_system_call;
pub use stack::{Callee, call_on_stack, on_stack};
pub use syscall::{interrupt_syscall, interruptible_syscall, signal_return, syscall};
pub use thread_local::{set_thread_word, thread_word};
pub(crate) use trampolines::{alias, program_entry, vfork, with_list_as_array, with_prelude};
