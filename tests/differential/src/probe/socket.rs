//! A descriptor, with the usual calls as methods.

use std::fmt;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;

use super::address::{Address, Family};
use super::call::{NULL, Outcome, errno_name};
use super::pattern::{describe, pattern};
use super::sys::*;
use super::tcp_info::{State, TcpInfo};
use super::waiting::{patience, until};

/// Closed on drop. Pipes and files borrow the type.
pub struct Socket {
    pub fd: c_int,
}

/// What a read returned.
pub struct Received {
    pub outcome: Outcome,
    pub bytes: Vec<u8>,
}

/// Bits of `poll` or `epoll`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Events(pub u32);

impl Socket {
    #[track_caller]
    pub fn new(family: Family) -> Self {
        Self::from(call!(socket(family.domain(), SOCK_STREAM, 0)))
    }

    #[track_caller]
    pub fn from(outcome: Outcome) -> Self {
        let fd = outcome.must() as c_int;
        Self { fd }
    }

    /// The reading end and the writing end.
    pub fn pipe() -> (Self, Self) {
        let mut fds = [0; 2];
        call!(pipe(fds.as_mut_ptr())).must();
        fds.map(|fd| Self { fd }).into()
    }

    pub fn unix_pair() -> (Self, Self) {
        let mut fds = [0; 2];
        call!(socketpair(AF_UNIX, SOCK_STREAM, 0, fds.as_mut_ptr())).must();
        fds.map(|fd| Self { fd }).into()
    }

    /// An empty file in memory.
    pub fn file() -> Self {
        Self::from(call!(memfd_create(c"file".as_ptr(), 0)))
    }

