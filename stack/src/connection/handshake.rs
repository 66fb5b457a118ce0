//! Active, passive and simultaneous open (RFC 9293, 3.5 and 3.10.7.3).

use super::{Connection, Due, Extensions, Owner, initial_window, receive_scale};
use crate::recovery::MAX_RTO;
use crate::sequence::Seq;
use crate::shared::Shared;
use crate::wire::{Flags, HEADROOM, Header, Offer, OptionBytes, Segment};
use crate::{Defaults, Ecn, Failure, Instant, Readiness, State, Transmit, WindowScale};

/// As in Linux: the peer has just discarded an old connection and will take our SYN now.
const RETRY_AFTER_RESET: u32 = 10_000;

/// The part of a peer's offer that our settings accept.
pub fn agree(defaults: &Defaults, offer: &Offer) -> Offer {
    Offer {
        mss: offer.mss,
        window_scale: offer.window_scale.filter(|_| defaults.window_scaling),
        sack: offer.sack && defaults.sack,
        timestamps: offer.timestamps && defaults.timestamps,
        ecn: offer.ecn && defaults.ecn != Ecn::Off,
    }
}

impl Connection {
    pub fn connect(&mut self, shared: &mut Shared, now: Instant) {
        self.propose(shared);
        self.extensions.ecn = shared.defaults.ecn == Ecn::Request;
        self.send_syn(shared, now);
    }

    /// Fits the window and its scale to options that were set just after `connect`.
    pub fn revise_unsent_syn(&mut self, shared: &Shared) {
        if self.state == State::SynSent && self.totals.syns == 0 {
            self.extensions.scale.receive = receive_scale(&shared.defaults, &self.options);
            self.rx.offered = initial_window(&shared.defaults, &self.options).into();
        }
    }

    pub fn answer(&mut self, shared: &mut Shared, now: Instant, syn: &Segment) {
        self.accept_offer(shared, &syn.offer(), syn.seq, syn);
        self.send_syn(shared, now);
    }

    /// Enters SYN-RECEIVED for the peer's SYN at `initial`. `latest` may be the ACK of a cookie.
    pub fn accept_offer(&mut self, shared: &Shared, offer: &Offer, initial: Seq, latest: &Segment) {
        self.propose(shared);
        self.negotiate(offer, initial, latest);
        self.state = State::SynReceived;
    }

    fn propose(&mut self, shared: &Shared) {
        let defaults = &shared.defaults;
        self.extensions = Extensions {
            sack: defaults.sack,
            timestamps: defaults.timestamps,
            ecn: defaults.ecn != Ecn::Off,
            scaling: defaults.window_scaling,
            scale: WindowScale {
                send: 0,
                receive: receive_scale(defaults, &self.options),
            },
        };
        self.rx.offered = initial_window(defaults, &self.options).into();
    }

    fn negotiate(&mut self, offer: &Offer, initial: Seq, latest: &Segment) {
        let ours = &mut self.extensions;
        ours.sack &= offer.sack;
        ours.timestamps &= offer.timestamps;
        ours.ecn &= offer.ecn;
        ours.scaling &= offer.window_scale.is_some();
        ours.scale.send = offer.window_scale.unwrap_or(0);
        if !ours.scaling {
            ours.scale = WindowScale::default();
        }
        self.recent_timestamp = latest.timestamp.map_or(0, |stamp| stamp.value);
        // Data on a SYN is not acknowledged, so the peer sends it again.
        self.rx.start_at(initial + 1);
        self.tx.window_seq = initial;
        self.set_peer_mss(offer.mss);
        self.set_send_window(latest.window.into());
    }

    pub(super) fn send_syn(&mut self, shared: &mut Shared, now: Instant) {
        self.owe(shared, Due::SYN);
        self.arm_retransmit(shared, now, self.rtt.backed_off(self.loss.timeouts));
    }

    pub(super) fn write_syn(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &mut [u8; HEADROOM],
    ) -> Transmit {
        let ours = self.extensions;
        let flags = match (self.state, ours.ecn) {
            // RFC 3168, 6.1.1.1: a middlebox may have dropped the SYN for these bits.
            (State::SynSent, true) if self.loss.timeouts == 0 => Flags::ECE | Flags::CWR,
            (State::SynSent, _) => Flags::empty(),
            (_, true) => Flags::ACK | Flags::ECE,
            (_, false) => Flags::ACK,
        };
        let options = OptionBytes::offer(&Offer {
            mss: Some(self.advertised_mss()),
            window_scale: ours.scaling.then_some(ours.scale.receive),
            sack: ours.sack,
            ..Offer::default()
        });
        if self.totals.syns > 0 {
            self.count_retransmits(shared, 1);
        }
        self.totals.syns = self.totals.syns.saturating_add(1);
        self.due -= Due::SYN | Due::ACK;
        self.tx.last_sent = now;
        let header = Header {
            seq: self.tx.unacknowledged,
            ack: self.rx.next,
            flags: flags | Flags::SYN,
            window: self.rx.offered.min(0xffff) as u16,
            timestamp: self.timestamp(now),
            ..Header::default()
        };
        self.write_control(shared, frame, header, &options)
    }

