//! An ordinary socket program whose arguments are its steps, such as
//! `peer "connect 198.51.100.2:7000" "talk 100" "say done" pause`. See [`Peer::step`].
//! A step that fails is named on stderr, and the exit status is 1.

mod descriptors;
mod listener;
mod ports;
mod process;
mod serving;
mod spinning;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use warmwire_e2e::traffic;

#[derive(Default)]
struct Peer {
    listener: Option<TcpListener>,
    /// Steps use the newest. None is closed unless a step says so, not even at exit.
    streams: Vec<TcpStream>,
    threads: Vec<JoinHandle<Peer>>,
}

fn main() {
    let steps: Vec<_> = std::env::args().skip(1).collect();
    process::raise_descriptor_limit();
    Peer::default().run(steps.iter().map(String::as_str))
}

impl Peer {
    fn run<'a>(&mut self, steps: impl Iterator<Item = &'a str>) -> ! {
        self.take(steps);
        std::process::exit(0)
    }

    fn take<'a>(&mut self, steps: impl Iterator<Item = &'a str>) {
        for step in steps {
            if let Err(error) = self.step(step) {
                eprintln!("peer: {step}: {error}");
                std::process::exit(1);
            }
        }
    }

    fn step(&mut self, step: &str) -> io::Result<()> {
        let (verb, rest) = step.split_once(' ').unwrap_or((step, ""));
        let number = || rest.parse::<usize>().map_err(io::Error::other);
        match verb {
            "listen" => self.listener = Some(listener::open(rest, false)?),
            "listen-reuseport" => self.listener = Some(listener::open(rest, true)?),
            "bind" => self.listener = Some(listener::bind(rest, false)?),
            "listen-again" => listener::listen(self.listener()?)?,
            "set-options" => listener::set_options(self.listener()?)?,
            "say-options" => listener::say_options(self.stream()?)?,
            "receive-listener" => self.listener = Some(listener::receive(rest)?),
            "inherit-listener" => self.listener = Some(listener::inherited()?),
            "pass-listener" => listener::pass(self.listener()?, rest)?,
            "close-listener" => self.listener = None,
            "accept" => self.streams.push(self.listener()?.accept()?.0),
            "serve" => serving::with_threads(self.listener()?, rest)?,
            "serve-in-turn" => serving::in_turn(self.listener()?, rest)?,
            "serve-http" => serving::http(self.listener()?)?,

            "connect" => self.streams.push(TcpStream::connect(rest)?),
            "connect-offloaded" => self.streams.push(ports::connect_offloaded(rest)?),
            "connect-from" => self.streams.push(ports::connect_from(rest, false)?),
            "connect-from-on-thread" => self.streams.push(ports::connect_from(rest, true)?),
            "expect-offloaded" => assert!(ports::is_offloaded(self.stream()?)),
            "keep-one-in" => ports::keep_one_in(number()?, &mut self.streams),
            "talk-on-all" => ports::talk_on_all(&self.streams, number()?)?,
            "talk" => traffic::talk(self.stream()?, number()?)?,
            "talk-spinning" => spinning::talk(self.stream()?, number()?)?,
            "echo-spinning" => spinning::echo(self.stream()?)?,
            "stream" => traffic::stream_through(self.stream()?, number()?)?,
            "echo" => traffic::echo(self.stream()?)?,
            "send" => self.stream()?.write_all(&traffic::pattern(number()?))?,
            "receive" => traffic::assert_pattern(&traffic::read_all(self.stream()?)?, number()?),
            "close" => drop(self.streams.pop()),

            "repeat" => {
                let (count, steps) = rest.split_once(' ').unwrap_or_default();
                for _ in 0..count.parse().map_err(io::Error::other)? {
                    steps.split(", ").try_for_each(|step| self.step(step))?;
                }
            }
            "fork" => {
                if process::fork()?.is_child() {
                    self.run(rest.split(", "));
                }
            }
            "thread" => {
                let steps = rest.to_owned();
                self.threads.push(thread::spawn(move || {
                    let mut peer = Peer::default();
                    peer.take(steps.split("; "));
                    peer
                }));
            }
            "join" => {
                for thread in self.threads.drain(..) {
                    self.streams
                        .extend(thread.join().expect("no panic").streams);
                }
            }
            "spawn-without-library" => {
                process::spawn("kernel", self.listener()?, rest.split(", "))?
            }
            "spawn-on" => {
                let (backend, steps) = rest.split_once(' ').unwrap_or_default();
                process::spawn(backend, self.listener()?, steps.split(", "))?
            }
            "wait" => println!("{:?}", process::wait_for_children()?),
            "drop-root" => process::drop_root()?,
            "forbid-threads" => process::forbid_threads(rest)?,
            "confine-thread" => process::confine_thread()?,
            "exhaust-descriptors" => descriptors::exhaust(rest == "hard")?,
            "crowd" => descriptors::crowd()?,
            "echo-while-crowding" => descriptors::crowd_during_echo(self.stream()?)?,
            "abort" => std::process::abort(),
            "say" => println!("{rest}"),
            "mark" => mark(rest)?,
            // Until one byte of input, or its end.
            "pause" => _ = rustix::io::read(io::stdin(), &mut [0])?,
            // For ever, away from any socket call.
            "hang" => loop {
                thread::park();
            },
            _ => return Err(io::Error::other("no such step")),
        }
        Ok(())
    }

    fn listener(&self) -> io::Result<&TcpListener> {
        let listener = self.listener.as_ref();
        listener.ok_or_else(|| io::Error::other("no listener"))
    }

    fn stream(&self) -> io::Result<&TcpStream> {
        let stream = self.streams.last();
        stream.ok_or_else(|| io::Error::other("no connection"))
    }
}

/// Adds a line to the software verbs device's log, in its format.
fn mark(text: &str) -> io::Result<()> {
    let log = std::env::var("SOFTVERBS_LOG").map_err(io::Error::other)?;
    let id = std::process::id();
    let mut log = OpenOptions::new().append(true).create(true).open(log)?;
    log.write_all(format!("{id} {id} {text}\n").as_bytes())
}
