//! A raw-packet queue pair and its two completion queues.

use std::num::NonZeroU64;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use rustix::io::Errno;

use super::abi::{self, Zeroed};
use super::clock::{self, Clock};
use super::device::{Damage, Operations};
use super::domain::Domain;
use super::handle::{Handle, check};
use super::mlx5::{self, SendCursor};
use crate::error::{Context, Obstacle};

/// With its headers, such a request fills the 256 bytes that mlx5 writes straight to the NIC.
/// Devices do not say how much they allow, so less is tried in turn.
const INLINE_SIZES: [u32; 3] = [204, 64, 0];
/// Ethernet with a VLAN tag, IPv6, and TCP with all its options.
pub const LONGEST_HEADER: u16 = 18 + 40 + 60;

/// The fields are in the order of their destruction.
pub struct Queues {
    pub pair: Handle<abi::Qp>,
    /// Apart from `arrivals`, so that a finished send wakes nobody.
    departures: Handle<abi::Cq>,
    arrivals: Handle<abi::Cq>,
    pub domain: Arc<Domain>,
    operations: Operations,
    /// Set if the completions have stamps.
    clock: Option<Clock>,
    /// An [`abi::PollCq`]: the provider's, or one that reads the stamps too.
    poll_cq: AtomicPtr<()>,
    /// The longest frame that may be sent inline.
    pub inline: usize,
    /// Set if TSO requests need the care that [`mlx5`](super::mlx5) describes.
    pub send_cursor: Option<SendCursor>,
}

impl Queues {
    /// The pair starts in the reset state.
    pub fn new(domain: Arc<Domain>) -> Result<Self, Obstacle> {
        let clock = domain.device.clock;
        match Self::with_clock(Arc::clone(&domain), clock) {
            // Some cards stamp only in real time, and refuse a pair whose queues ask for ticks.
            Err(obstacle) if clock.is_some() && obstacle.is(Errno::OPNOTSUPP) => {
                Self::with_clock(domain, None)
            }
            outcome => outcome,
        }
    }

    fn with_clock(domain: Arc<Domain>, clock: Option<Clock>) -> Result<Self, Obstacle> {
        let (device, plan) = (&domain.device, &domain.plan);
        // An error completes every request, so each queue has room for them all.
        let completions = |depth: usize, channel| {
            let (context, mut wish) = (device.context.get(), abi::CqInitAttrEx::zeroed());
            (wish.cqe, wish.channel) = (depth as u32, channel);
            wish.wc_flags = abi::WC_EX_WITH_BYTE_LEN | abi::WC_EX_WITH_COMPLETION_TIMESTAMP;
            // SAFETY: the domain outlives the queue.
            unsafe {
                let queue = match clock {
                    Some(clock) => (clock.create_queue)(context, &mut wish).cast(),
                    None => (device.library.create_cq)(
                        context,
                        depth as i32,
                        ptr::null_mut(),
                        channel,
                        0,
                    ),
                };
                Handle::new(queue, device.library.destroy_cq, &device.owner)
            }
            .context("cannot create a completion queue")
        };
        let arrivals = completions(plan.slots, domain.channel.get())?;
        let departures = completions(plan.send_depth, ptr::null_mut())?;
        let mut outcome = Err(Errno::INVAL);
        for inline in INLINE_SIZES {
            if matches!(outcome, Err(Errno::INVAL)) {
                outcome =
                    create_pair(&domain, &departures, &arrivals, inline).map(|pair| (pair, inline));
            }
        }
        let (pair, inline) = outcome.context("cannot create a raw-packet queue pair")?;
        let send_cursor = (plan.segmentation.and(device.mlx5))
            // SAFETY: the function is from this device's provider, and the two are dropped together.
            .map(|init_obj| unsafe { SendCursor::of(&pair, init_obj) })
            .transpose()
            .context("cannot inspect the send queue")?;
        Ok(Self {
            send_cursor,
            pair,
            departures,
            arrivals,
            operations: device.operations,
            clock,
            poll_cq: AtomicPtr::new(device.operations.poll_cq as *mut ()),
            inline: inline as usize,
            domain,
        })
    }

