//! The kernel's ephemeral ports, and the blocks among them that may be reserved.

use std::ops::{Range, RangeInclusive};

use rustix::io::Result;
use rustix::rand::{GetRandomFlags, getrandom};
use warmwire_ring::PortRange;

/// Blocks up to this size come from the top quarter first, so that they do not break up large ones.
const SMALL_BLOCK: u32 = 256;

pub struct Ephemeral {
    ports: Range<u32>,
    set_aside: Vec<RangeInclusive<u32>>,
    /// The ports below this are left to the kernel.
    floor: u32,
}

impl Ephemeral {
    pub fn read() -> Ephemeral {
        let text = setting("ip_local_port_range");
        let mut bounds = text.split_whitespace().flat_map(str::parse);
        let ports = bounds.next().unwrap_or(32768)..bounds.next().unwrap_or(60999) + 1;
        Ephemeral {
            floor: ports.start,
            ports,
            set_aside: set_aside(),
        }
    }

    /// Leaves the lowest quarter alone. Every keeper does, so the kernel always has those ports.
    pub fn without_kernels_share(mut self) -> Ephemeral {
        self.floor = self.ports.start + self.quarter();
        self
    }

    /// A quarter of the number of ports that the kernel chooses from.
    pub fn quarter(&self) -> u32 {
        let overlap = |range: &RangeInclusive<u32>| {
            (self.ports.end.min(range.end() + 1))
                .saturating_sub(self.ports.start.max(*range.start()))
        };
        (self.ports.len() as u32).saturating_sub(self.set_aside.iter().map(overlap).sum()) / 4
    }

    /// The aligned blocks of `len` ports, in an unpredictable order.
    pub fn blocks(&self, len: u32) -> Result<Vec<PortRange>> {
        let starts = (self.floor.next_multiple_of(len)..self.ports.end).step_by(len as usize);
        let is_usable = |&first: &u32| {
            let last = first + len - 1;
            self.ports.contains(&last)
                && (self.set_aside.iter())
                    .all(|range| last < *range.start() || first > *range.end())
        };
        let blocks = starts.filter(is_usable).map(|first| PortRange {
            first: first as u16,
            len,
        });
        let mut blocks: Vec<_> = blocks.collect();
        shuffle(&mut blocks)?;
        if len <= SMALL_BLOCK {
            let top = self.ports.end - self.quarter();
            blocks.sort_by_key(|block| u32::from(block.first) < top);
        }
        Ok(blocks)
    }
}

fn shuffle(blocks: &mut [PortRange]) -> Result<()> {
    // Requests of this size are never cut short.
    let mut random = [0; 256];
    for index in 0..blocks.len() {
        if index % 64 == 0 {
            getrandom(&mut random, GetRandomFlags::empty())?;
        }
        let other = u32::from_ne_bytes(random.as_chunks().0[index % 64]) as usize % (index + 1);
        blocks.swap(index, other);
    }
    Ok(())
}

/// The ports that the administrator keeps for servers, listed like `8080,9000-9100`.
fn set_aside() -> Vec<RangeInclusive<u32>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    setting("ip_local_reserved_ports")
        .trim()
        .split(',')
        .filter_map(range)
        .collect()
}

fn setting(name: &str) -> String {
    // A sysctl gives all that it has to the first read, or never.
    let mut text = vec![0; 64 * 1024];
    let flags = rustix::fs::OFlags::CLOEXEC;
    let file = rustix::fs::open(
        format!("/proc/sys/net/ipv4/{name}"),
        flags,
        rustix::fs::Mode::empty(),
    );
    let len = file
        .and_then(|file| rustix::io::read(file, &mut text[..]))
        .unwrap_or(0);
    String::from_utf8_lossy(&text[..len]).into_owned()
}
