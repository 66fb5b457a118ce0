//! Which processes hold a connection that has been through a `fork`.
//!
//! The kernel does not say, so they keep count in shared memory. A holder that the library loses
//! sight of is never counted out, and the connection then stays on the kernel.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};

use crate::sys::shared_words::SharedWords;
use crate::sys::sync::Arc;

/// The fields of a record. The process in which it was made still holds the connection.
const MAKER: u64 = 1;
/// The count can no longer be trusted.
const LOST: u64 = 2;
/// One of the maker's descendants holds it.
const HEIR: u64 = 4;
/// A holder has changed its options, flags or epoll watches.
const CHANGE: u64 = 1 << 32;

const PER_PAGE: usize = 512;

/// One process's hold. Dropping it says that the connection has gone where we cannot follow.
pub struct Holders {
    words: Arc<SharedWords<PER_PAGE>>,
    index: usize,
    maker: Pid,
    is_maker: bool,
    /// The changes that this process knows of.
    changes: u32,
    has_left: bool,
}

/// The records that a process has yet to use.
#[derive(Default)]
pub struct Records(Option<(Arc<SharedWords<PER_PAGE>>, usize)>);

impl Records {
    pub fn make(&mut self) -> Option<Holders> {
        if self.0.as_ref().is_none_or(|(_, used)| *used == PER_PAGE) {
            self.0 = Some((Arc::new(SharedWords::new().ok()?), 0));
        }
        let (words, used) = self.0.as_mut()?;
        let index = std::mem::replace(used, *used + 1);
        words[index].store(MAKER, SeqCst);
        Some(Holders {
            words: Arc::clone(words),
            index,
            maker: getpid(),
            is_maker: true,
            changes: 0,
            has_left: false,
        })
    }
}

impl Holders {
    fn record(&self) -> &AtomicU64 {
        &self.words[self.index]
    }

    /// Counts in the child that is about to be forked.
    pub fn add_heir(&self) {
        self.record().fetch_add(HEIR, SeqCst);
    }

    /// That child's hold. It does not know of its parent's epoll watches.
    pub fn inherit(&self, has_watches: bool) -> Self {
        Self {
            words: Arc::clone(&self.words),
            is_maker: false,
            changes: self.changes.wrapping_sub(has_watches.into()),
            ..*self
        }
    }

    /// Tells the other holders that what they know of the socket is out of date.
    pub fn note_change(&mut self) {
        self.changes = self.changes.wrapping_add(1);
        self.record().fetch_add(CHANGE, SeqCst);
    }

    /// Whether this process knows all that the holders have done to the socket.
    pub fn is_known(&self) -> bool {
        let record = self.record().load(SeqCst);
        record & LOST == 0 && (record / CHANGE) as u32 == self.changes
    }

    /// Whether no other process holds it. `has_descendants` says whether any that may are left: one
    /// that was killed or called `exec` has not counted itself out.
    pub fn is_alone(&self, has_descendants: bool) -> bool {
        let record = self.record().load(SeqCst);
        let heirs = record % CHANGE / HEIR;
        let has_maker = || record & MAKER != 0 && test_kill_process(self.maker) != Err(Errno::SRCH);
        let is_alone = match self.is_maker {
            true => heirs == 0 || !has_descendants,
            false => heirs == 1 && !has_maker(),
        };
        // Last, since a holder that has just gone may have passed it on first.
        is_alone && self.is_known()
    }

    /// Counts this process out, as it closes the socket.
    pub fn release(mut self) {
        let share = if self.is_maker { MAKER } else { HEIR };
        self.record().fetch_sub(share, SeqCst);
        self.has_left = true;
    }

    /// Leaves the count as it is, for a process that is ending and may use the socket until then.
    pub fn abandon(mut self) {
        self.has_left = true;
    }
}

impl Drop for Holders {
    fn drop(&mut self) {
        if !self.has_left {
            self.record().fetch_or(LOST, SeqCst);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forked() -> (Holders, Holders) {
        let maker = Records::default().make().unwrap();
        maker.add_heir();
        let heir = maker.inherit(false);
        assert!(!maker.is_alone(true) && !heir.is_alone(false));
        (maker, heir)
    }

    #[test]
    fn whoever_is_left_after_a_close_is_alone() {
        let (maker, heir) = forked();
        maker.release();
        assert!(heir.is_alone(false));
        let (maker, heir) = forked();
        heir.release();
        assert!(maker.is_alone(true));
    }

    #[test]
    fn a_maker_is_alone_once_its_descendants_have_gone_unless_one_passed_the_socket_on() {
        let (maker, heir) = forked();
        assert!(maker.is_alone(false));
        drop(heir);
        assert!(!maker.is_alone(false));
    }

    #[test]
    fn a_change_keeps_only_the_other_holders_from_taking_over() {
        let (maker, mut heir) = forked();
        heir.note_change();
        assert!(!maker.is_known());
        maker.release();
        assert!(heir.is_alone(false));
    }

    #[test]
    fn a_grandchild_keeps_its_parent_from_being_alone() {
        let (maker, heir) = forked();
        heir.add_heir();
        let grandchild = heir.inherit(false);
        maker.release();
        assert!(!heir.is_alone(false) && !grandchild.is_alone(false));
        heir.release();
        assert!(grandchild.is_alone(false));
    }
}
