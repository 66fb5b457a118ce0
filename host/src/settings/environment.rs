//! What the process was started with.

use std::ffi::{CStr, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;

use super::{Execution, alias, looks_like_ours};

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// Copies our variables, libvma's and Onload's. `std::env::vars_os` would copy all, in every process.
pub(super) fn our_variables() -> Vec<(OsString, OsString)> {
    let mut variables = Vec::new();
    // SAFETY: `environ` is null or a null-terminated array of C strings. As for `getenv`, whoever
    // changes the environment must make sure that no other thread is reading it.
    unsafe {
        let mut cursor = environ;
        while !cursor.is_null() && !(*cursor).is_null() {
            let entry = CStr::from_ptr(*cursor).to_bytes();
            if looks_like_ours(entry) || alias::is_theirs(entry) {
                variables.extend(split(entry));
            }
            cursor = cursor.add(1);
        }
    }
    variables
}

fn split(entry: &[u8]) -> Option<(OsString, OsString)> {
    let equals = entry.iter().position(|&byte| byte == b'=')?;
    let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
    Some((owned(&entry[..equals]), owned(&entry[equals + 1..])))
}

pub(super) fn execution() -> Execution {
    // SAFETY: `getauxval` has no preconditions.
    match unsafe { libc::getauxval(libc::AT_SECURE) } {
        0 => Execution::Ordinary,
        _ => Execution::Secure,
    }
}
