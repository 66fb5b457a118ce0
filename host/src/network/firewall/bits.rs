//! Values and truths that are only partly known.

use std::cmp::Ordering;
use std::ops::Not;

/// Why something is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doubt {
    /// The question left out part of the flow, such as a client's address.
    pub is_open: bool,
    /// No flow would settle it: it depends on a rate, a counter, a payload or the like.
    pub is_random: bool,
}

impl Doubt {
    pub const NONE: Doubt = Doubt::new(false, false);
    pub const OPEN: Doubt = Doubt::new(true, false);
    pub const RANDOM: Doubt = Doubt::new(false, true);

    const fn new(is_open: bool, is_random: bool) -> Doubt {
        Doubt { is_open, is_random }
    }

    pub fn with(self, other: Doubt) -> Doubt {
        Doubt::new(
            self.is_open | other.is_open,
            self.is_random | other.is_random,
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truth {
    No,
    Maybe(Doubt),
    Yes,
}

impl Truth {
    pub const RANDOM: Truth = Truth::Maybe(Doubt::RANDOM);

    pub fn and(self, other: Truth) -> Truth {
        match (self, other) {
            (Truth::No, _) | (_, Truth::No) => Truth::No,
            (Truth::Yes, other) | (other, Truth::Yes) => other,
            (Truth::Maybe(one), Truth::Maybe(other)) => Truth::Maybe(one.with(other)),
        }
    }

    pub fn or(self, other: Truth) -> Truth {
        !(!self).and(!other)
    }

    pub fn doubt(self) -> Doubt {
        match self {
            Truth::Maybe(doubt) => doubt,
            _ => Doubt::NONE,
        }
    }
}

impl Not for Truth {
    type Output = Truth;

    fn not(self) -> Truth {
        match self {
            Truth::No => Truth::Yes,
            Truth::Yes => Truth::No,
            maybe => maybe,
        }
    }
}

/// A byte of which some bits are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Byte {
    /// Zero in the unknown bits.
    value: u8,
    unknown: u8,
    doubt: Doubt,
}

impl Byte {
    pub const ZERO: Byte = Byte::known(0);
    pub const RANDOM: Byte = Byte::partly(0, 0xff, Doubt::RANDOM);
    pub const OPEN: Byte = Byte::partly(0, 0xff, Doubt::OPEN);

    pub const fn known(value: u8) -> Byte {
        Byte::partly(value, 0, Doubt::NONE)
    }

    pub const fn partly(value: u8, unknown: u8, doubt: Doubt) -> Byte {
        Byte {
            value: value & !unknown,
            unknown,
            doubt: if unknown == 0 { Doubt::NONE } else { doubt },
        }
    }

    pub fn bitwise(self, mask: u8, xor: u8) -> Byte {
        Byte::partly(self.value & mask ^ xor, self.unknown & mask, self.doubt)
    }

    pub fn get(self) -> Option<u8> {
        (self.unknown == 0).then_some(self.value)
    }

    /// Whether its bits under `mask` are `value`.
    pub fn is(self, mask: u8, value: u8) -> Truth {
        let unknown = self.unknown & mask;
        if (self.value & mask ^ value) & !unknown != 0 {
            Truth::No
        } else if unknown == 0 {
            Truth::Yes
        } else {
            Truth::Maybe(self.doubt)
        }
    }
}

pub fn doubt_of(bytes: &[Byte]) -> Doubt {
    (bytes.iter()).fold(Doubt::NONE, |all, byte| all.with(byte.doubt))
}

/// Whether `bytes & mask == value`.
pub fn masked(bytes: &[Byte], mask: &[u8], value: &[u8]) -> Truth {
    let mut truth = Truth::Yes;
    for ((byte, &mask), &value) in bytes.iter().zip(mask).zip(value) {
        truth = truth.and(byte.is(mask, value));
        if truth == Truth::No {
            break;
        }
    }
    truth
}

/// Whether `low <= bytes <= high`.
pub fn within(bytes: &[Byte], low: &[u8], high: &[u8]) -> Truth {
    if low == high {
        let each = bytes.iter().zip(low);
        return each.fold(Truth::Yes, |all, (byte, &it)| all.and(byte.is(0xff, it)));
    }
    let least = |to: &[u8]| (bytes.iter().map(|it| it.value)).cmp(to.iter().copied());
    let most = |to: &[u8]| (bytes.iter().map(|it| it.value | it.unknown)).cmp(to.iter().copied());
    if most(low) == Ordering::Less || least(high) == Ordering::Greater {
        Truth::No
    } else if least(low) != Ordering::Less && most(high) != Ordering::Greater {
        Truth::Yes
    } else {
        Truth::Maybe(doubt_of(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certain_answer_holds_for_every_value_of_the_unknown_bits() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut certain = 0;
        for _ in 0..20_000 {
            let [value, unknown, other, mask, low, high] = [(); 6].map(|()| random.u16(..));
            let unknown = unknown >> random.u32(..16);
            let byte = |at: usize| {
                let (value, unknown) = (value.to_be_bytes()[at], unknown.to_be_bytes()[at]);
                Byte::partly(value, unknown, Doubt::OPEN)
            };
            let (bytes, real) = ([byte(0), byte(1)], value & !unknown | other & unknown);
            let wanted = if random.bool() { value } else { other } & mask;
            let [mask_is, wanted_is, low_is, high_is] =
                [mask, wanted, low, high].map(u16::to_be_bytes);
            for (truth, holds) in [
                (masked(&bytes, &mask_is, &wanted_is), real & mask == wanted),
                (
                    within(&bytes, &low_is, &high_is),
                    low <= real && real <= high,
                ),
            ] {
                assert_ne!(truth, if holds { Truth::No } else { Truth::Yes });
                certain += usize::from(truth.doubt() == Doubt::NONE);
            }
        }
        assert!(certain > 20_000, "{certain}");
    }
}