    /// A descriptor that is not closed on drop.
    pub fn borrowed(fd: c_int) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self { fd })
    }

    /// Takes the free numbers below `fd`, which is free, so that the next descriptor gets it.
    #[track_caller]
    pub fn fill_numbers_below(fd: c_int) -> Vec<Self> {
        let mut fillers = Vec::new();
        loop {
            let filler = unseen!(SYS_eventfd2, 0, 0).must() as c_int;
            if filler >= fd {
                assert_eq!(filler, fd, "the number is not free");
                unseen!(SYS_close, filler).must();
                return fillers;
            }
            fillers.push(Self { fd: filler });
        }
    }

    /// Gives up the descriptor without closing it.
    pub fn leak(self) -> c_int {
        ManuallyDrop::new(self).fd
    }

    pub fn close(self) -> Outcome {
        let fd = self.leak();
        call!(close(fd))
    }

    /// Closes with a reset.
    pub fn reset(self) {
        self.set_value(SOL_SOCKET, SO_LINGER, [1, 0]).must();
    }

    pub fn bind(&self, address: Address) -> Outcome {
        call!(bind(self.fd, address.pointer(), address.len))
    }

    pub fn connect(&self, address: impl Into<Address>) -> Outcome {
        let address = address.into();
        call!(connect(self.fd, address.pointer(), address.len))
    }

    pub fn listen(&self, backlog: c_int) -> Outcome {
        call!(listen(self.fd, backlog))
    }

    pub fn accept(&self) -> Outcome {
        call!(accept(self.fd, NULL, NULL))
    }

    pub fn shutdown(&self, how: c_int) -> Outcome {
        call!(shutdown(self.fd, how))
    }

    pub fn send(&self, bytes: &[u8], flags: c_int) -> Outcome {
        call!(send(self.fd, bytes.as_ptr(), bytes.len(), flags))
    }

    pub fn write(&self, bytes: &[u8]) -> Outcome {
        call!(write(self.fd, bytes.as_ptr(), bytes.len()))
    }

    pub fn recv(&self, len: usize, flags: c_int) -> Received {
        Received::by(len, |to| call!(recv(self.fd, to, len, flags)))
    }

    pub fn read(&self, len: usize) -> Received {
        Received::by(len, |to| call!(read(self.fd, to, len)))
    }

    /// Sends, and waits until `receiver` has it all.
    #[track_caller]
    pub fn deliver(&self, bytes: &[u8], receiver: &Self) {
        let expected = receiver.unread() + bytes.len();
        assert_eq!(self.send(bytes, 0).count(), Some(bytes.len()));
        receiver.wait_for_unread(expected);
    }

    /// Sends the pattern until `peer`'s window and the send buffer are full. Returns how much.
    #[track_caller]
    pub fn fill(&self, peer: &Self) -> usize {
        let mut sent = 0;
        until("the buffers are full", || {
            peer.set(SOL_TCP, TCP_QUICKACK, 1);
            let info = self.info();
            let stalled = info.unacknowledged() == 0 && info.send_window() < info.send_mss();
            let before = sent;
            while let Some(count) = self.send(&pattern(sent, 30_000), MSG_DONTWAIT).count() {
                sent += count;
            }
            sent == before && (stalled || info.send_window() == 0)
        });
        sent
    }

    /// Like [`fill`](Self::fill), and then shrinks the buffer, so that it stays full even if a
    /// window probe takes a few more bytes from it.
    #[track_caller]
    pub fn jam(&self, peer: &Self) -> usize {
        self.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
        let sent = self.fill(peer);
        self.set(SOL_SOCKET, SO_SNDBUF, 4096).must();
        sent
    }

    /// Reads to the end. Tells whether that was `len` bytes of the pattern, and how it ended.
    pub fn drain(&self, mut offset: usize, len: usize) -> String {
        let end = offset + len;
        loop {
            self.wait_for(POLLIN);
            let Received { outcome, bytes } = self.recv(1 << 16, MSG_DONTWAIT);
            if bytes != pattern(offset, bytes.len()) {
                return format!("wrong bytes after {offset}");
            }
            offset += bytes.len();
            match bytes.len() {
                0 if offset == end => return format!("every byte, then {outcome:?}"),
                0 => return format!("{offset} of {end} bytes, then {outcome:?}"),
                _ => {}
            }
        }
    }

    /// Reads `len` bytes, and tells whether they are the pattern from `offset` on.
    #[track_caller]
    pub fn receives_pattern(&self, offset: usize, len: usize) -> bool {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            self.wait_for(POLLIN);
            let more = self.recv(len - bytes.len(), MSG_DONTWAIT).bytes;
            if more.is_empty() {
                return false;
            }
            bytes.extend(more);
        }
        bytes == pattern(offset, len)
    }

    /// Everything that holds now.
    pub fn poll(&self) -> Events {
        self.poll_for(!0, 0)
    }

    pub fn poll_for(&self, events: c_short, timeout: c_int) -> Events {
        let (fd, revents) = (self.fd, 0);
        let events = events & 0x23c7;
        let mut entry = pollfd {
            fd,
            events,
            revents,
        };
        call!(poll(&raw mut entry, 1, timeout)).must();
        Events(entry.revents as u32)
    }

    /// Waits for one of `events`, an error or a hang-up.
    #[track_caller]
    pub fn wait_for(&self, events: c_short) {
        let seen = self.poll_for(events, patience().as_millis() as c_int);
        assert!(seen.0 != 0, "never {:?}", Events(events as u32));
    }

    #[track_caller]
    pub fn wait_for_unread(&self, len: usize) {
        until("the bytes arrive", || self.unread() >= len);
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: State) {
        until(&format!("{state:?}"), || self.state() == state);
    }

    #[track_caller]
    pub fn wait_for_acknowledgement(&self, peer: &Self) {
        until("all is acknowledged", || {
            peer.set(SOL_TCP, TCP_QUICKACK, 1);
            self.ioctl(SIOCOUTQ) == Ok(0)
        });
    }

    /// What the kernel says of the file behind the number, if it is open.
    pub fn status(&self) -> Option<stat> {
        let mut status = stat::zeroed();
        let outcome = unseen!(SYS_fstat, self.fd, &raw mut status);
        outcome.giving(status).ok()
    }

    pub fn ioctl(&self, request: c_ulong) -> Result<c_int, Outcome> {
        let mut value: c_int = -7;
        call!(ioctl(self.fd, request, &raw mut value)).giving(value)
    }

    #[track_caller]
    pub fn unread(&self) -> usize {
        self.ioctl(SIOCINQ).expect("SIOCINQ") as usize
    }

    pub fn fcntl(&self, command: c_int, argument: c_int) -> Outcome {
        call!(fcntl(self.fd, command, argument))
    }

    pub fn nonblocking(self) -> Self {
        self.fcntl(F_SETFL, O_NONBLOCK).must();
        self
    }

    pub fn set(&self, level: c_int, name: c_int, value: c_int) -> Outcome {
        self.set_value(level, name, value)
    }

    pub fn set_value<T>(&self, level: c_int, name: c_int, value: T) -> Outcome {
        let (value, len) = (&raw const value, size_of::<T>());
        call!(setsockopt(self.fd, level, name, value, len))
    }

    pub fn get(&self, level: c_int, name: c_int) -> Result<c_int, Outcome> {
        let (mut value, mut len): (c_int, socklen_t) = (-7, 4);
        let (to, len) = (&raw mut value, &raw mut len);
        call!(getsockopt(self.fd, level, name, to, len)).giving(value)
    }

    /// The length that comes back, and the bytes of a buffer of `room`.
    pub fn get_bytes(&self, level: c_int, name: c_int, room: usize) -> Result<String, Outcome> {
        let (mut bytes, mut len) = (vec![b'.'; room + 2], room as socklen_t);
        let to = bytes.as_mut_ptr();
        call!(getsockopt(self.fd, level, name, to, &raw mut len))
            .giving(format!("{len} of {}", bytes.escape_ascii()))
    }

    /// Takes the pending error.
    pub fn error(&self) -> &'static str {
        errno_name(self.get(SOL_SOCKET, SO_ERROR).expect("SO_ERROR"))
    }

    #[track_caller]
    pub fn info(&self) -> TcpInfo {
        TcpInfo::of(self.fd)
    }

    #[track_caller]
    pub fn state(&self) -> State {
        self.info().state()
    }

    #[track_caller]
    pub fn local(&self) -> SocketAddr {
        let mut name = Address::room();
        call!(getsockname(self.fd, &raw mut name.bytes, &raw mut name.len)).must();
        name.parsed()
    }

    pub fn remote(&self) -> Result<SocketAddr, Outcome> {
        let mut name = Address::room();
        call!(getpeername(self.fd, &raw mut name.bytes, &raw mut name.len)).giving(name.parsed())
    }

    /// Makes a peer's socket drop all that arrives, as if the link were down one way. Recent
    /// kernels allow it only with `CAP_NET_ADMIN`.
    pub fn deafen(&self) {
        let mut drop_all = sock_filter {
            code: (BPF_RET | BPF_K) as u16,
            jt: 0,
            jf: 0,
            k: 0,
        };
        let filter = &raw mut drop_all;
        self.set_value(SOL_SOCKET, SO_ATTACH_FILTER, sock_fprog { len: 1, filter })
            .must();
    }

    pub fn hear(&self) {
        self.set(SOL_SOCKET, SO_DETACH_FILTER, 0);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        call!(close(self.fd));
    }
}

impl Received {
    /// Gives `read` a buffer of `room` bytes.
    pub fn by(room: usize, read: impl FnOnce(*mut u8) -> Outcome) -> Self {
        let mut bytes = vec![b'.'; room];
        let outcome = read(bytes.as_mut_ptr());
        bytes.truncate(outcome.count().unwrap_or(0));
        Self { outcome, bytes }
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} {}", self.outcome, describe(&self.bytes))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = "IN PRI OUT ERR HUP NVAL RDNORM RDBAND WRNORM WRBAND MSG ? ? RDHUP".split(' ');
        let names = names.chain(std::iter::repeat("?")).zip(0..32);
        let set = names.filter(|(_, bit)| self.0 >> bit & 1 == 1);
        let set: Vec<_> = set.map(|(name, _)| name).collect();
        write!(formatter, "<{}>", set.join("|"))
    }
}
