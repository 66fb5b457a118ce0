//! Where things are in the file of totals, in words of 64 bits. It is sparse, and sealed.

use std::ops::Range;

use super::{Cause, Outcome};

/// Its name in `/proc/PID/fd`, after `/memfd:`.
pub const NAME: &str = "warmwire-totals";
/// The first word. Any change to this layout needs another.
pub const MAGIC: u64 = u64::from_le_bytes(*b"wwtotal1");
/// The word that has the id of the process that made the file.
pub const FOUNDER_AT: usize = 1;
/// The words that have its name, filled up with zero bytes.
pub const FOUNDER_NAME: Range<usize> = 2..4;

/// Each row counts for one cause. The first has none.
pub const ROWS: usize = 256;
/// So many rows may name an option or rule, which bounds the labels of a family's metrics.
pub const NAMED_ROWS: usize = 64;
/// Processes count in different shards, so that busy workers seldom share a cache line.
pub const SHARDS: usize = 16;

/// A row's state is followed by its cause: three strings, each ended by a zero byte.
pub const CAUSE_WORDS: usize = 47;
pub const FREE: u64 = 0;
/// A process is writing the cause, or died while it did.
pub const CLAIMED: u64 = 1;
pub const READY: u64 = 2;

const COUNTS_AT: usize = 8;
const STATES_AT: usize = COUNTS_AT + SHARDS * ROWS * Outcome::ALL.len();
pub const WORDS: usize = state_at(ROWS);

pub const fn count_at(shard: usize, row: usize, outcome: Outcome) -> usize {
    COUNTS_AT + (shard * ROWS + row) * Outcome::ALL.len() + outcome as usize
}

pub const fn state_at(row: usize) -> usize {
    STATES_AT + row * (1 + CAUSE_WORDS)
}

/// What does not fit is cut off.
pub fn encode(cause: &Cause) -> [u64; CAUSE_WORDS] {
    let parts = [&cause.code, &cause.name, &cause.text].map(|part| part.replace('\0', " "));
    pack(parts.join("\0").as_bytes())
}

pub fn pack<const LEN: usize>(bytes: &[u8]) -> [u64; LEN] {
    let mut words = [[0; 8]; LEN];
    (words.as_flattened_mut().iter_mut().zip(bytes)).for_each(|(slot, byte)| *slot = *byte);
    words.map(u64::from_le_bytes)
}

/// The strings in `words`, and then empty ones.
pub fn unpack<const COUNT: usize>(words: &[u64]) -> [String; COUNT] {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut parts = bytes.split(|&byte| byte == 0);
    std::array::from_fn(|_| String::from_utf8_lossy(parts.next().unwrap_or_default()).into())
}

pub fn decode(words: &[u64]) -> Cause {
    let [code, name, text] = unpack(words);
    Cause { code, name, text }
}
