//! Sends what the protocols have to send: at once, or with the rest of a [batch](super::batch).

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use branches::unlikely;

use super::{Port, Protocol, State};
use crate::sys::{self, run_delay, thread};

impl State {
    /// Sends and announces whatever the lock's holder has caused.
    #[inline(always)]
    pub fn flush<P: Protocol>(&mut self, own: &mut P) {
        match unlikely(self.port.batch.is_open()) {
            true => self.flush_or_hold(own),
            false => self.flush_now(own),
        }
    }

    #[inline(always)]
    fn flush_now<P: Protocol>(&mut self, own: &mut P) {
        flush(own, &mut self.port);
        (self.protocols).each_other(own, |other| flush(other, &mut self.port));
    }

    #[inline(never)]
    fn flush_or_hold<P: Protocol>(&mut self, own: &mut P) {
        let port = &mut self.port;
        let is_own_turn = port.batch.is_owned_by(thread::address());
        if is_own_turn && !port.batch.is_due(port.now) && !port.is_observed {
            let mut has_output = port.ring.has_unsent() || (own.is_batched() && own.has_output());
            (self.protocols).each_other(own, |it| has_output |= it.is_batched() && it.has_output());
            if has_output && port.batch.add() {
                hold(own, port);
                return (self.protocols).each_other(own, |other| hold(other, port));
            }
        } else if is_own_turn {
            if self.close_batch(own) && !self.port.is_observed {
                // Sending has taken time.
                self.port.batch.renew(thread::address(), sys::now());
            }
            return;
        }
        self.flush_now(own);
        self.port.ring.flush();
    }

    /// Lets the calling thread's output wait until it is back for more events, or has been at these
    /// for a while.
    pub fn begin_turn(&mut self, events: usize) {
        // A stamp or a capture is to show when the program wrote.
        if !self.port.is_observed {
            (self.port.batch).open(thread::address(), self.port.now, events);
        }
    }

    /// Sends what was held.
    #[inline(always)]
    pub fn end_turn<P: Protocol>(&mut self, own: &mut P) {
        if self.port.batch.is_open() {
            self.port.now = sys::now();
            self.close_batch(own);
        }
    }

    /// The same, but another thread's turn goes on for a while: that thread may only have lost its core.
    pub fn interrupt_turn<P: Protocol>(&mut self, own: &mut P) {
        if !self.port.batch.is_open() {
            return;
        }
        self.port.now = sys::now();
        let batch = &self.port.batch;
        if batch.is_owned_by(thread::address()) || batch.is_abandoned(self.port.now) {
            self.close_batch(own);
        } else {
            self.flush_now(own);
            self.port.ring.flush();
        }
    }

    /// True if that was in time.
    #[inline(never)]
    fn close_batch<P: Protocol>(&mut self, own: &mut P) -> bool {
        let Port { batch, now, .. } = &mut self.port;
        let is_own = batch.is_owned_by(thread::address());
        let is_prompt = batch.close(*now, || match is_own {
            true => run_delay::take(*now),
            false => Duration::ZERO,
        });
        run_delay::forget_old(*now);
        self.flush_now(own);
        self.port.ring.flush();
        is_prompt
    }
}

#[inline(always)]
fn flush<P: Protocol + ?Sized>(protocol: &mut P, port: &mut Port) {
    /// It runs in a destructor, where a second panic would abort the program.
    #[inline(never)]
    fn caught<P: Protocol + ?Sized>(protocol: &mut P, port: &mut Port) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            protocol.transmit_and_flush(port);
            protocol.announce(port);
        }));
        if let Err(panic) = outcome {
            drop(panic);
        }
    }
    if unlikely(protocol.has_output()) {
        caught(protocol, port);
    }
}

fn hold<P: Protocol + ?Sized>(protocol: &mut P, port: &mut Port) {
    match protocol.is_batched() {
        // As in `flush`.
        true => _ = catch_unwind(AssertUnwindSafe(|| protocol.announce(port))),
        false => flush(protocol, port),
    }
}
