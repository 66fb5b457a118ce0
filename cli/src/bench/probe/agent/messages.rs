//! The sizes and contents of the messages. Sender and receiver each work them out alike.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// Above the longest frame that `verbs` sends inline.
const SMALL: usize = 256;
/// No segmentation offload takes a longer frame.
const LARGEST_FRAME: usize = 64 << 10;
/// Above the longest Ethernet, IP and TCP headers together.
const HEADERS: usize = 120;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Series {
    /// Each size that fits one segment, so each length of frame. The inline limit is among them.
    FrameSizes,
    /// The sizes around each multiple of the segment size, each power of two and 64 KiB.
    LargeSizes,
    /// This many random sizes on each of several connections, in both directions at once.
    Mixed { messages: u32 },
}

impl Series {
    /// Enough for frames of several connections to share a doorbell.
    pub const MIXED_CONNECTIONS: u32 = 4;

    pub fn connections(self) -> u32 {
        match self {
            Self::Mixed { .. } => Self::MIXED_CONNECTIONS,
            _ => 1,
        }
    }

    /// The sizes of the messages of one `stream`, which is one direction of one connection.
    pub fn sizes(self, mss: usize, stream: u32) -> Vec<usize> {
        match self {
            Self::FrameSizes => (1..=mss).collect(),
            Self::LargeSizes => {
                let multiples = (1..=LARGEST_FRAME / mss + 2).map(|count| count * mss);
                let mut sizes: Vec<_> = multiples
                    .chain((11..=18).map(|exponent| 1 << exponent))
                    .flat_map(|edge| edge - 1..=edge + 1)
                    .chain(LARGEST_FRAME - HEADERS..LARGEST_FRAME)
                    .filter(|&size| size > mss)
                    .collect();
                sizes.sort_unstable();
                sizes.dedup();
                sizes
            }
            Self::Mixed { messages } => {
                let mut random = Rng::with_seed(stream.into());
                let mut size = move || match random.u8(..200) {
                    0..80 => random.usize(1..=SMALL),
                    80..130 => random.usize(1..=mss),
                    130..199 => random.usize(mss + 1..=3 * mss),
                    _ => random.usize(1..=2 * LARGEST_FRAME),
                };
                (0..messages).map(|_| size()).collect()
            }
        }
    }
}

/// Bytes that differ from those of every other message, so that stale or misplaced ones show.
pub fn content(stream: u32, index: usize, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    Rng::with_seed(u64::from(stream) << 32 | index as u64).fill(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_surround_each_limit() {
        for mss in [536, 1448, 8948] {
            let sizes = [Series::FrameSizes, Series::LargeSizes].map(|series| series.sizes(mss, 0));
            let sizes = sizes.concat();
            let whole_segments = 65_535 / mss * mss;
            let limits = [
                204 - 66,
                mss,
                2 * mss,
                16_384,
                whole_segments,
                65_535 - 66,
                65_536,
            ];
            for size in limits.into_iter().flat_map(|limit| limit - 1..=limit + 1) {
                assert!(
                    sizes.contains(&size),
                    "{size} is missing at an MSS of {mss}"
                );
            }
        }
    }

    #[test]
    fn no_two_messages_share_a_word() {
        let messages =
            (0..8).flat_map(|stream| (0..64).map(move |index| content(stream, index, 512)));
        let bytes: Vec<u8> = messages.flatten().collect();
        let words: std::collections::HashSet<_> = bytes.chunks(8).collect();
        assert_eq!(words.len(), bytes.len() / 8);
    }
}
