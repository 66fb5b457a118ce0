//! One connection. Each module holds one mechanism: its state, and its methods on [`Connection`].

mod acknowledge;
mod closing;
mod delayed_ack;
mod direct;
mod emit;
mod forward_rto;
mod handshake;
mod info;
mod input;
mod keepalive;
mod loss;
mod output;
mod path;
mod persist;
mod predict;
mod reading;
mod receive;
mod settings;
mod snapshot;
mod tail_probe;
mod timeout;
mod timers;
mod window;
mod writing;

use delayed_ack::DelayedAck;
pub use handshake::agree;
use info::Totals;
use loss::Loss;
use path::PathState;
pub use path::{advertised_mss, route};
use persist::Persist;
use receive::Receiver;
pub use settings::Settings;
use timers::Deadlines;
pub use window::{initial_window, receive_scale};
use writing::Sender;

use crate::congestion::Window;
use crate::key::Key;
use crate::recovery::{Rtt, Scoreboard};
use crate::secret::Origin;
use crate::shared::Shared;
use crate::wire::Timestamp;
use crate::{Failure, Flow, Instant, Options, Path, Readiness, State, WindowScale};

/// Who holds a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Program,
    /// A listener, during the handshake.
    HalfOpen(u32),
    /// A listener's accept queue.
    Queued,
    /// Nobody: it was closed, and its FIN is not acknowledged.
    Draining,
    /// Nobody: it was closed, and only the peer's FIN is missing.
    Drained,
}

bitflags::bitflags! {
    /// What is to be sent besides data.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    struct Due: u8 {
        /// Any segment will do.
        const ACK = 1;
        /// An ACK without data: it has SACK blocks, or must count as a duplicate.
        const REPORT = 2;
        const SYN = 4;
        /// A window or keepalive probe.
        const PROBE = 8;
        const TAIL_PROBE = 16;
        /// Data that is held back for its small size.
        const RUNT = 32;
    }
}

/// The extensions in use; before the peer's SYN, those on offer.
#[derive(Clone, Copy, Debug, Default)]
struct Extensions {
    sack: bool,
    timestamps: bool,
    ecn: bool,
    scaling: bool,
    scale: WindowScale,
}

pub struct Connection {
    pub key: Key,
    index: u32,
    pub owner: Owner,
    pub state: State,
    /// It is in the flow table, so incoming frames reach it.
    pub hashed: bool,
    /// It is in `Shared::transmit`.
    pub transmitting: bool,
    /// Unless empty, it is in `Shared::ready`.
    pub woken: Readiness,
    pub established: bool,
    pub failure: Option<Failure>,
    /// What to report in place of a timeout.
    pub soft_failure: Option<Failure>,
    due: Due,
    extensions: Extensions,
    timestamp_offset: u32,
    /// TS.Recent.
    recent_timestamp: u32,
    /// When an acceptable segment last came.
    last_heard: Instant,
    /// When an invalid segment may next be answered.
    quiet_until: Instant,
    /// Window or keepalive probes without an answer.
    probes: u8,
    /// The handshake is done, but `TCP_DEFER_ACCEPT` waits for data.
    deferred: bool,
    tx: Sender,
    rx: Receiver,
    ack: DelayedAck,
    board: Scoreboard,
    rtt: Rtt,
    window: Window,
    loss: Loss,
    persist: Persist,
    deadlines: Deadlines,
    path: PathState,
    totals: Totals,
    pub options: Settings,
}

// With its timer, table entry and scoreboard, an idle connection must fit 1 KiB.
const _: () = assert!(size_of::<Connection>() <= 832);

/// What every connection is made from.
pub struct Parameters<'a> {
    pub index: u32,
    pub key: Key,
    pub owner: Owner,
    pub path: Path,
    pub options: &'a Settings,
    pub origin: Origin,
}

