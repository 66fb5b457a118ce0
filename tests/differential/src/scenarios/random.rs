//! Seeded sequences of random calls on one connection.
//!
//! After each call the generator waits until the network has settled, so the next call finds the
//! same state on every stack. Transfers stay far below any buffer's size, since sizes may differ.

use fastrand::Rng;

use crate::probe::choices::Choices;
use crate::probe::prelude::*;
use crate::probe::same_host::is_same_host;
use crate::probe::setting;
use crate::probe::socket::Received;
use crate::probe::transcript::section;

pub const SCENARIOS: &[Scenario] = &[scenario!(sequences).once()];

const STEPS: usize = 40;
const LENGTHS: [usize; 8] = [0, 1, 2, 7, 100, 1428, 1449, 3000];
/// Less than one initial window.
const MOST_UNREAD: usize = 12_000;
const HIGHEST_LOW_WATER: usize = 100;

fn sequences(_: Net) {
    let first = setting("SEED").unwrap_or(0_u64);
    let nets = [Family::V4, Family::V6].map(|family| Net::new(family, End::Connecting));
    let listeners = nets.map(Net::listener);
    for seed in first..first + setting("SEQUENCES").unwrap_or(300) {
        section(&format!("seed {seed}"));
        let mut random = Rng::with_seed(seed);
        let family = random.usize(..2);
        let (ours, peer) = match random.bool() {
            true => nets[family].connection(),
            false => nets[family].accept(&listeners[family]),
        };
        let mut run = Run::new(random, ours, peer);
        for _ in 0..STEPS {
            run.step();
            run.settle();
        }
    }
}

struct Run {
    random: Rng,
    ours: Socket,
    peer: Option<Socket>,
    level: Epoll,
    edge: Epoll,
    /// Bytes that each side has written, and that the peer has read.
    sent: usize,
    peer_sent: usize,
    peer_read: usize,
    read_shut: bool,
    write_shut: bool,
    peer_shut: bool,
    is_reset: bool,
    /// The connection may be leaving shared memory, which can give one edge more.
    may_move: bool,
    /// The peer has done something since the last look that is sure to give an edge.
    is_edge_due: bool,
}

impl Run {
    fn new(random: Rng, ours: Socket, peer: Socket) -> Self {
        ours.set(SOL_TCP, TCP_NODELAY, 1).must();
        Self {
            random,
            level: Epoll::watching(&ours, EPOLLIN | EPOLLRDHUP),
            edge: Epoll::watching(&ours, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET),
            ours: ours.nonblocking(),
            peer: Some(peer),
            sent: 0,
            peer_sent: 0,
            peer_read: 0,
            read_shut: false,
            write_shut: false,
            peer_shut: false,
            is_reset: false,
            may_move: false,
            is_edge_due: false,
        }
    }

    fn step(&mut self) {
        let len = self.random.pick(&LENGTHS);
        match self.random.u8(..100) {
            0..14 => self.send(len),
            14..32 => self.receive(len),
            32..48 => self.peer_send(len),
            48..52 => self.peer_receive(),
            52..59 => see!(self.ours.poll()),
            59..66 => see!(self.level.ready()),
            66..75 => self.take_edge(),
            75..80 => self.change_interest(),
            80..84 => see!((
                self.ours.state(),
                self.ours.unread(),
                self.ours.remote().map(drop)
            )),
            84..86 => see!(self.ours.error()),
            86..89 => self.set_low_water(len.min(HIGHEST_LOW_WATER)),
            89..91 => self.move_descriptor(),
            91..95 => self.shutdown(),
            _ => self.peer_end(),
        }
    }

    fn take_edge(&mut self) {
        let events = self.edge.ready();
        if std::mem::take(&mut self.is_edge_due) || !self.may_move {
            see!(events);
        }
    }

    /// Comes before a call that only the kernel can serve. A one-shot watch that has fired cannot go
    /// there from shared memory as it is: it would still report a hang-up.
    fn expect_hand_off(&mut self) {
        if is_same_host() {
            self.may_move = true;
            see!((self.level).control(EPOLL_CTL_MOD, self.ours.fd, EPOLLIN | EPOLLONESHOT, 0));
        }
    }

    fn set_low_water(&mut self, len: usize) {
        self.expect_hand_off();
        see!((len, self.ours.set(SOL_SOCKET, SO_RCVLOWAT, len as c_int)));
    }

    fn send(&mut self, len: usize) {
        if self.sent - self.peer_read > MOST_UNREAD {
            return self.peer_receive();
        }
        let bytes = pattern(self.sent, len);
        let parts = <[_; 2]>::from(bytes.split_at(self.random.usize(..=len))).map(vector);
        let (way, header) = (
            self.random.pick(&["write", "send", "writev", "sendmsg"]),
            message(&parts),
        );
        let outcome = match way {
            "write" => self.ours.write(&bytes),
            "send" => self.ours.send(&bytes, MSG_NOSIGNAL),
            "writev" => call!(writev(self.ours.fd, parts.as_ptr(), 2)),
            _ => call!(sendmsg(self.ours.fd, &raw const header, MSG_DONTWAIT)),
        };
        see!((way, len, outcome));
        let sent = outcome.count().unwrap_or(0);
        self.sent += sent;
        self.is_reset |= sent > 0 && self.peer.is_none();
    }

