//! A mutex with a `const` constructor.

use std::cell::{OnceCell, RefCell, RefMut};
use std::ops::{Deref, DerefMut};
use std::thread::panicking;

use crate::world::is_child;

#[derive(Default)]
pub struct Mutex<T> {
    lock: OnceCell<loom::sync::Mutex<()>>,
    value: RefCell<T>,
}

pub struct MutexGuard<'a, T> {
    value: RefMut<'a, T>,
    _lock: Option<loom::sync::MutexGuard<'a, ()>>,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self {
            lock: OnceCell::new(),
            value: RefCell::new(value),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        if panicking() {
            return self.guard(None);
        }
        assert!(
            !is_child() || self.value.try_borrow_mut().is_ok(),
            "a forked child needs a lock that another thread held"
        );
        self.guard(self.lock.get_or_init(Default::default).lock().ok())
    }

    pub fn lock_patiently(&self) -> MutexGuard<'_, T> {
        self.lock()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let lock = self.lock.get_or_init(Default::default).try_lock().ok()?;
        Some(self.guard(Some(lock)))
    }

    fn guard<'a>(&'a self, lock: Option<loom::sync::MutexGuard<'a, ()>>) -> MutexGuard<'a, T> {
        MutexGuard {
            value: self.value.borrow_mut(),
            _lock: lock,
        }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
