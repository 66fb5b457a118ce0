//! A record for each thread that has used the library.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::*};
use std::time::Duration;

use libc::pollfd;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use smallvec::{Array, SmallVec};

use super::biased::Holder;
use super::pause::{Barrier, Paused, Presence};
use super::signals::Deferred;
use super::sync::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, back_off};
use super::waker::Waker;
use super::{arch, kernel};

/// The size of the stack that our code runs on. Only the pages that it touches take memory.
const STACK: usize = 256 << 10;
const GUARD: usize = 16 << 10;

/// Records are never freed, only reused, so a stale reference costs at most a spurious wake-up.
#[derive(Default)]
#[repr(align(64))]
pub struct Thread {
    pub(super) presence: Presence,
    /// The top of our stack, or zero while each call must first find out which stack it is on.
    pub(super) known_stack: AtomicUsize,
    errno: AtomicPtr<c_int>,
    pub holder: Holder,
    pub waker: Waker,
    pub deferred: Deferred,
    pub(super) is_cancelled: AtomicBool,
    /// Zero if there was no memory for one.
    pub(super) stack: usize,
    /// Its `pthread_t`, or zero while the record is free.
    id: AtomicU64,
    /// How many spawns it is in the middle of.
    spawns: AtomicU32,
    /// Our process id while the thread is in `vfork`, whose child shares this record.
    vfork_parent: AtomicI32,
    /// A signal handler may call `vfork` again.
    vforks: AtomicU32,
    next: Option<&'static Thread>,
}

/// All the threads. A forked child starts again with only its own.
struct Threads {
    barrier: UnsafeCell<Barrier>,
    newest: AtomicPtr<Thread>,
    spawns: AtomicU32,
    key: OnceLock<Option<libc::pthread_key_t>>,
}

// SAFETY: the barrier is `Sync`, and is replaced only in a process with one thread.
unsafe impl Sync for Threads {}

static THREADS: Threads = Threads {
    barrier: UnsafeCell::new(Barrier::new()),
    newest: AtomicPtr::new(ptr::null_mut()),
    spawns: AtomicU32::new(0),
    key: OnceLock::new(),
};

#[inline(always)]
fn barrier() -> &'static Barrier {
    // SAFETY: see `Sync` above.
    unsafe { &*THREADS.barrier.get() }
}

/// The calling thread's record, if it has one.
#[inline(always)]
pub fn known() -> Option<&'static Thread> {
    // SAFETY: the word is null, or points to a leaked record.
    unsafe { arch::thread_word().cast::<Thread>().as_ref() }
}

#[inline(always)]
pub fn current() -> &'static Thread {
    known().unwrap_or_else(register)
}

/// Tells the calling thread from the other living ones.
#[inline(always)]
pub fn address() -> usize {
    std::ptr::from_ref(current()).addr()
}

/// Whether the calling thread is running our code. Hooks then pass everything through.
#[inline]
pub fn is_inside() -> bool {
    known().is_some_and(|thread| thread.presence.is_inside())
}

/// Whether the caller is a `vfork` child, which shares our memory but not our descriptors.
#[inline(always)]
pub fn is_vfork_child() -> bool {
    known().is_some_and(|thread| match thread.vfork_parent.load(Relaxed) {
        0 => false,
        parent => parent != kernel::process_id(),
    })
}

/// Whether some thread is starting a program, which may take a copy of any inheritable descriptor.
#[inline]
pub fn is_any_spawning() -> bool {
    THREADS.spawns.load(Relaxed) != 0
}

fn records() -> impl Iterator<Item = &'static Thread> {
    // SAFETY: the list holds only leaked records, published with release ordering.
    let newest = unsafe { THREADS.newest.load(Acquire).as_ref() };
    std::iter::successors(newest, |thread| thread.next)
}

pub(super) fn all() -> impl Iterator<Item = &'static Thread> {
    records().filter(|thread| thread.id.load(SeqCst) != 0)
}

pub fn wake_all() {
    all().for_each(Thread::wake);
}

/// Pauses the other threads. The caller is inside, and holds no lock.
pub fn pause_others() -> Paused<'static> {
    let others = || all().filter(|thread| !thread.is_current());
    let presences = || others().map(|thread| &thread.presence);
    barrier().pause(&current().presence, presences)
}

/// Gets every paused thread out of `poll`, which would otherwise go on using its old numbers.
pub fn recall_sleepers(_: &Paused) {
    wake_all();
    for thread in all() {
        (0..u32::MAX)
            .take_while(|_| thread.waker.is_in_poll())
            .for_each(back_off);
    }
}

/// Ends the caller's lingering pause.
pub fn resume_others() {
    barrier().end_lingering(&current().presence);
}

/// Whether no other thread has come inside since the caller paused them.
pub fn are_others_paused() -> bool {
    barrier().is_paused_by(&current().presence)
}

/// In a forked child: the other threads are gone, and the caller's eventfd is its parent's.
///
/// # Safety
/// The process must have one thread, which is not in the middle of a pause of its own.
pub unsafe fn keep_only_current() {
    let old = current();
    let new = &*Box::leak(Box::new(Thread {
        stack: old.stack,
        ..Thread::default()
    }));
    let mask = kernel::block_signals();
    THREADS.newest.store(ptr::from_ref(new).cast_mut(), Release);
    THREADS.spawns.store(0, Relaxed);
    new.take_over();
    // SAFETY: the caller's promise. A thread that no longer exists may have held its mutex.
    unsafe { THREADS.barrier.get().write(Barrier::new()) };
    new.enter();
    // A child starts with no signal pending.
    kernel::set_signal_mask(old.deferred.discard().unwrap_or(mask));
}

