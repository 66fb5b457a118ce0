//! The card's clock: a counter of ticks, and the page in which the kernel relates that to a time.

use std::fs::File;
use std::time::{Duration, SystemTime};

use bytemuck::{Pod, Zeroable};
use rustix::io::Result;

/// As if PTP kept the clock on TAI. So no stamp of the card's can be taken for the system's.
const AHEAD: Duration = Duration::from_secs(37);
const KILOHERTZ: u128 = 156_250;
const SHIFT: u32 = 23;
/// Where `MLX5_IB_MMAP_CLOCK_INFO` lies in the command descriptor.
const PAGE_OFFSET: u64 = (7 << 8) * 4096;

/// `struct mlx5_ib_clock_info`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Page {
    sign: u32,
    reserved: u32,
    nsec: u64,
    cycles: u64,
    frac: u64,
    mult: u32,
    shift: u32,
    mask: u64,
    overflow_period: u64,
}

fn system_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn ticks_at(time: Duration) -> u64 {
    (time.as_nanos() * KILOHERTZ / 1_000_000) as u64
}

/// The counter now.
pub fn ticks() -> u64 {
    ticks_at(system_time())
}

/// Writes the page into a context's file. It is never renewed, and holds for almost two hours.
pub fn publish(file: &File) -> Result<()> {
    let now = system_time();
    let page = Page {
        nsec: (now + AHEAD).as_nanos() as u64,
        cycles: ticks_at(now),
        mult: ((1_000_000 << SHIFT) / KILOHERTZ) as u32,
        shift: SHIFT,
        mask: (1 << 41) - 1,
        ..Page::zeroed()
    };
    rustix::io::pwrite(file, bytemuck::bytes_of(&page), PAGE_OFFSET).map(drop)
}
