//! The next definition of each function that we hook.

use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

pub struct Next {
    /// NUL-terminated.
    name: &'static str,
    address: AtomicUsize,
}

/// The linker gathers these into one array.
macro_rules! declare {
    ($static:ident, $name:ident) => {
        #[used]
        #[unsafe(link_section = "warmwire_next")]
        static $static: $crate::entry::real::Next =
            $crate::entry::real::Next::new(concat!(stringify!($name), "\0"));
    };
}
pub(super) use declare;

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            address: AtomicUsize::new(0),
        }
    }

    /// Zero until it is resolved.
    #[inline(always)]
    pub fn known(&self) -> usize {
        self.address.load(Relaxed)
    }

    /// Takes no lock of ours, since `dlsym` may call other hooks.
    pub fn resolve(&self) -> usize {
        if self.known() == 0 {
            let errno = super::errno();
            let saved = errno.get();
            // SAFETY: the name is a C string. A failure must not show in the program's `dlerror`.
            let address = unsafe {
                let found = libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast::<c_char>());
                if found.is_null() {
                    libc::dlerror();
                }
                found as usize
            };
            self.address.store(
                if address == 0 {
                    missing as extern "C" fn() -> isize as usize
                } else {
                    address
                },
                Relaxed,
            );
            errno.set(saved);
        }
        self.known()
    }
}

/// Stands in for a function that this glibc is too old to have.
extern "C" fn missing() -> isize {
    super::fail(libc::ENOSYS).unwrap_or(-1)
}

/// Spares later calls the look-up, which is slow, and unsafe in a signal handler.
pub fn resolve_all() {
    unsafe extern "C" {
        static __start_warmwire_next: u8;
        static __stop_warmwire_next: u8;
    }
    // SAFETY: the linker defines the symbols around the section, which holds only `Next`s.
    let all = unsafe {
        let (start, stop) = (
            (&raw const __start_warmwire_next).cast::<Next>(),
            (&raw const __stop_warmwire_next).cast::<Next>(),
        );
        std::slice::from_raw_parts(start, (stop.addr() - start.addr()) / size_of::<Next>())
    };
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.load(Relaxed) {
        all.iter().for_each(|next| _ = next.resolve());
        IS_DONE.store(true, Relaxed);
    }
}
