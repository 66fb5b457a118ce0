//! Seeded sequences of random calls on one UDP socket.
//!
//! The network settles after each send. The queue stays far below the buffer's size, and holds
//! either unicast or multicast, since the order between a ring and the kernel is not promised.

use fastrand::Rng;

use super::transfers::receive_batch;
use crate::probe::choices::Choices;
use crate::probe::counters::KernelDatagrams;
use crate::probe::net::is_preloaded;
use crate::probe::prelude::*;
use crate::probe::setting;
use crate::probe::transcript::section;
use crate::probe::udp::{Flow, OUR_PORT, PEER_PORT, Udp};

pub const SCENARIOS: &[Scenario] = &[udp_scenario!(sequences).once().uses_kernel()];

const STEPS: usize = 80;
const LENGTHS: [usize; 7] = [0, 1, 2, 7, 64, 1001, 1452];
/// Fewer than the kernel's default buffer holds.
const MOST_UNREAD: usize = 30;

fn sequences(_: Udp) {
    let (first, before) = (setting("SEED").unwrap_or(0_u64), KernelDatagrams::now());
    let mut moved = 0;
    for seed in first..first + setting("SEQUENCES").unwrap_or(100) {
        section(&format!("seed {seed}"));
        let mut run = Run::new(Rng::with_seed(seed));
        (0..STEPS).for_each(|_| run.step());
        see!(run.flow.ours.queued());
        moved += run.sent;
    }
    // A socket's way may be the kernel's for a while after it has changed its peer.
    let by_kernel = before.sent_since();
    assert!(
        (by_kernel < moved / 2) == is_preloaded(),
        "the kernel sent {by_kernel} of {moved}"
    );
}

struct Run {
    random: Rng,
    flow: Flow,
    /// A second socket of the peer's, which also sends to the groups.
    other: Socket,
    level: Epoll,
    edge: Epoll,
    /// No fewer than the queue holds.
    unread: usize,
    /// The group that the queue's datagrams were sent to.
    unread_group: Option<u8>,
    has_connected: bool,
    sent: u64,
}

impl Run {
    fn new(mut random: Rng) -> Self {
        let udp = *random.choice(Udp::VARIANTS).expect("a variant");
        let ours = udp.flow().ours.nonblocking();
        let other = udp.peer(PEER_PORT + 1);
        udp.choose_interface(&other).must();
        // Unconnected, the peer is not told when we refuse its datagrams.
        let flow = Flow {
            udp,
            ours,
            peer: udp.peer(PEER_PORT),
        };
        Self {
            random,
            other,
            level: Epoll::watching(&flow.ours, EPOLLIN),
            edge: Epoll::watching(&flow.ours, EPOLLIN | EPOLLET),
            flow,
            unread: 0,
            unread_group: None,
            has_connected: udp.is_connected,
            sent: 0,
        }
    }

    fn step(&mut self) {
        let len = self.random.pick(&LENGTHS);
        match self.random.u8(..100) {
            0..14 => self.send(len),
            14..36 => self.receive(len),
            36..56 => self.peer_send(len, None),
            56..64 => {
                let group = self.random.u8(1..=2);
                self.peer_send(len, Some(group));
            }
            64..70 => see!((self.flow.ours.poll(), self.flow.ours.unread())),
            70..75 => see!(self.level.ready()),
            75..80 => see!(self.edge.ready()),
            80..84 => self.change_interest(),
            84..90 => self.change_option(),
            90..96 => self.change_group(),
            96..98 => self.change_peer(),
            _ => self.move_descriptor(),
        }
    }

    fn send(&mut self, len: usize) {
        let (bytes, cut) = (pattern(self.sent as usize, len), self.random.usize(..=len));
        let to = self.random.pick(&[PEER_PORT, PEER_PORT + 1]);
        let way = self.random.pick(&["write", "sendto", "sendmsg"]);
        let (ours, udp) = (&self.flow.ours, self.flow.udp);
        let outcome = match way {
            "write" => ours.write(&bytes),
            "sendto" => ours.send_to(&bytes, udp.theirs(to), 0),
            _ => ours.send_message(&[&bytes[..cut], &bytes[cut..]], Some(udp.theirs(to)), &[]),
        };
        self.sent += u64::from(outcome.count().is_some());
        see!((way, len, outcome, self.flow.at_peer(), self.other.queued()));
    }

