//! Which sockets a datagram is for, by the kernel's rules.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::udp::address::{End, Ip};
use crate::udp::source_filter::SourceFilter;

/// A socket that takes the datagrams to one address and port.
#[derive(Clone, Copy)]
pub struct Taker {
    pub key: u32,
    pub peer: Option<End>,
    /// Of those that match, the kernel picks the highest.
    pub rank: u8,
    /// Between equals it picks the last to bind, or by hash if they have `SO_REUSEPORT`.
    pub order: u64,
    pub shares_load: bool,
}

/// A socket's membership of a group.
#[derive(Clone)]
pub struct Member {
    pub key: u32,
    pub port: u16,
    pub peer: Option<End>,
    pub filter: SourceFilter,
}

#[derive(Default)]
pub struct Sorting {
    /// The best first.
    takers: FxHashMap<End, SmallVec<[Taker; 1]>>,
    members: FxHashMap<Ip, SmallVec<[Member; 1]>>,
}

impl Sorting {
    pub fn add_taker(&mut self, local: End, taker: Taker) {
        let takers = self.takers.entry(local).or_default();
        let at = takers.partition_point(|it| (it.rank, it.order) > (taker.rank, taker.order));
        takers.insert(at, taker);
    }

    pub fn remove_taker(&mut self, local: End, key: u32) {
        if let Some(takers) = self.takers.get_mut(&local) {
            takers.retain(|it| it.key != key);
            if takers.is_empty() {
                self.takers.remove(&local);
            }
        }
    }

    pub fn add_member(&mut self, group: Ip, member: Member) {
        self.members.entry(group).or_default().push(member);
    }

    pub fn remove_member(&mut self, group: Ip, key: u32) {
        if let Some(members) = self.members.get_mut(&group) {
            members.retain(|it| it.key != key);
            if members.is_empty() {
                self.members.remove(&group);
            }
        }
    }

    /// The socket for a unicast datagram.
    #[inline(always)]
    pub fn taker(&self, to: End, from: End) -> Option<u32> {
        let matches = |it: &&Taker| it.peer.is_none_or(|peer| peer == from);
        let takers = self.takers.get(&to)?;
        let best = takers.iter().find(matches)?;
        if !best.shares_load || takers.len() == 1 {
            return Some(best.key);
        }
        let equals = || (takers.iter().filter(matches)).filter(|it| it.rank == best.rank);
        let choice = (FxBuildHasher.hash_one(from) as u32 as usize * equals().count()) >> 32;
        equals().nth(choice).map(|it| it.key)
    }

    /// The socket for any datagram, if there is exactly one.
    #[inline(always)]
    pub fn only_taker(&self, to: End, from: End) -> Option<u32> {
        if !to.ip.is_multicast() {
            return self.taker(to, from);
        }
        let mut takers = (self.members(to.ip).iter()).filter(|it| it.takes(to.port, from));
        takers
            .next()
            .filter(|_| takers.next().is_none())
            .map(|it| it.key)
    }

    #[inline(always)]
    pub fn members(&self, group: Ip) -> &[Member] {
        self.members.get(&group).map_or(&[], |members| members)
    }
}

impl Member {
    #[inline(always)]
    pub fn takes(&self, port: u16, from: End) -> bool {
        self.port == port
            && self.peer.is_none_or(|peer| peer == from)
            && self.filter.allows(from.ip)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn end(port: u16) -> End {
        let ip = Ip::v4([198, 51, 100, 1]);
        End { ip, port }
    }

    fn sorting(shares_load: bool) -> Sorting {
        let mut sorting = Sorting::default();
        for (key, rank, peer) in [(0, 4, Some(end(7))), (1, 0, None), (2, 0, None)] {
            let taker = Taker {
                key,
                peer,
                rank,
                order: key.into(),
                shares_load,
            };
            sorting.add_taker(end(53), taker);
        }
        sorting
    }

    #[test]
    fn a_connected_socket_comes_first_and_then_the_last_to_bind() {
        let mut sorting = sorting(false);
        assert_eq!(sorting.taker(end(53), end(7)), Some(0));
        assert_eq!(sorting.taker(end(53), end(8)), Some(2));
        sorting.remove_taker(end(53), 2);
        assert_eq!(sorting.taker(end(53), end(8)), Some(1));
        assert_eq!(sorting.taker(end(54), end(8)), None);
    }

    #[test]
    fn equals_with_reuseport_divide_the_senders() {
        let sorting = sorting(true);
        let keys = (40_000..40_016).filter_map(|port| sorting.taker(end(53), end(port)));
        assert_eq!(BTreeSet::from_iter(keys), [1, 2].into());
    }
}
