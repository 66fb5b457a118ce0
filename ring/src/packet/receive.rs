//! The `TPACKET_V2` receive ring. (V3 hands over whole blocks, so a lone frame would wait.)
//!
//! Slots hold an ordinary Ethernet frame, so that thousands fit. A longer frame (jumbo, or merged
//! by GRO or a veth peer) leaves its head in a slot marked `TP_STATUS_COPY` and waits whole on the
//! socket's queue. The kernel takes slot and queue position under one lock, so the order agrees.

use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::{Errno, Result};
use rustix::net::{RecvAncillaryBuffer, RecvFlags};

use super::sieve::Sieve;
use super::socket::Socket;
use super::virtio;
use crate::mapping::Mapping;
use crate::{Counters, Head, MOST_SCATTERED, Received, Stamps, frame, syscall};

/// 76 bytes of headers and a 1514-byte frame. An odd number of cache lines spreads the slots'
/// first lines, which are all that small frames touch, over the whole cache.
const SLOT: usize = 1600;
/// Each block is contiguous in the kernel, and a whole number of pages on every architecture.
const BLOCK: usize = 64 << 10;
const SLOTS_PER_BLOCK: usize = BLOCK / SLOT;
/// An IP packet of 64 KiB and all that precedes it.
pub const LONG_FRAME: usize = 68 << 10;
/// In place of a frame's length: it is to be skipped.
const VOID: u32 = 0;

pub struct Receiver {
    ring: Mapping,
    /// The next slot to read.
    cursor: Slot,
    /// The slots after that one in its block.
    left_in_block: usize,
    /// The slot that the caller may still be reading.
    held: Option<Slot>,
    long_frame: Mapping,
}

/// The start of a slot of the ring. As an address, it spares each frame the bounds checks.
#[derive(Clone, Copy)]
struct Slot(NonNull<libc::tpacket2_hdr>);

// SAFETY: it points into its receiver's own mapping.
unsafe impl Send for Slot {}

impl Slot {
    fn at(ring: &Mapping, block: usize) -> Self {
        // SAFETY: no address in a mapping is null.
        Self(unsafe { NonNull::new_unchecked(ring.at(block * BLOCK, BLOCK)) }.cast())
    }

    #[inline]
    fn is_filled(&self) -> bool {
        self.status().load(Ordering::Acquire) & libc::TP_STATUS_USER != 0
    }

    /// For a filled slot.
    fn is_void(&self) -> bool {
        // SAFETY: it starts with a header, which the kernel leaves alone until it is released.
        unsafe { (*self.0.as_ptr()).tp_len == VOID }
    }

    #[inline]
    fn status(&self) -> &AtomicU32 {
        // SAFETY: a slot starts with its aligned status word, which both sides access atomically.
        unsafe { self.0.cast().as_ref() }
    }
}

/// Waits for an RCU grace period.
pub fn make_ring(socket: BorrowedFd<'_>, bytes: usize) -> Result<()> {
    let blocks = bytes / BLOCK;
    let request = libc::tpacket_req {
        tp_block_size: BLOCK as u32,
        tp_block_nr: blocks as u32,
        tp_frame_size: SLOT as u32,
        tp_frame_nr: slots_in(bytes) as u32,
    };
    let version = libc::tpacket_versions::TPACKET_V2 as i32;
    syscall::set_option(socket, libc::SOL_PACKET, libc::PACKET_VERSION, &version)?;
    syscall::set_option(socket, libc::SOL_PACKET, libc::PACKET_COPY_THRESH, &1)?;
    syscall::set_option(socket, libc::SOL_PACKET, libc::PACKET_RX_RING, &request)
}

pub fn slots_in(ring_bytes: usize) -> usize {
    ring_bytes / BLOCK * SLOTS_PER_BLOCK
}

impl Receiver {
    /// For a socket that [has a ring](make_ring) of that size.
    pub fn map(socket: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let ring = Mapping::of(socket, 0, bytes)?;
        Ok(Self {
            cursor: Slot::at(&ring, 0),
            left_in_block: SLOTS_PER_BLOCK - 1,
            ring,
            held: None,
            long_frame: Mapping::anonymous(LONG_FRAME)?,
        })
    }

