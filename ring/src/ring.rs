//! The data path that every backend offers.

use std::io::IoSliceMut;
use std::os::fd::RawFd;

use crate::{
    Backend, Departure, HardwareStamps, Inbox, Parcel, RingFailure, Stamps, Underlay, frame,
};

/// One receive and transmit queue pair.
///
/// Only untagged frames for the interface's own MAC address or a multicast group are delivered, never
/// the interface's outgoing ones. `receive`, `reserve`, `commit` and `flush` do not allocate, and make
/// no system call but the doorbell, unless they meet a device error and recover from it.
/// Like a wire, a ring may lose a frame; [`Counters`] says why.
///
/// On a VLAN, the ring itself adds and removes the tag.
///
/// To sleep: [`arm`](Ring::arm), [`receive`](Ring::receive) once more, wait for one of
/// [`descriptors`](Ring::descriptors), then [`acknowledge`](Ring::acknowledge).
pub trait Ring: Send {
    /// What this ring can do. Never changes.
    fn capabilities(&self) -> Capabilities;

    /// The next frame, whose buffer goes back to the ring on the next call. Cheap when empty.
    fn receive(&mut self) -> Option<Received<'_>>;

    /// Like [`receive`](Ring::receive), but a ring that would have to copy a long frame shows only
    /// its start. That frame stays the next one, for `receive` or [`scatter`](Ring::scatter).
    fn receive_head(&mut self) -> Option<Head<'_>> {
        self.receive().map(Head::from)
    }

    /// Takes the frame whose start was just shown, and fills `parts` with it from byte `skip` on,
    /// which is at most 128. False if the frame was lost, or there are more than [`MOST_SCATTERED`] parts.
    fn scatter(&mut self, _skip: usize, _parts: &mut [IoSliceMut]) -> bool {
        false
    }

    /// Whether the ring may lose, and count as dropped, the datagrams that a sender on this machine
    /// passes to the interface as one frame (`UDP_SEGMENT`). A caller that hides the ring's UDP from
    /// the kernel then loses them for good. Never changes.
    fn loses_merged_datagrams(&self) -> bool {
        false
    }

    /// Room for the largest frame, or `None` while the transmit queue is full. No descriptor
    /// announces new room, so try again shortly. The room may be abandoned, and until a `commit`
    /// or `flush` each call gives the same.
    fn reserve(&mut self) -> Option<&mut [u8]>;

    /// Queues the frame that was written at the start of the last [`reserve`](Ring::reserve).
    fn commit(&mut self, frame: Outgoing);

    /// Like [`commit`](Ring::commit), where only the headers were written. A ring that can send the
    /// payload from where it lies does so at once; any other copies it.
    fn commit_gathered(&mut self, frame: Outgoing, payload: &[&[u8]]) {
        if let Some(room) = self.reserve() {
            frame.fill(room, payload);
            self.commit(frame);
        }
    }

    /// Like [`commit`](Ring::commit), for a UDP frame of `len` bytes that fits the MTU. If the ring
    /// has [`Capabilities::checksum`], the checksum field must hold the pseudo-header's sum, and
    /// otherwise the whole checksum.
    ///
    /// A ring that knows no UDP, and so would finish the checksum as TCP's, loses the frame.
    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        if !self.capabilities().checksum {
            self.commit(Outgoing::datagram(len, udp_offset));
        }
    }

    /// Sends everything that was committed. Cheap when there is nothing. What a congested
    /// interface does not take goes out with a later `flush` or `maintain`.
    fn flush(&mut self);

    /// [`commit`](Ring::commit) and [`flush`](Ring::flush) in one, which is quicker for a lone frame.
    fn commit_and_flush(&mut self, frame: Outgoing) {
        self.commit(frame);
        self.flush();
    }

    /// The same for [`commit_datagram`](Ring::commit_datagram).
    fn commit_datagram_and_flush(&mut self, len: usize, udp_offset: usize) {
        self.commit_datagram(len, udp_offset);
        self.flush();
    }

    /// Like [`flush`](Ring::flush), but may leave a lone frame's system call to the caller, so that
    /// other threads can use the ring meanwhile. Their frames may overtake it.
    fn detach(&mut self) -> Option<Parcel> {
        self.flush();
        None
    }

    /// Whether committed frames wait for a [`flush`](Ring::flush). No descriptor announces the end
    /// of congestion, so a caller that is about to sleep must come back shortly.
    fn has_unsent(&self) -> bool;

    /// Goes as far along the way of a frame as it can without sending one, to keep it in the caches.
    fn rehearse(&mut self) {}

    /// Which of the card's stamps the ring can pass on. Never changes.
    fn hardware_stamps(&self) -> HardwareStamps {
        HardwareStamps::default()
    }

    /// Has the ring collect the card's stamps from now on, which may slow it a little.
    fn start_hardware_stamps(&mut self) {}

    /// When the frame of the last [`receive`](Ring::receive) arrived, as far as the ring knows. That
    /// frame stays as it is.
    fn received_stamps(&self) -> Stamps {
        Stamps::default()
    }

    /// Asks the card when the frame that was just committed leaves. False if it will not say.
    ///
    /// Until it has, [`has_unsent`](Ring::has_unsent) holds. Then [`receive`](Ring::receive) gives an
    /// empty frame, as the sign to call [`take_departure`](Ring::take_departure) until that has no more.
    fn stamp_departure(&mut self, _token: u64) -> bool {
        false
    }

    /// The next answer to [`stamp_departure`](Ring::stamp_departure). A lost frame may get none.
    fn take_departure(&mut self) -> Option<Departure> {
        None
    }

    /// What to sleep on. The numbers change when [`vacate`](crate::descriptor::vacate) moves one.
    fn descriptors(&self) -> RingDescriptors;

    /// Visits their `frames`. The usual rings allocate nothing for that.
    fn each_frames_descriptor(&self, visit: &mut dyn FnMut(RawFd)) {
        self.descriptors().frames.into_iter().for_each(visit);
    }

    /// Asks for the next frame to make a `frames` descriptor readable.
    fn arm(&mut self);

    /// Clears what made a descriptor report `POLLIN` or `POLLERR`, other than waiting frames.
    /// Never blocks, and is harmless at any time.
    fn acknowledge(&mut self);

    /// Handles device events, recovers from errors and collects drop counts. Call it when `faults`
    /// fires, and now and then.
    fn maintain(&mut self) -> Result<(), RingFailure>;

    /// Whether it [started small](crate::open_to_grow), and has yet to grow.
    fn can_grow(&self) -> bool {
        false
    }

    /// Has new frames go to `larger`, or gives that back. Receive the old ones, and then call
    /// [`finish_growth`](Ring::finish_growth). It takes a fraction of a millisecond.
    fn begin_growth(&mut self, larger: Inbox) -> Result<(), Inbox> {
        Err(larger)
    }

    /// Gives the small ring, whose last close waits for an RCU grace period. The
    /// [`descriptors`](Ring::descriptors) have changed.
    fn finish_growth(&mut self) -> Option<Inbox> {
        None
    }

    /// The interface has a new MAC address. The ring takes frames for that from now on, and writes it
    /// over the source of each one that it sends. False if it cannot, and must be replaced.
    fn set_mac(&mut self, _mac: [u8; 6]) -> bool {
        false
    }

    /// The devices below the interface may have changed, as in a bond's failover. False if the ring
    /// cannot follow them, and must be replaced.
    fn follow_ports(&mut self, _underlay: &Underlay) -> bool {
        true
    }

    /// Totals since the ring was opened.
    fn counters(&self) -> Counters;
}

