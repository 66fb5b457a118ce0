//! One thread's random actions. Its streams are its own, but their numbers, the listener, the log
//! and the children's copies of every descriptor are shared with the other workers.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, gettid};
use socket2::{Domain, Socket, Type};
use warmwire_e2e::identity::{Header, Identity};

use crate::calls::{self, uninterrupted};
use crate::children::{self, Spawn};
use crate::stream::{Kind, LONG_WRITE, Stream};
use crate::{Run, WORKERS, history, log};

/// So that a run on a loaded machine still does something.
const LEAST_ACTIONS: usize = 1000;
const MOST_STREAMS: usize = 6;
/// With few of them ending in TIME_WAIT, ports last however long the run is.
const MOST_CONNECTIONS_PER_SECOND: f64 = 2000.0;

type Action = fn(&mut Worker<'_>);

/// Each with its weight. Children are rare enough that most traffic stays offloaded.
const ACTIONS: [(u32, Action); 14] = [
    (60, |worker| worker.open_connection(Kind::Connected)),
    (40, |worker| worker.open_connection(Kind::Accepted)),
    (45, |worker| worker.open_local()),
    (220, |worker| worker.on_stream("send", Stream::send)),
    (220, |worker| worker.on_stream("receive", Stream::receive)),
    (100, |worker| worker.close()),
    (40, |worker| {
        worker.on_stream("dup and close", |stream, _| stream.renumber())
    }),
    (50, |worker| worker.swap_numbers()),
    (90, |worker| worker.write_log()),
    (15, |worker| worker.replace_log()),
    (110, |worker| worker.signal()),
    (2, |worker| worker.lose_number_during_write()),
    (4, |worker| worker.fork()),
    (4, |worker| worker.spawn()),
];

pub struct Worker<'a> {
    run: &'a Run,
    index: usize,
    random: Rng,
    streams: Vec<Stream>,
    streams_opened: u32,
    /// A child that has not been waited for.
    lingering: Option<Pid>,
}

impl<'a> Worker<'a> {
    pub fn new(run: &'a Run, index: usize, random: Rng) -> Self {
        Self {
            run,
            index,
            random,
            streams: Vec::new(),
            streams_opened: 0,
            lingering: None,
        }
    }

    pub fn work(mut self) {
        self.run.threads[self.index].store(gettid().as_raw(), Relaxed);
        let signal_mask = || SigSet::thread_get_mask().expect("pthread_sigmask");
        let (mask, mut actions) = (signal_mask(), 0);
        while actions < LEAST_ACTIONS || self.run.start.elapsed() < self.run.length {
            self.choose_action()(&mut self);
            if self.streams.len() > MOST_STREAMS {
                self.close();
            }
            log::assert_no_write_failed();
            let now = signal_mask();
            let blocked = || now.iter().collect::<Vec<_>>();
            assert!(
                now == mask,
                "worker {} now blocks {:?}",
                self.index,
                blocked()
            );
            actions += 1;
        }
        while !self.streams.is_empty() {
            self.close();
        }
        self.reap();
        self.attempt("done", |_| Ok(()));
    }

    fn choose_action(&mut self) -> Action {
        let mut left = self
            .random
            .u32(..ACTIONS.iter().map(|action| action.0).sum::<u32>());
        let chosen = ACTIONS.iter().find(|(weight, _)| {
            let is_chosen = left < *weight;
            left = left.saturating_sub(*weight);
            is_chosen
        });
        chosen.expect("the weights add up").1
    }

    /// Does something that cannot fail on the kernel.
    fn attempt<T>(
        &mut self,
        what: impl Display,
        action: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> T {
        let time = self.run.start.elapsed().as_secs_f64();
        history::record(self.index, format!("{time:.6} {what}"));
        action(self).unwrap_or_else(|error| panic!("worker {}: {what}: {error}", self.index))
    }

    fn take_stream(&mut self) -> Option<Stream> {
        let nth = self.random.choice(0..self.streams.len())?;
        Some(self.streams.swap_remove(nth))
    }

    fn on_stream(
        &mut self,
        what: &str,
        action: impl FnOnce(&mut Stream, &mut Rng) -> io::Result<()>,
    ) {
        if let Some(mut stream) = self.take_stream() {
            self.attempt(format!("{what}: {stream}"), |worker| {
                action(&mut stream, &mut worker.random)
            });
            self.streams.push(stream);
        }
    }

    /// Its first byte is 0xa0 plus the worker's index.
    fn next_identity(&mut self) -> Identity {
        self.streams_opened += 1;
        Identity((0xa0 + self.index as u32) << 24 | self.streams_opened & 0xff_ffff)
    }

    fn may_open_connection(&self) -> bool {
        let allowed = (self.run.start.elapsed().as_secs_f64() + 1.0) * MOST_CONNECTIONS_PER_SECOND;
        (self.run.totals.connections.load(Relaxed) as f64) < allowed
    }

    /// A new connection, whether it is close-on-exec, and its header.
    fn socket(&mut self, kind: Kind, echoed: usize, tail: usize) -> (Socket, bool, Header) {
        let (identity, closes_on_exec) = (self.next_identity(), self.random.usize(..4) != 0);
        let what = format!("open {identity} ({kind:?}, close-on-exec {closes_on_exec})");
        let (socket, port) = self.attempt(what, |worker| {
            let listener = &worker.run.listener;
            let socket = match (kind, closes_on_exec) {
                (Kind::Accepted, true) => uninterrupted(|| listener.accept())?.0,
                (Kind::Accepted, false) => uninterrupted(|| listener.accept_raw())?.0,
                _ => worker.connect(closes_on_exec)?,
            };
            // The library treats a socket whose options are untouched differently.
            if worker.random.usize(..4) != 0 {
                socket.set_tcp_nodelay(true)?;
            }
            let port = socket
                .local_addr()?
                .as_socket()
                .map_or(0, |address| address.port());
            Ok((socket, port))
        });
        self.run.totals.connections.fetch_add(1, Relaxed);
        (
            socket,
            closes_on_exec,
            Header {
                identity,
                port,
                echoed,
                tail,
            },
        )
    }

    fn connect(&mut self, closes_on_exec: bool) -> io::Result<Socket> {
        let peer = self.run.peers[self.random.usize(..self.run.peers.len())];
        let make = if closes_on_exec {
            Socket::new
        } else {
            Socket::new_raw
        };
        let socket = make(Domain::for_address(peer), Type::STREAM, None)?;
        match socket.connect(&peer.into()) {
            // The handshake goes on.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                calls::poll(&socket, libc::POLLOUT)?;
                socket.take_error()?.map_or(Ok(socket), Err)
            }
            result => result.map(|()| socket),
        }
    }

