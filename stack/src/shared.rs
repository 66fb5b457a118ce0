//! What all connections of a stack share: settings, memory, timers and work queues.

use std::collections::VecDeque;
use std::ops::Range;

use crate::buffer::Pool;
use crate::queue::Queue;
use crate::recovery::Scoreboard;
use crate::timer::Wheel;
use crate::wire::Reply;
use crate::{Config, Counters, Defaults, Instant, Limits, MacAddress, Offloads};

/// Answers that peers can make us queue between two calls of `poll_transmit`.
const MAX_ANSWERS: usize = 1024;
const SPARE_BOARDS: usize = 64;

/// The queues hold connection indices. An entry is stale unless a flag on the connection agrees.
pub struct Shared {
    pub mac: MacAddress,
    pub offloads: Offloads,
    pub limits: Limits,
    pub defaults: Defaults,
    pub counters: Counters,
    pub pool: Pool,
    pub timers: Wheel,
    /// Connections that may have something to send.
    pub transmit: Queue,
    /// Connections with wake-ups to report.
    pub ready: Queue,
    /// Connections that hold an ACK back in the hope of data to carry it.
    pub held: Vec<u32>,
    pub held_until: Instant,
    /// Neither that, the wheel nor TIME_WAIT is due before this, so a poll compares only one time.
    pub quiet_until: Instant,
    pub replies: VecDeque<Reply>,
    /// Empty scoreboards, so that a new connection allocates nothing.
    pub boards: Vec<Scoreboard>,
    /// The payload that was left out of the last frame, for the ring to gather: a connection, and a
    /// part of its send buffer.
    pub left_out: Option<(u32, Range<usize>)>,
}

impl Shared {
    pub fn new(config: &Config, now: Instant) -> Self {
        // RFC 7323, 2.3: no window exceeds 2^30 bytes.
        let buffer = |bytes: usize| bytes.clamp(1, 0xffff << 14);
        Self {
            mac: config.mac,
            offloads: Offloads {
                segmentation: (config.offloads.segmentation).filter(|_| config.offloads.checksum),
                ..config.offloads
            },
            limits: config.limits,
            defaults: Defaults {
                max_send_buffer: buffer(config.defaults.max_send_buffer),
                max_receive_buffer: buffer(config.defaults.max_receive_buffer),
                ..config.defaults
            },
            counters: Counters::default(),
            pool: Pool::new(config.limits.buffer_memory),
            timers: Wheel::new(now),
            transmit: Queue::new(),
            ready: Queue::new(),
            held: Vec::new(),
            held_until: Instant::NEVER,
            quiet_until: Instant::NEVER,
            replies: VecDeque::new(),
            boards: Vec::with_capacity(SPARE_BOARDS),
            left_out: None,
        }
    }

    /// Whoever sets a deadline must call this.
    #[inline]
    pub fn note_deadline(&mut self, deadline: Instant) {
        self.quiet_until = self.quiet_until.min(deadline);
    }

    pub fn retire(&mut self, mut board: Scoreboard) {
        if self.boards.len() < self.boards.capacity() {
            board.clear();
            board.shrink();
            self.boards.push(board);
        }
    }

    /// Queues a reply that a peer provoked, unless too many are waiting.
    pub fn answer(&mut self, reply: Option<Reply>) {
        if self.replies.len() < MAX_ANSWERS {
            self.replies.extend(reply);
        }
    }
}
