//! When spinning pays. It does not where nothing comes in time, nor where it keeps the thread that
//! would answer off the core.

use std::cell::Cell;
use std::time::Duration;

use warmwire_host::settings::Spin;

use super::polling::Polling;
use super::turns::Turns;
use crate::sys::settings::settings;
use crate::sys::{self, Instant};

/// After `n` futile spins in a row, a thread skips the next `2^n - 2`, up to this `n`.
const MOST_FUTILE: u32 = 8;
/// On a crowded source, a spin has this many turns however long the others take over theirs.
const TURNS: u64 = 8;
/// How often an endless spin yields its core. A yield can cost a whole time slice, so a prompt
/// answer must come before the first.
const YIELD_PERIOD: Duration = Duration::from_micros(200);
/// Keeping the caches warm takes a few microseconds, for which a frame would have to wait.
const YIELDS_PER_WARMING: u64 = 5;
/// A yield that takes this long means that another thread ran.
const SLOW_YIELD: Duration = Duration::from_micros(50);
/// After this many of those in a row, the thread sleeps rather than spins, for this long.
const SLOW_YIELDS: u32 = 3;
const SLEEPING: Duration = Duration::from_millis(50);

/// How a thread's past waits went.
struct History {
    futile: Cell<u32>,
    skips: Cell<u32>,
    /// Endless spins sleep instead until then.
    sleeps_until: Cell<Instant>,
}

thread_local! {
    static HISTORY: History = const {
        History {
            futile: Cell::new(0),
            skips: Cell::new(0),
            sleeps_until: Cell::new(Instant::from_nanos(0)),
        }
    };
    static THREAD_TURNS: Turns = const { Turns::new() };
}

/// One wait's spinning.
pub struct Spinner {
    /// When to stop, or for an endless spin, when to yield.
    next: Instant,
    sleeps_until: Instant,
    yields: u64,
    is_endless: bool,
    is_over: bool,
}

impl Spinner {
    #[inline]
    pub fn new(now: Instant) -> Self {
        let (span, is_endless) = match settings().spin {
            Spin::For(budget) => (budget, false),
            Spin::Forever => (YIELD_PERIOD, true),
        };
        HISTORY.with(|history| {
            let skips = history.skips.replace(history.skips.get().saturating_sub(1));
            Self {
                next: now + span,
                sleeps_until: history.sleeps_until.get(),
                yields: 0,
                is_endless,
                is_over: skips > 0 || span.is_zero(),
            }
        })
    }

    /// Whether to spin once more. Unless the source is crowded, only a poller spins.
    #[inline]
    pub fn goes_on(&mut self, now: Instant, polling: &mut Polling, keep_warm: impl Fn()) -> bool {
        if polling.is_crowded && !self.is_over && self.take_turn(now, polling) {
            return true;
        }
        if self.is_endless {
            let spins = now >= self.sleeps_until;
            if spins && now >= self.next {
                self.yield_core(now);
                if self.yields.is_multiple_of(YIELDS_PER_WARMING) {
                    keep_warm();
                }
            }
            return spins;
        }
        self.is_over |= !polling.is_poller();
        if !self.is_over && now >= self.next {
            self.give_up();
        }
        !self.is_over
    }

    /// Notes that the wait ended while spinning.
    #[inline]
    pub fn succeed(&self) {
        if !self.is_endless {
            HISTORY.with(|history| history.futile.set(0));
        }
    }

    fn give_up(&mut self) {
        HISTORY.with(|history| {
            let futile = (history.futile.get() + 1).min(MOST_FUTILE);
            history.futile.set(futile);
            history.skips.set((1 << futile) - 2);
        });
        self.is_over = true;
    }

    fn sleep_for_a_while(&mut self, now: Instant) {
        self.sleeps_until = now + SLEEPING;
        HISTORY.with(|history| history.sleeps_until.set(self.sleeps_until));
    }

    /// False once this wait is to take no more turns.
    #[inline(never)]
    fn take_turn(&mut self, now: Instant, polling: &mut Polling) -> bool {
        let is_spent = now >= self.next && self.yields >= TURNS;
        if !is_spent && THREAD_TURNS.with(|turns| turns.take(now)) {
            self.yields += 1;
            return true;
        }
        polling.is_crowded = false;
        match (self.is_endless, is_spent) {
            (true, true) => {}
            (true, false) => self.sleep_for_a_while(now),
            (false, true) => self.give_up(),
            (false, false) => self.is_over = true,
        }
        false
    }

    #[cold]
    fn yield_core(&mut self, before: Instant) {
        rustix::thread::sched_yield();
        let now = sys::now();
        let slow = HISTORY.with(|history| {
            let is_slow = now > before + SLOW_YIELD;
            let slow = if is_slow { history.futile.get() + 1 } else { 0 };
            history.futile.set(slow.min(SLOW_YIELDS));
            slow
        });
        if slow >= SLOW_YIELDS {
            self.sleep_for_a_while(now);
        }
        self.next = now + YIELD_PERIOD;
        self.yields += 1;
    }
}
