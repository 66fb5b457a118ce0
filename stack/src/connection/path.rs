//! The path to the peer: segment size, ICMP errors (RFC 1191, RFC 8201, RFC 5927) and black holes
//! (RFC 4821).

use super::{Connection, Owner, Parameters, Settings};
use crate::key::Key;
use crate::shared::Shared;
use crate::wire::{IcmpError, Report, Route, TIMESTAMP_LEN, Template};
use crate::{Failure, Instant, MacAddress, Path, Phase, Readiness, State};

/// Linux's `tcp_min_snd_mss`: a peer cannot make us send less, options included.
const LEAST_MSS: u32 = 48;
/// So that a frame is at most 65,535 bytes.
const LARGEST_MTU: u32 = 65_521;
/// A lowered MTU is tried higher again after ten minutes.
const MTU_LIFETIME: u32 = 600_000_000;
/// Linux's `tcp_retries1` and `tcp_base_mss`.
const BLACK_HOLE_TIMEOUTS: u8 = 3;
const BASE_MSS: u32 = 1024;

pub struct PathState {
    pub template: Template,
    pub given: Path,
    /// The peer's MSS option.
    pub peer_mss: u16,
    /// The path MTU learnt from ICMP or black-hole detection, and when it expires.
    learnt: u32,
    expires: Instant,
    /// The MTU that the last suspected black hole led to, and until when that counts as recent.
    black_hole_mtu: u32,
    suspect_until: Instant,
}

impl PathState {
    pub fn new(mac: MacAddress, parameters: &Parameters) -> Self {
        let route = route(
            &parameters.path,
            parameters.options.hop_limit,
            parameters.options.traffic_class,
        );
        Self {
            template: template(mac, &parameters.key, route, parameters.options),
            given: parameters.path,
            peer_mss: default_mss(&parameters.key),
            learnt: LARGEST_MTU,
            expires: Instant::NEVER,
            black_hole_mtu: LARGEST_MTU,
            suspect_until: Instant::default(),
        }
    }

    pub fn mtu(&self) -> u32 {
        self.given.mtu.min(self.learnt)
    }
}

pub fn route(path: &Path, hop_limit: Option<u8>, traffic_class: u8) -> Option<Route> {
    Some(Route {
        next_hop: path.next_hop?,
        hop_limit: hop_limit.unwrap_or(path.hop_limit),
        traffic_class,
    })
}

fn template(mac: MacAddress, key: &Key, route: Option<Route>, options: &Settings) -> Template {
    let mut template = Template::new(mac, key, route.unwrap_or_default());
    if options.extra.allows_fragments {
        template.allow_fragments();
    }
    template
}

/// RFC 9293, 3.7.1.
fn default_mss(key: &Key) -> u16 {
    if key.is_v6() { 1220 } else { 536 }
}

/// IPv6's least MTU, and Linux's `min_pmtu`.
fn least_mtu(key: &Key) -> u32 {
    if key.is_v6() { 1280 } else { 552 }
}

pub fn advertised_mss(key: &Key, path: &Path, options: &Settings) -> u16 {
    let mss = path.mtu.min(LARGEST_MTU).saturating_sub(key.header_len()) as u16;
    mss.min(options.max_segment.unwrap_or(mss))
        .max(LEAST_MSS as u16)
}

impl Connection {
    pub fn path(&self) -> Path {
        self.path.given
    }

    pub(super) fn route(&self) -> Option<Route> {
        route(
            &self.path.given,
            self.options.hop_limit,
            self.options.traffic_class,
        )
    }

    pub(super) fn rebuild_template(&mut self, shared: &Shared) {
        self.path.template = template(shared.mac, &self.key, self.route(), &self.options);
    }

    pub(super) fn advertised_mss(&self) -> u16 {
        advertised_mss(&self.key, &self.path.given, &self.options)
    }

    fn options_len(&self) -> u32 {
        if self.extensions.timestamps {
            TIMESTAMP_LEN
        } else {
            0
        }
    }

    /// The most payload that the peer should put in a segment.
    pub(super) fn largest_incoming(&self) -> u32 {
        u32::from(self.advertised_mss()) - self.options_len()
    }

    pub(super) fn set_peer_mss(&mut self, mss: Option<u16>) {
        let mss = mss.unwrap_or(default_mss(&self.key));
        self.path.peer_mss = mss.min(self.options.max_segment.unwrap_or(mss));
        self.rx.mss = self.rx.mss.min(self.largest_incoming());
        self.size_segments();
    }

