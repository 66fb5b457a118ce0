//! Child processes.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use super::sys::*;

pub struct Child(pub pid_t);

impl Child {
    /// Runs `work` in a forked child, which then calls `_exit`.
    pub fn fork(work: impl FnOnce()) -> Self {
        let id = call!(fork()).must();
        if id == 0 {
            work();
            // SAFETY: takes no pointer.
            unsafe { _exit(0) };
        }
        Self(id as pid_t)
    }

    /// How it ended.
    #[track_caller]
    pub fn wait(self) -> String {
        let mut status = 0;
        call!(waitpid(self.0, &raw mut status, 0)).must();
        ExitStatus::from_raw(status).to_string()
    }
}

/// A child that runs until it is dropped, or until the thread that forked it ends.
pub struct Companion(pid_t);

impl Companion {
    pub fn fork(work: impl FnOnce()) -> Self {
        let child = Child::fork(|| {
            unseen!(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL).must();
            work();
        });
        Self(child.0)
    }

    /// One that holds every descriptor and uses none.
    pub fn idle() -> Self {
        Self::fork(|| {
            loop {
                call!(pause());
            }
        })
    }
}

impl Drop for Companion {
    fn drop(&mut self) {
        call!(kill(self.0, SIGKILL)).must();
        Child(self.0).wait();
    }
}

/// Gives up root where there is another user to become, and every capability.
pub fn drop_privileges() {
    const NOBODY: u32 = 65534;
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    if warmwire_harness::is_real_root() {
        call!(setgid(NOBODY)).must();
        call!(setuid(NOBODY)).must();
    }
    let (header, none) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    syscall!(SYS_capset, header.as_ptr(), none.as_ptr()).must();
}
