//! What happens before `main`, and after it.

use std::sync::atomic::{AtomicBool, Ordering::*};

use warmwire_host::settings::Prewarm;

use super::{process, real, signal};
use crate::calls::adopt;
use crate::engine::{self, Process};
use crate::sys::objects::{self, Program};
use crate::sys::settings::{self, settings};
use crate::sys::{arch, call, io_uring, signals};

static IS_DONE: AtomicBool = AtomicBool::new(false);

/// Sockets that other libraries' constructors make before ours has run stay on the kernel.
pub fn is_done() -> bool {
    IS_DONE.load(Acquire)
}

extern "C" fn construct() {
    call::aside(|| {
        // SAFETY: there are no handlers. The hook registers ours.
        unsafe { libc::pthread_atfork(None, None, None) };
        signals::set_wrapper(signal::wrapper);
        IS_DONE.store(true, Release);
        if settings::has_mistakes() {
            settings::start_log();
        }
        let program = objects::survey();
        let may_serve = matches!(program, Program::Networked);
        match (program, settings().prewarm) {
            (Program::Opaque(why), _) => Process::get().into_iter().for_each(|process| {
                process.local.policy.switch_off();
                engine::refuse(process, &why);
            }),
            _ if io_uring::is_expected()
                && engine::may_open_rings()
                && !engine::could_hand_off() =>
            {
                let why = "a program with liburing needs CAP_NET_ADMIN, to hand its sockets off";
                if let Some(process) = Process::get() {
                    engine::refuse(process, &why);
                }
            }
            (_, Prewarm::Always) | (Program::Networked, Prewarm::Auto) => {
                real::resolve_all();
                Process::get().into_iter().for_each(Process::prewarm);
            }
            _ => {}
        }
        if may_serve {
            real::resolve_all();
            adopt::inherited();
        }
    });
}

extern "C" fn destruct() {
    process::before_exit();
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

/// Runs after the program's `atexit` handlers, which may still use their sockets.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = destruct;

arch::program_entry!(keeper_main);

/// Run as a program by the dynamic loader, the library is the keeper.
extern "C" fn keeper_main() -> ! {
    // It stays inside, so that its own calls pass through the hooks.
    call::suspend(|| ());
    warmwire_host::keeper::serve()
}
