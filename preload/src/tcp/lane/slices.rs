//! The slices into which a listener's clients fall, by their remote ports.

use warmwire_ring::PortSlice;

/// A set of the 64 slices into which remote ports fall.
///
/// A slice is bits 1 to 6 of the port, reversed, so that an aligned run of slices is one masked
/// rule. Bit 0 is left out because Linux connects from even ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slices(pub u64);

impl Slices {
    pub const COUNT: u32 = 64;

    /// The `rank`th of `parts` nearly equal runs.
    pub fn part(rank: u32, parts: u32) -> Slices {
        let below = |rank: u32| ((1u128 << (rank * Self::COUNT / parts)) - 1) as u64;
        Slices(below(rank + 1) & !below(rank))
    }

    pub fn contains(self, port: u16) -> bool {
        self.0 >> reverse(port >> 1) & 1 != 0
    }

    /// The fewest masks that match exactly these slices.
    pub fn masks(self) -> Vec<PortSlice> {
        let (mut left, mut masks) = (self.0, Vec::new());
        while left != 0 {
            let start = left.trailing_zeros();
            let order = (left >> start)
                .trailing_ones()
                .ilog2()
                .min(start.trailing_zeros());
            masks.push(PortSlice {
                value: reverse(start as u16) << 1,
                mask: ((Self::COUNT as u16 >> order) - 1) << 1,
            });
            left &= !((((1u128 << (1 << order)) - 1) as u64) << start);
        }
        masks
    }
}

fn reverse(six_bits: u16) -> u16 {
    six_bits.reverse_bits() >> 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_matches_one_mask_of_exactly_one_part() {
        for parts in 1..=Slices::COUNT {
            let all: Vec<_> = (0..parts).map(|rank| Slices::part(rank, parts)).collect();
            for port in 32_768..33_024 {
                let matches = |part: &Slices| {
                    part.masks()
                        .iter()
                        .filter(|mask| mask.contains(port))
                        .count()
                };
                assert!(
                    all.iter()
                        .all(|part| matches(part) == usize::from(part.contains(port)))
                );
                assert_eq!(
                    all.iter().map(matches).sum::<usize>(),
                    1,
                    "port {port} of {parts} parts"
                );
            }
        }
        assert_eq!(Slices::part(0, 1).masks(), [PortSlice::ALL]);
    }
}
