//! `switcher SEED ROUNDS`: in each round a process and its child talk over loopback, while each sends
//! the connection back to the kernel at random. The child then writes until it ends, in one of several
//! ways, and the parent must read every byte of that. It prints how often the connection moved to
//! shared memory, and how many children were killed with the connection there.
//!
//! `switcher scribble ROUNDS`: the child overwrites the shared memory. The parent must get a reset.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{ptr, slice};

use fastrand::Rng;
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use socket2::SockRef;
use warmwire_e2e::traffic;

/// What the two processes share.
struct Tally {
    /// The bytes of the child's last stream whose `write` has returned.
    written: AtomicUsize,
    moves: AtomicUsize,
    kills: AtomicUsize,
}

/// One end of a connection. Each direction repeats the same [`PERIOD`] bytes.
struct End {
    stream: TcpStream,
    sent: usize,
    received: usize,
    random: Rng,
    was_shared: bool,
    /// It reads and writes past libc, as stdio does.
    is_raw: bool,
    tally: &'static Tally,
}

/// A prime, so that no slip by a page or a ring lands on the same bytes.
const PERIOD: usize = 999_983;
const LONGEST_CALL: usize = 100_000;

/// `len` bytes of the stream from `offset` on.
fn stream(offset: usize, len: usize) -> &'static [u8] {
    static TWICE: LazyLock<Vec<u8>> = LazyLock::new(|| traffic::pattern(PERIOD).repeat(2));
    &TWICE[offset % PERIOD..][..len]
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let rounds: u64 = arguments[1].parse().expect("a number");
    let listener = TcpListener::bind("127.0.0.1:0").expect("listening");
    let tally = shared_tally();
    // Once for all children.
    stream(0, 0);
    for round in 0..rounds {
        let outcome = match arguments[0].parse::<u64>() {
            Ok(seed) => switch(&listener, tally, seed << 32 | round),
            Err(_) => scribble(&listener, tally, round),
        };
        outcome.unwrap_or_else(|error| panic!("round {round}: {error}"));
    }
    println!("{} {}", tally.moves.load(SeqCst), tally.kills.load(SeqCst));
}

fn shared_tally() -> &'static Tally {
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_ANONYMOUS,
    );
    // SAFETY: the mapping is new, is never unmapped, and zeroes are a valid tally.
    unsafe {
        let page = libc::mmap(ptr::null_mut(), size_of::<Tally>(), access, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        &*page.cast()
    }
}

fn in_child(body: impl FnOnce() -> io::Result<()>) -> io::Result<Pid> {
    // SAFETY: the program has one thread of its own.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            body().expect("the child");
            std::process::exit(0)
        }
    }
}

/// Gives the parent's end, and the child that has the other.
fn pair(
    (listener, tally, seed): (&TcpListener, &'static Tally, u64),
    child: impl FnOnce(End) -> io::Result<()>,
) -> io::Result<(End, Pid)> {
    let end = |stream: TcpStream, seed| {
        stream.set_nodelay(true)?;
        let (sent, received, was_shared, is_raw) = (0, 0, false, false);
        let random = Rng::with_seed(seed);
        io::Result::Ok(End {
            stream,
            sent,
            received,
            random,
            was_shared,
            is_raw,
            tally,
        })
    };
    let child = in_child(|| child(end(TcpStream::connect(listener.local_addr()?)?, !seed)?))?;
    Ok((end(listener.accept()?.0, seed.rotate_left(17))?, child))
}

fn switch(listener: &TcpListener, tally: &'static Tally, seed: u64) -> io::Result<()> {
    let mut plan = Rng::with_seed(seed);
    let size = |plan: &mut Rng| {
        1 + plan.usize(..[64, 64, 64, 5000, 5000, 200_000][plan.clone().usize(..6)])
    };
    let exchanges: Vec<_> = (0..plan.usize(100..400))
        .map(|_| size(&mut plan) >> plan.usize(..8))
        .collect();
    let (last, ending) = (plan.usize(1..400_000), plan.usize(..8));
    tally.written.store(0, SeqCst);
    let (mut ours, child) = pair((listener, tally, seed), |mut end| {
        for &len in &exchanges {
            end.receive(len + 1)?;
            end.send(len + 1)?;
        }
        // The parent has read all that, so it may kill us from here on.
        end.receive(1)?;
        end.send(1)?;
        end.write_last(last, ending)
    })?;
    for len in exchanges.iter().chain(&[0]) {
        ours.send(len + 1)?;
        ours.receive(len + 1)?;
    }

    let (start, early) = (ours.received, plan.usize(..last));
    if plan.bool() {
        ours.read_up_to(start + early)?;
    }
    if ending == 0 {
        kill(child, Signal::SIGKILL)?;
    }
    let status = plan.bool().then(|| waitpid(child, None)).transpose()?;
    let is_killed_there = ending < 3 && ours.is_shared();
    if plan.bool() {
        ours.leave_for_good();
    }
    ours.read_up_to(usize::MAX)?;
    let status = status.map_or_else(|| waitpid(child, None), Ok)?;
    let (read, written) = (ours.received - start, tally.written.load(SeqCst));
    let was_killed = matches!(status, WaitStatus::Signaled(_, Signal::SIGKILL, _));
    tally
        .kills
        .fetch_add(usize::from(was_killed && is_killed_there), SeqCst);
    let is_whole = read == last && (was_killed || status == WaitStatus::Exited(child, 0));
    match is_whole || (ending == 0 && was_killed && read >= written) {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "ending {ending}, {status:?}: read {read} of {written}"
        ))),
    }
}

