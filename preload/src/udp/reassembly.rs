//! Puts fragmented multicast datagrams together. The kernel does that for unicast ones.

use std::collections::VecDeque;
use std::time::Duration;

use super::wire::{Envelope, Fragment};

/// The oldest unfinished datagram makes room for one more than this.
const MOST_DATAGRAMS: usize = 64;
/// Enough for the longest datagram over the narrowest IPv4 link in use, of 576 bytes.
const MOST_FRAGMENTS: usize = 128;
/// The longest that a rebuilt packet has room for.
const LONGEST: usize = 65_535 - 20;
const LONGEST_V6: usize = 65_535;
/// Linux's `ipfrag_time`.
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Reassembly(VecDeque<Partial>);

struct Partial {
    envelope: Envelope,
    id: u32,
    began: Duration,
    bytes: Vec<u8>,
    /// The start and end of each fragment so far.
    parts: Vec<(usize, usize)>,
    has_last: bool,
}

impl Reassembly {
    /// Gives the packet that this fragment completes. `now` is on any steady clock.
    pub fn add(
        &mut self,
        now: Duration,
        envelope: Envelope,
        fragment: Fragment,
        body: &[u8],
    ) -> Option<(Envelope, Vec<u8>)> {
        self.0.retain(|it| now.saturating_sub(it.began) < LIFETIME);
        let name = |it: &Envelope| (it.source, it.destination);
        let is_same = |it: &Partial| it.id == fragment.id && name(&it.envelope) == name(&envelope);
        let at = self.0.iter().position(is_same).unwrap_or_else(|| {
            if self.0.len() == MOST_DATAGRAMS {
                self.0.pop_front();
            }
            self.0.push_back(Partial {
                envelope,
                id: fragment.id,
                began: now,
                bytes: Vec::new(),
                parts: Vec::new(),
                has_last: false,
            });
            self.0.len() - 1
        });
        let partial = &mut self.0[at];
        if fragment.offset == 0 {
            partial.envelope = envelope;
        }
        let is_sound = partial.add(fragment, body);
        if is_sound && !partial.is_whole() {
            return None;
        }
        let partial = self.0.remove(at).filter(|_| is_sound)?;
        Some((partial.envelope, partial.bytes))
    }
}

impl Partial {
    /// False if the fragments contradict each other, which voids them all (RFC 5722).
    fn add(&mut self, fragment: Fragment, body: &[u8]) -> bool {
        let start = usize::from(fragment.offset);
        let end = start + body.len();
        if self.parts.contains(&(start, end)) {
            return true;
        }
        let fits = match (fragment.is_last, self.has_last) {
            (true, true) => false,
            (true, false) => end >= self.bytes.len(),
            (false, has_last) => end.is_multiple_of(8) && !(has_last && end > self.bytes.len()),
        };
        let overlaps = (self.parts.iter()).any(|&(from, to)| from < end && start < to);
        let is_v4 = self.envelope.source.is_v4();
        let is_long = end > if is_v4 { LONGEST } else { LONGEST_V6 };
        if !fits || overlaps || is_long || body.is_empty() || self.parts.len() == MOST_FRAGMENTS {
            return false;
        }
        self.bytes.resize(self.bytes.len().max(end), 0);
        self.bytes[start..end].copy_from_slice(body);
        self.parts.push((start, end));
        self.has_last |= fragment.is_last;
        true
    }

    fn is_whole(&self) -> bool {
        let held: usize = self.parts.iter().map(|(start, end)| end - start).sum();
        self.has_last && held == self.bytes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::udp::address::Ip;

    /// The length of what each fragment completes. A fragment is its second, start and end.
    fn lengths(fragments: &[(u64, usize, usize)]) -> Vec<usize> {
        let whole: Vec<u8> = (0..44).collect();
        let envelope = Envelope {
            source: Ip::v4([198, 51, 100, 1]),
            destination: Ip::v4([233, 252, 0, 1]),
            hops: 1,
            class: 0,
        };
        let mut reassembly = Reassembly::default();
        let add = |&(second, start, end): &(u64, usize, usize)| {
            let fragment = Fragment {
                id: 7,
                offset: start as u16,
                is_last: end == whole.len(),
            };
            let now = Duration::from_secs(second);
            let done = reassembly.add(now, envelope, fragment, &whole[start..end]);
            done.map_or(0, |(_, bytes)| {
                assert_eq!(bytes, whole);
                bytes.len()
            })
        };
        fragments.iter().map(add).collect()
    }

    #[test]
    fn fragments_may_come_in_any_order_and_twice() {
        let fragments = [(0, 32, 44), (0, 0, 16), (0, 0, 16), (0, 16, 32)];
        assert_eq!(lengths(&fragments), [0, 0, 0, 44]);
    }

    #[test]
    fn an_overlap_or_a_long_wait_voids_what_came_before() {
        assert_eq!(lengths(&[(0, 0, 16), (0, 8, 32), (0, 16, 44)]), [0; 3]);
        assert_eq!(
            lengths(&[(0, 0, 16), (30, 16, 44), (30, 0, 16)]),
            [0, 0, 44]
        );
    }
}
