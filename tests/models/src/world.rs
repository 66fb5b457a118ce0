//! What the library keeps in statics, and the kernel below it. Each schedule gets a new one.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::time::Duration;

use crate::descriptors::Entries;
use crate::sys::kernel::Kernel;
use crate::sys::sync::AtomicPool;
use crate::sys::thread::Threads;

/// A defect in the stand-ins, which shows that a model can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NoLightFence,
    NoHeavyFence,
    /// `SeqCst` gives only what `AcqRel` does.
    WeakSeqCst,
    /// A private copy is only the same number again.
    NoPrivateCopy,
}

pub struct World {
    pub fault: Option<Fault>,
    pub atomics: AtomicPool,
    pub kernel: Kernel,
    pub threads: Threads,
    pub entries: Entries,
    pub child_entries: Entries,
    /// Only sleeping advances it.
    pub clock: Cell<Duration>,
    pub heavy_fences: Cell<u32>,
}

thread_local! {
    static WORLD: RefCell<Option<Box<World>>> = const { RefCell::new(None) };
}

loom::thread_local! {
    static IS_CHILD: Cell<bool> = Cell::new(false);
}

/// Starts a schedule, before it has a second thread.
pub fn reset(fault: Option<Fault>) {
    WORLD.set(Some(Box::new(World {
        fault,
        atomics: AtomicPool::new(),
        kernel: Kernel::default(),
        threads: Threads::new(),
        entries: Entries::new(),
        child_entries: Entries::new(),
        clock: Cell::default(),
        heavy_fences: Cell::default(),
    })));
}

/// The reference must not be kept beyond the schedule.
pub fn world() -> &'static World {
    let world = WORLD.with_borrow(|world| ptr::from_ref(world.as_deref().unwrap()));
    // SAFETY: only `reset` frees it, when every thread of the previous schedule has ended.
    unsafe { &*world }
}

pub fn has_fault(fault: Fault) -> bool {
    world().fault == Some(fault)
}

/// Whether the calling thread is playing a forked child.
pub fn is_child() -> bool {
    IS_CHILD.with(Cell::get)
}

pub fn as_child<T>(body: impl FnOnce() -> T) -> T {
    IS_CHILD.with(|is_child| is_child.set(true));
    let result = body();
    IS_CHILD.with(|is_child| is_child.set(false));
    result
}
