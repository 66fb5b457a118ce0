//! Hand-offs and take-overs at random moments of a two-way transfer over a link that loses packets.
//!
//! The seed fixes the sizes, the moments and the triggers. Loss and timing differ from run to run.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use fastrand::Rng;

use super::calls::demote;
use crate::probe::net::is_preloaded;
use crate::probe::passing::send_descriptor;
use crate::probe::prelude::*;
use crate::probe::setting;
use crate::probe::tap::{Segment, Tap};
use crate::probe::transcript::{REMARK, line};
use crate::scenarios::take_over::lend;

pub const SCENARIOS: &[Scenario] = &[scenario!(rounds).once().uses_kernel()];

/// Rounds spend most of their time waiting for retransmissions, so many run at once.
const AT_ONCE: usize = 12;
const MOST_BYTES: usize = 150_000;
/// The trigger after which the connection can be taken over.
const FORK: u8 = 3;

/// What the rounds share.
struct Arena {
    /// A socket that is forked before it connects is not offloaded.
    no_fork: Mutex<()>,
    tap: Tap,
    /// The peer's latest segments with data.
    recent: Mutex<VecDeque<Segment>>,
    replayed: AtomicU64,
    taken_over: AtomicU64,
}

fn rounds(_: Net) {
    let first = setting("SEED").unwrap_or(0_u64);
    let count = setting("ROUNDS").unwrap_or(100_u64);
    let arena = Arena {
        no_fork: Mutex::new(()),
        tap: Tap::new(),
        recent: Mutex::default(),
        replayed: AtomicU64::new(0),
        taken_over: AtomicU64::new(0),
    };
    let next = AtomicU64::new(first);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, SeqCst));
        for seed in seeds.take_while(|&seed| seed < first + count) {
            let name = thread::Builder::new().name(format!("seed {seed}"));
            thread::scope(|scope| {
                drop(
                    name.spawn_scoped(scope, || arena.round(seed))
                        .expect("a thread"),
                )
            });
            if seed % 50 == 49 {
                // Shows the judge that a long run has not hung.
                line(REMARK);
            }
        }
    };
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
    let (replayed, taken_over) = (arena.replayed.into_inner(), arena.taken_over.into_inner());
    line(&format!(
        "{REMARK} {count} rounds; {taken_over} take-overs; {replayed} segments were sent again during hand-offs"
    ));
    see!(
        count,
        (replayed > 0 && taken_over >= count) || !is_preloaded()
    );
}

impl Arena {
    fn round(&self, seed: u64) {
        let mut random = Rng::with_seed(seed);
        let (ours, peer) = self.connection(&mut random);
        if random.bool() {
            ours.set(SOL_SOCKET, SO_SNDBUF, random.i32(5000..100_000))
                .must();
        }
        for _ in 0..random.usize(1..=2) {
            self.there_and_back((&ours, &peer), random.fork(), seed);
        }
        let lens = [(); 2].map(|()| random.usize(1..MOST_BYTES));
        let moment = random.usize(..=lens[0] + lens[1]);
        let (trigger, peer_random) = (random.u8(..=FORK), random.fork());
        thread::scope(|scope| {
            scope.spawn(|| transfer(&peer, peer_random, [lens[1], lens[0]], seed, |_| {}));
            let mut is_due = true;
            transfer(&ours, random, lens, seed, |progress| {
                self.watch();
                if progress >= moment && std::mem::take(&mut is_due) {
                    self.amid_retransmissions(&peer, || self.hand_off(&ours, trigger));
                }
            });
            assert!(!is_due, "seed {seed} had no hand-off");
        });
    }

    /// Keeps both ends busy through a hand-off, until a while after the connection is back.
    fn there_and_back(&self, (ours, peer): (&Socket, &Socket), mut random: Rng, seed: u64) {
        let mut ends = [ours, peer].map(|socket| Talker::new(socket, seed));
        let mut talk = |steps: usize, random: &mut Rng| {
            (0..steps).for_each(|_| Talker::step(&mut ends, random, true));
            self.watch();
        };
        talk(random.usize(..20), &mut random);
        self.amid_retransmissions(peer, || self.hand_off(ours, FORK));
        let (mut turns, mut no_fork) = (0, None);
        until(&format!("seed {seed} is taken over"), || {
            // Each child of another round holds this connection too, and may follow the last at once.
            turns += 1;
            if turns == 30 {
                no_fork = Some(self.no_fork.lock());
            }
            talk(10, &mut random);
            ours.is_offloaded() || !is_preloaded()
        });
        drop(no_fork);
        self.taken_over.fetch_add(1, SeqCst);
        talk(random.usize(..20), &mut random);
        while ends[0].sent > ends[1].received || ends[1].sent > ends[0].received {
            Talker::step(&mut ends, &mut random, false);
        }
    }

    fn connection(&self, random: &mut Rng) -> (Socket, Socket) {
        let family = if random.bool() {
            Family::V4
        } else {
            Family::V6
        };
        let net = Net::new(family, End::Connecting);
        let no_fork = self.no_fork.lock();
        if random.bool() {
            let listener = net.listener();
            drop(no_fork);
            let peer = net.dial(&listener);
            // The handshake's last segment may be lost, and then only a timer completes it.
            listener.wait_for(POLLIN);
            let _no_fork = self.no_fork.lock();
            let ours = Socket::from(listener.accept());
            ours.assert_offloaded();
            return (ours, peer);
        }
        let (ours, listener) = (net.socket().nonblocking(), net.peer_listener());
        ours.connect(listener.local());
        ours.assert_offloaded();
        drop(no_fork);
        (ours, listener.accept_as_peer())
    }

