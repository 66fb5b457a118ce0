//! The `exec` family.

use std::ffi::{c_char, c_int};

use crate::descriptors::ENTRIES;
use crate::engine::{self, exec};
use crate::sys::arch;
use crate::sys::call::aside;

type Text = *const c_char;
type Texts = *const Text;

/// Makes a call that returns only if it fails.
pub(super) fn replacing<T>(real: impl FnOnce() -> T) -> Option<T> {
    let matters = engine::has_warmed() || (ENTRIES.is_used() && engine::is_active());
    let has_begun = matters && aside(exec::before) == Some(true);
    let result = real();
    if has_begun {
        aside(exec::after_failure);
    }
    Some(result)
}

/// `execle`, whose environment follows the arguments' null pointer.
unsafe extern "C-unwind" fn with_environment_last(path: Text, arguments: Texts) -> c_int {
    // SAFETY: the caller keeps the contract of `execle`.
    unsafe {
        let count = (0..)
            .take_while(|&index| !arguments.add(index).read().is_null())
            .count();
        let variables = arguments.add(count + 1).read().cast();
        replacing(|| execve::real(path, arguments, variables)).unwrap_or(-1)
    }
}

unsafe extern "C-unwind" fn with_path(path: Text, arguments: Texts) -> c_int {
    // SAFETY: the caller keeps the contract of `execl`.
    unsafe { replacing(|| execv::real(path, arguments)).unwrap_or(-1) }
}

unsafe extern "C-unwind" fn with_name(name: Text, arguments: Texts) -> c_int {
    // SAFETY: the caller keeps the contract of `execlp`.
    unsafe { replacing(|| execvp::real(name, arguments)).unwrap_or(-1) }
}

macro_rules! lists {
    ($($name:ident => $target:ident,)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            arch::with_list_as_array!($target)
        }
    )*};
}

lists! {
    execl => with_path,
    execlp => with_name,
    execle => with_environment_last,
}

hooks! {
    fn execv(path: Text, arguments: Texts) -> c_int where true => {
        replacing(|| execv::real(path, arguments))
    }
    fn execvp(name: Text, arguments: Texts) -> c_int where true => {
        replacing(|| execvp::real(name, arguments))
    }
    fn execve(path: Text, arguments: Texts, variables: Texts) -> c_int where true => {
        replacing(|| execve::real(path, arguments, variables))
    }
    fn execvpe(name: Text, arguments: Texts, variables: Texts) -> c_int where true => {
        replacing(|| execvpe::real(name, arguments, variables))
    }
    fn execveat(directory: c_int, path: Text, arguments: Texts, variables: Texts, flags: c_int) -> c_int where true => {
        replacing(|| execveat::real(directory, path, arguments, variables, flags))
    }
    fn fexecve(file: c_int, arguments: Texts, variables: Texts) -> c_int where true => {
        replacing(|| fexecve::real(file, arguments, variables))
    }
}