    pub(super) fn on_segment_in_syn_sent(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: &Segment,
    ) {
        let acknowledges = segment.has(Flags::ACK);
        if acknowledges && segment.ack != self.tx.next {
            if !segment.has(Flags::RST) {
                shared.answer(self.reset_at(now, segment.ack, Flags::RST));
                if self.loss.timeouts == 0 {
                    let soon = now.plus_micros(RETRY_AFTER_RESET);
                    self.deadlines.retransmit = self.deadlines.retransmit.min(soon);
                    self.schedule(shared, soon);
                }
            }
        } else if segment.has(Flags::RST) {
            if acknowledges {
                self.on_reset(shared);
            }
        } else if segment.has(Flags::SYN) {
            self.negotiate(&segment.offer(), segment.seq, segment);
            if acknowledges {
                self.establish(shared, now, segment);
                self.owe(shared, Due::ACK);
            } else {
                self.state = State::SynReceived;
                self.owe(shared, Due::SYN);
            }
        }
    }

    pub(super) fn on_segment_in_syn_received(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        segment: &Segment,
        room: bool,
    ) {
        let passive = matches!(self.owner, Owner::HalfOpen(_));
        let controls = segment.flags & (Flags::SYN | Flags::ACK | Flags::RST);
        let same_syn = segment.seq + 1 == self.rx.next;
        if same_syn && controls == Flags::SYN {
            if let Some(stamp) = segment.timestamp
                && stamp.value.wrapping_sub(self.recent_timestamp) as i32 > 0
            {
                self.recent_timestamp = stamp.value;
            }
            if self.may_answer_invalid(now) {
                self.owe(shared, Due::SYN);
            }
            return;
        }
        let crossed = same_syn && controls == Flags::SYN | Flags::ACK && !passive;
        if !crossed && !self.validate(shared, now, segment) {
            return;
        }
        if segment.ack != self.tx.next {
            return shared.answer(self.reset_at(now, segment.ack, Flags::RST));
        }
        // A cookie, for which we sent no SYN-ACK from here, is never deferred.
        let bare = segment.end() == self.rx.next && self.totals.syns > 0;
        if passive && bare && self.loss.timeouts < self.deferrals() {
            self.deferred = true;
            return;
        }
        if !room {
            shared.counters.listen_drops += 1;
            return;
        }
        self.establish(shared, now, segment);
        if crossed {
            self.owe(shared, Due::ACK);
        } else {
            self.set_send_window(u32::from(segment.window) << self.extensions.scale.send);
            self.on_valid_segment(shared, now, segment);
        }
    }

    fn establish(&mut self, shared: &mut Shared, now: Instant, segment: &Segment) {
        let sample = match self.totals.syns {
            0 => None,
            1 if !self.deferred => Some(now.micros_since(self.tx.last_sent)),
            _ if self.deferred => None,
            _ => self.rtt_if_echoed(now, segment, self.tx.last_sent),
        };
        match sample {
            Some(micros) => self.rtt.sample(now, micros),
            None if self.totals.syns > 1 && !self.deferred => self.rtt.assume_slow_path(),
            None => {}
        }
        // RFC 6928, 2.
        if self.totals.syns > 2 {
            self.window.size = 1;
        }
        self.state = State::Established;
        self.established = true;
        self.soft_failure = None;
        self.due -= Due::SYN;
        self.tx.unacknowledged = self.tx.next;
        self.tx.last_sent = now;
        self.last_heard = now;
        self.loss.timeouts = 0;
        self.deadlines.retransmit = Instant::NEVER;
        self.size_receive_buffer(shared);
        self.restart_keepalive(shared, now, false);
        self.wake(shared, Readiness::all());
    }

    /// `TCP_DEFER_ACCEPT`, rounded up to timeouts of the SYN-ACK as Linux does.
    fn deferrals(&self) -> u8 {
        let wanted = self.options.defer_accept().unwrap_or_default().as_micros();
        let (mut count, mut covered, mut period) = (0, 0, 1_000_000);
        while covered < wanted && count < u8::MAX {
            count += 1;
            covered += u128::from(period);
            period = MAX_RTO.min(period * 2);
        }
        count
    }

    pub(super) fn on_handshake_timeout(&mut self, shared: &mut Shared, now: Instant) {
        let passive = matches!(self.owner, Owner::HalfOpen(_));
        let defaults = &shared.defaults;
        let default = if passive {
            defaults.synack_retries
        } else {
            defaults.syn_retries
        };
        let deferrals = if self.deferred { self.deferrals() } else { 0 };
        let retries = self.options.syn_retries.unwrap_or(default).max(deferrals);
        let give_up = if passive {
            Instant::NEVER
        } else {
            self.user_deadline(self.loss.since)
        };
        if self.loss.timeouts >= retries || now >= give_up {
            return self.time_out(shared);
        }
        shared.counters.timeouts += 1;
        self.loss.timeouts += 1;
        // While deferring, only the last SYN-ACK is sent. The ACK that answers it is accepted.
        if self.loss.timeouts >= deferrals {
            self.owe(shared, Due::SYN);
        }
        let wait = self.rtt.backed_off(self.loss.timeouts);
        self.arm_retransmit(shared, now, wait.min(give_up.micros_since(now).max(1)));
    }

    /// Gives up connecting, as Linux's `tcp_disconnect` does: neither direction counts as shut.
    pub(super) fn disconnect(&mut self, shared: &mut Shared, now: Instant) {
        self.abort(shared, now, Some(Failure::Reset));
        (self.tx.shut, self.rx.shut) = (false, false);
    }
}
