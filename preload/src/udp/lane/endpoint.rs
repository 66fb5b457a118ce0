//! What one socket has on one lane.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::time::Duration;

use libc::{EPOLLERR, EPOLLOUT, EPOLLPRI, EPOLLWRBAND, EPOLLWRNORM};
use rustc_hash::FxHashMap;

use super::queue::{Datagram, Queue};
use crate::lane::Port;
use crate::readiness::{READABLE, Waiters, Watches};
use crate::sys::Instant;
use crate::transport::{Departing, ErrorQueue, Overrides, SendPoints, Timestamps};
use crate::udp::address::{End, Ip, scope_of};
use crate::udp::wire::{Particulars, Template, UDP_HEADER};

/// A server's peers choose its destinations, so there is a limit, at which all are forgotten.
const MOST_PATHS: usize = 4096;
/// A sender that gets no answers asks the kernel for an ICMP error before each of the first few sends
/// after a pause, and then only now and then.
const EXACT_SENDS: u8 = 8;
const PAUSE: Duration = Duration::from_millis(1);
const ERROR_PERIOD: Duration = Duration::from_micros(50);

pub struct Endpoint {
    pub queue: Queue,
    /// While the socket's steering changes: what has arrived, which the kernel may have queued too.
    pub doubtful: Option<Vec<Datagram>>,
    pub errors: ErrorQueue,
    pub terms: Terms,
    pub watches: Watches,
    pub waiters: Waiters,
    /// It is listed for the next announcement.
    pub has_news: bool,
    /// The kernel's queue held nothing older than this.
    pub kernel_clear_until: Instant,
    /// How many more datagrams may be read before the other queues are looked at.
    pub credit: u32,
    /// A datagram has come since the last send, so that one has drawn no error.
    pub has_answer: bool,
    /// Until then, sends do not look for an error.
    error_check_due: Instant,
    /// How often they have looked since the last pause.
    error_checks: u8,
    pub received: u64,
    pub sent: u64,
    next_id: u16,
    last_path: Option<Path>,
    paths: FxHashMap<Ip, Path>,
}

/// What an endpoint needs to know of its socket.
#[derive(Clone, Copy)]
pub struct Terms {
    pub is_v6: bool,
    pub peer: Option<End>,
    pub receive_buffer: usize,
    /// The kernel tells it of ICMP errors.
    pub hears_errors: bool,
    /// Its error queue shows as `POLLPRI` too.
    pub has_urgent_errors: bool,
}

/// The way to one address.
#[derive(Clone, Copy)]
pub struct Path {
    pub destination: Ip,
    /// If it holds for only one port.
    pub port: Option<u16>,
    pub overrides: Overrides,
    pub template: Template,
    pub longest_payload: usize,
    /// The fast path cannot use it. Its datagrams are stamped, or it leads to a group and holds only
    /// while this host has no member to loop back to.
    pub needs_socket: bool,
}

/// One datagram to send.
#[derive(Clone, Copy)]
pub struct Letter<'a> {
    pub to: End,
    pub overrides: Overrides,
    pub buffers: &'a [IoSlice<'a>],
    pub len: usize,
    pub stamp: Option<&'a StampRequest>,
}

/// The transmit timestamps that one datagram is to get.
pub struct StampRequest {
    pub wanted: Timestamps,
    pub points: SendPoints,
    pub id: u32,
    /// Its socket's.
    pub key: u32,
}

/// Why a datagram was not committed to the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unsent {
    NoPath,
    TooLong,
    RingFull,
}

impl Terms {
    /// Where a send with this address goes. `None` if only the kernel can say.
    #[inline(always)]
    pub fn destination(
        &self,
        named: Option<&SocketAddr>,
        overrides: &mut Overrides,
    ) -> Option<End> {
        let Some(named) = named else {
            return self.peer;
        };
        if let scope @ 1.. = scope_of(named) {
            overrides.interface = scope;
        }
        (named.port() != 0 && (self.is_v6 || named.is_ipv4())).then(|| End::from(*named))
    }
}

impl Endpoint {
    pub fn new(terms: Terms) -> Self {
        Self {
            queue: Queue::default(),
            doubtful: None,
            errors: ErrorQueue::default(),
            terms,
            watches: Watches::default(),
            waiters: Waiters::default(),
            has_news: false,
            kernel_clear_until: Instant::default(),
            credit: 0,
            has_answer: false,
            error_check_due: Instant::default(),
            error_checks: 0,
            received: 0,
            sent: 0,
            next_id: fastrand::u16(..),
            last_path: None,
            paths: FxHashMap::default(),
        }
    }

    /// With nothing to read, the kernel's socket reports the rest.
    #[inline]
    pub fn events(&self) -> u32 {
        const WRITABLE: u32 = (EPOLLOUT | EPOLLWRNORM | EPOLLWRBAND) as u32;
        let readable = if self.queue.is_empty() {
            0
        } else {
            READABLE | WRITABLE
        };
        match self.errors.is_empty() {
            true => readable,
            false => readable | WRITABLE | self.error_events(),
        }
    }