    #[inline(never)]
    pub(super) fn size_segments(&mut self) {
        let fitting = self.path.mtu().saturating_sub(self.key.header_len());
        let mss = fitting.min(self.path.peer_mss.into()).max(LEAST_MSS) - self.options_len();
        // As in Linux, two segments must fit the largest window, unless that is tiny.
        let bound = match self.tx.max_window {
            0 => mss,
            window @ ..=536 => window.max(LEAST_MSS - TIMESTAMP_LEN),
            window => window / 2,
        };
        self.tx.mss = mss.min(bound);
    }

    pub fn set_path(&mut self, shared: &mut Shared, path: Path) {
        let old = std::mem::replace(&mut self.path.given, path);
        self.rebuild_template(shared);
        if path.mtu != old.mtu {
            self.fit_segments(shared);
        }
        if self.has_more() {
            self.want_transmit(shared);
        }
    }

    /// Sends again what was too large. That is no sign of congestion, so the window stays.
    fn fit_segments(&mut self, shared: &mut Shared) {
        self.size_segments();
        self.board.lose_larger_than(self.tx.mss);
        if self.board.lost > 0 {
            self.loss.slow_path = true;
            self.want_transmit(shared);
        }
    }

    fn lower_mtu(&mut self, shared: &mut Shared, now: Instant, mtu: u32) {
        let mtu = mtu.max(least_mtu(&self.key));
        if mtu < self.path.mtu() {
            shared.counters.mtu_reductions += 1;
            (self.path.learnt, self.path.expires) = (mtu, now.plus_micros(MTU_LIFETIME));
            self.fit_segments(shared);
        }
    }

    /// Never during a recovery, whose retransmissions must still get through.
    #[inline]
    pub(super) fn expire_path_mtu(&mut self, now: Instant) {
        if now >= self.path.expires && self.loss.phase < Phase::Recovery {
            (self.path.learnt, self.path.expires) = (LARGEST_MTU, Instant::NEVER);
            // The next stall, if there is one, must be noticed in good time.
            self.loss.backoff = 0;
            self.size_segments();
        }
    }

    /// After repeated timeouts, tries smaller segments: the path may drop large ones in silence.
    ///
    /// An outage looks the same, so the first time that lasts only until the recovery is over.
    /// The second time goes straight to the size that ended the first, and keeps it.
    pub(super) fn suspect_black_hole(&mut self, shared: &mut Shared, now: Instant) {
        let headers = self.key.header_len();
        let failing = self.board.first_size() + self.options_len() + headers;
        let stalled = self.loss.timeouts >= BLACK_HOLE_TIMEOUTS && self.tx.window > 0;
        if !stalled || failing <= least_mtu(&self.key) {
            return;
        }
        let (base, path) = (BASE_MSS + headers, &self.path);
        let recent = now < path.suspect_until;
        let provisional =
            !recent || (path.expires <= now && self.loss.timeouts > BLACK_HOLE_TIMEOUTS);
        let mtu = if recent && failing > path.black_hole_mtu {
            path.black_hole_mtu
        } else if failing > base {
            base
        } else {
            failing / 2
        };
        self.lower_mtu(shared, now, mtu);
        self.path.black_hole_mtu = self.path.mtu();
        self.path.suspect_until = now.plus_micros(2 * MTU_LIFETIME);
        if provisional {
            self.path.expires = now;
        }
    }

    /// Says whether the message quotes a sequence number in flight, and so was believed.
    pub fn on_icmp(&mut self, shared: &mut Shared, now: Instant, report: &Report) -> bool {
        if let Owner::HalfOpen(_) = self.owner {
            let quotes_syn = report.seq == self.tx.unacknowledged;
            if quotes_syn && report.ends_half_open {
                self.end(shared, None);
            }
            return quotes_syn;
        }
        if !report.seq.within(self.tx.unacknowledged, self.tx.next) {
            return false;
        }
        match report.error {
            IcmpError::TooBig { .. } if self.options.extra.ignores_path_mtu => {}
            IcmpError::TooBig { mtu } => self.lower_mtu(shared, now, mtu),
            IcmpError::Undeliverable(failure) => self.on_unreachable(shared, failure),
        }
        true
    }

    pub fn on_unreachable(&mut self, shared: &mut Shared, failure: Failure) {
        if self.state.is_connecting() {
            self.end(shared, Some(failure));
        } else if self.options.extra.reports_icmp_errors && self.state != State::Closed {
            self.failure = Some(failure);
            self.wake(shared, Readiness::all());
        } else {
            self.soft_failure = Some(failure);
        }
    }
}
