//! Whether every holder of a listener has the library.
//!
//! A process that lets a copy out, by `exec` or `SCM_RIGHTS`, first writes down where it is going. A
//! preloaded process that finds the copy strikes that entry out. While any entry stands, the kernel
//! accepts every client, since it alone can serve a holder that lacks the library.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::transport::{Arrival, Delivery};

/// A process and its parent.
#[derive(Clone, Copy)]
pub struct Ids {
    pub own: i32,
    pub parent: i32,
}

impl Ids {
    pub fn current() -> Self {
        Self {
            own: crate::sys::kernel::process_id(),
            parent: rustix::process::Pid::as_raw(rustix::process::getppid()),
        }
    }
}

const EXEC: u64 = 1;
const SPAWN: u64 = 2;
const MESSAGE: u64 = 3;
/// Process ids have 22 bits at most.
const ID_BITS: u32 = 24;

pub struct Deliveries<'a>(pub &'a [AtomicU64]);

impl Deliveries<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|entry| entry.load(SeqCst) == 0)
    }

    /// False if there is no room.
    pub fn add(&self, delivery: Delivery, sender: i32) -> bool {
        let (kind, peer) = match delivery {
            // The child has the library, and the listener's record with it.
            Delivery::Fork => return true,
            Delivery::Exec => (EXEC, 0),
            Delivery::Spawn => (SPAWN, 0),
            Delivery::Message { peer } => (MESSAGE, peer),
        };
        let word = (kind << ID_BITS | peer as u64) << ID_BITS | sender as u64;
        (self.0.iter()).any(|entry| entry.compare_exchange(0, word, SeqCst, SeqCst).is_ok())
    }

    /// Strikes out what was meant for this process. False if nothing was: the copy then came by way
    /// of a process that lacks the library, and that may have kept one.
    pub fn claim(&self, arrival: Arrival, ids: Ids) -> bool {
        match arrival {
            Arrival::Inherited => {
                self.strike_execs(ids.own)
                    || (self.strike(|kind, sender, _| {
                        // A `vfork` child may have written the entry itself.
                        kind == SPAWN && [ids.parent, ids.own].contains(&sender)
                    }))
                    .is_some()
            }
            // Both ends of a socket pair name the process that made it, so one side knows the other.
            Arrival::Message { peer } => (self.strike(|kind, sender, receiver| {
                kind == MESSAGE && (receiver == ids.own || sender == peer)
            }))
            .is_some(),
        }
    }

    /// Strikes out a process's `exec`, which has an entry for each number. False if it had none.
    pub fn strike_execs(&self, process: i32) -> bool {
        let is_its = |kind, sender, _| kind == EXEC && sender == process;
        std::iter::from_fn(|| self.strike(is_its)).count() > 0
    }

    /// Removes one entry whose kind, sender and receiver pass the test.
    fn strike(&self, test: impl Fn(u64, i32, i32) -> bool) -> Option<()> {
        let id = |word: u64| (word & ((1 << ID_BITS) - 1)) as i32;
        let clear =
            |word: u64| test(word >> (2 * ID_BITS), id(word), id(word >> ID_BITS)).then_some(0);
        (self.0.iter()).find_map(|entry| entry.fetch_update(SeqCst, SeqCst, clear).ok().map(drop))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENDER: i32 = 4_000_000;
    const CHILD: Ids = Ids {
        own: 7,
        parent: SENDER,
    };

    /// Whether the receiver may claim the one delivery, which it then can only once.
    fn can_claim(delivery: Delivery, arrival: Arrival, receiver: Ids) -> bool {
        let words = [const { AtomicU64::new(0) }; 2];
        let deliveries = Deliveries(&words);
        assert!(deliveries.add(delivery, SENDER) && !deliveries.is_empty());
        let has_claimed = deliveries.claim(arrival, receiver);
        assert_eq!(deliveries.is_empty(), has_claimed);
        assert!(!deliveries.claim(arrival, receiver));
        has_claimed
    }

    #[test]
    fn an_exec_is_claimed_by_the_same_process_and_not_by_its_child() {
        let same = Ids {
            own: SENDER,
            parent: 1,
        };
        assert!(can_claim(Delivery::Exec, Arrival::Inherited, same));
        assert!(!can_claim(Delivery::Exec, Arrival::Inherited, CHILD));
    }

    #[test]
    fn a_spawn_is_claimed_by_the_child_and_not_by_a_grandchild() {
        let grandchild = Ids { own: 8, parent: 7 };
        assert!(can_claim(Delivery::Spawn, Arrival::Inherited, CHILD));
        assert!(!can_claim(Delivery::Spawn, Arrival::Inherited, grandchild));
    }

    #[test]
    fn a_message_is_not_claimed_through_a_go_between() {
        let (to, from) = (
            |peer| Delivery::Message { peer },
            |peer| Arrival::Message { peer },
        );
        assert!(can_claim(to(CHILD.own), from(CHILD.own), CHILD));
        assert!(can_claim(to(SENDER), from(SENDER), CHILD));
        assert!(!can_claim(to(9), from(9), CHILD));
    }

    #[test]
    fn a_full_table_says_so() {
        let words = [const { AtomicU64::new(0) }; 2];
        let added = [(); 3].map(|()| Deliveries(&words).add(Delivery::Spawn, SENDER));
        assert_eq!(added, [true, true, false]);
    }
}
