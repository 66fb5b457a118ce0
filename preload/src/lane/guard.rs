//! Locking a lane, with direct access to one of its protocols.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use branches::unlikely;
use warmwire_ring::Parcel;

use super::{Lane, Port, Protocol, Reader, State};
use crate::sys::biased::BiasedGuard;
use crate::sys::{thread, usually};

/// A lane's protocols. They are leaked, and reached only through the lane's lock.
#[derive(Default)]
pub(super) struct Protocols(Vec<NonNull<dyn Protocol>>);

// SAFETY: protocols are `Send`, and this owns them.
unsafe impl Send for Protocols {}

impl Protocols {
    /// Visits every protocol but `own`, which is one of them or `()`.
    #[inline(always)]
    pub fn each_other<P>(&mut self, own: &mut P, mut visit: impl FnMut(&mut dyn Protocol)) {
        if size_of::<P>() == 0 || unlikely(self.0.len() > 1) {
            for protocol in &mut self.0 {
                if !std::ptr::addr_eq(protocol.as_ptr(), own) {
                    // SAFETY: as in `iter`. The one that is borrowed already is left out.
                    visit(unsafe { protocol.as_mut() });
                }
            }
        }
    }

    #[inline(always)]
    pub fn iter(&mut self) -> impl Iterator<Item = &mut dyn Protocol> {
        // SAFETY: each is a distinct allocation, and `&mut self` comes from the lane's guard, which
        // lends its own protocol only while it is not otherwise borrowed.
        (self.0.iter_mut()).map(|protocol| unsafe { protocol.as_mut() })
    }
}

/// A lane and one protocol on it.
pub struct Attached<P> {
    pub lane: &'static Lane,
    protocol: NonNull<P>,
}

// SAFETY: the protocol is `Send`, and is reached only under the lane's lock.
unsafe impl<P: Protocol> Send for Attached<P> {}
// SAFETY: as above.
unsafe impl<P: Protocol> Sync for Attached<P> {}

impl Lane {
    /// Adds the protocol that `make` builds from its index on this lane.
    pub fn attach<P: Protocol>(&'static self, make: impl FnOnce(u8) -> P) -> Attached<P> {
        let mut state = self.state.lock_unbiased(&thread::current().holder);
        // The lane may be unattended.
        state.forgo_bias();
        let protocols = &mut state.protocols;
        let protocol = NonNull::from(Box::leak(Box::new(make(protocols.0.len() as u8))));
        protocols.0.push(protocol);
        Attached {
            lane: self,
            protocol,
        }
    }

    /// The lane without a protocol.
    #[inline(always)]
    pub fn ring(&self) -> Unattached<'_> {
        Unattached(self)
    }
}

/// Has the same ways to lock as [`Attached`].
pub struct Unattached<'a>(&'a Lane);

impl<'a> Unattached<'a> {
    #[inline(always)]
    pub fn lock(self) -> Guard<'a, ()> {
        self.lock_only().polled()
    }

    #[inline(always)]
    pub fn lock_only(self) -> Guard<'a, ()> {
        Guard::new(self.0, NonNull::dangling())
    }

    pub fn lock_for_service(self) -> Guard<'a, ()> {
        Guard::for_service(self.0, NonNull::dangling())
    }
}