    /// The kernel's name for the pair, within its context.
    pub fn handle(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair.get()).handle }
    }

    /// The device's name for it, which no other process's pair has.
    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.pair.get()).qp_num }
    }

    /// Takes back every request, and discards their completions.
    pub fn reset(&self) -> Result<(), Obstacle> {
        self.enter(abi::QPS_RESET, 0)
            .context("cannot reset the queue pair")
    }

    /// Brings a pair from the reset state into service.
    pub fn start(&self) -> Result<(), Obstacle> {
        [
            (abi::QPS_INIT, abi::QP_PORT),
            (abi::QPS_RTR, 0),
            (abi::QPS_RTS, 0),
        ]
        .into_iter()
        .try_for_each(|(state, also)| self.enter(state, also))
        .context("cannot start the queue pair")
    }

    fn enter(&self, state: u32, also: i32) -> Result<(), Errno> {
        let mut attributes = abi::QpAttr::zeroed();
        (attributes.qp_state, attributes.port_num) = (state, self.domain.port);
        let modify = self.domain.device.library.modify_qp;
        // SAFETY: the pair is live.
        check(unsafe { modify(self.pair.get(), &mut attributes, abi::QP_STATE | also) })
    }

    /// Asks for one event on the channel, at the next arrival.
    pub fn arm(&self) -> Result<(), Damage> {
        // SAFETY: the queue is live.
        check(unsafe { (self.operations.req_notify_cq)(self.arrivals.get(), 0) })
            .map_err(|_| Damage::CompletionQueue)
    }

    pub fn can_stamp(&self) -> bool {
        self.clock.is_some()
    }

    /// From now on, completions are polled with their `ticks`, if they have any.
    pub fn start_stamping(&self) {
        if self.can_stamp() {
            (self.poll_cq).store(clock::poll_with_stamps as *mut (), Relaxed);
        }
    }

    pub fn is_stamping(&self) -> bool {
        self.poll_cq.load(Relaxed) != self.operations.poll_cq as *mut ()
    }

    /// The time of a completion's `ticks`.
    pub fn time_of(&self, ticks: u64) -> Option<NonZeroU64> {
        let clock = self.clock.filter(|_| self.is_stamping())?;
        clock.nanos(&self.domain.device.context, ticks)
    }

    #[inline]
    pub fn poll_arrivals(&self, completions: &mut [abi::Wc]) -> Result<usize, Damage> {
        self.poll(&self.arrivals, completions)
    }

    #[inline]
    pub fn poll_departures(&self, completions: &mut [abi::Wc]) -> Result<usize, Damage> {
        self.poll(&self.departures, completions)
    }

    #[inline]
    fn poll(&self, queue: &Handle<abi::Cq>, completions: &mut [abi::Wc]) -> Result<usize, Damage> {
        let (room, start) = (completions.len() as i32, completions.as_mut_ptr());
        // SAFETY: the function suits the queue, which is live, and writes no more than `room` entries.
        let found = unsafe {
            let poll_cq = std::mem::transmute::<*mut (), abi::PollCq>(self.poll_cq.load(Relaxed));
            poll_cq(queue.get(), room, start)
        };
        found.try_into().map_err(|_| Damage::CompletionQueue)
    }

    /// # Safety
    /// The chain must be valid, and its buffers are the device's until they complete.
    #[inline]
    pub unsafe fn post_receives(&self, chain: *mut abi::RecvWr) -> Result<(), Damage> {
        // SAFETY: the caller's promise.
        check(unsafe { (self.operations.post_recv)(self.pair.get(), chain, &mut ptr::null_mut()) })
            .map_err(|_| Damage::QueuePair)
    }

    /// # Safety
    /// As for [`post_receives`](Self::post_receives).
    #[inline]
    pub unsafe fn post_sends(&self, chain: *mut abi::SendWr) -> Result<(), Damage> {
        // SAFETY: the caller's promise.
        check(unsafe { (self.operations.post_send)(self.pair.get(), chain, &mut ptr::null_mut()) })
            .map_err(|_| Damage::QueuePair)
    }
}

fn create_pair(
    domain: &Domain,
    departures: &Handle<abi::Cq>,
    arrivals: &Handle<abi::Cq>,
    inline: u32,
) -> Result<Handle<abi::Qp>, Errno> {
    let (device, plan) = (&domain.device, &domain.plan);
    let mut wish = abi::QpInitAttrEx::zeroed();
    (wish.send_cq, wish.recv_cq) = (departures.get(), arrivals.get());
    wish.qp_type = abi::QPT_RAW_PACKET;
    wish.cap = abi::QpCap {
        max_send_wr: plan.send_depth as u32,
        max_recv_wr: plan.slots as u32,
        max_send_sge: device.mlx5.map_or(1, |_| mlx5::PIECES as u32),
        max_recv_sge: 1,
        max_inline_data: inline,
    };
    // SAFETY: the attributes name live objects, which `Queues` drops after the pair.
    unsafe {
        let pair = match plan.segmentation.and(device.operations.create_qp_ex) {
            Some(create_extended) => {
                wish.comp_mask = abi::QP_INIT_ATTR_PD | abi::QP_INIT_ATTR_MAX_TSO_HEADER;
                (wish.pd, wish.max_tso_header) = (domain.protection.get(), LONGEST_HEADER);
                create_extended(device.context.get(), &mut wish)
            }
            None => (device.library.create_qp)(domain.protection.get(), &mut wish),
        };
        Handle::new(pair, device.library.destroy_qp, &device.owner)
    }
}
