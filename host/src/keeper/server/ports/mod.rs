//! Reserving blocks of ephemeral ports: one bound socket for each port.

mod holder;
mod quota;
mod range;
mod survey;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

pub use holder::tcp_socket;
use holder::{Bind, Holders};
use quota::Quota;
use range::Ephemeral;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use survey::Survey;
use warmwire_ring::PortRange;

use crate::keeper::protocol::{Need, Refusal};

const LARGEST_BLOCK: u32 = 4096;
/// The sizes of a pool's blocks. Each size is a mask of its own, and a ring takes only so many.
const POOL_BLOCKS: [u32; 7] = [4096, 1024, 256, 64, 16, 4, 1];
/// Blocks that may fail before a smaller size is tried. Single ports are all tried.
const ATTEMPTS: usize = 32;
/// How often to start again when another keeper forced its way into the same blocks.
const SURVEYS: usize = 3;
/// The descriptors that a thread needs for anything else.
const SPARE_DESCRIPTORS: u64 = 16;

type Result<T> = std::result::Result<T, Refusal>;
type Block = (PortRange, Vec<OwnedFd>);

pub struct Reservations {
    /// By interface and port.
    sockets: BTreeMap<(u32, u16), OwnedFd>,
    quota: Quota,
    /// The keeper lacks `CAP_NET_ADMIN`, so the sockets themselves must silence the kernel.
    silent: bool,
}

/// What is left of a request.
#[derive(Clone, Copy)]
struct Wanted {
    ports: u32,
    blocks: usize,
}

impl Reservations {
    pub fn new(silent: bool) -> Reservations {
        Reservations {
            sockets: BTreeMap::new(),
            quota: Quota::default(),
            silent,
        }
    }

    /// The largest free block of up to `most` ports, from anywhere in the range.
    pub fn reserve(&mut self, interface: u32, most: u32) -> Result<PortRange> {
        let ports = self.limit(interface, most.min(LARGEST_BLOCK))?;
        let (range, holders) = (Ephemeral::read(), Holders::new(interface, self.silent));
        let sizes = (0..=ports.ilog2()).rev().map(|shift| 1 << shift);
        let wanted = &mut Wanted { ports, blocks: 1 };
        let blocks = gather(&range, sizes, wanted, &holders, None)?;
        Ok(self.keep(interface, blocks)?[0])
    }

    /// Up to `most` ports for a pool, in as few blocks as there can be.
    pub fn reserve_for_pool(
        &mut self,
        interface: u32,
        most: u32,
        most_blocks: usize,
    ) -> Result<Vec<PortRange>> {
        let mut wanted = Wanted {
            ports: self.limit(interface, most)?,
            blocks: most_blocks,
        };
        let range = Ephemeral::read().without_kernels_share();
        let holders = Holders::new(interface, self.silent);
        let sizes = || POOL_BLOCKS.into_iter();
        // A survey walks all of the kernel's sockets, and on most hosts any block will do.
        let largest = sizes().find(|&size| size <= wanted.ports);
        let mut blocks = gather(&range, largest.into_iter(), &mut wanted, &holders, None)?;
        let size = largest.unwrap_or(1);
        if wanted.ports < size {
            blocks.extend(gather(&range, sizes(), &mut wanted, &holders, None)?);
            return self.keep(interface, blocks);
        }
        for _ in 0..SURVEYS {
            let mut survey = Survey::take(!self.silent).ok();
            let mut left = wanted;
            let mut found = gather(&range, sizes(), &mut left, &holders, survey.as_ref())?;
            let count = found.len();
            if let Some(survey) = survey.as_mut().filter(|it| it.bind == Bind::Forced) {
                let is_current = survey.refresh().is_ok();
                found.retain(|(block, _)| is_current && survey.has_only_our_holders(*block));
            }
            let has_lost_none = found.len() == count;
            found.iter().for_each(|(block, _)| wanted.count(*block));
            blocks.extend(found);
            if has_lost_none {
                break;
            }
        }
        self.keep(interface, blocks)
    }

    /// Frees any reserved ports of the block.
    pub fn free(&mut self, interface: u32, block: PortRange) {
        (block.ports()).for_each(|port| _ = self.sockets.remove(&(interface, port)));
    }

    /// See [`Quota::set`].
    pub fn set_spare(&mut self, pool: u8, wanted: u32, need: Need) -> u32 {
        (self.quota).set(pool, wanted, need, Ephemeral::read().quarter())
    }

    /// How many of `most` ports there are descriptors for: at least one.
    fn limit(&self, interface: u32, most: u32) -> Result<u32> {
        if most == 0 || !(1..=i32::MAX as u32).contains(&interface) {
            return Err(Refusal::Malformed);
        }
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let held = self.sockets.len() + self.quota.descriptors();
        match limit.saturating_sub(held as u64 + SPARE_DESCRIPTORS) {
            0 => Err(Refusal::NoDescriptors),
            room => Ok(room.min(most.into()) as u32),
        }
    }

    fn keep(&mut self, interface: u32, blocks: Vec<Block>) -> Result<Vec<PortRange>> {
        let ranges: Vec<_> = blocks.iter().map(|(block, _)| *block).collect();
        for (block, sockets) in blocks {
            let keys = block.ports().map(|port| (interface, port));
            self.sockets.extend(keys.zip(sockets));
        }
        match ranges.is_empty() {
            true => Err(Refusal::NoPorts),
            false => Ok(ranges),
        }
    }
}

impl Wanted {
    fn has_room_for(self, size: u32) -> bool {
        self.blocks > 0 && self.ports >= size
    }

    fn count(&mut self, block: PortRange) {
        self.ports -= block.len;
        self.blocks -= 1;
    }
}

/// Binds blocks of each size in turn, for as long as they are wanted.
fn gather(
    range: &Ephemeral,
    sizes: impl Iterator<Item = u32>,
    wanted: &mut Wanted,
    holders: &Holders,
    survey: Option<&Survey>,
) -> Result<Vec<Block>> {
    let bind = survey.map_or(Bind::IfFree, |survey| survey.bind);
    let mut blocks: Vec<Block> = Vec::new();
    for size in sizes {
        if !wanted.has_room_for(size) {
            continue;
        }
        let mut failures = 0;
        for block in range.blocks(size)? {
            if !wanted.has_room_for(size) || (failures == ATTEMPTS && size > 1) {
                break;
            }
            // The survey is older than these, and a forced bind would not mind them.
            let is_ours = blocks.iter().any(|(ours, _)| ours.contains(block.first));
            if is_ours || survey.is_some_and(|survey| !survey.is_vacant(block)) {
                continue;
            }
            match (block.ports().map(|port| holders.take(port, bind))).collect() {
                Ok(sockets) => {
                    wanted.count(block);
                    blocks.push((block, sockets));
                }
                Err(Errno::ADDRINUSE | Errno::ACCESS) => failures += 1,
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(blocks)
}
