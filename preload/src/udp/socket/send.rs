//! Sending. Whatever a ring cannot take as it is, errors included, is left to the real call.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::SocketAddr;

use libc::{MSG_CONFIRM, MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL};
use rustix::io::Errno;

use super::State;
use crate::descriptors::Reason;
use crate::sys::kernel;
use crate::sys::outcome::{Attempt, Outcome, Stop};
use crate::transport::{Outbound, Overrides};
use crate::udp::UdpLane;
use crate::udp::lane::{Letter, Locked, StampRequest, Terms, Unsent};

const PLAIN_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CONFIRM;

#[inline(always)]
fn letter<'a>(
    terms: &Terms,
    buffers: &'a [IoSlice],
    to: Option<&SocketAddr>,
    mut overrides: Overrides,
) -> Option<Letter<'a>> {
    Some(Letter {
        to: terms.destination(to, &mut overrides)?,
        overrides,
        buffers,
        len: buffers.iter().map(|buffer| buffer.len()).sum(),
        stamp: None,
    })
}

/// The fast path.
#[inline(always)]
pub fn try_send(
    locked: &mut Locked,
    key: u32,
    buffers: &[IoSlice],
    flags: c_int,
    to: Option<&SocketAddr>,
) -> Attempt {
    // If a datagram has come since the last send, the lane has been polled since then too.
    if !locked.endpoint(key).is_some_and(|it| it.has_answer) {
        locked.poll();
    }
    let (datagrams, port) = locked.parts();
    let offloads_checksum = datagrams.lane.capabilities.checksum;
    if flags & !PLAIN_FLAGS == 0
        && let Some(endpoint) = datagrams.endpoint(key)
        && !endpoint.may_have_error(port.now)
        && let Some(letter) = letter(&endpoint.terms, buffers, to, Overrides::default())
        && endpoint
            .send(port, offloads_checksum, &letter, false)
            .is_ok()
    {
        datagrams.counters().sent += 1;
        return Attempt::moved(letter.len);
    }
    Attempt::DECLINED
}

impl State {
    /// Fails with `EAGAIN` while the ring is full.
    pub(super) fn send(&mut self, request: &Outbound) -> Outcome<usize> {
        if request.flags & MSG_MORE != 0 {
            // The kernel then builds one datagram from several calls.
            self.hand_off(Reason::Call.naming("MSG_MORE"));
            return Err(Stop::Kernel);
        }
        let stamp = self.stamp_request(request)?;
        let mut outcome = self.send_on_ring(request, stamp.as_ref());
        if outcome == Err(Stop::Kernel) {
            if let Some(stamp) = &stamp {
                outcome = self.send_stamped_by_kernel(request, stamp);
            }
            self.sent.kernel += 1;
            self.note_kernel_use();
        }
        outcome
    }

    fn send_on_ring(&mut self, request: &Outbound, stamp: Option<&StampRequest>) -> Outcome<usize> {
        let terms = Terms {
            is_v6: self.is_v6,
            peer: self.place.peer,
            receive_buffer: 0,
            hears_errors: false,
            has_urgent_errors: false,
        };
        let is_plain = request.flags & !PLAIN_FLAGS == 0 && self.options.kernel_sends == 0;
        let overrides = request.overrides.filter(|_| is_plain).ok_or(Stop::Kernel)?;
        let letter = letter(&terms, request.buffers, request.to.as_ref(), overrides);
        let letter = letter
            .filter(|it| !it.to.ip.get().is_loopback())
            .ok_or(Stop::Kernel)?;
        let letter = Letter { stamp, ..letter };
        // The kernel heeds the control messages of the destination's family alone.
        if request
            .controls_v6
            .is_some_and(|is_v6| is_v6 == letter.to.ip.is_v4())
        {
            return Err(Stop::Kernel);
        }
        let host = self.carrying_host().map_err(|_| Stop::Kernel)?;
        self.follow_local_members(letter.to);
        let mut outcome = Err(Unsent::NoPath);
        if let Some(way) = self.known_way(&letter) {
            outcome = self.commit(way.ok_or(Stop::Kernel)?, &letter, request.is_last)?;
        }
        if outcome == Err(Unsent::NoPath) {
            let lane = self.make_path(host, &letter).ok_or(Stop::Kernel)?;
            outcome = self.commit(lane, &letter, request.is_last)?;
        }
        match outcome {
            Ok(()) => Ok(letter.len),
            Err(Unsent::RingFull) => {
                // Nothing tells of room in a ring, and the kernel's socket has been writable all along.
                self.watches.renew_write_edges(&self.file);
                Err(Errno::AGAIN.into())
            }
            Err(Unsent::NoPath | Unsent::TooLong) => Err(Stop::Kernel),
        }
    }

    fn commit(
        &mut self,
        lane: &UdpLane,
        letter: &Letter,
        flushes: bool,
    ) -> Outcome<Result<(), Unsent>> {
        let mut locked = lane.lock();
        let (datagrams, port) = locked.parts();
        let endpoint = datagrams.endpoint(self.key).ok_or(Stop::Kernel)?;
        if endpoint.may_have_error(port.now) {
            if self.file.with_fd(|fd| Ok(kernel::is_ready(fd, 0)))? {
                return Err(Stop::Kernel);
            }
            endpoint.note_error_check(port.now);
        }
        let outcome = endpoint.send(port, lane.capabilities.checksum, letter, true);
        datagrams.counters().sent += u64::from(outcome.is_ok());
        datagrams.needs_flush |= flushes || outcome.is_err();
        if outcome == Ok(true) {
            datagrams.announce_error(port, self.key);
        }
        drop(locked);
        if let Some(stamp) = letter.stamp.filter(|_| outcome.is_ok()) {
            self.note_stamped(stamp, Some(lane.index));
        }
        self.note_use(lane);
        Ok(outcome.map(drop))
    }

    pub(super) fn flush(&self) {
        (self.own_lanes()).for_each(|lane| lane.attached().lock_only().needs_flush = true);
    }
}
