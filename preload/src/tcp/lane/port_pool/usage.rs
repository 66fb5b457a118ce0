//! Which of a pool's ports its connections use, and how to hold no more than those.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use warmwire_ring::PortRange;
use warmwire_stack::Flow;

/// Destinations are counted in this many groups, which can only overstate the busiest.
const GROUPS: usize = 1024;
/// A block splits into this many parts, so that all sizes are those that the keeper gives.
const PARTS: u32 = 4;

pub struct Usage {
    /// A bit for each port.
    used: Vec<u64>,
    /// How many of the offered ports the busiest destination has.
    pub busiest: usize,
}

/// Blocks, divided into the parts to keep and the parts to give back.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Division {
    pub kept: Vec<PortRange>,
    pub unused: Vec<PortRange>,
}

impl Division {
    /// Makes a port unused, by splitting the kept part that has it.
    pub fn cut_out(&mut self, port: u16) {
        while let Some(index) = self.kept.iter().position(|part| part.contains(port)) {
            let part = self.kept.swap_remove(index);
            match part.len < PARTS {
                true => self.unused.push(part),
                false => self.kept.extend(split(part)),
            }
        }
    }
}

fn split(block: PortRange) -> impl Iterator<Item = PortRange> {
    let len = block.len / PARTS;
    (0..PARTS).map(move |nth| PortRange {
        first: block.first + (nth * len) as u16,
        len,
    })
}

impl Usage {
    pub fn count(offered: &[PortRange], flows: impl Iterator<Item = Flow>) -> Usage {
        let mut is_offered = vec![false; 1 << 16];
        (offered.iter().flat_map(PortRange::ports))
            .for_each(|it| is_offered[usize::from(it)] = true);
        let (mut used, mut groups) = (vec![0; (1 << 16) / 64], vec![0; GROUPS]);
        let mut latest = None;
        for flow in flows {
            let port = usize::from(flow.local.port());
            used[port / 64] |= 1 << (port % 64);
            if is_offered[port] {
                let group = match latest {
                    Some((remote, group)) if remote == flow.remote => group,
                    _ => {
                        BuildHasherDefault::<DefaultHasher>::new().hash_one(flow.remote) as usize
                            % GROUPS
                    }
                };
                latest = Some((flow.remote, group));
                groups[group] += 1;
            }
        }
        let busiest = groups.into_iter().max().unwrap_or(0);
        Usage { used, busiest }
    }

    pub fn has(&self, port: u16) -> bool {
        self.used[usize::from(port / 64)] >> (port % 64) & 1 != 0
    }

    pub fn used_in(&self, blocks: impl IntoIterator<Item = PortRange>) -> u32 {
        let ports = blocks.into_iter().flat_map(|block| block.ports());
        ports.filter(|&port| self.has(port)).count() as u32
    }

    pub fn spare_in(&self, blocks: impl IntoIterator<Item = PortRange>) -> u32 {
        (blocks
            .into_iter()
            .map(|block| block.len - self.used_in([block])))
        .sum()
    }

    /// Covers the used ports of `blocks` as closely as `most` parts can. Each part costs a rule.
    pub fn divide(&self, blocks: &[PortRange], most: usize) -> Division {
        let mut grain = 1;
        loop {
            let mut division = Division::default();
            (blocks.iter()).for_each(|&block| self.divide_block(block, grain, &mut division));
            if division.kept.len() <= most.max(blocks.len()) {
                return division;
            }
            grain *= PARTS;
        }
    }

    fn divide_block(&self, block: PortRange, grain: u32, division: &mut Division) {
        if !block.ports().any(|port| self.has(port)) {
            return division.unused.push(block);
        }
        let (kept, unused) = (division.kept.len(), division.unused.len());
        if block.len > grain && block.len >= PARTS {
            split(block).for_each(|part| self.divide_block(part, grain, division));
        }
        if division.unused.len() == unused {
            division.kept.truncate(kept);
            division.kept.push(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKS: [PortRange; 2] = [block(40_960, 4096), block(50_176, 256)];

    const fn block(first: u16, len: u32) -> PortRange {
        PortRange { first, len }
    }

    fn flow(port: u16, to: u16) -> Flow {
        Flow {
            local: ([198, 51, 100, 1], port).into(),
            remote: ([198, 51, 100, 2], to).into(),
        }
    }

    fn sorted_ports<'a>(blocks: impl IntoIterator<Item = &'a PortRange>) -> Vec<u16> {
        let mut ports: Vec<u16> = blocks.into_iter().flat_map(PortRange::ports).collect();
        ports.sort_unstable();
        ports
    }

    #[test]
    fn the_busiest_destination_counts_only_offered_ports() {
        let flows = (50_176..50_276).flat_map(|port| [flow(port, 80), flow(port - 1000, 80)]);
        let usage = Usage::count(&BLOCKS, flows.chain([flow(50_176, 81), flow(40_960, 81)]));
        assert_eq!(usage.busiest, 100);
        assert_eq!((usage.used_in(BLOCKS), usage.spare_in(BLOCKS)), (101, 4251));
    }

    #[test]
    fn a_port_between_used_ones_can_be_cut_out() {
        let usage = Usage::count(&[], (50_176..50_432).step_by(2).map(|port| flow(port, 80)));
        let mut division = usage.divide(&BLOCKS[1..], 64);
        assert_eq!(division.unused, []);
        division.cut_out(50_201);
        assert_eq!(division.unused, [block(50_201, 1)]);
        let all = sorted_ports(division.kept.iter().chain(&division.unused));
        assert_eq!(all, sorted_ports(&BLOCKS[1..]));
    }

    #[test]
    fn a_division_keeps_every_used_port_in_few_aligned_parts() {
        let (all, mut random) = (sorted_ports(&BLOCKS), fastrand::Rng::with_seed(1));
        for count in [0, 1, 50, 64, 300, 3000, all.len()] {
            let used = random.choose_multiple(all.iter().copied(), count);
            let usage = Usage::count(&[], used.iter().map(|&port| flow(port, 80)));
            let Division { kept, unused } = usage.divide(&BLOCKS, 64);
            assert_eq!(sorted_ports(kept.iter().chain(&unused)), all);
            assert_eq!(usage.used_in(unused.iter().copied()), 0);
            assert!(kept.len() <= 64);
            assert!(
                kept.iter()
                    .all(|part| u32::from(part.first) % part.len == 0)
            );
            if count <= 64 {
                assert_eq!(usage.spare_in(kept), 0);
            }
        }
    }
}
