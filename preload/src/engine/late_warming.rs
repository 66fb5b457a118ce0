//! Warms a process in the background, when a connection that it inherited turns out to be busy.

use std::sync::atomic::{AtomicBool, Ordering::*};

use super::Process;
use crate::sys::helper::Helper;
use crate::sys::sync::Mutex;

#[derive(Default)]
pub(super) struct LateWarming {
    has_begun: AtomicBool,
    thread: Mutex<Option<Helper>>,
}

impl Process {
    /// False if the process will never warm.
    pub fn warm_in_background(&'static self) -> bool {
        let warming = &self.late_warming;
        if !warming.has_begun.load(Acquire) && !self.is_forbidden() {
            let mut thread = warming.thread.lock();
            if !warming.has_begun.swap(true, AcqRel) {
                match Helper::spawn(move || _ = self.warm()) {
                    Ok(helper) => *thread = Some(helper),
                    Err(error) => {
                        tracing::info!("inherited connections stay on the kernel: {error}");
                        self.is_forbidden.store(true, Relaxed);
                    }
                }
            }
        }
        !self.is_forbidden()
    }

    #[inline]
    pub fn may_be_warming(&self) -> bool {
        self.late_warming.has_begun.load(Acquire)
    }

    /// Waits until that thread has gone, for a call that changes privileges or ends the process.
    pub fn finish_warming(&self) {
        let helper = self
            .is_self()
            .then(|| self.late_warming.thread.lock().take());
        if let Some(helper) = helper.flatten() {
            helper.join();
        }
    }
}
