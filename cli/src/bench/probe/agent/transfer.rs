//! Sends a series of messages, and compares every byte of those that arrive.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::messages::{Series, content};

/// How many messages an end of [`Series::Mixed`] may send ahead of those that it has received. With
/// no bound, the stack would merge them all into frames of the largest size.
const MIXED_LEAD: usize = 4;
/// Linux's `tcp_min_snd_mss`, less the longest options.
const SMALLEST_MSS: i32 = 8;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Transfer {
    pub series: Series,
    pub mss: usize,
    pub is_client: bool,
    /// The longest wait for any progress.
    pub timeout: Duration,
    /// The longest time for the whole series.
    pub limit: Duration,
}

/// What went wrong with a message that this end was receiving.
#[derive(Serialize, Deserialize)]
pub struct Fault {
    /// A wrong byte arrived, as opposed to none.
    pub corrupt: bool,
    /// The message's place in its series, from 0.
    pub index: usize,
    pub size: usize,
    pub cause: String,
}

impl Transfer {
    pub fn run(&self, connections: &[TcpStream]) -> anyhow::Result<Option<Fault>> {
        let mut ends = Vec::new();
        for (number, socket) in (0..).zip(connections) {
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
            let cursor = |from_client| Cursor::new(self, 2 * number + u32::from(from_client));
            ends.push(End {
                socket,
                outgoing: cursor(self.is_client),
                incoming: cursor(!self.is_client),
                // In lock step each message is alone in the send buffer, so it decides the frame's length.
                lead: match self.series {
                    Series::Mixed { .. } => MIXED_LEAD,
                    _ => usize::from(self.is_client),
                },
            });
        }
        let (start, mut buffer) = (Instant::now(), vec![0; 64 << 10]);
        while let Some(slowest) = (0..ends.len()).min_by_key(|&at| ends[at].incoming.index) {
            if start.elapsed() > self.limit {
                let cause = format!("the series was unfinished after {} s", self.limit.as_secs());
                return Ok(Some(ends[slowest].incoming.fault(cause)));
            }
            let mut progressed = false;
            for end in &mut ends {
                match end.advance(&mut buffer) {
                    Ok(moved) => progressed |= moved,
                    Err(fault) => return Ok(Some(fault)),
                }
            }
            if progressed {
                ends.retain(|end| !end.incoming.is_done() || !end.outgoing.is_done());
            } else if !wait(&ends, self.timeout)? {
                let incoming = &ends[slowest].incoming;
                let (arrived, seconds) = (incoming.offset, self.timeout.as_secs());
                let cause = format!("{arrived} bytes arrived, and then nothing for {seconds} s");
                return Ok(Some(incoming.fault(cause)));
            }
        }
        Ok(None)
    }
}

/// This host's end of one connection.
struct End<'a> {
    socket: &'a TcpStream,
    outgoing: Cursor,
    incoming: Cursor,
    /// How many more messages it may send than it has received.
    lead: usize,
}

impl End<'_> {
    fn may_send(&self) -> bool {
        !self.outgoing.is_done() && self.outgoing.index < self.incoming.index + self.lead
    }

    /// Writes once and reads once, without waiting. Returns whether any byte moved.
    fn advance(&mut self, buffer: &mut [u8]) -> Result<bool, Fault> {
        let mut moved = false;
        if self.may_send() {
            match self.socket.write(self.outgoing.rest()) {
                Ok(len) => {
                    self.outgoing.skip(len);
                    moved = true;
                }
                Err(error) => self.tolerate(&error)?,
            }
        }
        if !self.incoming.is_done() {
            let room = buffer.len().min(self.incoming.rest().len());
            match self.socket.read(&mut buffer[..room]) {
                Ok(0) => return Err(self.incoming.fault("the stream ended early".into())),
                Ok(len) => {
                    self.incoming.compare(&buffer[..len])?;
                    moved = true;
                }
                Err(error) => self.tolerate(&error)?,
            }
        }
        Ok(moved)
    }

    fn tolerate(&self, error: &io::Error) -> Result<(), Fault> {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(()),
            _ => Err(self
                .incoming
                .fault(format!("the connection failed: {error}"))),
        }
    }
}

/// A position in one direction of a connection.
struct Cursor {
    stream: u32,
    sizes: Vec<usize>,
    index: usize,
    /// The message at `index`, or the last one once the series is done.
    message: Vec<u8>,
    offset: usize,
}

impl Cursor {
    fn new(transfer: &Transfer, stream: u32) -> Self {
        let sizes = transfer.series.sizes(transfer.mss, stream);
        Self {
            stream,
            message: content(stream, 0, sizes.first().copied().unwrap_or(0)),
            sizes,
            index: 0,
            offset: 0,
        }
    }

    fn is_done(&self) -> bool {
        self.index == self.sizes.len()
    }

    fn rest(&self) -> &[u8] {
        &self.message[self.offset..]
    }

    fn skip(&mut self, len: usize) {
        self.offset += len;
        if self.rest().is_empty() {
            self.index += 1;
            if let Some(&size) = self.sizes.get(self.index) {
                (self.message, self.offset) = (content(self.stream, self.index, size), 0);
            }
        }
    }

    fn compare(&mut self, received: &[u8]) -> Result<(), Fault> {
        let expected = self.rest();
        if expected.starts_with(received) {
            self.skip(received.len());
            return Ok(());
        }
        let pairs = received.iter().zip(expected);
        let at = pairs.take_while(|(got, wanted)| got == wanted).count();
        let (offset, got, wanted) = (self.offset + at, received[at], expected[at]);
        Err(Fault {
            corrupt: true,
            ..self.fault(format!(
                "the byte at offset {offset} is {got:#04x}, not {wanted:#04x}"
            ))
        })
    }

    fn fault(&self, cause: String) -> Fault {
        Fault {
            corrupt: false,
            index: self.index,
            size: self.message.len(),
            cause,
        }
    }
}

/// Returns whether some end became ready in time.
fn wait(ends: &[End<'_>], timeout: Duration) -> io::Result<bool> {
    let wish = |wanted, event| if wanted { event } else { 0 };
    let entry = |end: &End<'_>| libc::pollfd {
        fd: end.socket.as_raw_fd(),
        events: wish(!end.incoming.is_done(), libc::POLLIN) | wish(end.may_send(), libc::POLLOUT),
        revents: 0,
    };
    let mut set: Vec<_> = ends.iter().map(entry).collect();
    // SAFETY: `set` has the stated length. It is libc's `poll`, which the library replaces.
    match unsafe { libc::poll(set.as_mut_ptr(), set.len() as _, timeout.as_millis() as _) } {
        ..0 => Err(io::Error::last_os_error()),
        ready => Ok(ready > 0),
    }
}

/// The payload of a full segment.
pub fn segment_size(socket: &TcpStream) -> anyhow::Result<usize> {
    let (mut mss, mut len) = (0i32, size_of::<i32>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut mss).cast());
    // SAFETY: `len` is the size of `mss`. It is libc's `getsockopt`, which the library replaces.
    if unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_MAXSEG, value, &mut len) } < 0 {
        return Err(io::Error::last_os_error()).context("cannot read TCP_MAXSEG");
    }
    ensure!(
        mss >= SMALLEST_MSS,
        "TCP_MAXSEG is {mss}, which is impossible"
    );
    Ok(mss as usize)
}