    pub fn error_events(&self) -> u32 {
        (EPOLLERR
            | if self.terms.has_urgent_errors {
                EPOLLPRI
            } else {
                0
            }) as u32
    }

    /// The first datagram, if that is the socket's next without a look at its other queues.
    #[inline(always)]
    pub fn sure_front(&self) -> Option<&Datagram> {
        (self.queue.front()).filter(|it| self.is_trusted(it.arrived))
    }

    /// Whether a datagram that comes now would be that one, and nothing need be told of it.
    #[inline(always)]
    pub fn may_skip_queue(&self, now: Instant) -> bool {
        self.queue.is_empty()
            && self.doubtful.is_none()
            && self.watches.is_empty()
            && self.is_trusted(now)
    }

    #[inline(always)]
    fn is_trusted(&self, arrived: Instant) -> bool {
        self.credit > 0 && arrived <= self.kernel_clear_until
    }

    /// Takes the first datagram from the queue.
    #[inline(always)]
    pub fn consume(&mut self) {
        self.queue.pop();
        self.count_read();
    }

    #[inline(always)]
    pub fn count_read(&mut self) {
        (self.credit, self.received) = (self.credit.saturating_sub(1), self.received + 1);
    }

    /// Whether a send must first ask the kernel for an error.
    #[inline(always)]
    pub fn may_have_error(&self, now: Instant) -> bool {
        self.terms.hears_errors && !self.has_answer && now >= self.error_check_due
    }

    /// Notes that the kernel had none.
    pub fn note_error_check(&mut self, now: Instant) {
        if now > self.error_check_due + PAUSE {
            self.error_checks = 0;
        }
        self.error_checks = self.error_checks.saturating_add(1);
        self.error_check_due = match self.error_checks {
            ..=EXACT_SENDS => now,
            _ => now + ERROR_PERIOD,
        };
    }

    pub fn add_path(&mut self, path: Path) {
        if self.paths.len() == MOST_PATHS {
            self.paths.clear();
        }
        // A socket with one destination needs no table.
        if let Some(last) = self.last_path.replace(path) {
            self.paths.insert(last.destination, last);
        }
        self.paths.remove(&path.destination);
    }

    pub fn forget_paths(&mut self) {
        (self.last_path, self.paths) = (None, FxHashMap::default());
    }

    /// Commits a datagram to the ring. True if the error queue has grown.
    ///
    /// A caller that `has_socket` has seen to what a path [needs](Path::needs_socket), and must flush the
    /// ring. Any other is the fast path, whose datagram leaves at once.
    #[inline(always)]
    pub fn send(
        &mut self,
        port: &mut Port,
        offloads_checksum: bool,
        letter: &Letter,
        has_socket: bool,
    ) -> Result<bool, Unsent> {
        let path = match &self.last_path {
            Some(path) if path.destination == letter.to.ip => path,
            _ => self.paths.get(&letter.to.ip).ok_or(Unsent::NoPath)?,
        };
        let is_for_port = path.port.is_none_or(|port| port == letter.to.port);
        if !is_for_port || path.overrides != letter.overrides || (path.needs_socket && !has_socket)
        {
            return Err(Unsent::NoPath);
        }
        if letter.len > path.longest_payload {
            return Err(Unsent::TooLong);
        }
        let room = port.ring.reserve().ok_or(Unsent::RingFull)?;
        self.next_id = self.next_id.wrapping_add(1);
        let particulars = Particulars {
            destination_port: letter.to.port,
            payload_len: letter.len,
            id: self.next_id,
            is_offloaded: offloads_checksum,
        };
        let parts = letter.buffers.iter().map(|buffer| &**buffer);
        path.template.write(room, parts, particulars);
        let len = path.template.len() + letter.len;
        if port.is_observed
            && let Some(tap) = &port.tap
        {
            tap.sent(room, len);
        }
        let departing = (letter.stamp).map(|it| {
            (
                it.key,
                Departing::new(it.wanted, it.points, it.id, &room[..len]),
            )
        });
        let udp_offset = path.template.len() - UDP_HEADER;
        match has_socket {
            true => port.ring.commit_datagram(len, udp_offset),
            false => port.ring.commit_datagram_and_flush(len, udp_offset),
        }
        (self.sent, self.has_answer) = (self.sent + 1, false);
        let limit = self.terms.receive_buffer;
        Ok(departing.is_some_and(|(key, frame)| self.errors.committed(port, key, frame, limit)))
    }
}

/// Copies as much of a payload as fits, and says how much that was.
#[inline(always)]
pub fn scatter(payload: &[u8], buffers: &mut [IoSliceMut]) -> usize {
    let mut rest = payload;
    for buffer in buffers {
        let part;
        (part, rest) = rest.split_at(buffer.len().min(rest.len()));
        buffer[..part.len()].copy_from_slice(part);
    }
    payload.len() - rest.len()
}
