//! The checksum's inner loops, which the compiler vectorises: for the baseline (SSE2 or NEON), and
//! again for AVX2.
//!
//! Each returns the sum of little-endian 32-bit words, the last one padded with zeros.

const BLOCK: usize = 32;
/// Below this many bytes, testing for AVX2 costs more than using it saves.
#[cfg(target_arch = "x86_64")]
const WORTH_CHOOSING: usize = 128;

#[inline]
pub fn sum(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= WORTH_CHOOSING && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, which is all that the function requires.
        return unsafe { avx2::sum(bytes) };
    }
    portable_sum(bytes)
}

#[inline]
pub fn copy_and_sum(to: &mut [u8], from: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= WORTH_CHOOSING && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, which is all that the function requires.
        return unsafe { avx2::copy_and_sum(to, from) };
    }
    portable_copy_and_sum(to, from)
}

#[inline(always)]
fn add_block(lanes: &mut [u64; 4], block: &[u8; BLOCK]) {
    for (lane, word) in lanes.iter_mut().zip(block.as_chunks::<8>().0) {
        let word = u64::from_le_bytes(*word);
        *lane += (word & 0xffff_ffff) + (word >> 32);
    }
}

#[inline(always)]
fn tail(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let last = rest.iter().rfold(0, |sum, &b| sum << 8 | u64::from(b));
    let words = words
        .iter()
        .map(|&word| u64::from(u32::from_le_bytes(word)));
    words.sum::<u64>() + last
}

#[inline(always)]
fn portable_sum(bytes: &[u8]) -> u64 {
    let (blocks, rest) = bytes.as_chunks::<BLOCK>();
    let mut lanes = [0; 4];
    for block in blocks {
        add_block(&mut lanes, block);
    }
    lanes.iter().sum::<u64>() + tail(rest)
}

#[inline(always)]
fn portable_copy_and_sum(to: &mut [u8], from: &[u8]) -> u64 {
    let (blocks, rest) = from.as_chunks::<BLOCK>();
    let (to_blocks, to_rest) = to[..from.len()].as_chunks_mut::<BLOCK>();
    let mut lanes = [0; 4];
    for (to, block) in to_blocks.iter_mut().zip(blocks) {
        *to = *block;
        add_block(&mut lanes, block);
    }
    let sum = lanes.iter().sum::<u64>();
    if rest.is_empty() {
        return sum;
    }
    to_rest.copy_from_slice(rest);
    sum + tail(rest)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    #[target_feature(enable = "avx2")]
    pub fn sum(bytes: &[u8]) -> u64 {
        super::portable_sum(bytes)
    }

    #[target_feature(enable = "avx2")]
    pub fn copy_and_sum(to: &mut [u8], from: &[u8]) -> u64 {
        super::portable_copy_and_sum(to, from)
    }
}
