//! Restoring a live connection into a kernel socket, with `TCP_REPAIR`.
//!
//! The kernel cannot be told about ECN, the congestion window or the round-trip time: it goes on
//! without the first, and learns the others anew. Of the errors that end a connection it can be
//! given `ECONNREFUSED`, `ECONNRESET` and `EPIPE`; any other becomes `ECONNRESET`.

mod error;
pub(crate) mod repair;
mod replay;
mod stamp_ids;
mod synchronized;
mod time_wait;

pub(crate) use replay::MARK;
use std::os::fd::BorrowedFd;

use serde::{Deserialize, Serialize};
use warmwire_stack::{Failure, Fin, Snapshot, State};

pub use error::{RestoreError, Step};
use repair::{Queue, Repair};
use replay::Replay;
pub use stamp_ids::StampIds;
pub use time_wait::replace_time_wait;

/// How far a repeated handshake starts from the first: beyond any window that a SYN-ACK offers.
const NEW_ATTEMPT: u32 = 1 << 24;
/// The largest shift of RFC 7323.
const MAX_SCALE: u8 = 14;

/// Where a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The interface that is the scope of link-local addresses.
    pub interface: u32,
}

/// Makes `socket` carry the connection on. Needs `CAP_NET_ADMIN`, and never waits for the peer.
///
/// `socket` is a TCP socket that was never connected. It may be bound to the connection's port, and
/// may be `AF_INET6` for an IPv4 flow. Its options are kept, but for a socket filter. After an error
/// the peer has seen nothing and the socket is unconnected, though perhaps bound.
pub fn restore(
    socket: BorrowedFd<'_>,
    snapshot: &Snapshot,
    placement: &Placement,
) -> Result<(), RestoreError> {
    restore_with(socket, snapshot, placement, None, None)
}

/// The same, with a raw socket of the flow's family that is open already, and the ids of timestamps.
pub(crate) fn restore_with(
    socket: BorrowedFd<'_>,
    snapshot: &Snapshot,
    placement: &Placement,
    raw: Option<BorrowedFd<'_>>,
    ids: Option<StampIds>,
) -> Result<(), RestoreError> {
    if !is_consistent(snapshot) {
        return Err(RestoreError::Inconsistent);
    }
    match restore_once(socket, snapshot, placement, raw, ids) {
        Err(RestoreError::Kernel {
            step: Step::Connect,
            errno: libc::EADDRNOTAVAIL,
        }) if time_wait::end(&snapshot.flow, placement) => {
            restore_once(socket, snapshot, placement, raw, ids)
        }
        outcome => outcome,
    }
}

fn restore_once(
    socket: BorrowedFd<'_>,
    snapshot: &Snapshot,
    placement: &Placement,
    raw: Option<BorrowedFd<'_>>,
    ids: Option<StampIds>,
) -> Result<(), RestoreError> {
    if let Some(ids) = ids {
        stamp_ids::prepare(socket, (snapshot, placement), ids)?;
    }
    let repair = Repair::begin(socket, &snapshot.flow, placement.interface)?;
    match (snapshot.state, snapshot.failure) {
        (State::SynSent, _) => connect_again(repair, snapshot),
        (State::Closed, Some(Failure::Refused)) if snapshot.unread.is_empty() => {
            repair.get_refused().map_err(Step::Connect.failed())?;
            replay::await_refusal(socket);
            repair.finish();
            Ok(())
        }
        _ => {
            let replay = Replay::new(socket, snapshot, placement.interface, raw);
            synchronized::restore(repair, replay, snapshot)
        }
    }
}

/// The kernel's SYN has its own window scale and clock, so the peer must not take it for a copy of
/// ours. With another sequence number, the two ends discard the first attempt (RFC 9293, 3.5.1).
fn connect_again(repair: Repair<'_>, snapshot: &Snapshot) -> Result<(), RestoreError> {
    let sequence = snapshot.send_unacknowledged.wrapping_add(NEW_ATTEMPT);
    repair
        .start_at(Queue::Send, sequence)
        .map_err(Step::Repair.failed())?;
    repair.bind().map_err(Step::Bind.failed())?;
    repair.start_connecting().map_err(Step::Connect.failed())?;
    repair.finish();
    Ok(())
}

fn is_consistent(snapshot: &Snapshot) -> bool {
    let ends = [snapshot.flow.local, snapshot.flow.remote];
    let scale = snapshot.window_scale.unwrap_or_default();
    let has_ended = matches!(snapshot.state, State::Closed | State::TimeWait);
    let queues_suit_fin = match snapshot.fin {
        Fin::None | Fin::Queued => true,
        Fin::Sent => snapshot.unsent.is_empty(),
        Fin::Acknowledged => snapshot.unsent.is_empty() && snapshot.unacknowledged.is_empty(),
    };
    ends[0].is_ipv6() == ends[1].is_ipv6()
        && ends.iter().all(|end| {
            end.port() != 0 && !end.ip().is_unspecified() && end.ip().to_canonical() == end.ip()
        })
        && scale.send.max(scale.receive) <= MAX_SCALE
        && (has_ended || queues_suit_fin)
}
