//! Timestamps of a socket whose datagrams go partly by rings and partly by the kernel.
//!
//! Each lane and the kernel's socket have an error queue, and the kernel counts `OPT_ID` by its own
//! sends alone. The program sees one queue and one count.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::num::NonZeroU64;
use std::time::Duration;

use libc::*;
use rustix::io::{Errno, Result};
use warmwire_ring::Stamps;

use super::State;
use crate::descriptors::Reason;
use crate::lane::{Port, wall_clock};
use crate::sys::message::{self, Message};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::{self, kernel};
use crate::transport::{Control, Inbound, Outbound, SendPoints, StampReport, Timestamps, control};
use crate::udp::lane::{Datagram, StampRequest};

/// What libc lacks.
const SCM_TS_OPT_ID: c_int = 81;
/// How many of the latest stamps, and of the latest changes of way, are remembered.
const MOST_REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Stamping {
    ids: Ids,
    /// Where each stamp that is yet to be read will be, in order: on a lane, or else in the kernel.
    turns: VecDeque<Option<u8>>,
    /// What `SIOCGSTAMP` gives. `None` until the program has first asked.
    last_arrival: Option<Result<Duration>>,
}

/// `OPT_ID`'s count.
#[derive(Default)]
struct Ids {
    by_rings: u32,
    by_kernel: u32,
    /// From each of these ids of the kernel's on, how many the rings had used.
    gaps: VecDeque<(u32, u32)>,
}

impl Ids {
    fn next(&self) -> u32 {
        self.by_rings.wrapping_add(self.by_kernel)
    }

    fn use_in_kernel(&mut self) {
        if self.gaps.back().map_or(0, |gap| gap.1) != self.by_rings {
            push_bounded(&mut self.gaps, (self.by_kernel, self.by_rings));
        }
        self.by_kernel = self.by_kernel.wrapping_add(1);
    }

    /// The program's id for one of the kernel's.
    fn translate(&self, id: u32) -> u32 {
        let is_before = |gap: &&(u32, u32)| id.wrapping_sub(gap.0) as i32 >= 0;
        id.wrapping_add(self.gaps.iter().rfind(is_before).map_or(0, |gap| gap.1))
    }

    /// Rewrites the id in the control messages of an entry of the kernel's error queue.
    fn translate_in(&self, room: &mut [u8]) {
        let id = control::messages(room)
            .flatten()
            .find_map(|(level, kind, data)| {
                let is_error =
                    [(SOL_IP, IP_RECVERR), (SOL_IPV6, IPV6_RECVERR)].contains(&(level, kind));
                let id = data.get(12..)?.first_chunk::<4>()?;
                (is_error && data[4] == SO_EE_ORIGIN_TIMESTAMPING)
                    .then(|| (id.as_ptr().addr() - room.as_ptr().addr(), *id))
            });
        if let Some((at, id)) = id {
            room[at..at + 4].copy_from_slice(&self.translate(u32::from_ne_bytes(id)).to_ne_bytes());
        }
    }
}

fn push_bounded<T>(list: &mut VecDeque<T>, item: T) {
    if list.len() == MOST_REMEMBERED {
        list.pop_front();
    }
    list.push_back(item);
}

/// Whether a datagram gets a stamp, and so an id. `TX_ACK` means nothing to UDP.
pub fn stamps_datagrams(points: SendPoints) -> bool {
    points.has(
        SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_TX_HARDWARE,
    )
}

/// A datagram's stamps. If it came before its lane began to stamp, that is when the lane took it in.
pub fn arrival(datagram: &Datagram) -> Stamps {
    let age = || {
        sys::now()
            .saturating_duration_since(datagram.arrived)
            .as_nanos() as u64
    };
    let estimate = || NonZeroU64::new(sys::wall_nanos().saturating_sub(age()));
    Stamps {
        software: datagram.stamps.software.or_else(estimate),
        ..datagram.stamps
    }
}

impl State {
    /// Whether the kernel could give a hardware stamp that these flags ask for, and a lane cannot.
    pub(super) fn would_miss_stamps(&self, flags: u32) -> bool {
        let misses =
            |fd| Ok((self.udp.lanes()).any(|it| it.withholds_stamps(flags, kernel::borrow(fd))));
        flags & (SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_TX_HARDWARE) != 0
            && self.file.with_fd(misses) == Ok(true)
    }

    /// Follows a change of options. Ids start again when they are switched on.
    pub(super) fn follow_timestamps(&mut self, before: Timestamps) {
        self.is_stale |= self.obstacle == Some(Reason::SocketOption);
        if self.options.timestamps.has(SOF_TIMESTAMPING_OPT_ID)
            && !before.has(SOF_TIMESTAMPING_OPT_ID)
        {
            self.stamping.ids = Ids::default();
        }
    }

    /// Has a lane stamp its frames, if the socket wants that.
    pub(super) fn start_stamping(&self, port: &mut Port) {
        if self.options.timestamps.is_on() || self.keeps_last_arrival() {
            port.start_stamping(self.options.timestamps.wants_hardware());
        }
    }

    /// The stamps that a send asks for. It hands the socket off if they are beyond us.
    pub(super) fn stamp_request(&mut self, request: &Outbound) -> Outcome<Option<StampRequest>> {
        let wanted = self.options.timestamps;
        let mut points = wanted.send_points();
        for (level, kind, data) in control::messages(request.control).flatten() {
            if Timestamps::is_timestamping(level, kind)
                || (level, kind) == (SOL_SOCKET, SCM_TS_OPT_ID)
            {
                let asked = control::send_points(level, kind, data);
                let Some(asked) = asked.filter(|it| !self.would_miss_stamps(it.flags())) else {
                    self.hand_off(Reason::Call.naming("a timestamp's control message"));
                    return Err(Stop::Kernel);
                };
                points = asked;
            }
        }
        let has_ids = wanted.has(SOF_TIMESTAMPING_OPT_ID);
        Ok(stamps_datagrams(points).then(|| StampRequest {
            wanted,
            points,
            id: if has_ids { self.stamping.ids.next() } else { 0 },
            key: self.key,
        }))
    }

