//! Keeping the ids of transmit timestamps (`SOF_TIMESTAMPING_OPT_ID`) in step across a hand-off.
//!
//! The kernel counts them from where the stream stood when the flag was set, and remembers that place
//! through a disconnect. So the socket is first connected there, for a moment and in silence.

use std::os::fd::BorrowedFd;

use libc::{SOF_TIMESTAMPING_OPT_ID, SOF_TIMESTAMPING_OPT_ID_TCP, SOL_SOCKET};
use serde::{Deserialize, Serialize};
use warmwire_stack::{Snapshot, State};

use super::repair::{Queue, Repair};
use super::replay::ReplayFilter;
use super::{NEW_ATTEMPT, Placement, RestoreError, Step};
use crate::sockopt;

/// A connection's `SO_TIMESTAMPING`, if that has `OPT_ID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StampIds {
    /// The option's value.
    pub flags: u32,
    /// It was set as `SO_TIMESTAMPING_NEW`.
    pub is_new: bool,
    /// The sequence number of the byte whose id is zero.
    pub first: u32,
}

/// Leaves `socket` unconnected, though bound.
pub(super) fn prepare(
    socket: BorrowedFd<'_>,
    (snapshot, placement): (&Snapshot, &Placement),
    ids: StampIds,
) -> Result<(), RestoreError> {
    let first = match snapshot.state {
        State::SynSent => ids.first.wrapping_add(NEW_ATTEMPT),
        _ => ids.first,
    };
    let name = match ids.is_new {
        true => libc::SO_TIMESTAMPING_NEW,
        false => libc::SO_TIMESTAMPING,
    };
    // It is dropped after the repair, so the socket never answers the peer.
    let _filter;
    let repair = Repair::begin(socket, &snapshot.flow, placement.interface)?;
    _filter = ReplayFilter::attach(socket).map_err(Step::Filter.failed())?;
    (repair.start_at(Queue::Send, first)).map_err(Step::Repair.failed())?;
    repair.bind().map_err(Step::Bind.failed())?;
    repair.connect().map_err(Step::Connect.failed())?;
    // An earlier attempt may have left the flag on.
    let without = ids.flags & !(SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_ID_TCP);
    [without, ids.flags]
        .iter()
        .try_for_each(|flags| sockopt::set(socket, SOL_SOCKET, name, flags))
        .map_err(Step::Repair.failed())
}