    fn receive(&mut self, len: usize) {
        let flags = self
            .random
            .some_of(&[MSG_PEEK, MSG_TRUNC, MSG_WAITALL, MSG_DONTWAIT]);
        let (way, control_room) = (self.random.u8(..5), self.random.pick(&[0, 24, 200]));
        let ours = &self.flow.ours;
        match way {
            0 => see!((len, ours.read(len))),
            1 => see!((len, flags, ours.recv(len, flags))),
            2 => see!((len, flags, ours.receive_from(len, flags))),
            3 => see!((len, flags, ours.receive_message(len, control_room, flags))),
            _ => see!((flags, receive_batch(&self.flow, 3, flags, None))),
        }
    }

    fn empty_the_queue(&mut self) {
        see!(self.flow.ours.queued());
        self.unread = 0;
    }

    fn peer_send(&mut self, len: usize, group: Option<u8>) {
        if self.unread == MOST_UNREAD || self.unread_group != group {
            self.empty_the_queue();
        }
        (self.unread, self.unread_group) = (self.unread + 1, group);
        let udp = self.flow.udp;
        // The kernel then gives a group's datagram the local address of its last unicast route.
        if group.is_some() && self.has_connected && udp.wire == Family::V4 {
            self.flow.ours.set(SOL_IP, IP_PKTINFO, 0).must();
        }
        let is_other = group.is_some() || self.random.u8(..3) == 0;
        let sender = if is_other {
            &self.other
        } else {
            &self.flow.peer
        };
        let to = Address::new(
            group.map_or(udp.wire.ours(), |nth| udp.group(nth)),
            OUR_PORT,
        );
        note(
            "the peer sends",
            (
                group,
                is_other,
                sender.send_to(&pattern(self.unread, len), to, 0),
            ),
        );
        udp.settle();
    }

    fn change_interest(&mut self) {
        let events = self.random.some_of(&[EPOLLIN, EPOLLOUT, EPOLLONESHOT]);
        // That hands the socket off, and such datagrams do not go back to the kernel as they were.
        if events & EPOLLONESHOT != 0 && (self.has_connected || self.unread_group.is_some()) {
            self.empty_the_queue();
        }
        let operation =
            self.random
                .pick(&[EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL]);
        see!((
            operation,
            Events(events as u32),
            self.level.control(operation, self.flow.ours.fd, events, 2)
        ));
    }

    fn change_option(&mut self) {
        let (v4, v6) = self.random.pick(&[
            (IP_RECVTTL, IPV6_RECVHOPLIMIT),
            (IP_RECVTOS, IPV6_RECVTCLASS),
            (IP_PKTINFO, IPV6_RECVPKTINFO),
        ]);
        // The kernel notes IPv4's packet info only if the option is on when a datagram arrives.
        if v4 == IP_PKTINFO {
            self.empty_the_queue();
        }
        let (udp, value) = (self.flow.udp, self.random.pick(&[0, 1, 1]));
        see!((
            v4,
            value,
            self.flow
                .ours
                .set(udp.level(), udp.wire.pick(v4, v6), value)
        ));
    }

    fn change_group(&mut self) {
        let udp = self.flow.udp;
        let source = Some(self.random.pick(&[udp.wire.theirs(), udp.stranger(9)]));
        let (option, source) = self.random.pick(&[
            (MCAST_JOIN_GROUP, None),
            (MCAST_JOIN_GROUP, None),
            (MCAST_LEAVE_GROUP, None),
            (MCAST_JOIN_SOURCE_GROUP, source),
            (MCAST_LEAVE_SOURCE_GROUP, source),
            (MCAST_BLOCK_SOURCE, source),
            (MCAST_UNBLOCK_SOURCE, source),
        ]);
        let group = udp.group(self.random.u8(1..=2));
        see!((
            option,
            group,
            source,
            udp.change_group(&self.flow.ours, option, group, source)
        ));
    }

    fn change_peer(&mut self) {
        let to = self.flow.udp.theirs(PEER_PORT + self.random.u16(..2));
        let to = self.random.pick(&[to, to.with_domain(AF_UNSPEC)]);
        self.has_connected = true;
        see!((to.comparable(), self.flow.ours.connect(to)));
    }

    /// Leaves the socket under its old number, by way of another.
    fn move_descriptor(&mut self) {
        let fd = self.flow.ours.fd;
        let copy = Socket::from(call!(dup(fd)));
        see!((call!(close(fd)), call!(dup2(copy.fd, fd)).status()));
    }
}