    /// The number of slots.
    pub fn capacity(&self) -> usize {
        slots_in(self.ring.len())
    }

    /// The next frame, behind its virtio header.
    #[inline]
    pub fn next(&mut self, socket: &Socket, counters: &mut Counters) -> Option<&mut [u8]> {
        let slot = self.take()?;
        // SAFETY: the slot is ours until it is released, which takes `&mut self`.
        match unsafe { whole_frame(slot) } {
            Some(bytes) => Some(bytes),
            None => self.next_after_long(slot, socket, counters),
        }
    }

    /// Releases the last frame, and says whether another waits.
    #[inline]
    pub fn has_next(&mut self) -> bool {
        self.release();
        self.cursor.is_filled()
    }

    /// Whether the next frame is whole and unmerged, and not the last of its block.
    ///
    /// # Safety
    /// [`has_next`](Self::has_next) must just have held.
    #[inline]
    pub unsafe fn is_next_plain(&self) -> bool {
        // SAFETY: a filled slot stays ours until it has been taken and released.
        let whole = || unsafe { whole_frame(self.cursor) };
        self.left_in_block != 0
            && whole().is_some_and(|bytes| virtio::datagram_size(bytes).is_none())
    }

    /// Like [`next`](Self::next).
    ///
    /// # Safety
    /// [`has_next`](Self::has_next) and [`is_next_plain`](Self::is_next_plain) must just have held.
    #[inline]
    pub unsafe fn take_plain(&mut self) -> &[u8] {
        let slot = self.cursor;
        (self.held, self.left_in_block) = (Some(slot), self.left_in_block - 1);
        // SAFETY: the block has another slot, and this one is filled.
        unsafe {
            self.cursor = Slot(slot.0.byte_add(SLOT));
            contents(slot)
        }
    }

    /// Whether the next frame is TCP, and waits whole on the socket's queue.
    pub fn is_next_long(&self) -> bool {
        self.long_head().is_some()
    }