/// What a ring can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// The backend behind it.
    pub backend: Backend,
    /// The ring finishes TCP and UDP checksums; the field must hold the pseudo-header's sum.
    pub checksum: bool,
    /// The largest whole frame that the ring cuts into segments, if it does.
    pub segmentation: Option<usize>,
    /// Steered frames never reach the kernel. If false, the kernel sees them too.
    pub steals: bool,
    /// The largest IP packet that the ring carries in one piece.
    pub mtu: u32,
    /// Roughly how many bytes of full-sized frames can wait to be received. A larger receive
    /// window invites loss.
    pub receive_burst: usize,
}

/// A frame from the wire.
#[derive(Debug, Clone, Copy)]
pub struct Received<'a> {
    /// From the Ethernet header on. It may be padded, or merged from many TCP segments. It
    /// never holds more than one UDP datagram.
    pub frame: &'a [u8],
    /// The TCP or UDP checksum needs no check, and may be unfinished.
    pub checksum_verified: bool,
}

/// The most parts that [`Ring::scatter`] fills.
pub const MOST_SCATTERED: usize = 23;

/// A frame from the wire, or its start.
#[derive(Debug, Clone, Copy)]
pub struct Head<'a> {
    /// At least 128 bytes, unless that is the whole frame.
    pub start: Received<'a>,
    /// How many bytes follow.
    pub missing: usize,
}

impl<'a> From<Received<'a>> for Head<'a> {
    #[inline(always)]
    fn from(start: Received<'a>) -> Self {
        Self { start, missing: 0 }
    }
}

/// The layout of a frame to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outgoing {
    /// The length of the whole frame.
    pub len: usize,
    /// Where the TCP header starts.
    pub tcp_offset: usize,
    /// Where the payload starts.
    pub header_len: usize,
    /// The payload of each segment, if the ring must cut the frame up.
    pub segment_size: Option<u16>,
}

impl Outgoing {
    #[inline]
    pub(crate) fn datagram(len: usize, udp_offset: usize) -> Self {
        Self {
            len,
            tcp_offset: udp_offset,
            header_len: udp_offset + frame::UDP_HEADER,
            segment_size: None,
        }
    }

    /// Copies the parts of the payload behind the headers in `frame`.
    pub fn fill(&self, frame: &mut [u8], payload: &[&[u8]]) {
        let mut at = self.header_len;
        for part in payload {
            frame[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        debug_assert_eq!(at, self.len);
    }
}

/// Descriptors to poll for `POLLIN`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RingDescriptors {
    /// One of these fires when a frame arrives at an armed ring.
    pub frames: Vec<RawFd>,
    /// Fires when [`Ring::maintain`] has work.
    pub faults: Option<RawFd>,
}

/// What a ring has carried and lost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Counters {
    /// Frames delivered.
    pub received_frames: u64,
    /// Bytes in those frames.
    pub received_bytes: u64,
    /// Steered frames known to be lost: no room, too long or damaged.
    pub receive_drops: u64,
    /// Frames committed, before segmentation.
    pub sent_frames: u64,
    /// Bytes in those frames.
    pub sent_bytes: u64,
    /// Committed frames known to be lost: link down, queue full or too long.
    pub send_drops: u64,
    /// Times that the kernel or device was told of new frames to send.
    pub doorbells: u64,
    /// Times that the queues were restarted after an error.
    pub recoveries: u64,
}

impl Counters {
    #[inline]
    pub(crate) fn count_received(&mut self, len: usize) {
        self.received_frames += 1;
        keep_apart();
        self.received_bytes += len as u64;
    }

    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.sent_frames += 1;
        keep_apart();
        self.sent_bytes += len as u64;
    }
}

/// As one vector operation, two additions to neighbours take six instructions.
#[inline(always)]
fn keep_apart() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::Release);
}