impl<P: Protocol> Attached<P> {
    /// Locks the lane for the program, and brings it up to date.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'static, P> {
        self.lock_only().polled()
    }

    /// Runs `action` under [`lock_only`](Self::lock_only).
    #[inline(always)]
    pub fn with_lock_only<R>(&self, action: impl FnOnce(&mut Guard<'static, P>) -> R) -> R {
        self.lock_only().run(action)
    }

    /// The same if the lock's bias is the caller's. That spares `action` all code for the mutex.
    #[inline(always)]
    pub fn with_bias<R>(&self, action: impl FnOnce(&mut Guard<'static, P>) -> R) -> Option<R> {
        let (lane, protocol) = (self.lane, self.protocol);
        let state = ManuallyDrop::new(usually(
            lane.state.lock_if_biased(&usually(thread::known())?.holder),
        )?);
        Some(
            Guard {
                lane,
                state,
                protocol,
            }
            .run(action),
        )
    }

    /// Locks the lane for bookkeeping that depends on neither the wire nor the time.
    #[inline(always)]
    pub fn lock_only(&self) -> Guard<'static, P> {
        Guard::new(self.lane, self.protocol)
    }

    /// Like [`lock`](Self::lock), for housekeeping that does not count as the program's use.
    pub fn lock_for_service(&self) -> Guard<'static, P> {
        Guard::for_service(self.lane, self.protocol)
    }

    /// The protocol as a forked child finds it. Locking would touch the parent's ring.
    ///
    /// # Safety
    /// The caller must be that child, and have one thread.
    pub unsafe fn as_inherited(&self) -> &P {
        // SAFETY: no thread held the lock during the fork, and the child never takes it.
        unsafe { self.protocol.as_ref() }
    }
}

/// The locked lane. It dereferences to the protocol.
pub struct Guard<'a, P: Protocol> {
    lane: &'a Lane,
    state: ManuallyDrop<BiasedGuard<'a, State>>,
    protocol: NonNull<P>,
}

impl<'a, P: Protocol> Guard<'a, P> {
    #[inline(always)]
    fn new(lane: &'a Lane, protocol: NonNull<P>) -> Self {
        Self {
            lane,
            state: ManuallyDrop::new(lane.state.lock(&thread::current().holder)),
            protocol,
        }
    }

    fn for_service(lane: &'a Lane, protocol: NonNull<P>) -> Self {
        let mut guard = Self {
            lane,
            state: ManuallyDrop::new(lane.state.lock_unbiased(&thread::current().holder)),
            protocol,
        };
        let (own, state) = guard.split();
        match lane.host.is_open() {
            true => state.interrupt_turn(own),
            // There may soon be no service thread to send what the turn goes on to hold.
            false => state.end_turn(own),
        }
        state.poll(own);
        guard
    }

    #[inline(always)]
    pub(super) fn polled(mut self) -> Self {
        self.poll();
        self
    }

    /// Brings the lane up to date, for the program.
    #[inline(always)]
    pub fn poll(&mut self) {
        let (own, state) = self.split_to_poll();
        state.poll(own);
    }

    /// See [`State::poll_unless_fresh`].
    #[inline(always)]
    pub fn poll_unless_fresh(&mut self) {
        let (own, state) = self.split_to_poll();
        state.poll_unless_fresh(own);
    }

    /// See [`State::poll_and_read`].
    #[inline(always)]
    pub fn poll_and_read(
        &mut self,
        read: impl Reader<P>,
        enough: Option<usize>,
    ) -> Option<(usize, bool)> {
        let (own, state) = self.split_to_poll();
        state.poll_and_read(own, read, enough)
    }

    /// See [`State::spin_and_read`].
    #[inline(always)]
    pub fn spin_and_read(&mut self, read: impl Reader<P>, has_slept: bool) -> Option<usize> {
        let (own, state) = self.split_to_poll();
        state.spin_and_read(own, read, has_slept)
    }

    #[inline(always)]
    fn split_to_poll(&mut self) -> (&mut P, &mut State) {
        let heartbeat = &self.lane.heartbeat;
        heartbeat.store(heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
        self.split()
    }

    /// While the protocol is borrowed, the others must be reached by [`Protocols::each_other`] alone.
    #[inline(always)]
    fn split(&mut self) -> (&mut P, &mut State) {
        // SAFETY: we hold the lane's lock, and `self` is borrowed for as long as the protocol.
        (unsafe { self.protocol.as_mut() }, &mut self.state)
    }

    #[inline(always)]
    pub fn parts(&mut self) -> (&mut P, &mut Port) {
        let (own, state) = self.split();
        (own, &mut state.port)
    }

    #[inline(always)]
    pub fn port(&mut self) -> &mut Port {
        &mut self.state.port
    }

    /// Whether other threads seem to use the lane too.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        !self.state.is_by_bias()
    }