    fn connection(&mut self, kind: Kind, len: usize) -> Stream {
        let tail = if self.random.usize(..8) == 0 {
            0
        } else {
            self.random.usize(1..8000)
        };
        let (socket, closes_on_exec, header) = self.socket(kind, len, tail);
        self.run.totals.stream_bytes.fetch_add(len + tail, Relaxed);
        let what = format!(
            "send the header of {} on {}",
            header.identity,
            socket.as_raw_fd()
        );
        self.attempt(what, |_| {
            Stream::over_tcp(socket, kind, closes_on_exec, header)
        })
    }

    fn open_connection(&mut self, kind: Kind) {
        if self.may_open_connection() {
            let len = self.random.usize(..self.run.longest);
            let stream = self.connection(kind, len);
            self.streams.push(stream);
        }
    }

    fn open_local(&mut self) {
        let kind = [Kind::UnixPair, Kind::Pipe, Kind::File][self.random.usize(..3)];
        let (identity, len) = (self.next_identity(), self.random.usize(..10_000));
        let stream = self.attempt(format!("open {identity} ({kind:?})"), |_| {
            Stream::local(identity, kind, len)
        });
        self.streams.push(stream);
    }

    fn close(&mut self) {
        if let Some(mut stream) = self.take_stream() {
            self.attempt(format!("finish and close: {stream}"), move |worker| {
                stream.finish(&mut worker.random)
            });
        }
    }

    fn swap_numbers(&mut self) {
        if let Some(mut other) = self.take_stream() {
            self.on_stream(&format!("dup2 with {other}"), |stream, _| {
                stream.swap_numbers(&mut other)
            });
            self.streams.push(other);
        }
    }

    fn write_log(&mut self) {
        let count = self.random.usize(1..8);
        self.attempt("write to the log", |_| Ok(count));
        (0..count).for_each(|_| log::write());
    }

    pub fn replace_log(&mut self) {
        let (mut socket, closes_on_exec, header) = self.socket(Kind::Connected, 0, Header::LOG);
        let what = format!(
            "dup2 {} from {} onto the log",
            header.identity,
            socket.as_raw_fd()
        );
        self.attempt(what, move |_| {
            socket.write_all(&header.encode())?;
            log::replace(&socket, closes_on_exec)
        });
    }

    fn signal(&mut self) {
        let target = self.random.usize(..WORKERS);
        let signal = log::SIGNALS[self.random.usize(..log::SIGNALS.len())];
        self.attempt(format!("{signal} to worker {target}"), |worker| {
            calls::signal_thread(worker.run.threads[target].load(Relaxed), signal);
            Ok(())
        });
    }

    fn lose_number_during_write(&mut self) {
        let mut stream = self.connection(Kind::Connected, LONG_WRITE);
        if self.random.usize(..3) == 0 {
            self.fork_and_linger();
        }
        let mut successor = self.random.bool().then(|| self.take_stream()).flatten();
        let what = match &successor {
            Some(successor) => format!("dup2 {successor} over a write to {stream}"),
            None => format!("close under a write to {stream}"),
        };
        self.attempt(what, |worker| {
            stream.lose_number_during_write(successor.as_mut(), &mut worker.random)
        });
        self.streams.extend([stream].into_iter().chain(successor));
    }

    fn fork(&mut self) {
        match self.random.usize(..10) {
            0 => self.fork_and_connect(),
            1..5 => self.fork_and_linger(),
            _ => self.on_stream("fork, and the child uses", Stream::lend_to_child),
        }
    }

    /// The child warms a library of its own, from whatever state the other threads were in.
    fn fork_and_connect(&mut self) {
        self.attempt("fork, and the child connects", |worker| {
            children::wait(calls::fork(|| {
                let mut stream = worker.connection(Kind::Connected, 1000);
                let what = format!("finish and exit: {stream}");
                worker.attempt(what, |worker| stream.finish(&mut worker.random));
            })?)
        });
        // The child counted these in its own memory.
        self.streams_opened += 1;
        self.run.totals.connections.fetch_add(1, Relaxed);
    }

    fn fork_and_linger(&mut self) {
        self.reap();
        let time = Duration::from_micros(self.random.u64(..5000));
        let what = format!("fork a child that lives for {time:?}");
        self.lingering = Some(self.attempt(what, |_| children::linger(time)));
    }

    fn reap(&mut self) {
        if let Some(child) = self.lingering.take() {
            self.attempt(format!("wait for child {child}"), |_| children::wait(child));
        }
    }

    fn spawn(&mut self) {
        let way = Spawn::ALL[self.random.usize(..Spawn::ALL.len())];
        self.attempt(format!("spawn ({way:?})"), |_| way.run());
    }
}
