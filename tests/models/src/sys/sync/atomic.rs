//! Atomics with `const` constructors and a working `SeqCst`, neither of which loom's have.

use std::cell::{Cell, OnceCell};
use std::ptr;
use std::sync::atomic::Ordering::{self, SeqCst};
use std::thread::panicking;

use loom::sync::atomic::{self as model, fence};

use crate::world::{Fault, has_fault, world};

pub type AtomicBool = Atomic<bool>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicUsize = Atomic<usize>;
pub type AtomicPtr<T> = Atomic<*mut T>;

/// Loom counts making an atomic as a write that every use must follow. So all are made before the
/// threads start, and each [`Atomic`] takes one at its first use.
pub struct AtomicPool {
    words: [model::AtomicU64; 48],
    taken: Cell<usize>,
}

impl AtomicPool {
    pub fn new() -> Self {
        Self {
            words: std::array::from_fn(|_| model::AtomicU64::new(0)),
            taken: Cell::new(0),
        }
    }

    fn take(&self) -> &model::AtomicU64 {
        let index = self.taken.replace(self.taken.get() + 1);
        self.words.get(index).expect("the pool needs more atomics")
    }
}

loom::thread_local! {
    /// Whether the thread has made a `SeqCst` write since its last `SeqCst` load.
    static HAS_WRITTEN: Cell<bool> = Cell::new(false);
}

/// Loom lets a `SeqCst` load overtake a `SeqCst` write, so a fence goes between the two. Weakening
/// either of them removes it.
fn order(ordering: Ordering, writes: bool) {
    if ordering == SeqCst
        && HAS_WRITTEN.with(|has_written| has_written.replace(writes))
        && !writes
        && !has_fault(Fault::WeakSeqCst)
    {
        fence(SeqCst);
    }
}

pub struct Atomic<T> {
    initial: T,
    /// Holds the value's offset from `initial`, as the pool's words start at zero.
    word: OnceCell<&'static model::AtomicU64>,
}

impl<T: Bits> Atomic<T> {
    pub const fn new(initial: T) -> Self {
        Self {
            initial,
            word: OnceCell::new(),
        }
    }

    fn word(&self) -> &model::AtomicU64 {
        self.word.get_or_init(|| world().atomics.take())
    }

    pub fn load(&self, ordering: Ordering) -> T {
        if panicking() {
            return self.initial;
        }
        order(ordering, false);
        self.value(self.word().load(ordering))
    }

    pub fn store(&self, value: T, ordering: Ordering) {
        if !panicking() {
            order(ordering, true);
            self.word().store(self.offset(value), ordering);
        }
    }

    pub fn swap(&self, value: T, ordering: Ordering) -> T {
        self.update(ordering, |word| word.swap(self.offset(value), ordering))
    }

    pub fn fetch_add(&self, value: T, ordering: Ordering) -> T {
        self.update(ordering, |word| word.fetch_add(value.bits(), ordering))
    }

    pub fn fetch_sub(&self, value: T, ordering: Ordering) -> T {
        self.update(ordering, |word| word.fetch_sub(value.bits(), ordering))
    }

    pub fn fetch_max(&self, value: T, ordering: Ordering) -> T {
        assert_eq!(self.initial.bits(), 0, "offsets do not keep the order");
        self.update(ordering, |word| word.fetch_max(value.bits(), ordering))
    }

    pub fn fetch_or(&self, value: T, ordering: Ordering) -> T {
        assert_eq!(self.initial.bits(), 0, "offsets do not keep the bits");
        self.update(ordering, |word| word.fetch_or(value.bits(), ordering))
    }

    pub fn fetch_and(&self, value: T, ordering: Ordering) -> T {
        assert_eq!(self.initial.bits(), 0, "offsets do not keep the bits");
        self.update(ordering, |word| word.fetch_and(value.bits(), ordering))
    }

    pub fn compare_exchange(
        &self,
        old: T,
        new: T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<T, T> {
        order(success, true);
        let outcome =
            (self.word()).compare_exchange(self.offset(old), self.offset(new), success, failure);
        outcome
            .map(|it| self.value(it))
            .map_err(|it| self.value(it))
    }

    fn update(&self, ordering: Ordering, change: impl FnOnce(&model::AtomicU64) -> u64) -> T {
        if panicking() {
            return self.initial;
        }
        order(ordering, true);
        self.value(change(self.word()))
    }

    fn offset(&self, value: T) -> u64 {
        value.bits().wrapping_sub(self.initial.bits())
    }

    fn value(&self, offset: u64) -> T {
        T::from_bits(offset.wrapping_add(self.initial.bits()))
    }
}

impl<T: Bits> Default for Atomic<T> {
    fn default() -> Self {
        Self::new(T::from_bits(0))
    }
}

/// A value that fits in a word.
pub trait Bits: Copy {
    fn bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Bits for $integer {
            fn bits(self) -> u64 {
                self as u64
            }

            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

integers!(u8, u32, u64, usize);

impl Bits for bool {
    fn bits(self) -> u64 {
        self.into()
    }

    fn from_bits(bits: u64) -> Self {
        bits != 0
    }
}

impl<T> Bits for *mut T {
    fn bits(self) -> u64 {
        self.expose_provenance() as u64
    }

    fn from_bits(bits: u64) -> Self {
        ptr::with_exposed_provenance_mut(bits as usize)
    }
}
