//! The card's clock, and the completions that carry its readings.
//!
//! Queues are always created with timestamps, since that cannot be changed later. Until a stamp is
//! wanted they are polled in the ordinary way, at no extra cost.

use std::ffi::c_int;
use std::num::NonZeroU64;

use super::abi::{self, Zeroed};
use super::handle::Handle;

/// The kernel rewrites the clock's page with interrupts off, so it is never busy for long.
const ATTEMPTS: usize = 10_000;

/// Turns the card's ticks into the time of its PTP clock.
///
/// libmlx5 can do that while it polls, but if it then finds the page busy, it loses the completion
/// and leaves the queue locked.
#[derive(Clone, Copy)]
pub struct Clock {
    get_info: abi::GetClockInfo,
    pub create_queue: abi::CreateCqEx,
}

impl Clock {
    /// `None` if the kernel does not publish the clock. The functions must be the context's provider's.
    pub fn of(
        context: &Handle<abi::Context>,
        get_info: abi::GetClockInfo,
        create_queue: abi::CreateCqEx,
    ) -> Option<Self> {
        let clock = Self {
            get_info,
            create_queue,
        };
        clock.info(context).map(|_| clock)
    }

    /// Zero ticks stand for a completion that was polled without its stamp.
    pub fn nanos(&self, context: &Handle<abi::Context>, ticks: u64) -> Option<NonZeroU64> {
        let ticks = NonZeroU64::new(ticks)?;
        NonZeroU64::new(convert(&self.info(context)?, ticks.get()))
    }

    fn info(&self, context: &Handle<abi::Context>) -> Option<abi::ClockInfo> {
        let mut info = abi::ClockInfo::zeroed();
        // SAFETY: the context is live, and the function only fills the struct.
        let attempts = (0..ATTEMPTS).map(|_| unsafe { (self.get_info)(context.get(), &mut info) });
        let status = attempts.into_iter().find(|&status| status != libc::EBUSY)?;
        (status == 0).then_some(info)
    }
}

/// The page pairs one count of ticks with a time. A stamp may be from before it or after.
fn convert(info: &abi::ClockInfo, ticks: u64) -> u64 {
    let ahead = ticks.wrapping_sub(info.last_cycles) & info.mask;
    let lap = if ahead > info.mask / 2 {
        i128::from(info.mask) + 1
    } else {
        0
    };
    let scaled = (i128::from(ahead) - lap) * i128::from(info.mult) + i128::from(info.frac);
    info.nsec.wrapping_add((scaled >> info.shift) as u64)
}

/// Stands in for the provider's `poll_cq`, and puts each completion's stamp in its `ticks`.
///
/// # Safety
/// As for `poll_cq`. The queue must come from [`Clock::create_queue`], with lengths and stamps.
pub unsafe extern "C" fn poll_with_stamps(
    queue: *mut abi::Cq,
    room: c_int,
    completions: *mut abi::Wc,
) -> c_int {
    let (queue, mut found) = (queue.cast::<abi::CqEx>(), 0);
    // SAFETY: the caller's promise. A completion is read only after a call that says there is one.
    unsafe {
        let mut status = ((*queue).start_poll)(queue, &mut 0);
        while status == 0 {
            let completion = &mut *completions.add(found as usize);
            (completion.wr_id, completion.status) = ((*queue).wr_id, (*queue).status);
            if completion.status == abi::WC_SUCCESS {
                completion.byte_len = ((*queue).read_byte_len)(queue);
                completion.wc_flags = ((*queue).read_wc_flags)(queue);
                completion.ticks = ((*queue).read_completion_ts)(queue);
            }
            found += 1;
            if found == room {
                break;
            }
            status = ((*queue).next_poll)(queue);
        }
        if found > 0 {
            ((*queue).end_poll)(queue);
        }
        match status {
            0 | libc::ENOENT => found,
            _ => -1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_count_both_ways_from_the_page_and_across_a_wrap() {
        let mask = (1 << 41) - 1;
        // Two and a half nanoseconds a tick, and half of one left over.
        let info = abi::ClockInfo {
            nsec: 1_000_000,
            last_cycles: mask - 1,
            frac: 1 << 22,
            mult: 5 << 22,
            shift: 23,
            mask,
        };
        let times = [mask - 1, mask, 3, mask + 4, mask - 4].map(|ticks| convert(&info, ticks));
        assert_eq!(times, [1_000_000, 1_000_003, 1_000_013, 1_000_013, 999_993]);
    }
}
