//! The second names under which glibc exports some of the functions that we hook.

use super::{closing, descriptor, io, signal, socket, wait};

macro_rules! aliases {
    ($($alias:ident => $hook:path,)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $alias() {
            crate::sys::arch::alias!($hook)
        }
    )*};
}

aliases! {
    __close => closing::close,
    __connect => socket::connect,
    __dup2 => descriptor::dup2,
    __fcntl => descriptor::fcntl,
    __poll => wait::poll,
    __read => io::read,
    __select => wait::select,
    __send => io::send,
    __sigaction => signal::sigaction,
    __write => io::write,
}
