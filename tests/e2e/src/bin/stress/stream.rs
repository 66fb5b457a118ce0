//! A stream that one worker owns. What it writes comes back: from the peer, or from the other end
//! of a local file.

use std::fmt;
use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::thread;

use fastrand::Rng;
use socket2::{SockRef, Socket};
use warmwire_e2e::identity::{Header, Identity};

use crate::calls::{self, uninterrupted};

/// A write that no buffer on the way can hold.
pub const LONG_WRITE: usize = 400_000;
const LONGEST_CHUNK: usize = 4096;
/// So few unread writes that the next one never waits for us to read.
const MOST_UNREAD_WRITES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Connected,
    Accepted,
    UnixPair,
    Pipe,
    File,
}

pub struct Stream {
    identity: Identity,
    kind: Kind,
    writer: File,
    /// Where the bytes come back, unless that is the same descriptor.
    reader: Option<File>,
    closes_on_exec: bool,
    len: usize,
    /// How many more bytes follow just before the close, and do not come back.
    tail: usize,
    sent: usize,
    received: usize,
    unread_writes: usize,
}

impl Stream {
    /// Sends the header, and so tells the peer what to expect.
    pub fn over_tcp(
        socket: Socket,
        kind: Kind,
        closes_on_exec: bool,
        header: Header,
    ) -> io::Result<Self> {
        let mut stream = Self::new(header.identity, kind, socket.into(), None, header.echoed);
        (stream.closes_on_exec, stream.tail) = (closes_on_exec, header.tail);
        stream.writer.write_all(&header.encode())?;
        Ok(stream)
    }

    pub fn local(identity: Identity, kind: Kind, len: usize) -> io::Result<Self> {
        let (reader, writer): (Option<OwnedFd>, OwnedFd) = match kind {
            Kind::UnixPair => UnixStream::pair().map(|(a, b)| (Some(b.into()), a.into()))?,
            Kind::Pipe => io::pipe().map(|(a, b)| (Some(a.into()), b.into()))?,
            _ => (None, calls::memory_file()?),
        };
        Ok(Self::new(identity, kind, writer, reader, len))
    }

    fn new(
        identity: Identity,
        kind: Kind,
        writer: OwnedFd,
        reader: Option<OwnedFd>,
        len: usize,
    ) -> Self {
        Self {
            identity,
            kind,
            writer: writer.into(),
            reader: reader.map(File::from),
            closes_on_exec: true,
            len,
            tail: 0,
            sent: 0,
            received: 0,
            unread_writes: 0,
        }
    }

    fn is_tcp(&self) -> bool {
        matches!(self.kind, Kind::Connected | Kind::Accepted)
    }

    pub fn send(&mut self, random: &mut Rng) -> io::Result<()> {
        if self.unread_writes == MOST_UNREAD_WRITES {
            self.receive_all(random)?;
        }
        let longest = [16, LONGEST_CHUNK][random.usize(..2)];
        let len = random.usize(1..=longest).min(self.len - self.sent);
        if len == 0 {
            return Ok(());
        }
        let bytes = self.identity.bytes(self.sent, len);
        let (head, rest) = bytes.split_at(len / 2);
        let way = random.usize(..3);
        let written = uninterrupted(|| match way {
            0 if self.is_tcp() => SockRef::from(&self.writer).send(&bytes),
            1 => (&self.writer).write_vectored(&[head, rest].map(IoSlice::new)),
            _ => (&self.writer).write(&bytes),
        })?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        self.sent += written;
        self.unread_writes += 1;
        Ok(())
    }

    /// Reads once, if anything is due. It asks for more, so that a stray byte shows.
    pub fn receive(&mut self, random: &mut Rng) -> io::Result<()> {
        let due = self.sent - self.received;
        if due == 0 {
            return Ok(());
        }
        let mut reader = self.reader.as_ref().unwrap_or(&self.writer);
        if random.bool() {
            calls::poll(reader, libc::POLLIN)?;
        }
        let mut bytes = vec![0; due.min(1 << 16) + 8];
        let len = uninterrupted(|| match self.kind {
            Kind::File => reader.read_at(&mut bytes, self.received as u64),
            _ => reader.read(&mut bytes),
        })?;
        self.identity
            .check(self.received, &bytes[..len])
            .map_err(io::Error::other)?;
        if len == 0 || len > due {
            return Err(io::Error::other(format!(
                "read {len} bytes where {due} were due"
            )));
        }
        self.received += len;
        if len == due {
            self.unread_writes = 0;
        }
        Ok(())
    }

