//! The command's side of the totals. It trusts nothing that the processes have written.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use rustix::fs::{self, FileType, OFlags};

use super::layout::{self, CAUSE_WORDS, READY, ROWS, SHARDS, WORDS};
use super::{Cause, Outcome};
use crate::stats::ObserveError;
use crate::stats::layout::read_exact;
use crate::stats::observer::open_as;

/// The totals of a family: a process, and all that it has forked since it first needed the library.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The same for all members of a family, and for no other.
    pub identity: u64,
    /// The id of the first member, in its own namespace. It may have ended.
    pub founder: u32,
    /// Its name then. It is outside text.
    pub founder_name: String,
    /// Those that are not zero, in the order of outcome and cause.
    pub list: Vec<Total>,
}

/// How many connections had one outcome for one cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Total {
    /// What became of them.
    pub outcome: Outcome,
    /// Why.
    pub cause: Cause,
    /// How many.
    pub count: u64,
}

impl Totals {
    /// Finds the totals among the [`descriptors`](crate::stats::descriptors) of a process.
    pub fn read(pid: u32, descriptors: &[(RawFd, String)]) -> Result<Self, ObserveError> {
        let wanted = format!("/memfd:{} (deleted)", layout::NAME);
        let found = descriptors.iter().find(|(_, target)| *target == wanted);
        let (fd, _) = found.ok_or(ObserveError::NoSegment)?;
        let path = format!("/proc/{pid}/fd/{fd}");
        let (file, _) = open_as(&path, FileType::RegularFile, OFlags::RDONLY)?;
        // The counts come first in the file, so each row that has one is ready when it is read.
        let mut bytes = vec![[0; 8]; WORDS];
        read_exact(&file, bytes.as_flattened_mut(), 0)?;
        let words: Vec<u64> = bytes.into_iter().map(u64::from_ne_bytes).collect();
        if words[0] != layout::MAGIC {
            return Err(ObserveError::Foreign);
        }
        let [founder_name] = layout::unpack(&words[layout::FOUNDER_NAME]);
        Ok(Self {
            founder_name,
            identity: fs::fstat(&file)?.st_ino,
            founder: words[layout::FOUNDER_AT] as u32,
            list: add_up(&words),
        })
    }

    /// How many connections had `outcome`, for any cause.
    pub fn sum(&self, outcome: Outcome) -> u64 {
        let totals = self.list.iter().filter(|total| total.outcome == outcome);
        totals.fold(0, |sum, total| sum.saturating_add(total.count))
    }
}

fn add_up(words: &[u64]) -> Vec<Total> {
    let mut sums = BTreeMap::<_, u64>::new();
    for row in (0..ROWS).filter(|&row| row == 0 || words[layout::state_at(row)] == READY) {
        let cause = layout::decode(&words[layout::state_at(row) + 1..][..CAUSE_WORDS]);
        for &outcome in Outcome::ALL {
            let counts = (0..SHARDS).map(|shard| words[layout::count_at(shard, row, outcome)]);
            let sum = sums.entry((outcome, cause.clone())).or_default();
            *sum = counts.fold(*sum, u64::saturating_add);
        }
    }
    let totals = sums.into_iter().map(|((outcome, cause), count)| Total {
        outcome,
        cause,
        count,
    });
    totals.filter(|total| total.count > 0).collect()
}
