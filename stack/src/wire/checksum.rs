//! The Internet checksum (RFC 1071), summed in little-endian words.

use super::vector;

/// A ones' complement sum whose carries are not yet folded in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Self {
        Self(vector::sum(bytes))
    }

    /// Sums a header of whole words without a loop.
    #[inline(always)]
    pub fn of_words<const N: usize>(bytes: &[u8; N]) -> Self {
        let words = bytes.as_chunks::<4>().0.iter();
        words.fold(Self(0), |sum, &word| sum.word(word))
    }

    /// Copies `from` to `to`, which is as long, and adds it as if it lay at `position`.
    #[inline(always)]
    pub fn copy(self, position: usize, to: &mut [u8], from: &[u8]) -> Self {
        let sum = vector::copy_and_sum(to, from);
        if position.is_multiple_of(2) {
            Self(self.0 + sum)
        } else {
            Self(self.0 + u64::from(Self(sum).fold().swap_bytes()))
        }
    }

    #[inline(always)]
    pub fn word(self, bytes: [u8; 4]) -> Self {
        Self(self.0 + u64::from(u32::from_le_bytes(bytes)))
    }

    /// Adds a number that the wire carries in big-endian order.
    #[inline(always)]
    pub fn number(self, number: u32) -> Self {
        self.word(number.to_be_bytes())
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// The same sum in 16 bits, to which small numbers can be added cheaply.
    pub fn short(self) -> ShortSum {
        ShortSum(self.fold().swap_bytes())
    }

    #[inline(always)]
    fn fold(self) -> u16 {
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
    }

    /// Whether the bytes, their checksum included, are intact.
    #[inline(always)]
    pub fn is_valid(self) -> bool {
        self.fold() == 0xffff
    }

    /// The checksum field.
    #[inline(always)]
    pub fn finished(self) -> [u8; 2] {
        (!self.fold()).to_le_bytes()
    }
}

/// A folded sum of big-endian words.
#[derive(Clone, Copy, Debug)]
pub struct ShortSum(pub u16);

impl ShortSum {
    #[inline(always)]
    pub fn plus(self, word: u16) -> Self {
        let (sum, carry) = self.0.overflowing_add(word);
        Self(sum + u16::from(carry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reference_checksum(bytes: &[u8]) -> [u8; 2] {
        let words = bytes
            .chunks(2)
            .map(|pair| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        (!words.fold(ShortSum(0), ShortSum::plus).0).to_be_bytes()
    }

    #[test]
    fn every_length_and_cut_sums_alike() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..300).chain([1448, 4096, 65_535]) {
            let bytes: Vec<u8> = (0..len)
                .map(|_| random.u8(..) | if len % 3 == 0 { 0xff } else { 0 })
                .collect();
            assert_eq!(
                Sum::of(&bytes).finished(),
                reference_checksum(&bytes),
                "{len}"
            );

            let (mut copy, cut) = (vec![0; len], random.usize(..=len));
            let sum = Sum::default().copy(0, &mut copy[..cut], &bytes[..cut]);
            let sum = sum.copy(cut, &mut copy[cut..], &bytes[cut..]);
            assert_eq!(
                (sum.finished(), &copy),
                (reference_checksum(&bytes), &bytes)
            );
        }
    }
}
