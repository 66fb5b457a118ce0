//! A connection that the kernel carries for now, and when to try to take it over.

use std::time::Duration;

use super::loan::Loan;
use crate::descriptors::Reason;
use crate::readiness::Watch;
use crate::sys::{self, Instant};
use crate::tcp::attributes::Attributes;

/// Calls that move bytes, after which a take-over is worth its cost.
const BUSY: u32 = 16;
/// A call that moves more counts as several.
const BYTES_OF_A_CALL: usize = 8192;
/// As [`BUSY`], within [`COLD_PERIOD`], in a process that would first have to open its rings.
const BUSY_WHILE_COLD: u32 = 64;
const COLD_PERIOD: Duration = Duration::from_secs(1);
/// The wait before the first attempt. Each failure, and each earlier take-over, makes it four times as long.
const FIRST_DELAY: Duration = Duration::from_millis(1);
const MOST_QUADRUPLINGS: u8 = 7;
/// Failures after which the connection is left to the kernel for good. They take a minute or more.
const MOST_FAILURES: u8 = 10;
/// How often a busy connection asks whether its other holders have gone, and how many times.
const SHARED_DELAY: Duration = Duration::from_millis(10);
const MOST_SHARED_CHECKS: u16 = 1000;

pub struct Candidate {
    /// Its watches are in the kernel's sets, and the kernel's socket has all of its options.
    pub attributes: Attributes,
    /// Why the kernel has it.
    pub reason: Reason,
    /// The kernel made it as a client, before the rule file was asked.
    pub needs_rule_check: bool,
    pub has_moved_bytes: bool,
    /// This process has sent it to another, and is only waiting to close it.
    pub is_lent: bool,
    /// Another process has sent it, and this one has yet to check that and to read its options.
    pub loan: Option<Loan>,
    /// The service thread has it in hand.
    pub is_queued: bool,
    /// How many more of the program's calls try to lift it.
    pub hurried_calls: u8,
    pub failures: u8,
    shared_checks: u16,
    calls: u32,
    /// When `calls` was zero, or the last attempt ended.
    since: Instant,
    delay: Duration,
}

/// Whether the cause may pass, or concerns only the handshake.
pub fn is_passing(reason: Reason) -> bool {
    use Reason::*;
    matches!(
        reason.kind(),
        Firewall
            | FirewallHandshake
            | OwnPort
            | NoPorts
            | Steering
            | Overlap
            | KernelAccepted
            | UnknownHolder
            | UnknownSibling
            | Balanced
            | Overflow
            | Fork
            | Lent
            | FailedExec
            | RingFailed
            | Rerouted
            | Unanswered
            | ListenerLeft
    )
}

impl Candidate {
    pub fn new(mut attributes: Attributes, reason: Reason) -> Box<Self> {
        attributes.alter_placeholder();
        let mut candidate = Box::new(Self {
            attributes,
            reason,
            needs_rule_check: false,
            has_moved_bytes: false,
            is_lent: false,
            loan: None,
            is_queued: false,
            hurried_calls: 0,
            failures: 0,
            shared_checks: 0,
            calls: 0,
            since: Instant::default(),
            delay: Duration::ZERO,
        });
        match reason == Reason::Overflow {
            // A worker that is given connections may keep each for only a few requests.
            true => candidate.calls = BUSY,
            false => candidate.back_off(),
        }
        candidate
    }

    /// Whether the library can serve its calls on the kernel's socket, as the kernel would.
    pub fn can_be_served(&self) -> bool {
        let options = self.attributes.options();
        !self.is_lent
            && !options.timestamps.is_on()
            && options.stack.receive_low_water <= 1
            && (self.attributes.holders.as_ref()).is_none_or(|holders| holders.is_known())
    }

    /// Only the kernel knows whether a one-shot watch has fired, and a watch cannot be taken out of
    /// its set once the number that it was added under is closed.
    pub fn has_fixed_watch(&self) -> bool {
        let is_fixed = |it: &Watch| it.is_one_shot() || !self.attributes.file.has_number(it.fd);
        self.attributes.watches.iter().any(is_fixed)
    }

    /// Whether the process that sent it may still use it.
    pub fn has_lender(&self) -> bool {
        let file = &self.attributes.file;
        (self.loan).is_some_and(|loan| file.with_fd(|fd| Ok(loan.is_released(fd))) != Ok(true))
    }

    /// Counts a call that has moved bytes.
    pub fn note_call(&mut self, bytes: usize, is_cold: bool) {
        self.has_moved_bytes = true;
        let was_busy = self.calls >= BUSY_WHILE_COLD;
        self.calls = self
            .calls
            .saturating_add(bytes.div_ceil(BYTES_OF_A_CALL) as u32);
        let has_become_busy = !was_busy && self.calls >= BUSY_WHILE_COLD;
        if is_cold && has_become_busy && sys::now() > self.since + COLD_PERIOD {
            (self.calls, self.since) = (0, sys::now());
        }
    }

    pub fn is_due(&self, is_cold: bool) -> bool {
        !self.is_queued
            && self.calls >= if is_cold { BUSY_WHILE_COLD } else { BUSY }
            && sys::now() >= self.since + self.delay
    }

    /// After an attempt that failed. False if there is to be no other.
    pub fn note_failure(&mut self) -> bool {
        self.failures += 1;
        self.back_off();
        self.failures < MOST_FAILURES
    }

    /// After finding that another process holds it. False if it is time to stop asking.
    pub fn note_shared(&mut self) -> bool {
        (self.calls, self.since, self.delay) = (0, sys::now(), SHARED_DELAY);
        self.is_queued = false;
        self.shared_checks += 1;
        self.shared_checks < MOST_SHARED_CHECKS
    }

    fn back_off(&mut self) {
        let setbacks = self.failures.saturating_add(self.attributes.take_overs);
        self.delay = FIRST_DELAY * 4u32.pow(setbacks.min(MOST_QUADRUPLINGS).into());
        (self.calls, self.since, self.is_queued) = (0, sys::now(), false);
    }
}
