//! A thread of the library's own. It takes no signals, and has its starter's privileges.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use super::{call, kernel};

pub struct Helper(JoinHandle<i32>);

impl Helper {
    pub fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let builder = std::thread::Builder::new().name(super::ancestry::THREAD_NAME.into());
        let mask = kernel::block_signals();
        // If the program's last thread ends first, its `atexit` handlers run on this stack.
        let spawned = builder.stack_size(512 << 10).spawn(move || {
            call::aside(body);
            kernel::thread_id()
        });
        kernel::set_signal_mask(mask);
        spawned.map(Self)
    }

    /// Returns once the kernel no longer counts the thread.
    pub fn join(self) {
        if let Ok(id) = self.0.join() {
            while kernel::signal_thread(id, 0) {
                kernel::sleep(Duration::from_micros(20));
            }
        }
    }
}