    /// The start of such a frame, which stays the next one.
    pub fn long_head(&self) -> Option<Head<'_>> {
        const WAITING: u32 = libc::TP_STATUS_USER | libc::TP_STATUS_COPY;
        if self.cursor.status().load(Ordering::Acquire) & WAITING != WAITING {
            return None;
        }
        // SAFETY: a filled slot stays ours until it has been taken and released.
        let (slot, bytes) = unsafe { (self.cursor.0.read(), contents(self.cursor)) };
        let (header, frame) = bytes.split_at(virtio::HEADER);
        let missing = slot.tp_len.saturating_sub(slot.tp_snaplen) as usize;
        let start = Received {
            frame,
            checksum_verified: virtio::checksum_verified(header),
        };
        (frame::protocol(frame) == Some(frame::TCP) && missing > 0)
            .then_some(Head { start, missing })
    }

    /// See [`Ring::scatter`](crate::Ring::scatter).
    pub fn scatter(
        &mut self,
        socket: &Socket,
        skip: usize,
        parts: &mut [IoSliceMut],
        counters: &mut Counters,
    ) -> bool {
        let mut skipped = [0; virtio::HEADER + 128];
        let Some(skipped) = skipped.get_mut(..virtio::HEADER + skip) else {
            return false;
        };
        if parts.len() > MOST_SCATTERED || !self.is_next_long() {
            return false;
        }
        self.take();
        let count = 1 + parts.len();
        let mut targets = std::iter::once(skipped).chain(parts.iter_mut().map(|part| &mut **part));
        let mut all: [_; 1 + MOST_SCATTERED] =
            std::array::from_fn(|_| IoSliceMut::new(targets.next().unwrap_or_default()));
        let room = all.iter().map(|part| part.len()).sum();
        let len = dequeue(|flags| {
            let no_control = &mut RecvAncillaryBuffer::default();
            rustix::net::recvmsg(socket.descriptor(), &mut all[..count], no_control, flags)
                .map(|message| message.bytes)
        });
        let Some(len) = len.filter(|&len| len >= room) else {
            counters.receive_drops += 1;
            return false;
        };
        counters.count_received(len - virtio::HEADER);
        true
    }

    /// Fetches the frame that did not fit in `slot`, or else goes on to the following ones.
    #[inline(never)]
    fn next_after_long(
        &mut self,
        mut slot: Slot,
        socket: &Socket,
        counters: &mut Counters,
    ) -> Option<&mut [u8]> {
        loop {
            if slot.status().load(Ordering::Relaxed) & libc::TP_STATUS_COPY != 0
                && let Some(len) = self.fetch_long_frame(socket, LONG_FRAME)
                && !slot.is_void()
            {
                // SAFETY: only `fetch_long_frame` writes there.
                return Some(unsafe { self.long_frame.bytes_mut(0, len) });
            }
            counters.receive_drops += u64::from(!slot.is_void());
            slot = self.take()?;
            // SAFETY: as in `next`.
            if let Some(bytes) = unsafe { whole_frame(slot) } {
                return Some(bytes);
            }
        }
    }

    /// Discards frames until the next one passes `sieve`. Says whether there is such a one.
    #[inline(never)]
    pub fn sift(&mut self, sieve: &Sieve, socket: &Socket) -> bool {
        self.release();
        // Bounded, since other flows' frames may come as fast as they are discarded.
        for _ in 0..self.capacity() {
            let slot = self.cursor;
            if !slot.is_filled() {
                sieve.forget_retired(|| !slot.is_filled());
                break;
            }
            // SAFETY: the slot is filled, and is released only below.
            if !slot.is_void() && sieve.passes(&unsafe { contents(slot) }[virtio::HEADER..]) {
                return true;
            }
            self.discard(socket);
        }
        false
    }

    /// Has the frames skipped that `old` has got too, and has yet to deliver.
    pub fn void_copies(&mut self, old: &Self) {
        let Some(first) = self.waiting().map(|(_, stamp, _)| stamp).min() else {
            return;
        };
        // Linux gives a frame to the newer socket first. An earlier one that looks the same is another.
        let mut originals: Vec<_> = old.waiting().filter(|it| it.1 >= first).collect();
        for (slot, stamp, frame) in self.waiting() {
            let is_original = |it: &(_, u64, &[u8])| it.1 >= stamp && it.2 == frame;
            if let Some(at) = originals.iter().position(is_original) {
                originals.remove(at);
                // SAFETY: a filled slot is ours, and nothing borrows its header.
                unsafe { (*slot.0.as_ptr()).tp_len = VOID };
            }
        }
    }

    /// The slot, stamp and contents of each frame that has yet to be taken.
    fn waiting(&self) -> impl Iterator<Item = (Slot, u64, &[u8])> {
        let block = (self.cursor.0.addr().get() - self.ring.at(0, 0).addr()) / BLOCK;
        let first = (block + 1) * SLOTS_PER_BLOCK - 1 - self.left_in_block;
        let places = first..first + self.capacity() - usize::from(self.held.is_some());
        let slots = places.map(|place| {
            let place = place % self.capacity();
            let start = Slot::at(&self.ring, place / SLOTS_PER_BLOCK);
            // SAFETY: the block has that slot.
            Slot(unsafe { start.0.byte_add(place % SLOTS_PER_BLOCK * SLOT) })
        });
        // SAFETY: a filled slot stays ours until it has been taken and released.
        (slots.take_while(Slot::is_filled))
            .map(|slot| unsafe { (slot, stamp_of(slot.0.read()), &*contents(slot)) })
    }

    /// Drops the next frame, which must have arrived.
    fn discard(&mut self, socket: &Socket) {
        if self.cursor.status().load(Ordering::Relaxed) & libc::TP_STATUS_COPY != 0 {
            let _ = self.fetch_long_frame(socket, 0);
        }
        self.take();
        self.release();
    }

    /// When the last frame arrived.
    pub fn stamps(&self) -> Stamps {
        // SAFETY: a held slot is filled, and the kernel leaves it alone.
        (self.held).map_or_else(Stamps::default, |slot| stamps_in(unsafe { slot.0.read() }))
    }

    /// Gives the last frame's slot back to the kernel.
    #[inline]
    pub fn release(&mut self) {
        if let Some(slot) = self.held {
            self.held = None;
            (slot.status()).store(libc::TP_STATUS_KERNEL, Ordering::Release);
        }
    }

    /// Exchanges the held slot for the next, if the kernel has filled that.
    #[inline]
    fn take(&mut self) -> Option<Slot> {
        self.release();
        let slot = self.cursor;
        if !slot.is_filled() {
            return None;
        }
        self.held = Some(slot);
        if self.left_in_block == 0 {
            self.enter_next_block();
        } else {
            self.left_in_block -= 1;
            // SAFETY: the block has another slot.
            self.cursor = Slot(unsafe { slot.0.byte_add(SLOT) });
        }
        Some(slot)
    }

    #[inline]
    fn enter_next_block(&mut self) {
        let block = (self.cursor.0.addr().get() - self.ring.at(0, 0).addr()) / BLOCK + 1;
        self.cursor = Slot::at(
            &self.ring,
            if block == self.ring.len() / BLOCK {
                0
            } else {
                block
            },
        );
        self.left_in_block = SLOTS_PER_BLOCK - 1;
    }

    /// Takes exactly one frame off the socket's queue, and copies up to `room` bytes. Returns its length
    /// if it is not too long.
    #[inline(never)]
    fn fetch_long_frame(&mut self, socket: &Socket, room: usize) -> Option<usize> {
        // SAFETY: the kernel touches this memory only during the call below.
        let buffer = unsafe { self.long_frame.bytes_mut(0, room) };
        dequeue(|flags| Ok(rustix::net::recv(socket.descriptor(), &mut *buffer, flags)?.1))
            .filter(|&len| len <= LONG_FRAME)
    }
}