    /// Empties the ring, unless frames come faster than we take them.
    pub fn drain(&mut self) {
        let (own, state) = self.split();
        state.drain(own);
    }

    /// Lets the ready lists drop the items of removed watches. Call it after adding watches.
    #[inline]
    pub fn tidy_ready_lists(&mut self) {
        let state = &mut **self.state;
        state.port.waiting.ready.tidy(&mut state.protocols);
    }

    #[inline(always)]
    pub(super) fn state(&mut self) -> &mut State {
        &mut self.state
    }

    /// Unlocks a lane that was locked for service, and has the next thread that locks it wake the
    /// service thread.
    pub(super) fn leave_unattended(mut self) {
        self.state.flush(&mut ());
        self.state.is_unattended = true;
        self.state.forgo_bias();
        let mut this = ManuallyDrop::new(self);
        // SAFETY: the guard is not used again.
        unlock_and_wake(unsafe { ManuallyDrop::take(&mut this.state) });
    }
}

#[cold]
#[inline(never)]
fn unlock_and_wake(mut state: BiasedGuard<State>) {
    let port = &mut state.port;
    if !port.waiting.wakeups.is_empty() {
        port.waiting.pollers.last_wake = port.now;
    }
    let wakeups = std::mem::take(&mut port.waiting.wakeups);
    if std::mem::take(&mut port.sends_unlocked) {
        let parcel = port.ring.detach();
        drop(state);
        parcel.iter().for_each(Parcel::send);
    } else {
        drop(state);
    }
    wakeups.wake();
}

impl<P: Protocol> Drop for Guard<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
    }
}

impl<P: Protocol> Guard<'_, P> {
    /// Runs `action` and unlocks, without a call to move or drop the guard.
    #[inline(always)]
    fn run<R>(self, action: impl FnOnce(&mut Self) -> R) -> R {
        /// Unwinds without the guard's address, so that it can stay in registers.
        struct Unwinding<'a, P: Protocol>(ManuallyDrop<Guard<'a, P>>);
        impl<P: Protocol> Drop for Unwinding<'_, P> {
            #[inline(always)]
            fn drop(&mut self) {
                // SAFETY: it is not used again.
                drop_cold(unsafe { ManuallyDrop::take(&mut self.0) });
            }
        }
        #[cold]
        #[inline(never)]
        fn drop_cold<T>(_: T) {}

        let mut guard = Unwinding(ManuallyDrop::new(self));
        let result = action(&mut guard.0);
        ManuallyDrop::new(guard).0.release();
        result
    }

    /// The guard must not be used afterwards. Nothing unwinds from here.
    #[inline(always)]
    fn release(&mut self) {
        let (own, state) = self.split();
        state.flush(own);
        // SAFETY: the guard is not used again.
        let mut state = unsafe { ManuallyDrop::take(&mut self.state) };
        debug_assert!(!(state.is_by_bias() && state.is_unattended));
        if state.is_by_bias() && state.port.waiting.wakeups.is_unused() {
            return state.unlock();
        }
        let was_unattended = std::mem::take(&mut state.is_unattended);
        unlock_and_wake(state);
        if was_unattended {
            self.lane.host.service.wake_soon();
        }
    }
}

impl<P: Protocol> Deref for Guard<'_, P> {
    type Target = P;

    #[inline(always)]
    fn deref(&self) -> &P {
        // SAFETY: as in `split`.
        unsafe { self.protocol.as_ref() }
    }
}

impl<P: Protocol> DerefMut for Guard<'_, P> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut P {
        self.parts().0
    }
}
