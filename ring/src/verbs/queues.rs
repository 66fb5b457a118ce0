//! A raw-packet queue pair and its two completion queues.

use std::ptr;
use std::sync::Arc;

use rustix::io::Errno;

use super::abi::{self, Zeroed};
use super::device::{Damage, Operations};
use super::domain::Domain;
use super::handle::{Handle, check};
use super::mlx5::{self, SendCursor};
use crate::error::{Context, Obstacle};

/// With its headers, such a request fills the 256 bytes that mlx5 writes straight to the NIC.
/// Devices do not say how much they allow, so less is tried in turn.
const INLINE_SIZES: [u32; 3] = [204, 64, 0];
/// Ethernet, IPv6 and TCP with all its options.
pub const LONGEST_HEADER: u16 = 14 + 40 + 60;

/// The fields are in the order of their destruction.
pub struct Queues {
    pub pair: Handle<abi::Qp>,
    /// Apart from `arrivals`, so that a finished send wakes nobody.
    departures: Handle<abi::Cq>,
    arrivals: Handle<abi::Cq>,
    pub domain: Arc<Domain>,
    operations: Operations,
    /// The longest frame that may be sent inline.
    pub inline: usize,
    /// Set if TSO requests need the care that [`mlx5`](super::mlx5) describes.
    pub send_cursor: Option<SendCursor>,
}

impl Queues {
    /// The pair starts in the reset state.
    pub fn new(domain: Arc<Domain>) -> Result<Self, Obstacle> {
        let (device, plan) = (&domain.device, &domain.plan);
        // An error completes every request, so each queue has room for them all.
        let completions = |depth: usize, channel| {
            // SAFETY: the domain outlives the queue.
            unsafe {
                let queue = (device.library.create_cq)(
                    device.context.get(),
                    depth as i32,
                    ptr::null_mut(),
                    channel,
                    0,
                );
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
        // SAFETY: the queue is live, and no more than `room` entries are written.
        let found = unsafe { (self.operations.poll_cq)(queue.get(), room, start) };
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