/// Has `receive` take exactly one frame off the socket's queue, and gives its whole length.
fn dequeue(mut receive: impl FnMut(RecvFlags) -> Result<usize>) -> Option<usize> {
    loop {
        match receive(RecvFlags::DONTWAIT | RecvFlags::TRUNC) {
            // A link that went down is reported once, in place of the frame.
            Err(Errno::NETDOWN) => {}
            outcome => return outcome.ok().filter(|&len| len >= virtio::HEADER),
        }
    }
}

/// The virtio header and the frame, unless the slot holds only their start.
///
/// # Safety
/// The slot must be filled, and not be released while the bytes are borrowed.
#[inline]
unsafe fn whole_frame<'a>(slot: Slot) -> Option<&'a mut [u8]> {
    // SAFETY: the caller's promise.
    unsafe {
        let header = slot.0.read();
        (header.tp_snaplen == header.tp_len).then(|| contents(slot))
    }
}

/// The virtio header and as much of the frame as the slot holds.
///
/// # Safety
/// As for [`whole_frame`].
#[inline]
unsafe fn contents<'a>(slot: Slot) -> &'a mut [u8] {
    // SAFETY: the kernel has put the header and `tp_snaplen` bytes inside the slot.
    unsafe {
        let header = slot.0.read();
        let start = (slot.0.cast::<u8>()).add(usize::from(header.tp_mac) - virtio::HEADER);
        slice::from_raw_parts_mut(start.as_ptr(), virtio::HEADER + header.tp_snaplen as usize)
    }
}

fn stamp_of(header: libc::tpacket2_hdr) -> u64 {
    u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec)
}

/// The kernel stamps every slot, and says if it was by the card's clock.
fn stamps_in(header: libc::tpacket2_hdr) -> Stamps {
    let time = stamp_of(header);
    let is_hardware = header.tp_status & libc::TP_STATUS_TS_RAW_HARDWARE != 0;
    Stamps {
        software: NonZeroU64::new(time).filter(|_| !is_hardware),
        hardware: NonZeroU64::new(time).filter(|_| is_hardware),
    }
}

/// Counts what [`Receiver::next`] gave, and takes it apart.
#[inline(always)]
pub fn deliver<'a>(bytes: &'a [u8], counters: &mut Counters) -> Received<'a> {
    let (header, frame) = bytes.split_at(virtio::HEADER);
    frame::prefetch(frame);
    counters.count_received(frame.len());
    Received {
        frame,
        checksum_verified: virtio::checksum_verified(header),
    }
}
