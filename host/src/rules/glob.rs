//! Program names, matched by the function that libvma uses.

use std::ffi::CString;

pub fn matches(pattern: &str, name: &str) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else {
        return false;
    };
    // SAFETY: both are C strings.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn names_match_as_in_the_shell() {
        for pattern in ["*", "redis-server", "r*r", "*e*e*er", "redis?server**"] {
            assert!(matches(pattern, "redis-server"), "{pattern}");
        }
        for pattern in ["[q-s]edis-[!c]*", r"redis\-[[:alpha:]]*"] {
            assert!(matches(pattern, "redis-server"), "{pattern}");
        }
        for pattern in ["", "redis", "*e", "redis-server?", "Redis*", "[!r]*", "[r*"] {
            assert!(!matches(pattern, "redis-server"), "{pattern}");
        }
    }
}