impl Connection {
    /// A connection in SYN-SENT that has not yet done anything.
    pub fn new(shared: &Shared, now: Instant, parameters: Parameters, board: Scoreboard) -> Self {
        let mut connection = Self {
            key: parameters.key,
            index: parameters.index,
            owner: parameters.owner,
            state: State::SynSent,
            hashed: false,
            transmitting: false,
            woken: Readiness::empty(),
            established: false,
            failure: None,
            soft_failure: None,
            due: Due::empty(),
            extensions: Extensions::default(),
            timestamp_offset: parameters.origin.timestamp_offset,
            recent_timestamp: 0,
            last_heard: now,
            quiet_until: now,
            probes: 0,
            deferred: false,
            tx: Sender::new(now, parameters.origin.sequence),
            rx: Receiver::new(now),
            ack: DelayedAck::default(),
            board,
            rtt: Rtt::default(),
            window: Window::new(parameters.options.congestion),
            loss: Loss::new(now),
            persist: Persist::default(),
            deadlines: Deadlines::default(),
            path: PathState::new(shared.mac, &parameters),
            totals: Totals::default(),
            options: *parameters.options,
        };
        connection.size_send_buffer(shared);
        connection.size_receive_buffer(shared);
        connection.size_segments();
        connection
    }

    /// A closed connection that belongs to no flow.
    pub fn void(shared: &Shared, now: Instant) -> Self {
        let parameters = Parameters {
            index: 0,
            key: Key::default(),
            owner: Owner::Queued,
            path: Path {
                next_hop: None,
                mtu: 0,
                hop_limit: 0,
            },
            options: &(&Options::default()).into(),
            origin: Origin::default(),
        };
        Self {
            state: State::Closed,
            ..Self::new(shared, now, parameters, Scoreboard::default())
        }
    }

    pub fn flow(&self) -> Flow {
        self.key.flow()
    }

    pub fn is_orphan(&self) -> bool {
        matches!(self.owner, Owner::Draining | Owner::Drained)
    }

    pub fn set_options(&mut self, shared: &mut Shared, now: Instant, options: &Settings) {
        let old = std::mem::replace(&mut self.options, *options);
        if old == *options {
            return;
        }
        if old.congestion != options.congestion {
            self.window.switch(options.congestion);
        }
        let header = |it: &Settings| (it.traffic_class, it.hop_limit, it.extra.allows_fragments);
        if header(&old) != header(options) {
            self.rebuild_template(shared);
        }
        self.size_send_buffer(shared);
        self.size_receive_buffer(shared);
        if !self.established || self.state == State::Closed {
            return;
        }
        if old.keepalive() != options.keepalive() {
            self.restart_keepalive(shared, now, old.keepalive().is_some());
        }
        if (options.no_delay && !old.no_delay) || (old.cork && !options.cork) {
            self.push(shared);
        }
        if old.receive_low_water != options.receive_low_water {
            self.wake_reader(shared);
        }
        self.wake_writer(shared);
        self.update_window(shared);
    }

    #[inline(always)]
    fn wake(&mut self, shared: &mut Shared, whom: Readiness) {
        if self.owner == Owner::Program {
            if self.woken.is_empty() {
                shared.ready.push(self.index);
            }
            self.woken |= whom;
        }
    }

    #[inline(always)]
    fn want_transmit(&mut self, shared: &mut Shared) {
        if !self.transmitting {
            self.transmitting = true;
            shared.transmit.push(self.index);
        }
    }

    #[inline]
    fn owe(&mut self, shared: &mut Shared, what: Due) {
        self.due |= what;
        self.want_transmit(shared);
    }

    #[inline(always)]
    fn clock(&self, now: Instant) -> u32 {
        now.ticks().wrapping_add(self.timestamp_offset)
    }

    #[inline(always)]
    fn timestamp(&self, now: Instant) -> Option<Timestamp> {
        self.extensions.timestamps.then(|| Timestamp {
            value: self.clock(now),
            echo: self.recent_timestamp,
        })
    }
}