    fn hand_off(&self, ours: &Socket, trigger: u8) {
        match trigger {
            0 => demote(ours),
            1 => {
                let (sender, _receiver) = Socket::unix_pair();
                send_descriptor(&sender, ours, "x");
            }
            2 => {
                let copy = call!(dup(ours.fd)).must();
                let stream = call!(fdopen(copy, c"r".as_ptr())).must();
                call!(fclose(stream)).must();
            }
            _ => {
                let _no_fork = self.no_fork.lock();
                lend(ours);
            }
        }
        assert!(
            !ours.is_offloaded() || ours.state() == State::Closed,
            "not handed to the kernel"
        );
    }

    fn watch(&self) {
        let mut recent = self.recent.lock().expect("a panic ends the process");
        recent.extend(
            self.tap
                .segments()
                .filter(|segment| !segment.payload().is_empty()),
        );
        let excess = recent.len().saturating_sub(2000);
        recent.drain(..excess);
    }

    /// Repeats the peer's latest segments from another thread for as long as `work` takes.
    fn amid_retransmissions(&self, peer: &Socket, work: impl FnOnce()) {
        const MOST_REPLAYS: usize = 400;
        let ports = (
            peer.local().port(),
            peer.remote().map_or(0, |name| name.port()),
        );
        let theirs =
            |segment: &&Segment| (segment.source_port(), segment.destination_port()) == ports;
        let recent = self.recent.lock().expect("a panic ends the process");
        let segments: Vec<_> = recent
            .iter()
            .rev()
            .filter(theirs)
            .take(8)
            .cloned()
            .collect();
        drop(recent);
        let (started, done) = (AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                started.store(true, SeqCst);
                let replays = segments.iter().cycle().take(MOST_REPLAYS);
                for segment in replays.take_while(|_| !done.load(SeqCst)) {
                    self.tap.replay(segment);
                    self.replayed.fetch_add(1, SeqCst);
                }
            });
            while !started.load(SeqCst) {
                thread::yield_now();
            }
            work();
            done.store(true, SeqCst);
        });
    }
}

/// One end of a connection on which both send the pattern for as long as it takes.
struct Talker<'a> {
    socket: &'a Socket,
    seed: u64,
    sent: usize,
    received: usize,
}

impl<'a> Talker<'a> {
    /// How far an end sends ahead of what the other has read.
    const AHEAD: usize = 20_000;

    fn new(socket: &'a Socket, seed: u64) -> Self {
        Self {
            socket,
            seed,
            sent: 0,
            received: 0,
        }
    }

    /// Has a random end send or receive a random amount. It waits a little if nothing has come.
    fn step([first, second]: &mut [Self; 2], random: &mut Rng, may_send: bool) {
        let (it, other) = if random.bool() {
            (first, second)
        } else {
            (second, first)
        };
        let (len, seed) = (random.usize(1..4000), it.seed);
        if may_send && random.bool() && it.sent < other.received + Self::AHEAD {
            let outcome = it.socket.send(&pattern(it.sent, len), MSG_DONTWAIT);
            assert!(
                outcome.count().is_some() || outcome.is(EAGAIN),
                "seed {seed}: {outcome:?}"
            );
            it.sent += outcome.count().unwrap_or(0);
        } else if other.sent > it.received {
            it.socket.poll_for(POLLIN, 2);
            let read = it.socket.recv(len, MSG_DONTWAIT);
            let is_sound =
                !read.bytes.is_empty() && read.bytes == pattern(it.received, read.bytes.len());
            assert!(
                is_sound || read.outcome.is(EAGAIN),
                "seed {seed}: {read:?} at {}",
                it.received
            );
            it.received += read.bytes.len();
        }
    }
}

/// Sends `lens[0]` bytes and receives `lens[1]`, in random pieces, and reports the bytes moved.
fn transfer(
    socket: &Socket,
    mut random: Rng,
    lens: [usize; 2],
    seed: u64,
    mut report: impl FnMut(usize),
) {
    let (mut sent, mut received, mut ended) = (0, 0, false);
    while sent < lens[0] || !ended {
        report(sent + received);
        socket.wait_for(if sent < lens[0] { POLLOUT } else { 0 } | if ended { 0 } else { POLLIN });
        let len = random.usize(1..20_000);
        if sent < lens[0] && random.bool() {
            let outcome = socket.send(&pattern(sent, len.min(lens[0] - sent)), MSG_DONTWAIT);
            assert!(
                outcome.count().is_some() || outcome.is(EAGAIN),
                "seed {seed}: send gave {outcome:?}"
            );
            sent += outcome.count().unwrap_or(0);
            if sent == lens[0] {
                socket.shutdown(SHUT_WR).must();
            }
        } else if !ended {
            let read = socket.recv(len, MSG_DONTWAIT);
            let sound =
                read.outcome.count().is_some() && read.bytes == pattern(received, read.bytes.len());
            assert!(
                sound || read.outcome.is(EAGAIN),
                "seed {seed}: {read:?} at {received}"
            );
            received += read.bytes.len();
            ended = read.outcome.count() == Some(0);
        }
    }
    report(sent + received);
    assert_eq!(received, lens[1], "seed {seed}");
}
