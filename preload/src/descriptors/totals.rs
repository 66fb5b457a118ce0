//! Counts connections by what became of them, for `warmwire stat`. Each count is one atomic
//! addition, and may be made under any lock.

use std::os::fd::RawFd;
use std::sync::OnceLock;

use warmwire_host::stats::{Cause, Counters, Outcome, Row};

use super::Reason;

/// These are statics because a forked child is meant to go on counting in its parent's totals.
static COUNTERS: OnceLock<Option<Counters>> = OnceLock::new();
static ROWS: [OnceLock<Row>; Reason::INDICES] = [const { OnceLock::new() }; Reason::INDICES];

/// Readies the totals for this process. Without them, the program runs all the same.
pub fn start() {
    let make = || Counters::new().inspect_err(|error| tracing::info!("no totals: {error}"));
    if let Some(counters) = COUNTERS.get_or_init(|| make().ok()) {
        counters.prepare();
    }
}

/// The file that they are in, which a forked child keeps.
pub fn descriptor() -> Option<RawFd> {
    counters().map(Counters::descriptor)
}

/// A connection has begun on a lane, by `connect` or `accept`.
#[inline]
pub fn offloaded() {
    if let Some(counters) = counters() {
        counters.count(Outcome::Offloaded, Row::default());
    }
}

/// A connection has begun on the kernel, by `connect` or `accept`.
pub fn left_to_kernel(reason: Reason) {
    count(Outcome::LeftToKernel, reason);
}

/// A connection has gone from a lane to the kernel.
pub fn handed_off(reason: Reason) {
    count(Outcome::HandedOff, reason);
}

/// A connection has come to a lane from the kernel, which had it for `reason`.
pub fn taken_over(reason: Reason) {
    count(Outcome::TakenOver, reason);
}

#[inline]
fn counters() -> Option<&'static Counters> {
    COUNTERS.get()?.as_ref()
}

fn count(outcome: Outcome, reason: Reason) {
    let Some(counters) = counters() else {
        return;
    };
    let row = ROWS[reason.index()].get_or_init(|| {
        counters.row(&Cause {
            code: reason.code(),
            name: reason.name().unwrap_or_default().into(),
            text: reason.text().into(),
        })
    });
    counters.count(outcome, *row);
}
