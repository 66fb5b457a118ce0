//! A forked child's way to the connections that it inherited: it asks their owner to hand them off.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;

use crate::descriptors::Shortcut;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::{self, channel};

/// Generations that can have connections of their own to pass down. Each costs a descriptor.
const MOST: usize = 32;
/// An owner that is stopped, or stuck, must not hang the child.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A channel to each ancestor that had connections when it forked, oldest first.
#[derive(Clone, Default)]
pub(super) struct Ancestors(Vec<&'static Descriptor>);

/// What a descendant asks of one ancestor.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    /// `None` if there is no channel to it. It then handed off what it could before it forked.
    pub ancestor: Option<usize>,
    pub subject: Subject,
}

/// In the ancestor's own terms.
#[derive(Clone, Copy)]
pub(super) enum Subject {
    Connection(Shortcut),
    /// The connections in the epoll set with this key.
    Set(u32),
}

pub(super) type Message = [u8; 7];

impl Subject {
    fn encode(self) -> Message {
        let (head, key) = match self {
            Subject::Connection(it) => ([0, it.transport(), it.lane()], it.key()),
            Subject::Set(key) => ([1, 0, 0], key),
        };
        let [a, b, c, d] = key.to_ne_bytes();
        [head[0], head[1], head[2], a, b, c, d]
    }

    pub fn decode([kind, transport, lane, key @ ..]: Message) -> Self {
        match (kind, u32::from_ne_bytes(key)) {
            (0, key) => Subject::Connection(Shortcut::new(transport, lane, key)),
            (_, key) => Subject::Set(key),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the hand-off failed; it needs CAP_NET_ADMIN")]
    Failed,
    #[error("the parent does not answer")]
    Silent,
    #[error(transparent)]
    System(#[from] Errno),
}

impl Ancestors {
    pub fn has_room(&self) -> bool {
        self.0.len() < MOST
    }

    /// Adds the parent, and gives its index.
    pub fn add(&mut self, channel: OwnedFd) -> Option<usize> {
        let channel = Descriptor::keep(channel).ok()?;
        self.0.push(Box::leak(Box::new(channel)));
        Some(self.0.len() - 1)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.0.iter().map(|channel| channel.as_raw_fd())
    }

    pub fn ask(&self, claim: Claim) -> Result<(), Refusal> {
        let Some(ancestor) = claim.ancestor.map(|index| self.0[index]) else {
            return Ok(());
        };
        let (ours, theirs) = channel::pair()?;
        let deadline = sys::now() + TIMEOUT;
        loop {
            match channel::send(ancestor.as_fd(), &claim.subject.encode(), &[theirs.as_fd()]) {
                Ok(()) => break,
                // An owner that has gone handed everything off first, if it could.
                Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
                Err(Errno::AGAIN) if sys::now() < deadline => {
                    kernel::sleep(Duration::from_millis(1))
                }
                Err(error) => return Err(error.into()),
            }
        }
        drop(theirs);
        if !channel::wait_for_answer(ours.as_fd(), TIMEOUT) {
            return Err(Refusal::Silent);
        }
        match channel::receive(ours.as_fd(), &mut [0]) {
            Ok((1.., _)) => Err(Refusal::Failed),
            _ => Ok(()),
        }
    }
}