    fn receive_all(&mut self, random: &mut Rng) -> io::Result<()> {
        while self.received < self.sent {
            self.receive(random)?;
        }
        Ok(())
    }

    /// Sends and receives until `offset`, or a little beyond.
    fn advance_to(&mut self, offset: usize, random: &mut Rng) -> io::Result<()> {
        while self.sent < offset {
            self.send(random)?;
        }
        self.receive_all(random)
    }

    /// Moves to a new number, and closes the old one.
    pub fn renumber(&mut self) -> io::Result<()> {
        self.writer = self.writer.try_clone()?;
        self.closes_on_exec = true;
        Ok(())
    }

    /// Exchanges numbers with another stream.
    pub fn swap_numbers(&mut self, other: &mut Self) -> io::Result<()> {
        let copy = self.writer.try_clone()?;
        calls::copy_onto(&other.writer, self.writer.as_raw_fd(), other.closes_on_exec)?;
        calls::copy_onto(&copy, other.writer.as_raw_fd(), self.closes_on_exec)?;
        std::mem::swap(&mut self.writer, &mut other.writer);
        Ok(())
    }

    /// Has a forked child carry the stream some way further.
    pub fn lend_to_child(&mut self, random: &mut Rng) -> io::Result<()> {
        let goal = self.len.min(self.sent + random.usize(1..LONGEST_CHUNK));
        let child = calls::fork(|| {
            self.len = goal;
            if let Err(error) = self.advance_to(goal, random) {
                panic!("{self}: {error}");
            }
        })?;
        (self.sent, self.received, self.unread_writes) = (goal, goal, 0);
        crate::children::wait(child)
    }

    /// Sends a new connection's bytes in one call on another thread. Once that call has begun, its
    /// number is closed, or given to `successor`.
    pub fn lose_number_during_write(
        &mut self,
        successor: Option<&mut Self>,
        random: &mut Rng,
    ) -> io::Result<()> {
        SockRef::from(&self.writer).set_send_buffer_size(32_768)?;
        let doomed = self.writer.try_clone()?;
        let (number, bytes) = (doomed.as_raw_fd(), self.identity.bytes(0, self.len));
        let description = self.to_string();
        // No signal is sent to this thread, so the call has no reason to be cut short.
        let writer = thread::spawn(move || {
            let result = calls::write(number, &bytes);
            let is_whole = result.as_ref().is_ok_and(|&len| len == bytes.len());
            assert!(
                is_whole,
                "{description}: a write that lost number {number} gave {result:?}"
            );
        });
        self.sent = self.len;
        self.receive(random)?;
        match successor {
            Some(successor) => {
                calls::copy_onto(&successor.writer, number, successor.closes_on_exec)?;
                successor.writer = doomed;
            }
            None => drop(doomed),
        }
        self.receive_all(random)?;
        writer.join().expect("a panic ends the process");
        Ok(())
    }

    /// Sends what is left, and checks that nothing else has come.
    pub fn finish(&mut self, random: &mut Rng) -> io::Result<()> {
        self.advance_to(self.len, random)?;
        let strays = match self.kind {
            Kind::File => self.writer.metadata()?.len() - self.len as u64,
            Kind::UnixPair | Kind::Pipe => {
                rustix::io::ioctl_fionread(self.reader.as_ref().expect("a second end"))?
            }
            _ if self.tail > 0 => {
                return self
                    .writer
                    .write_all(&self.identity.bytes(self.len, self.tail));
            }
            _ => {
                SockRef::from(&self.writer).shutdown(Shutdown::Write)?;
                uninterrupted(|| self.writer.read(&mut [0; 64]))? as u64
            }
        };
        match strays {
            0 => Ok(()),
            _ => Err(io::Error::other(format!(
                "{strays} stray bytes follow its end"
            ))),
        }
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            identity,
            kind,
            sent,
            received,
            len,
            ..
        } = self;
        let number = self.writer.as_raw_fd();
        let inherited = if self.closes_on_exec {
            ""
        } else {
            ", survives exec"
        };
        write!(
            formatter,
            "{identity} ({kind:?} on {number}{inherited}; {received}/{sent}/{len})"
        )
    }
}
