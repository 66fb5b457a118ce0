//! What a descriptor of ours can refer to.

use std::sync::atomic::{AtomicBool, Ordering::*};

use super::Process;
use super::ancestors::Claim;
use crate::descriptors::{Description, ENTRIES, Entry, File, Reason};
use crate::readiness::EpollSet;
use crate::sys::sync::Arc;
use crate::transport::{Delivery, Socket};

#[derive(Clone)]
pub enum Open {
    Socket(Arc<dyn Socket>),
    Epoll(Arc<Epoll>),
    Inherited(Arc<Inherited>),
}

/// An epoll set. Dropping it closes the set.
pub struct Epoll {
    process: &'static Process,
    pub set: Arc<EpollSet>,
    /// In a forked child: how to have an ancestor hand off the connections that it has in the set.
    pub(super) claim: Option<Claim>,
    is_claimed: AtomicBool,
}

/// A connection that an ancestor carried when it forked.
pub struct Inherited {
    /// Not to be used until the ancestor has handed the connection off.
    pub(super) socket: Arc<dyn Socket>,
    claim: Claim,
    is_claimed: AtomicBool,
}

impl Inherited {
    pub(super) fn new(socket: Arc<dyn Socket>, claim: Claim) -> Arc<Self> {
        let is_claimed = AtomicBool::new(false);
        Arc::new(Self {
            socket,
            claim,
            is_claimed,
        })
    }

    /// What has yet to be asked of the ancestor.
    pub(super) fn pending_claim(&self) -> Option<Claim> {
        (!self.is_claimed.load(Acquire)).then_some(self.claim)
    }

    #[cold]
    fn claim_now(&self, process: &Process) {
        if let Err(why) = process.ancestors.ask(self.claim) {
            let fd = self.socket.file().fd_to_poll();
            tracing::error!(
                "descriptor {fd} is a connection that the parent process offloaded, and cannot be used here: {why}"
            );
            self.socket.hand_off(Reason::Clone);
        }
        self.is_claimed.store(true, Release);
    }
}

impl Description for Open {
    fn file(&self) -> &Arc<File> {
        match self {
            Open::Socket(socket) => socket.file(),
            Open::Epoll(epoll) => &epoll.set.file,
            Open::Inherited(inherited) => inherited.socket.file(),
        }
    }

    fn is_shared(&self) -> bool {
        1 < match self {
            Open::Socket(socket) => Arc::strong_count(socket),
            Open::Epoll(epoll) => Arc::strong_count(epoll),
            Open::Inherited(inherited) => Arc::strong_count(inherited),
        }
    }
}

impl Open {
    /// The socket, once any ancestor that carries it has handed it off.
    #[inline]
    pub fn socket(&self, process: &Process) -> Option<&dyn Socket> {
        if let Open::Inherited(inherited) = self
            && inherited.pending_claim().is_some()
        {
            inherited.claim_now(process);
        }
        self.own_socket()
    }

    /// The socket, unless an ancestor may still carry it.
    #[inline]
    pub fn own_socket(&self) -> Option<&dyn Socket> {
        match self {
            Open::Socket(socket) => Some(&**socket),
            Open::Inherited(it) if it.pending_claim().is_none() => Some(&*it.socket),
            Open::Inherited(_) | Open::Epoll(_) => None,
        }
    }

    /// Makes the kernel carry it. False if a connection could not be handed off.
    pub fn hand_off(&self, process: &Process, reason: Reason) -> bool {
        (self.socket(process)).is_none_or(|socket| socket.hand_off(reason))
    }

    /// Readies it for another process, which is about to get a copy.
    pub fn deliver(&self, process: &Process, delivery: Delivery) -> bool {
        let reason = match delivery {
            Delivery::Fork => Reason::Fork,
            Delivery::Exec | Delivery::Spawn => Reason::Exec,
            Delivery::Message { .. } => Reason::Passed,
        };
        matches!(self, Open::Socket(socket) if socket.note_delivery(delivery))
            || self.hand_off(process, reason)
    }

    /// The program is closing its last number. A child that holds the connection keeps it open.
    pub fn before_last_close(&self, process: &Process) {
        let file = self.file();
        if matches!(file.entry(), Entry::Connected(_)) && process.children.may_hold(file.born) {
            self.hand_off(process, Reason::Fork);
        }
    }
}

impl Epoll {
    pub fn new(process: &'static Process, file: File) -> Arc<Self> {
        Self::with_claim(process, process.sets.add(Arc::new(file)), None)
    }

    pub(super) fn with_claim(
        process: &'static Process,
        set: Arc<EpollSet>,
        claim: Option<Claim>,
    ) -> Arc<Self> {
        Arc::new(Self {
            process,
            set,
            claim,
            is_claimed: AtomicBool::new(claim.is_none()),
        })
    }

    /// Makes an inherited set report all of its members. The caller holds no lock.
    #[inline]
    pub fn claim(&self) {
        if !self.is_claimed.load(Acquire) {
            self.claim_now();
        }
    }

    #[inline]
    pub fn is_claimed(&self) -> bool {
        self.is_claimed.load(Acquire)
    }

    #[cold]
    fn claim_now(&self) {
        let Some(claim) = self.claim.filter(|_| !self.is_claimed.swap(true, AcqRel)) else {
            return;
        };
        let _ = self.process.ancestors.ask(claim);
        for (fd, _) in ENTRIES.iter().filter(|(_, entry)| *entry == Entry::Open) {
            if let Some(Open::Socket(socket)) = self.process.table.hold(fd)
                && socket.is_listener()
                && socket.is_watched_by(&self.set)
            {
                self.process.warm();
                socket.resume_watch(&self.set);
            }
        }
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        self.process.sets.close(&self.set, &self.process.sources);
    }
}