#[cold]
#[inline(never)]
fn register() -> &'static Thread {
    let mask = kernel::block_signals();
    // SAFETY: it has no preconditions, and `errno` lives as long as the thread.
    let saved = unsafe { *libc::__errno_location() };
    // A signal handler may have come first.
    let thread = known().unwrap_or_else(|| {
        let no_pause = barrier().exclude();
        let free = records().find(|thread| thread.id.load(Relaxed) == 0);
        let thread = free.unwrap_or_else(|| {
            let thread = Box::leak(Box::new(Thread {
                stack: map_stack().unwrap_or(0),
                next: records().next(),
                ..Thread::default()
            }));
            THREADS.newest.store(thread, Release);
            thread
        });
        thread.take_over();
        let key = *THREADS.key.get_or_init(|| {
            let mut key = 0;
            // SAFETY: it takes a valid pointer and a destructor.
            (unsafe { libc::pthread_key_create(&mut key, Some(unregister)) } == 0).then_some(key)
        });
        drop(no_pause);
        // SAFETY: the key is ours, and the value only makes the destructor run.
        key.map(|key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) });
        thread
    });
    thread.errno().set(saved);
    kernel::set_signal_mask(mask);
    thread
}

extern "C" fn unregister(_: *mut c_void) {
    let mask = kernel::block_signals();
    if let Some(thread) = known() {
        let _no_pause = barrier().exclude();
        arch::set_thread_word(ptr::null());
        // It may have been cancelled in `system`.
        let spawns = thread.spawns.swap(0, Relaxed);
        THREADS.spawns.fetch_sub(spawns, Relaxed);
        thread.is_cancelled.store(false, Relaxed);
        thread.known_stack.store(0, Relaxed);
        thread.presence.leave();
        thread.id.store(0, SeqCst);
    }
    kernel::set_signal_mask(mask);
}

/// Gives the top of a new stack.
fn map_stack() -> Option<usize> {
    let flags = MapFlags::PRIVATE | MapFlags::STACK | MapFlags::NORESERVE;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, and the guard is part of the new mapping.
    unsafe {
        let start = mm::mmap_anonymous(ptr::null_mut(), GUARD + STACK, access, flags).ok()?;
        let _ = mm::mprotect(start, GUARD, MprotectFlags::empty());
        Some(start.expose_provenance() + GUARD + STACK)
    }
}

impl Thread {
    /// Makes it the calling thread's record.
    fn take_over(&'static self) {
        // SAFETY: neither call has preconditions.
        let (id, errno) = unsafe { (libc::pthread_self(), libc::__errno_location()) };
        self.errno.store(errno, Relaxed);
        self.id.store(id, SeqCst);
        arch::set_thread_word(ptr::from_ref(self).cast());
    }

    pub(super) fn is(&self, id: libc::pthread_t) -> bool {
        self.id.load(SeqCst) == id
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        known().is_some_and(|current| ptr::eq(current, self))
    }

    /// The `errno` of the calling thread, whose record this must be.
    #[inline(always)]
    pub(super) fn errno(&self) -> &Cell<c_int> {
        // SAFETY: `errno` lives as long as its thread, and `Cell<c_int>` has its layout.
        unsafe { &*self.errno.load(Relaxed).cast() }
    }

    #[inline(always)]
    pub(super) fn enter(&self) {
        barrier().enter(&self.presence);
    }

    /// Lets a pause begin. For a thread that stays inside for long, and now holds no lock.
    #[inline(always)]
    pub fn allow_pause(&self) {
        barrier().obey(&self.presence);
    }

    /// Runs a blocking system call, which no pause then waits for. The caller holds no lock.
    pub fn idle<T>(&self, call: impl FnOnce() -> T) -> T {
        barrier().idle(&self.presence, call)
    }

    /// Makes the thread check again whatever it waits for.
    #[inline]
    pub fn wake(&self) {
        match self.is_current() {
            true => self.waker.wake_self(),
            false => self.waker.wake(),
        }
    }

    /// Sleeps until woken, or until one of `fds` is ready, or for `timeout`.
    pub fn sleep<A: Array<Item = pollfd>>(
        &self,
        fds: &mut SmallVec<A>,
        timeout: Option<Duration>,
    ) -> rustix::io::Result<()> {
        self.waker.sleep(fds, timeout, |call| self.idle(call))
    }

    /// Notes that the thread is about to start a program. Once this returns, every change to a
    /// descriptor is either complete, or will see [`is_any_spawning`].
    pub fn begin_spawn(&self) {
        let _paused = pause_others();
        self.spawns.fetch_add(1, Relaxed);
        THREADS.spawns.fetch_add(1, Relaxed);
    }

    pub fn end_spawn(&self) {
        // A signal handler may have forked meanwhile.
        if self.spawns.load(Relaxed) > 0 {
            self.spawns.fetch_sub(1, Relaxed);
            THREADS.spawns.fetch_sub(1, Relaxed);
        }
    }

    pub fn begin_vfork(&self) {
        self.begin_spawn();
        self.vforks.fetch_add(1, Relaxed);
        // That keeps the child off the fast path.
        self.known_stack.store(0, Relaxed);
        self.vfork_parent.store(kernel::process_id(), Relaxed);
    }

    pub(super) fn is_in_vfork(&self) -> bool {
        self.vforks.load(Relaxed) != 0
    }

    pub fn end_vfork(&self) {
        if let Ok(count) = (self.vforks).fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)) {
            if count == 1 {
                self.vfork_parent.store(0, Relaxed);
            }
            self.end_spawn();
        }
    }
}
