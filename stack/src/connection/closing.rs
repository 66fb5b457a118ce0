//! FINs, resets and the end of a connection (RFC 9293, 3.6), as Linux's sockets show them.

use std::net::Shutdown;
use std::time::Duration;

use super::{Connection, Deadlines, Due, Loss};
use crate::buffer::Reassembly;
use crate::lazy::Lazy;
use crate::sequence::Seq;
use crate::shared::Shared;
use crate::time_wait::TimeWaitState;
use crate::wire::{Flags, Header, Reply};
use crate::{Failure, Fin, Instant, IoError, Readiness, State};

impl Connection {
    pub fn has_timestamps(&self) -> bool {
        self.extensions.timestamps
    }

    pub fn shutdown(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        how: Shutdown,
    ) -> Result<(), IoError> {
        if self.state.is_connecting() {
            self.disconnect(shared, now);
            return Ok(());
        }
        self.rx.shut |= how != Shutdown::Write;
        if how != Shutdown::Read {
            self.queue_fin(shared);
        }
        self.wake(shared, Readiness::all());
        match self.state {
            State::Closed => Err(IoError::NotConnected),
            _ => Ok(()),
        }
    }

    pub fn has_peer_fin(&self) -> bool {
        self.rx.fin
    }

    fn queue_fin(&mut self, shared: &mut Shared) {
        self.tx.shut = true;
        self.state = match self.state {
            State::Established => State::FinWait1,
            State::CloseWait => State::LastAck,
            _ => return,
        };
        self.tx.fin = Fin::Queued;
        self.want_transmit(shared);
    }

    /// The program closes the socket. The caller then gives the connection a new `Owner`.
    pub fn close(&mut self, shared: &mut Shared, now: Instant) {
        // RFC 2525, 2.17: the peer must learn that its data was not read.
        if self.rx.unread > 0 || self.state.is_connecting() {
            return self.abort(shared, now, None);
        }
        self.rx.shut = true;
        self.queue_fin(shared);
    }

    /// Nobody holds it, and only the peer's FIN is missing: wait for that, but not for ever.
    pub fn await_fin(&mut self, shared: &mut Shared, now: Instant) {
        let timeout = match self.options.extra.fin_timeout {
            None => shared.defaults.fin_timeout,
            Some(0) => return self.abort(shared, now, None),
            Some(seconds) => Duration::from_secs(seconds.into()),
        };
        self.deadlines.idle = now + timeout;
        self.schedule(shared, self.deadlines.idle);
    }

    /// Ends it, with a reset where Linux sends one.
    pub fn abort(&mut self, shared: &mut Shared, now: Instant, failure: Option<Failure>) {
        let both_fins_out = self.rx.fin && self.tx.fin >= Fin::Sent && self.tx.buffered == 0;
        let silent = both_fins_out && self.rx.unread == 0;
        if !matches!(self.state, State::Closed | State::SynSent) && !silent {
            let flags = Flags::RST | Flags::ACK;
            (shared.replies).extend(self.reset_at(now, self.acceptable_seq(), flags));
        }
        self.end(shared, failure);
    }

    pub(super) fn reset_at(&self, now: Instant, seq: Seq, flags: Flags) -> Option<Reply> {
        let acknowledges = flags.contains(Flags::ACK);
        let header = Header {
            seq,
            ack: if acknowledges { self.rx.next } else { Seq(0) },
            flags,
            timestamp: self.timestamp(now).filter(|_| acknowledges),
            ..Header::default()
        };
        Reply::new(self.key, self.route(), header)
    }

    pub(super) fn on_reset(&mut self, shared: &mut Shared) {
        shared.counters.resets_in += 1;
        let failure = match self.state {
            State::SynSent => Failure::Refused,
            State::CloseWait => Failure::BrokenPipe,
            _ => Failure::Reset,
        };
        self.end(shared, Some(failure));
    }

    /// The peer's FIN has arrived in order.
    pub(super) fn on_fin(&mut self, shared: &mut Shared, now: Instant) {
        self.rx.next += 1;
        (self.rx.fin, self.rx.shut) = (true, true);
        self.rx.reassembly = Reassembly::default();
        if self.rx.unread == 0 {
            self.rx.pages.clear(&mut shared.pool);
        }
        if self.state == State::Established {
            self.state = State::CloseWait;
            // Our own FIN usually follows, and carries the ACK.
            self.hold_ack(shared, now);
        } else {
            let acknowledged = self.state == State::FinWait2;
            self.state = if acknowledged {
                State::TimeWait
            } else {
                State::Closing
            };
            self.owe(shared, Due::ACK);
        }
        self.wake(shared, Readiness::all());
    }

    /// Moves on if the last ACK covered our FIN.
    pub(super) fn on_fin_acknowledged(&mut self, shared: &mut Shared) {
        if self.tx.fin != Fin::Sent || self.tx.unacknowledged != self.tx.next {
            return;
        }
        self.tx.fin = Fin::Acknowledged;
        match self.state {
            State::FinWait1 => self.state = State::FinWait2,
            State::Closing => self.state = State::TimeWait,
            _ => return self.end(shared, None),
        }
        self.wake(shared, Readiness::all());
    }

    /// What TIME_WAIT needs to remember. Sends the ACK that is still owed.
    pub fn time_wait_state(&mut self, shared: &mut Shared, now: Instant) -> TimeWaitState {
        let time_wait = TimeWaitState {
            key: self.key,
            path: self.path.given,
            hop_limit: self.options.hop_limit,
            traffic_class: self.options.traffic_class,
            send_next: self.tx.next,
            receive_next: self.rx.next,
            window: self.advertise(shared),
            timestamps: self.extensions.timestamps,
            timestamp_offset: self.timestamp_offset,
            recent_timestamp: self.recent_timestamp,
            last_tick: now.ticks(),
            quiet_until: now,
        };
        if self.due.intersects(Due::ACK | Due::REPORT) {
            shared.replies.extend(time_wait.ack(now));
        }
        time_wait
    }

    /// Enters CLOSED. What was received in order can still be read.
    pub fn end(&mut self, shared: &mut Shared, failure: Option<Failure>) {
        self.state = State::Closed;
        self.failure = failure.or(self.failure);
        (self.tx.shut, self.rx.shut) = (true, true);
        (self.tx.buffered, self.tx.unsent) = (0, 0);
        self.tx.next = self.tx.unacknowledged;
        self.tx.record_ends = Lazy::default();
        if self.tx.fin != Fin::Acknowledged {
            self.tx.fin = Fin::None;
        }
        self.tx.pages.clear(&mut shared.pool);
        self.rx.reassembly = Reassembly::default();
        if self.rx.unread == 0 {
            self.rx.pages.clear(&mut shared.pool);
        }
        self.rx.acknowledged = self.rx.next;
        self.board.clear();
        self.loss = Loss::new(self.loss.since);
        (self.due, self.ack.held) = (Due::empty(), false);
        self.deadlines = Deadlines::default();
        shared.timers.cancel(self.index);
        self.wake(shared, Readiness::all());
    }

    /// Gives back all that it holds, before it is dropped.
    pub fn dismantle(&mut self, shared: &mut Shared) {
        self.tx.pages.clear(&mut shared.pool);
        self.rx.pages.clear(&mut shared.pool);
        shared.timers.cancel(self.index);
        shared.retire(std::mem::take(&mut self.board));
    }
}
