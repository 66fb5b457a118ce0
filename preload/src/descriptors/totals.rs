//! Counts connections by what became of them, for `warmwire stat`. Each count is one atomic
//! addition, and may be made under any lock.

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use rustix::process::{Resource, getrlimit};
use warmwire_host::stats::{Cause, Counters, Outcome, Row};

use super::{Origin, Reason};

/// Below this hard limit, the program may miss the descriptor that the totals take.
const LEAST_OPEN_FILES: u64 = 128;

/// These are statics because a forked child is meant to go on counting in its parent's totals.
static COUNTERS: OnceLock<Option<Counters>> = OnceLock::new();
static ROWS: [OnceLock<Row>; Reason::INDICES] = [const { OnceLock::new() }; Reason::INDICES];
/// The index of the reason for which the process offloads nothing, once it has one.
static ENDED: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Readies the totals for this process. Without them, the program runs all the same.
pub fn start() {
    let make = || Counters::new().inspect_err(|error| tracing::info!("no totals: {error}"));
    let has_room = || (getrlimit(Resource::Nofile).maximum).is_none_or(|it| it >= LEAST_OPEN_FILES);
    if let Some(counters) = COUNTERS.get_or_init(|| has_room().then(make)?.ok()) {
        counters.prepare();
    }
    Origin::prefault();
}

/// Notes why the process offloads no more. Counting for that reason then allocates nothing, and so
/// needs neither the library's stack nor a system call.
pub fn end_offload(reason: Reason) {
    if let Some(counters) = counters() {
        row(counters, reason);
    }
    ENDED.store(reason.index(), Release);
}

/// What [`end_offload`] was last given.
pub fn why_ended() -> Option<Reason> {
    Reason::from_index(ENDED.load(Acquire))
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

/// A `connect` or `listen` has failed for `WARMWIRE_REQUIRE=all`.
pub fn refused(reason: Reason) {
    count(Outcome::Refused, reason);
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
    if let Some(counters) = counters() {
        counters.count(outcome, row(counters, reason));
    }
}

fn row(counters: &Counters, reason: Reason) -> Row {
    *ROWS[reason.index()].get_or_init(|| {
        counters.row(&Cause {
            code: reason.code(),
            name: reason.name().unwrap_or_default().into(),
            text: reason.text().into(),
        })
    })
}
