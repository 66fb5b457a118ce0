//! Reading the usual frame: an ACK with perhaps data and a timestamp, and nothing else.
//!
//! It takes a subset of what [`Segment`](super::Segment) does, which judges all other frames.

use branches::unlikely;

use super::options::TIMESTAMP_PREFIX;
use super::segment::is_intact;
use super::{ETHERNET, Flags, IPV4, IPV6, Sum, TCP, Timestamp, field};
use crate::key::{Address, Key};
use crate::sequence::Seq;

/// A TCP header with its options and payload, not yet looked at.
#[derive(Clone, Copy)]
pub struct Plain<'a> {
    header: &'a [u8; 20],
    rest: &'a [u8],
}

impl<'a> Plain<'a> {
    /// Whether a frame looks like IPv4 without options, and TCP with as many as a timestamp takes.
    #[inline(always)]
    pub fn is_usual(frame: &[u8]) -> bool {
        (frame.first_chunk::<66>()).is_some_and(|start| is_plain_v4(start) && start[46] == 0x80)
    }

    /// Sets `verified` if it had to check the TCP checksum, so that nobody does so again.
    #[inline(always)]
    pub fn parse(frame: &'a [u8], verified: &mut bool) -> Option<(Key, Self)> {
        Self::parse_head(frame, 0, verified)
    }

    /// The same for a frame whose last bytes are `missing`. Its checksum must have been verified.
    #[inline(always)]
    pub fn parse_head(frame: &'a [u8], missing: usize, verified: &mut bool) -> Option<(Key, Self)> {
        let start = frame.first_chunk::<54>()?;
        let (remote, local, tcp);
        if is_plain_v4(start) {
            let ip = field::<ETHERNET, 20, 54>(start);
            // Neither a fragment nor marked as congested; the TTL may be anything.
            let kind = u32::from_le_bytes(field::<20, 4, 54>(start)) & 0xff00_ff3f;
            if unlikely(kind != u32::from(TCP) << 24)
                || unlikely(!Sum::of_words(&ip).is_valid())
                || unlikely(start[15] & 3 == 3)
            {
                return None;
            }
            let len = usize::from(u16::from_be_bytes(field::<2, 2, 20>(&ip)));
            if unlikely(len < 40) {
                return None;
            }
            tcp = frame.get(ETHERNET + 20..(ETHERNET + len).checked_sub(missing)?)?;
            remote = Address::v4(field::<12, 4, 20>(&ip));
            local = Address::v4(field::<16, 4, 20>(&ip));
        } else {
            let ip = field::<ETHERNET, 40, 54>(start);
            let usual = ip[0] >> 4 == 6 && ip[6] == TCP && ip[1] & 0x30 != 0x30;
            let len = usize::from(u16::from_be_bytes(field::<4, 2, 40>(&ip)));
            tcp = frame.get(54..(54 + len).checked_sub(missing)?)?;
            remote = Address::v6(field::<8, 16, 40>(&ip));
            local = Address::v6(field::<24, 16, 40>(&ip));
            if field::<12, 2, 54>(start) != IPV6 || !usual || !local.is_v6() {
                return None;
            }
        }
        let (header, rest) = tcp.split_first_chunk::<20>()?;
        if Flags::from_bits_retain(header[13]) - Flags::PSH != Flags::ACK {
            return None;
        }
        *verified = *verified || (missing == 0 && is_intact(remote, local, tcp));
        let ports = u32::from_be_bytes(field::<0, 4, 20>(header));
        verified.then_some((
            Key {
                local,
                remote,
                ports,
            },
            Self { header, rest },
        ))
    }

    #[inline(always)]
    pub fn seq(&self) -> Seq {
        Seq(u32::from_be_bytes(field::<4, 4, 20>(self.header)))
    }

    #[inline(always)]
    pub fn ack(&self) -> Seq {
        Seq(u32::from_be_bytes(field::<8, 4, 20>(self.header)))
    }

    #[inline(always)]
    pub fn window(&self) -> u16 {
        u16::from_be_bytes(field::<14, 2, 20>(self.header))
    }

    /// The timestamp, or `absent` in its place, and the payload. `None` for any other option.
    #[inline(always)]
    pub fn body(&self, absent: Timestamp) -> Option<(Timestamp, &'a [u8])> {
        match self.header[12] {
            0x80 => {
                let (option, payload) = self.rest.split_first_chunk::<12>()?;
                let usual = field::<0, 4, 12>(option) == TIMESTAMP_PREFIX;
                usual.then(|| (Timestamp::read(&field::<4, 8, 12>(option)), payload))
            }
            0x50 => Some((absent, self.rest)),
            _ => None,
        }
    }
}

#[inline(always)]
fn is_plain_v4<const N: usize>(start: &[u8; N]) -> bool {
    u32::from_le_bytes(field::<12, 4, N>(start)) & 0xff_ffff
        == u32::from_le_bytes([IPV4[0], IPV4[1], 0x45, 0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{HEADROOM, Header, Route, Segment, Template};

    #[test]
    fn whatever_the_fast_reader_takes_the_full_one_reads_alike() {
        let mut random = fastrand::Rng::with_seed(1);
        let absent = Timestamp { value: 1, echo: 2 };
        let mut taken = 0;
        for round in 0..40_000 {
            let address = |last| {
                if round & 1 == 0 {
                    Address::v4([198, 51, 100, last])
                } else {
                    Address::v6([last; 16])
                }
            };
            let key = Key {
                local: address(1),
                remote: address(2),
                ports: 0x1234_5678,
            };
            let timestamp = (round & 2 == 0).then_some(Timestamp { value: 7, echo: 8 });
            let header = Header {
                seq: Seq(3),
                ack: Seq(4),
                flags: Flags::ACK,
                window: 5,
                timestamp,
                ..Header::default()
            };
            let mut frame = [0; HEADROOM];
            let layout =
                Template::new([2; 6], &key, Route::default()).write(&mut frame, &header, &[], 9);
            Template::finish(&mut frame, &layout, Sum::default());
            frame[random.usize(..layout.len)] ^= random.u8(..);
            let (frame, trusted) = (&frame[..random.usize(50..HEADROOM)], random.bool());

            let full = Segment::parse(frame, trusted);
            let Some((key, plain)) = Plain::parse(frame, &mut { trusted }) else {
                continue;
            };
            let Some((stamp, payload)) = plain.body(absent) else {
                continue;
            };
            let full = full.unwrap();
            assert_eq!(
                (key, plain.seq(), plain.ack(), plain.window()),
                (full.key, full.seq, full.ack, full.window)
            );
            assert_eq!(
                (stamp, payload),
                (full.timestamp.unwrap_or(absent), full.payload)
            );
            assert!(!full.congested && full.options.is_empty());
            taken += 1;
        }
        assert!(taken > 4000, "{taken}");
    }
}
