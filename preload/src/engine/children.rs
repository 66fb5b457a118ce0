//! The forked children that may hold our connections, and their requests for them.
//!
//! Each has a channel, which closes when it and all its descendants have gone or called `exec`.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::Duration;

use super::Process;
use super::ancestors::{Message, Subject};
use crate::descriptors::{Entry, File, Reason};
use crate::lane::{Host, Topic};
use crate::readiness::Watches;
use crate::sys::channel;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::Mutex;
use crate::transport::Event;

#[derive(Default)]
pub(super) struct Children {
    /// Oldest first.
    list: Mutex<Vec<Child>>,
    /// The newest child's `fork`, or zero.
    newest: AtomicU64,
    /// The newest `fork` whose child got a connection but no channel, and so may live for ever.
    unwatched: AtomicU64,
}

struct Child {
    /// Which of our forks made it, counting from one. It holds the files that were made before.
    fork: u64,
    channel: Descriptor,
}

impl Children {
    /// Whether a child may hold a file that was made after this many forks.
    #[inline]
    pub fn may_hold(&self, born: u64) -> bool {
        self.newest.load(Acquire) > born && self.newest_alive() > born
    }

    /// The program may have reaped a child before the service thread has noticed.
    #[cold]
    fn newest_alive(&self) -> u64 {
        let mut list = self.list.lock();
        let has_gone = |child: &mut Child| kernel::is_ready(child.channel.as_raw_fd(), 0);
        while list.pop_if(has_gone).is_some() {}
        self.note_newest(&list)
    }

    fn note_newest(&self, list: &[Child]) -> u64 {
        let newest = list.last().map_or(0, |child| child.fork);
        self.newest.store(newest, Release);
        newest
    }

    /// Registers the child that is about to be forked, and gives its end of the channel.
    pub fn expect(&self, host: &Host, fork: u64) -> std::io::Result<OwnedFd> {
        let (ours, theirs) = channel::pair()?;
        let channel = Descriptor::keep(ours)?;
        host.service.watch(channel.as_raw_fd(), Topic::Children);
        let mut list = self.list.lock();
        list.push(Child { fork, channel });
        self.note_newest(&list);
        Ok(theirs)
    }

    pub fn note_unwatched(&self, fork: u64) {
        self.unwatched.store(fork, Release);
    }

    /// Tells the children that there is nothing left to ask for.
    pub fn dismiss_all(&self) {
        self.list.lock().clear();
        self.note_newest(&[]);
    }

    /// Answers every request that waits, and forgets the children that have gone.
    pub fn serve(&self, process: &Process) {
        let mut requests = Vec::new();
        let mut list = self.list.lock();
        let readable = |child: &Child| kernel::readable(child.channel.as_raw_fd());
        let mut fds: Vec<_> = list.iter().map(readable).collect();
        let _ = kernel::poll(&mut fds, Some(Duration::ZERO));
        let mut states = fds.iter();
        list.retain(|child| {
            let mut message = Message::default();
            let is_ready = states.next().is_some_and(|fd| fd.revents != 0);
            while is_ready
                && let Ok((len, reply)) = channel::receive(child.channel.as_fd(), &mut message)
            {
                if len == 0 {
                    return false;
                }
                requests.push((child.fork, Subject::decode(message), reply));
            }
            true
        });
        let newest = self.note_newest(&list);
        drop(list);
        process.tell(Event::NewestChild(newest.max(self.unwatched.load(Acquire))));
        for (fork, subject, reply) in requests {
            // Closing the reply channel says "done"; a byte says "failed".
            if let (false, Some(reply)) = (grant(process, fork, subject), reply.first()) {
                let _ = channel::send(reply.as_fd(), &[1], &[]);
            }
        }
    }
}

fn grant(process: &Process, fork: u64, subject: Subject) -> bool {
    let is_claimed = |file: &File, watches: &Watches| {
        // A younger connection has merely reused the key.
        file.born < fork
            && match subject {
                Subject::Connection(shortcut) => file.entry() == Entry::Connected(shortcut),
                Subject::Set(key) => watches.iter().any(|watch| watch.set.key == key),
            }
    };
    let transports = process.transports.iter();
    let refusals = transports.filter(|it| !it.hand_off(Reason::Fork, &is_claimed));
    refusals.count() == 0
}