impl End {
    fn is_shared(&self) -> bool {
        // SAFETY: the name is a C string, and `warmwire.h` gives the function this type.
        let ask: Option<extern "C" fn(i32) -> i32> = unsafe {
            std::mem::transmute(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"warmwire_v1_is_offloaded".as_ptr(),
            ))
        };
        ask.is_some_and(|ask| ask(self.stream.as_raw_fd()) == 1)
    }

    /// Comes before each call: notes a move, and now and then causes one.
    fn disturb(&mut self) -> io::Result<()> {
        let is_shared = self.is_shared();
        let has_moved = is_shared && !std::mem::replace(&mut self.was_shared, is_shared);
        self.was_shared = is_shared;
        self.tally.moves.fetch_add(usize::from(has_moved), SeqCst);
        match self.random.usize(..4000) {
            0..4 => _ = waitpid(in_child(|| Ok(()))?, None)?,
            // Never less than the last stream, which is written while nobody reads.
            4..10 => SockRef::from(&self.stream).set_send_buffer_size(1 << 20)?,
            10 if self.random.bool() => self.leave_for_good(),
            _ => {}
        }
        Ok(())
    }

    fn leave_for_good(&mut self) {
        // SAFETY: the format is a C string with no conversions.
        unsafe { dprintf(self.stream.as_raw_fd(), c"".as_ptr()) };
        self.is_raw = true;
    }

    fn write(&mut self, len: usize) -> io::Result<usize> {
        self.disturb()?;
        let bytes = stream(self.sent, len.min(self.random.usize(1..LONGEST_CALL)));
        let count = match self.is_raw {
            true => rustix::io::write(self.stream.as_fd(), bytes)?,
            false => self.stream.write(bytes)?,
        };
        self.sent += count;
        Ok(count)
    }

    fn send(&mut self, mut len: usize) -> io::Result<()> {
        while len > 0 {
            len -= self.write(len)?;
        }
        Ok(())
    }

    /// Stops early at the end of the stream.
    fn read_up_to(&mut self, end: usize) -> io::Result<()> {
        while self.received < end {
            self.disturb()?;
            let mut bytes = vec![0; (end - self.received).min(self.random.usize(1..LONGEST_CALL))];
            if self.random.bool() {
                self.poll();
            }
            let count = match self.is_raw {
                true => rustix::io::read(self.stream.as_fd(), &mut bytes[..])?,
                false => self.stream.read(&mut bytes)?,
            };
            if count == 0 {
                break;
            }
            if bytes[..count] != *stream(self.received, count) {
                let at = self.received;
                return Err(io::Error::other(format!(
                    "the {count} bytes from {at} on are wrong"
                )));
            }
            self.received += count;
        }
        Ok(())
    }

    /// That sleeps in another way than `read` does.
    fn poll(&self) {
        let mut entry = libc::pollfd {
            fd: self.stream.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: it is given one entry.
        let count = unsafe { libc::poll(&raw mut entry, 1, -1) };
        assert_eq!(count, 1);
    }

    fn receive(&mut self, len: usize) -> io::Result<()> {
        let end = self.received + len;
        self.read_up_to(end)?;
        (self.received == end)
            .then_some(())
            .ok_or(ErrorKind::UnexpectedEof.into())
    }

    fn write_last(mut self, mut len: usize, ending: usize) -> io::Result<()> {
        while len > 0 {
            let count = self.write(len)?;
            self.tally.written.fetch_add(count, SeqCst);
            len -= count;
        }
        match ending {
            0..3 => raise(Signal::SIGKILL)?,
            3 => self.stream.shutdown(Shutdown::Write)?,
            4 => std::process::exit(0),
            5 => return Err(std::process::Command::new("true").exec()),
            _ => {}
        }
        Ok(())
    }
}

unsafe extern "C" {
    fn dprintf(fd: i32, format: *const libc::c_char, ...) -> i32;
}

fn scribble(listener: &TcpListener, tally: &'static Tally, seed: u64) -> io::Result<()> {
    let (mut ours, child) = pair((listener, tally, seed), |mut end| {
        let mut byte = [0];
        while end.stream.read(&mut byte)? == 1 && byte == [0] {
            end.stream.write_all(&byte)?;
        }
        // A peer that is not in the library meanwhile, and so does not notice the damage itself.
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let line = maps.lines().find(|line| line.contains("warmwire-local"));
        let mut range = line.expect("the shared memory").split([' ', '-']);
        let [start, end_at] =
            [(); 2].map(|()| usize::from_str_radix(range.next().unwrap(), 16).unwrap());
        // SAFETY: the range is mapped, and nothing else in this process uses it now.
        let memory = unsafe { slice::from_raw_parts_mut(start as *mut u8, end_at - start) };
        match seed % 3 {
            0 => memory.fill(0),
            1 => memory.fill(0xff),
            _ => end.random.fill(memory),
        }
        Ok(raise(Signal::SIGSTOP)?)
    })?;
    let mut shared_rounds = 0;
    while shared_rounds < 100 {
        ours.stream.write_all(&[0])?;
        ours.stream.read_exact(&mut [0])?;
        shared_rounds += usize::from(ours.is_shared());
    }
    ours.stream.write_all(&[1])?;
    waitpid(child, Some(nix::sys::wait::WaitPidFlag::WUNTRACED))?;
    let outcome = match seed % 2 {
        0 => ours.stream.read(&mut [0; 100]),
        _ => ours
            .stream
            .write(&[0])
            .and_then(|_| ours.stream.read(&mut [0; 100])),
    };
    kill(child, Signal::SIGKILL)?;
    waitpid(child, None)?;
    match outcome {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(()),
        other => Err(io::Error::other(format!("no reset, but {other:?}"))),
    }
}
