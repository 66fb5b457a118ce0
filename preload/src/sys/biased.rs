//! A mutex that its one busy user takes with plain loads and stores.
//!
//! The owner announces itself in its [`Holder`], and then checks that it is still the owner. Anyone
//! else takes the mutex, clears the owner, runs a fence on every core, and waits for the
//! announcement to go.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::*;

use branches::likely;

use super::sync::{
    AtomicPtr, AtomicU32, AtomicUsize, Mutex, MutexGuard, back_off, heavy_fence, light_fence,
};

/// Calls in a row that first earn the bias, and the factor by which each revocation raises that.
const STREAK: u32 = 16;

/// One thread's side of all biased locks. No two threads may use the same one at once.
#[derive(Default)]
pub struct Holder {
    /// The address of the lock that it holds without the mutex. Further locks take their mutexes.
    holding: AtomicUsize,
}

pub struct Biased<T> {
    owner: AtomicPtr<Holder>,
    /// Who holds the mutex. It is only ever compared with the caller.
    locker: AtomicPtr<Holder>,
    contenders: AtomicU32,
    streak: Mutex<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Biased<T> {}

struct Streak {
    holder: usize,
    length: u32,
    /// The length that earns the bias. `None` where revoking it would be too slow.
    needed: Option<u32>,
}

impl<T> Biased<T> {
    /// Without `may_bias`, it is an ordinary mutex.
    pub fn new(value: T, may_bias: bool) -> Self {
        Self {
            owner: AtomicPtr::default(),
            locker: AtomicPtr::default(),
            contenders: AtomicU32::new(0),
            streak: Mutex::new(Streak {
                holder: 0,
                length: 0,
                needed: may_bias.then_some(STREAK),
            }),
            value: UnsafeCell::new(value),
        }
    }

    /// Panics if the caller holds this lock already.
    #[inline(always)]
    pub fn lock(&self, me: &'static Holder) -> BiasedGuard<'_, T> {
        self.lock_if_biased(me).unwrap_or_else(|| BiasedGuard {
            lock: self,
            me,
            mutex: Some(self.lock_slowly(me)),
        })
    }

    /// Locks it only if the bias is the caller's.
    #[inline(always)]
    pub fn lock_if_biased(&self, me: &'static Holder) -> Option<BiasedGuard<'_, T>> {
        self.lock_by_bias(me).then(|| BiasedGuard {
            lock: self,
            me,
            mutex: None,
        })
    }

    #[inline(always)]
    fn lock_by_bias(&self, me: &'static Holder) -> bool {
        if likely(ptr::eq(self.owner.load(Relaxed), me)) && likely(me.holding.load(Relaxed) == 0) {
            me.holding.store(self.address(), Release);
            light_fence();
            if likely(ptr::eq(self.owner.load(Acquire), me)) {
                return true;
            }
            me.holding.store(0, Release);
        }
        false
    }

    #[cold]
    #[inline(never)]
    fn lock_slowly(&self, me: &'static Holder) -> MutexGuard<'_, Streak> {
        let (mut streak, has_revoked) = self.acquire(me, Mutex::lock_patiently);
        if has_revoked {
            streak.needed = streak.needed.map(|needed| needed.saturating_mul(STREAK));
        }
        if streak.holder != ptr::from_ref(me).addr() {
            (streak.holder, streak.length) = (ptr::from_ref(me).addr(), 0);
        }
        streak.length = streak.length.saturating_add(1);
        streak
    }

    /// Locks it without competing for the bias, which its user gets back with the next call.
    pub fn lock_unbiased(&self, me: &'static Holder) -> BiasedGuard<'_, T> {
        BiasedGuard {
            lock: self,
            me,
            mutex: Some(self.acquire(me, Mutex::lock).0),
        }
    }

    /// Whether a thread is waiting for it. A spinning thread should let that one in.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) != 0
    }

    /// Whether some thread seems to hold it just now.
    pub fn is_held(&self) -> bool {
        // SAFETY: only `'static` holders are stored.
        let owner = unsafe { self.owner.load(Relaxed).as_ref() };
        !self.locker.load(Relaxed).is_null()
            || owner.is_some_and(|owner| owner.holding.load(Relaxed) == self.address())
    }

    /// Takes the mutex and ends any bias. Says whether the bias was another thread's.
    fn acquire<'a>(
        &'a self,
        me: &'static Holder,
        wait: impl FnOnce(&'a Mutex<Streak>) -> MutexGuard<'a, Streak>,
    ) -> (MutexGuard<'a, Streak>, bool) {
        assert!(
            me.holding.load(Relaxed) != self.address() && !ptr::eq(self.locker.load(Relaxed), me),
            "a thread took a lock that it already holds"
        );
        let mut streak = self.streak.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let streak = wait(&self.streak);
            self.contenders.fetch_sub(1, Relaxed);
            streak
        });
        self.locker.store(ptr::from_ref(me).cast_mut(), Relaxed);
        // SAFETY: only `'static` holders are stored.
        let Some(owner) = (unsafe { self.owner.load(Relaxed).as_ref() }) else {
            return (streak, false);
        };
        self.owner.store(ptr::null_mut(), Relaxed);
        if ptr::eq(owner, me) {
            return (streak, false);
        }
        if !heavy_fence() {
            streak.needed = None;
        }
        let mut turn = 0u32;
        while owner.holding.load(Acquire) == self.address() {
            back_off(turn);
            turn = turn.saturating_add(1);
        }
        (streak, true)
    }

    /// The bias is given only now, so that no thread has both it and the mutex.
    #[cold]
    #[inline(never)]
    fn unlock_slowly(&self, me: &'static Holder, streak: MutexGuard<'_, Streak>) {
        self.locker.store(ptr::null_mut(), Relaxed);
        if streak.holder == ptr::from_ref(me).addr()
            && streak.needed.is_some_and(|needed| streak.length >= needed)
        {
            self.owner.store(ptr::from_ref(me).cast_mut(), Release);
        }
    }

    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

pub struct BiasedGuard<'a, T> {
    lock: &'a Biased<T>,
    me: &'static Holder,
    /// `None` if the lock is held by its bias.
    mutex: Option<MutexGuard<'a, Streak>>,
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
    }
}

impl<T> BiasedGuard<'_, T> {
    /// False suggests that other threads use the lock too.
    #[inline(always)]
    pub fn is_by_bias(&self) -> bool {
        self.mutex.is_none()
    }

    /// Has the next to lock it take the mutex, whoever that is. The caller must hold the mutex.
    pub fn forgo_bias(&mut self) {
        let streak = self.mutex.as_mut().expect("it is not held by its bias");
        if streak.holder == ptr::from_ref(self.me).addr() {
            streak.length = 0;
        }
    }

    /// Drops it without a call.
    #[inline(always)]
    pub fn unlock(self) {
        ManuallyDrop::new(self).release();
    }

    #[inline(always)]
    fn release(&mut self) {
        match self.mutex.take() {
            None => self.me.holding.store(0, Release),
            Some(streak) => self.lock.unlock_slowly(self.me, streak),
        }
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard is the only access.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard is the only access.
        unsafe { &mut *self.lock.value.get() }
    }
}
