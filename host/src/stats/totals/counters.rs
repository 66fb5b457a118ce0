//! The processes' side of the totals. It takes no lock, since any of them may be killed.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::fs::{self, MemfdFlags, Mode};
use rustix::process::getpid;
use warmwire_ring::descriptor::Descriptor;

use super::layout::{self, CAUSE_WORDS, CLAIMED, FREE, NAMED_ROWS, READY, ROWS, SHARDS, WORDS};
use super::{Cause, Outcome, shared};
use crate::platform::check_file_size;

/// A family's totals. A forked child goes on using its parent's.
pub struct Counters {
    file: Descriptor,
    words: &'static [AtomicU64],
    shard: AtomicUsize,
}

/// Where a cause is counted. The default is for no cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row(u8);

impl Counters {
    /// Founds a family.
    pub fn new() -> io::Result<Self> {
        check_file_size(8 * WORDS as u64)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::keep(fs::memfd_create(layout::NAME, flags)?)?;
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        let words = shared::map(&file, WORDS)?;
        words[layout::FOUNDER_AT].store(process_id() as u64, Relaxed);
        let name: [u64; 2] = layout::pack(rustix::thread::name().unwrap_or_default().as_bytes());
        (words[layout::FOUNDER_NAME].iter().zip(name)).for_each(|(to, it)| to.store(it, Relaxed));
        words[0].store(layout::MAGIC, Release);
        let shard = AtomicUsize::new(0);
        Ok(Self { file, words, shard })
    }

    /// What a forked child must keep open, for readers to find.
    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Chooses this process's shard, and takes the page fault of its first count.
    pub fn prepare(&self) {
        let shard = process_id() % SHARDS;
        self.shard.store(shard, Relaxed);
        // The compiler would turn a plain zero into a load, which leaves the page read-only.
        let zero = std::hint::black_box(0);
        self.words[layout::count_at(shard, 0, Outcome::Offloaded)].fetch_add(zero, Relaxed);
    }

    /// Counts one connection.
    #[inline]
    pub fn count(&self, outcome: Outcome, row: Row) {
        let at = layout::count_at(self.shard.load(Relaxed), row.0.into(), outcome);
        self.words[at].fetch_add(1, Relaxed);
    }

    /// Finds or makes the row for `cause`. A name that finds no room is left out. Two processes may
    /// make a row each at the same moment; a reader adds those up.
    pub fn row(&self, cause: &Cause) -> Row {
        let (wanted, mut named) = (layout::encode(cause), 0);
        for row in 1..ROWS {
            let (state, words) = self.words[layout::state_at(row)..].split_at(1);
            let (state, words) = (&state[0], &words[..CAUSE_WORDS]);
            if named >= NAMED_ROWS && !cause.name.is_empty() {
                let name = String::new();
                return self.row(&Cause {
                    name,
                    ..cause.clone()
                });
            }
            match state.compare_exchange(FREE, CLAIMED, Acquire, Acquire) {
                Ok(_) => {
                    (words.iter().zip(wanted)).for_each(|(word, it)| word.store(it, Relaxed));
                    state.store(READY, Release);
                    return Row(row as u8);
                }
                Err(READY) => {
                    let found: Vec<_> = words.iter().map(|word| word.load(Relaxed)).collect();
                    if found == wanted {
                        return Row(row as u8);
                    }
                    named += usize::from(!layout::decode(&found).name.is_empty());
                }
                Err(_) => {}
            }
        }
        Row::default()
    }
}

fn process_id() -> usize {
    getpid().as_raw_nonzero().get() as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::{Totals, descriptors};

    #[test]
    fn names_beyond_the_limit_are_counted_under_their_kind() {
        let counters = Counters::new().unwrap();
        for name in (0..1000).chain([0]) {
            let row = counters.row(&Cause {
                code: "firewall".into(),
                name: format!("ban {name:03}"),
                text: "x".repeat(1000),
            });
            counters.count(Outcome::HandedOff, row);
        }
        let pid = std::process::id();
        let totals = Totals::read(pid, &descriptors(pid).unwrap()).unwrap();
        let counts = totals.list.iter().map(|it| (&*it.cause.name, it.count));
        let counts: Vec<_> = counts.collect();
        let unnamed = 1000 - NAMED_ROWS as u64;
        assert_eq!(counts[..3], [("", unnamed), ("ban 000", 2), ("ban 001", 1)]);
        assert_eq!((counts.len(), totals.founder), (NAMED_ROWS + 1, pid));
    }
}
