//! Making processes: `fork`, `vfork`, `clone`, and the functions that spawn a program.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::AcqRel};

use libc::{CLONE_FILES, CLONE_VFORK, CLONE_VM};

use super::{fail, is_claimed};
use crate::calls::descriptors;
use crate::descriptors::{ENTRIES, Reason};
use crate::engine::fork::{self as forking, Forking};
use crate::engine::{self, retire, spawn};
use crate::sys::call::{self, aside};
use crate::sys::{arch, thread};

thread_local!(static FORKING: Cell<Option<ManuallyDrop<Forking>>> = const { Cell::new(None) });

extern "C" fn before_fork() {
    if engine::is_active() && !thread::is_vfork_child() {
        call::suspend(|| FORKING.set(Some(ManuallyDrop::new(forking::prepare()))));
    }
}

extern "C" fn after_fork_in_parent() {
    if let Some(forking) = FORKING.take() {
        call::resume(|| ManuallyDrop::into_inner(forking).finish_in_parent());
    }
}

extern "C" fn after_fork_in_child() {
    if let Some(forking) = FORKING.take() {
        // SAFETY: this handler runs in the child.
        call::resume(|| unsafe { ManuallyDrop::into_inner(forking).finish_in_child() });
    }
}

pub(super) fn before_bare_fork() {
    if ENTRIES.is_used() && engine::is_active() {
        aside(retire::before_bare_fork);
    }
}

/// Makes a call that starts a program in a child which our hooks do not see.
fn spawning<T>(real: impl FnOnce() -> T) -> T {
    let has_begun = engine::is_active() && aside(spawn::begin).is_some();
    let result = real();
    if has_begun {
        thread::current().end_spawn();
    }
    result
}

extern "C" fn before_vfork() {
    if engine::is_active() && !thread::is_vfork_child() {
        aside(|| thread::current().begin_vfork());
    }
}

/// Runs in the child, and later in the parent.
extern "C" fn after_vfork(result: isize) -> c_int {
    if let Some(thread) = thread::known().filter(|_| !thread::is_vfork_child()) {
        thread.end_vfork();
    }
    match result {
        ..0 => fail(-result as c_int).map_or(-1, |result| result as c_int),
        _ => result as c_int,
    }
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
pub(super) unsafe extern "C" fn vfork() -> c_int {
    arch::vfork!(before_vfork, after_vfork)
}

type Pointer = *mut c_void;

hooks! {
    // Our handlers must be registered before all others: only then do they run last before the
    // fork, and first after it.
    fn __register_atfork(before: usize, in_parent: usize, in_child: usize, object: Pointer) -> c_int where true => {
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if !IS_REGISTERED.swap(true, AcqRel) {
            let [before, in_parent, in_child] = [before_fork, after_fork_in_parent, after_fork_in_child].map(|handler: extern "C" fn()| handler as usize);
            __register_atfork::real(before, in_parent, in_child, std::ptr::null_mut());
        }
        None::<c_int>
    }
    fn fork() -> c_int where engine::has_warmed() => {
        aside(forking::hold_back_other_threads);
        None::<c_int>
    }
    fn _Fork() -> c_int where true => {
        before_fork();
        let child = _Fork::real();
        if child == 0 { after_fork_in_child() } else { after_fork_in_parent() }
        Some(child)
    }
    fn clone(start: Pointer, stack: Pointer, flags: c_int, argument: Pointer, parent_id: Pointer, tls: Pointer, child_id: Pointer) -> c_int where true => {
        let is_vfork = flags & (CLONE_VM | CLONE_VFORK | CLONE_FILES) == CLONE_VM | CLONE_VFORK;
        if flags & CLONE_VM == 0 {
            before_bare_fork();
        } else if is_vfork {
            before_vfork();
        }
        let child = clone::real(start, stack, flags, argument, parent_id, tls, child_id);
        if is_vfork {
            after_vfork(0);
        }
        Some(child)
    }
    fn posix_spawn(id: Pointer, path: Pointer, actions: Pointer, attributes: Pointer, arguments: Pointer, variables: Pointer) -> c_int where true => {
        Some(spawning(|| posix_spawn::real(id, path, actions, attributes, arguments, variables)))
    }
    fn posix_spawnp(id: Pointer, name: Pointer, actions: Pointer, attributes: Pointer, arguments: Pointer, variables: Pointer) -> c_int where true => {
        Some(spawning(|| posix_spawnp::real(id, name, actions, attributes, arguments, variables)))
    }
    fn posix_spawn_file_actions_adddup2(actions: Pointer, old: c_int, new: c_int) -> c_int where is_claimed(old) => {
        aside(|| descriptors::hand_off(old, Reason::Exec));
        None::<c_int>
    }
    fn system(command: Pointer) -> c_int where true => {
        Some(spawning(|| system::real(command)))
    }
    fn popen(command: Pointer, mode: Pointer) -> Pointer where true => {
        Some(super::opening::made_stream(spawning(|| popen::real(command, mode))))
    }
    fn wordexp(words: Pointer, result: Pointer, flags: c_int) -> c_int where true => {
        Some(spawning(|| wordexp::real(words, result, flags)))
    }
}