    /// Notes a stamped datagram that has left by a lane, or else by the kernel.
    pub(super) fn note_stamped(&mut self, stamp: &StampRequest, lane: Option<u8>) {
        let Stamping { ids, turns, .. } = &mut self.stamping;
        match lane {
            _ if !stamp.wanted.has(SOF_TIMESTAMPING_OPT_ID) => {}
            Some(_) => ids.by_rings = ids.by_rings.wrapping_add(1),
            None => ids.use_in_kernel(),
        }
        let sent = SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_TX_HARDWARE;
        for points in [SOF_TIMESTAMPING_TX_SCHED, sent] {
            if stamp.points.has(points) {
                push_bounded(turns, lane);
            }
        }
    }

    /// Makes the kernel's send here, since only one that succeeds uses an id.
    pub(super) fn send_stamped_by_kernel(
        &mut self,
        request: &Outbound,
        stamp: &StampRequest,
    ) -> Outcome<usize> {
        let send = |fd| {
            message::send(
                fd,
                request.buffers,
                request.to,
                request.control,
                request.flags,
            )
        };
        let outcome = match self.file.with_fd(send) {
            // The real call waits for room.
            Err(Errno::AGAIN)
                if request.flags & MSG_DONTWAIT == 0 && !self.file.is_nonblocking() =>
            {
                Err(Stop::Kernel)
            }
            outcome => Ok(outcome?),
        };
        self.note_stamped(stamp, None);
        outcome
    }

    /// `MSG_ERRQUEUE`.
    pub(super) fn receive_error(&mut self, request: &mut Inbound) -> Result<()> {
        while let Some(turn) = self.stamping.turns.pop_front() {
            if self.take_error(turn, request)? {
                return Ok(());
            }
        }
        // An ICMP error, or a stamp that was late for its turn.
        for place in self.lanes.map(Some).chain([None]) {
            if self.take_error(place, request)? {
                return Ok(());
            }
        }
        Err(Errno::AGAIN)
    }

    /// False if that lane, or else the kernel, has no entry.
    fn take_error(&self, lane: Option<u8>, request: &mut Inbound) -> Result<bool> {
        let Some(index) = lane else {
            let receive =
                |fd| message::receive(fd, request.buffers, request.control, request.flags);
            request.message = match self.file.with_fd(receive) {
                Err(Errno::AGAIN) => return Ok(false),
                outcome => outcome?,
            };
            if self.options.timestamps.has(SOF_TIMESTAMPING_OPT_ID) {
                (self.stamping.ids)
                    .translate_in(&mut request.control[..request.message.control_len]);
            }
            return Ok(true);
        };
        let pop = || {
            self.udp
                .lane(index)?
                .lock()
                .endpoint(self.key)?
                .errors
                .pop()
        };
        let Some(stamp) = pop() else {
            return Ok(false);
        };
        let report = StampReport {
            stamp,
            wanted: self.options.timestamps,
            is_v6: self.is_v6,
        };
        let mut control = Control::new(request.control, request.flags);
        request.message = Message {
            len: control.put_report(&report, request.buffers),
            source: None,
            control_len: control.used,
            flags: control.flags,
        };
        Ok(true)
    }

    /// Whether each receive must be noted, which the fast path does not do.
    pub(super) fn keeps_last_arrival(&self) -> bool {
        self.stamping.last_arrival.is_some()
    }

    /// Notes when the datagram came that a receive is giving. As on Linux, an option that would report
    /// that takes the place of `SIOCGSTAMP`.
    pub(super) fn note_arrival_time(&mut self, time: impl FnOnce(&Self) -> Result<Duration>) {
        if self.keeps_last_arrival() && !self.options.timestamps.may_report_arrivals() {
            self.stamping.last_arrival = Some(time(self));
        }
    }

    /// `SIOCGSTAMP`. The first call has later datagrams stamped, and gives the present for an earlier one.
    pub(super) fn last_arrival(&mut self) -> Result<Duration> {
        if let Some(last) = self.stamping.last_arrival {
            return last;
        }
        let _ = self.file.with_fd(message::last_stamp);
        let (received, _) = self.totals();
        let has_time =
            received.ring + received.kernel > 0 && !self.options.timestamps.may_report_arrivals();
        let last = as_duration(wall_clock().filter(|_| has_time));
        self.stamping.last_arrival = Some(last);
        for lane in self.own_lanes() {
            let mut locked = lane.lock();
            self.start_stamping(locked.port());
            (locked.endpoint(self.key).into_iter()).for_each(|endpoint| endpoint.credit = 0);
        }
        last
    }
}

pub fn as_duration(stamp: Option<NonZeroU64>) -> Result<Duration> {
    Ok(Duration::from_nanos(stamp.ok_or(Errno::NOENT)?.get()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_ids_keep_their_places_among_the_rings() {
        let mut ids = Ids {
            by_kernel: u32::MAX - 20,
            ..Ids::default()
        };
        let (mut random, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..200 {
            if random.bool() {
                expected.push((ids.by_kernel, ids.next()));
                ids.use_in_kernel();
            } else {
                ids.by_rings += 1;
            }
        }
        for (kernels, programs) in expected {
            assert_eq!(ids.translate(kernels), programs);
        }
    }
}
