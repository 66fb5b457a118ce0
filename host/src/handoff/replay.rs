//! Repeating segments of the peer's to the kernel, for what `TCP_REPAIR` cannot set.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use libc::{BPF_ABS, BPF_H, BPF_LD};
use rustix::io::Result;
use rustix::thread::{Timespec, nanosleep};
use warmwire_stack::{Snapshot, State};

use crate::forward::raw;
use crate::forward::segment::{ACK, SYN, Segment};
use crate::sockopt::{self, DROP, PASS, if_equal, statement};

/// Marks our segments in the urgent pointer, which means nothing without the URG flag.
pub const MARK: u16 = 0x7777;
/// Loopback delivers before `send` returns, unless RPS moves the work to another core. A segment
/// that takes longer than this was dropped by a firewall.
const DELIVERY: Duration = Duration::from_millis(50);
const PAUSE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000,
};

/// Until it is dropped, the socket receives only replayed segments. A retransmission that arrived
/// before the receive queue was filled would be read twice.
pub struct ReplayFilter<'a>(BorrowedFd<'a>);

impl<'a> ReplayFilter<'a> {
    pub fn attach(socket: BorrowedFd<'a>) -> Result<Self> {
        let urgent_pointer = statement(BPF_LD | BPF_H | BPF_ABS, 18);
        sockopt::attach_filter(
            socket,
            &[urgent_pointer, if_equal(MARK.into(), 0, 1), PASS, DROP],
        )?;
        Ok(ReplayFilter(socket))
    }
}

impl Drop for ReplayFilter<'_> {
    fn drop(&mut self) {
        let _ = sockopt::set(self.0, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &0);
    }
}

/// Sends segments to our own kernel as if from the peer. Without `CAP_NET_RAW` it sends nothing.
pub struct Replay<'a> {
    socket: BorrowedFd<'a>,
    snapshot: &'a Snapshot,
    interface: u32,
    lent: Option<BorrowedFd<'a>>,
    own: Option<OwnedFd>,
}

impl<'a> Replay<'a> {
    /// Opens a [`raw`] socket when it needs one, unless one is `lent`.
    pub fn new(
        socket: BorrowedFd<'a>,
        snapshot: &'a Snapshot,
        interface: u32,
        lent: Option<BorrowedFd<'a>>,
    ) -> Self {
        Replay {
            socket,
            snapshot,
            interface,
            lent,
            own: None,
        }
    }

    fn raw(&mut self) -> Option<BorrowedFd<'_>> {
        if self.lent.is_none() && self.own.is_none() {
            self.own = raw::open(self.snapshot.flow.local.is_ipv6()).ok();
        }
        self.lent.or(self.own.as_ref().map(AsFd::as_fd))
    }

    /// Returns whether it was sent.
    pub fn send(&mut self, segment: Segment<'_>) -> bool {
        let (flow, interface) = (self.snapshot.flow, self.interface);
        let segment = Segment {
            urgent: MARK,
            ..segment
        };
        self.raw().is_some_and(|raw| {
            segment
                .send(raw, flow.remote, flow.local, interface)
                .is_ok()
        })
    }

    /// Sends a segment that changes the socket's state, and returns whether it did.
    pub fn change_state(&mut self, segment: Segment<'_>) -> bool {
        let socket = self.socket;
        let before = sockopt::tcp_state(socket);
        self.send(segment) && await_delivery(|| sockopt::tcp_state(socket) != before)
    }

    /// Acknowledges all that the socket has sent, and waits until the socket has seen that.
    pub fn acknowledge(&mut self, segment: Segment<'_>) {
        const AT: usize = std::mem::offset_of!(libc::tcp_info, tcpi_unacked);
        let socket = self.socket;
        let info = || sockopt::bytes::<{ AT + 4 }>(socket, libc::SOL_TCP, libc::TCP_INFO);
        if self.send(segment) {
            await_delivery(|| info().is_ok_and(|info| info[AT..] == [0; 4]));
        }
    }

    /// Repeats our SYN-ACK to the peer, which an established socket would never do.
    pub fn repeat_syn_ack(&mut self) {
        let (snapshot, interface) = (self.snapshot, self.interface);
        let [high, low] = snapshot.mss.to_be_bytes();
        let mut options = vec![2, 4, high, low];
        if let Some(scale) = snapshot.window_scale {
            options.extend([1, 3, 3, scale.receive]);
        }
        if snapshot.sack {
            options.extend([1, 1, 4, 2]);
        }
        if let Some(clocks) = snapshot.timestamps {
            options.extend(timestamp_option(clocks.now, clocks.recent));
        }
        let segment = Segment {
            sequence: snapshot.send_unacknowledged,
            acknowledgement: snapshot.receive_next,
            flags: SYN | ACK,
            window: snapshot.receive_window.try_into().unwrap_or(u16::MAX),
            options: &options,
            ..Segment::default()
        };
        if let Some(raw) = self.raw() {
            let _ = segment.send(raw, snapshot.flow.local, snapshot.flow.remote, interface);
        }
    }
}

pub fn timestamp_option(value: u32, echo: u32) -> Vec<u8> {
    [[1, 1, 8, 10], value.to_be_bytes(), echo.to_be_bytes()].concat()
}

/// Waits for this host to refuse the socket's handshake.
pub fn await_refusal(socket: BorrowedFd<'_>) {
    await_delivery(|| sockopt::tcp_state(socket) != Ok(State::SynSent as u8));
}

fn await_delivery(arrived: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !arrived() {
        if start.elapsed() > DELIVERY {
            return arrived();
        }
        let _ = nanosleep(&PAUSE);
    }
    true
}