    fn receive(&mut self, len: usize) {
        let flags = self
            .random
            .some_of(&[MSG_PEEK, MSG_WAITALL, MSG_TRUNC, MSG_DONTWAIT]);
        let (fd, cut) = (self.ours.fd, self.random.usize(..=len));
        let way = self.random.pick(&["read", "recv", "readv", "recvmsg"]);
        let received = Received::by(len, |to| {
            let parts = [(0, cut), (cut, len - cut)].map(|(at, iov_len)| iovec {
                iov_base: to.wrapping_add(at).cast(),
                iov_len,
            });
            let mut header = message(&parts);
            match way {
                "read" => call!(read(fd, to, len)),
                "recv" => call!(recv(fd, to, len, flags)),
                "readv" => call!(readv(fd, parts.as_ptr(), 2)),
                _ => call!(recvmsg(fd, &raw mut header, flags)),
            }
        });
        see!((way, len, flags, received));
    }

    fn peer_send(&mut self, len: usize) {
        let Some(peer) = &self.peer else { return };
        if self.ours.unread() > MOST_UNREAD {
            return;
        }
        let outcome = peer.write(&pattern(self.peer_sent, len));
        note("the peer writes", (len, outcome));
        let sent = outcome.count().unwrap_or(0);
        self.peer_sent += sent;
        self.is_edge_due |= sent >= HIGHEST_LOW_WATER && !self.is_reset;
        self.is_reset |= sent > 0 && self.read_shut && self.write_shut;
    }

    fn peer_receive(&mut self) {
        let Some(peer) = &self.peer else { return };
        let received = peer.recv(MOST_UNREAD * 2, MSG_DONTWAIT);
        self.peer_read += received.bytes.len();
        note("the peer reads", received);
    }

    fn change_interest(&mut self) {
        let events = self
            .random
            .some_of(&[EPOLLIN, EPOLLOUT, EPOLLRDHUP, EPOLLET, EPOLLONESHOT]);
        let operation =
            self.random
                .pick(&[EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL]);
        let tag = self.random.u64(..);
        see!((
            operation,
            Events(events as u32),
            self.level.control(operation, self.ours.fd, events, tag)
        ));
    }

    /// Leaves the socket under its old number, by way of another.
    fn move_descriptor(&mut self) {
        let copy = Socket::from(call!(dup(self.ours.fd)));
        see!((
            call!(close(self.ours.fd)),
            call!(dup2(copy.fd, self.ours.fd)).status()
        ));
    }

    fn shutdown(&mut self) {
        let how = self.random.pick(&[SHUT_RD, SHUT_WR, SHUT_WR, SHUT_RDWR]);
        if how != SHUT_WR {
            self.expect_hand_off();
        }
        self.may_move |= is_same_host() && self.peer_shut;
        see!((how, self.ours.shutdown(how)));
        self.read_shut |= how != SHUT_WR;
        self.write_shut |= how != SHUT_RD;
    }

    fn peer_end(&mut self) {
        let way = self
            .random
            .pick(&["shuts down", "shuts down", "closes", "resets"]);
        let Some(peer) = self.peer.take() else { return };
        note("the peer", way);
        let is_over = self.peer_shut && self.write_shut;
        self.is_edge_due |= !self.peer_shut && !self.is_reset;
        self.may_move |= is_same_host() && (way != "shuts down" || self.write_shut);
        self.peer_shut = true;
        match way {
            "shuts down" => {
                peer.shutdown(SHUT_WR);
                self.peer = Some(peer);
            }
            "closes" => self.is_reset |= !is_over && self.peer_read < self.sent,
            _ => {
                self.is_reset |= !is_over;
                peer.reset();
            }
        }
    }

    /// Waits until both ends have received all that was sent, and are in the states that follow.
    fn settle(&self) {
        let (ours, theirs) = match (self.write_shut, self.peer_shut) {
            _ if self.is_reset => (State::Closed, State::Closed),
            (true, true) => (State::Closed, State::Closed),
            (true, false) => (State::FinWait2, State::CloseWait),
            (false, true) => (State::CloseWait, State::FinWait2),
            (false, false) => (State::Established, State::Established),
        };
        let settled = |socket: &Socket, state, bytes: usize| {
            socket.set(SOL_TCP, TCP_QUICKACK, 1);
            let info = socket.info();
            // `TCP_INFO` does not count what passes through shared memory, which arrives at once.
            let has_all = match is_same_host() {
                true => info.unsent() == 0,
                false => info.bytes_received() >= bytes as u64,
            };
            let quiet = has_all && info.unacknowledged() == 0;
            info.state() == state && (state == State::Closed || quiet)
        };
        until("the network settles", || {
            let peer = self.peer.as_ref();
            settled(&self.ours, ours, self.peer_sent)
                & peer.is_none_or(|peer| settled(peer, theirs, self.sent))
        });
    }
}
