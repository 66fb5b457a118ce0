//! The send queue, and a circular buffer in which frames lie end to end.
//!
//! Few requests ask for a completion. Each that does carries, as its id, the [`Progress`] that its
//! completion proves.

use std::ops::Range;
use std::{ptr, slice};

use super::abi::{self, Zeroed};
use super::departures::Departures;
use super::device::Damage;
use super::mlx5::{self, SendCursor};
use super::queues::{LONGEST_HEADER, Queues};
use super::vlan::Tag;
use crate::{Counters, Outgoing, frame};

/// Requests for each doorbell, at most. No more than `segmented` has bits.
const BATCH: usize = 32;
/// One request in so many is signalled. Less than the shortest queue, or that could fill for good.
const SIGNAL_EVERY: u32 = 32;

/// Running totals, which wrap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    requests: u32,
    /// The end of the last frame that the device reads from the buffer.
    bytes: u32,
}

impl Progress {
    fn id(self) -> u64 {
        u64::from(self.requests) << 32 | u64::from(self.bytes)
    }

    fn from_id(id: u64) -> Self {
        Self {
            requests: (id >> 32) as u32,
            bytes: id as u32,
        }
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests.wrapping_sub(earlier.requests),
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }
}

struct Request {
    work: abi::SendWr,
    part: abi::Sge,
    /// Kept only for TSO.
    tcp_offset: usize,
}

impl Request {
    /// Takes the first segment off a TSO request, and posts it as an ordinary send. The remainder's headers are
    /// put in `headers`, from where the provider copies them when the request is posted.
    #[cold]
    fn send_first_segment(&mut self, headers: &mut [u8], queues: &Queues) -> Result<(), Damage> {
        let abi::Tso { hdr, hdr_sz, mss } = self.work.tso;
        // The provider would refuse longer ones too.
        let rest = headers.get_mut(..hdr_sz.into()).ok_or(Damage::QueuePair)?;
        // SAFETY: they lie in the send buffer, and the device has not yet been told of them.
        let first = unsafe { slice::from_raw_parts_mut(hdr.cast::<u8>().cast_mut(), rest.len()) };
        mlx5::split_headers(first, rest, self.tcp_offset, (mss, self.part.length as u16));
        self.work.tso.hdr = rest.as_ptr().cast();
        self.part.addr += u64::from(mss);
        self.part.length -= u32::from(mss);
        let (half, whole) = (u32::from(hdr_sz / 2), u32::from(hdr_sz));
        let pieces: [_; mlx5::PIECES] = [0..half, half..whole, whole..whole + u32::from(mss)];
        let mut pieces = pieces.map(|piece| abi::Sge {
            addr: hdr as u64 + u64::from(piece.start),
            length: piece.end - piece.start,
            ..self.part
        });
        let mut work = abi::SendWr::zeroed();
        (work.opcode, work.send_flags) = (abi::WR_SEND, abi::SEND_IP_CSUM);
        (work.sg_list, work.num_sge) = (pieces.as_mut_ptr(), pieces.len() as i32);
        // SAFETY: the request stands alone, and its bytes are protected until the remainder completes.
        unsafe { queues.post_sends(&mut work) }
    }
}

pub struct Transmitter {
    buffer: *mut u8,
    size: u32,
    depth: u32,
    /// What a reservation takes.
    room: u32,
    /// How much of that is kept free in front, for the tag.
    headroom: usize,
    tag: Option<Tag>,
    /// The interface's MAC address, if it has changed since the ring opened.
    new_mac: Option<[u8; 6]>,
    /// One of those two is set.
    rewrites: bool,
    /// The longest frame that the wire takes.
    longest: usize,
    inline: usize,
    flags: u32,
    /// Where the next frame goes, as a running total. Inline frames give their bytes back as soon
    /// as they are posted, so small messages keep using the same cache lines.
    head: u32,
    committed: Progress,
    signalled: Progress,
    completed: Progress,
    /// How many of `batch` wait to be posted.
    waiting: usize,
    /// A bit for each of those that is a TSO request.
    segmented: u32,
    batch: Box<[Request; BATCH]>,
    /// How many requests there were when a frame was last refused.
    refused_at: Option<u32>,
    pub departures: Departures,
}

// SAFETY: the pointers lead only to the value's own memory and to that of its ring.
unsafe impl Send for Transmitter {}

impl Transmitter {
    pub fn new(queues: &Queues, tag: Option<Tag>) -> Self {
        let headroom = tag.map_or(0, |_| Tag::LEN);
        let domain = &queues.domain;
        let plan = &domain.plan;
        let part = abi::Sge {
            addr: 0,
            length: 0,
            lkey: domain.key,
        };
        let mut batch = Box::new(std::array::from_fn(|_| Request {
            work: abi::SendWr::zeroed(),
            part,
            tcp_offset: 0,
        }));
        let mut following = ptr::null_mut();
        for Request { work, part, .. } in batch.iter_mut().rev() {
            (work.sg_list, work.num_sge, work.next) = (part, 1, following);
            following = work;
        }
        Self {
            buffer: domain.memory.at(0, plan.send_bytes),
            size: plan.send_bytes as u32,
            // One place stays free for the request that `send_first_segment` adds.
            depth: plan.send_depth as u32 - 1,
            room: (headroom + plan.largest_frame()) as u32,
            headroom,
            tag,
            new_mac: None,
            rewrites: tag.is_some(),
            longest: headroom + frame::ETHERNET_HEADER + plan.mtu,
            inline: queues.inline,
            flags: if domain.device.finishes_checksums() {
                abi::SEND_IP_CSUM
            } else {
                0
            },
            head: 0,
            committed: Progress::default(),
            signalled: Progress::default(),
            completed: Progress::default(),
            waiting: 0,
            segmented: 0,
            batch,
            refused_at: None,
            departures: Departures::default(),
        }
    }

    pub fn set_mac(&mut self, mac: [u8; 6]) {
        (self.new_mac, self.rewrites) = (Some(mac), true);
    }

    /// Forgets every request, which the device must no longer hold.
    pub fn clear(&mut self, queues: &Queues, counters: &mut Counters) {
        counters.send_drops += std::mem::take(&mut self.waiting) as u64;
        (self.head, self.segmented) = (self.committed.bytes, 0);
        (self.signalled, self.completed) = (self.committed, self.committed);
        self.inline = queues.inline;
        self.departures.abandon();
    }

    /// Also steps over the buffer's end, if the largest frame would cross it.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        let to_end = self.size - self.offset();
        if to_end < self.room {
            self.head = self.head.wrapping_add(to_end);
        }
        self.waiting < BATCH
            && self.committed.since(self.completed).requests < self.depth
            && self.head.wrapping_sub(self.completed.bytes) + self.room <= self.size
    }

    /// # Safety
    /// [`has_room`](Self::has_room) must just have said yes.
    #[inline]
    pub unsafe fn room(&mut self) -> &mut [u8] {
        let start = self.start().wrapping_add(self.headroom);
        // SAFETY: then the room lies in the buffer, and the device is done with it.
        unsafe { slice::from_raw_parts_mut(start, self.room as usize - self.headroom) }
    }

    /// Gives the reserved frame the link header that it has on the wire.
    #[inline(never)]
    fn rewrite(&mut self, frame: Outgoing) -> Outgoing {
        let headroom = self.headroom;
        // SAFETY: a commit follows a reservation, of which this is the start.
        let header =
            unsafe { slice::from_raw_parts_mut(self.start(), headroom + frame::ETHERNET_HEADER) };
        if let Some(mac) = &self.new_mac {
            header[headroom..][frame::SOURCE_MAC].copy_from_slice(mac);
        }
        if let Some(tag) = self.tag {
            tag.insert(header);
        }
        Outgoing {
            len: frame.len + headroom,
            tcp_offset: frame.tcp_offset + headroom,
            header_len: frame.header_len + headroom,
            ..frame
        }
    }

    #[inline]
    pub fn commit(&mut self, frame: Outgoing, counters: &mut Counters) {
        let frame = if self.rewrites {
            self.rewrite(frame)
        } else {
            frame
        };
        let on_the_wire = frame.segment_size.map_or(frame.len, |size| {
            frame.len.min(frame.header_len + usize::from(size))
        });
        // The device checks neither.
        if on_the_wire > self.longest || frame.len > self.room as usize || self.waiting >= BATCH {
            counters.send_drops += 1;
            self.refused_at = Some(self.committed.requests);
            return;
        }
        let start = self.start();
        let Request {
            work,
            part,
            tcp_offset,
        } = &mut self.batch[self.waiting];
        self.waiting += 1;
        self.head = self.head.wrapping_add(frame::whole_lines(frame.len) as u32);
        self.committed.requests = self.committed.requests.wrapping_add(1);
        (work.opcode, work.send_flags) = (abi::WR_SEND, self.flags);
        (part.addr, part.length) = (start as u64, frame.len as u32);
        if on_the_wire < frame.len {
            self.segmented |= 1 << (self.waiting - 1);
            (work.opcode, *tcp_offset) = (abi::WR_TSO, frame.tcp_offset);
            work.tso = abi::Tso {
                hdr: start.cast(),
                hdr_sz: frame.header_len as u16,
                mss: (on_the_wire - frame.header_len) as u16,
            };
            part.addr += frame.header_len as u64;
            part.length -= frame.header_len as u32;
            self.committed.bytes = self.head;
        } else if frame.len <= self.inline {
            work.send_flags |= abi::SEND_INLINE;
        } else {
            self.committed.bytes = self.head;
        }
        // A reservation needs up to half of the buffer: its room, and the end that it steps over.
        let unsignalled = self.committed.since(self.signalled);
        if unsignalled.requests >= SIGNAL_EVERY || unsignalled.bytes >= self.size / 4 {
            work.send_flags |= abi::SEND_SIGNALED;
            work.wr_id = self.committed.id();
            self.signalled = self.committed;
        }
    }

    /// Asks for a completion of the frame that was just committed. False if that was refused.
    pub fn stamp_last(&mut self, token: u64) -> bool {
        if self.waiting == 0 || self.refused_at == Some(self.committed.requests) {
            return false;
        }
        let work = &mut self.batch[self.waiting - 1].work;
        work.send_flags |= abi::SEND_SIGNALED;
        work.wr_id = self.committed.id();
        self.signalled = self.committed;
        self.departures.expect(self.committed.requests, token);
        true
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.waiting == 0
    }

    #[inline]
    pub fn flush(&mut self, queues: &Queues, counters: &mut Counters) -> Result<(), Damage> {
        if self.waiting == 0 {
            return Ok(());
        }
        match &queues.send_cursor {
            Some(cursor) if self.segmented != 0 => self.post_for_mlx5(cursor, queues, counters),
            _ => self.post(0..self.waiting, queues, counters),
        }?;
        self.segmented = 0;
        self.waiting = 0;
        self.head = self.committed.bytes;
        // After the doorbell, where it delays no frame.
        if self.signalled != self.completed {
            self.reap(queues)?;
        }
        Ok(())
    }

    /// Posts some of the batch as one chain.
    #[inline]
    fn post(
        &mut self,
        requests: Range<usize>,
        queues: &Queues,
        counters: &mut Counters,
    ) -> Result<(), Damage> {
        let chain = &mut self.batch[requests];
        let Some(last) = chain.len().checked_sub(1) else {
            return Ok(());
        };
        let following = std::mem::replace(&mut chain[last].work.next, ptr::null_mut());
        counters.doorbells += 1;
        // SAFETY: the chain ends at `last`, and `has_room` protects its frames until they complete.
        let posted = unsafe { queues.post_sends(&raw mut chain[0].work) };
        chain[last].work.next = following;
        posted
    }

    /// Posts the batch so that libmlx5 builds its TSO requests correctly: see [`mlx5`].
    #[inline(never)]
    fn post_for_mlx5(
        &mut self,
        cursor: &SendCursor,
        queues: &Queues,
        counters: &mut Counters,
    ) -> Result<(), Damage> {
        let mut headers = [0; LONGEST_HEADER as usize];
        let (mut first, segmented) = (0, self.segmented);
        for index in (0..self.waiting).filter(|index| segmented >> index & 1 != 0) {
            self.post(first..index, queues, counters)?;
            first = index;
            let request = &mut self.batch[index];
            if cursor.would_wrap(request.work.tso.hdr_sz) {
                counters.doorbells += 1;
                request.send_first_segment(&mut headers, queues)?;
                // With a provider that lays requests out otherwise, a loss is better than wrong bytes.
                if cursor.would_wrap(request.work.tso.hdr_sz) {
                    return Err(Damage::QueuePair);
                }
            }
        }
        self.post(first..self.waiting, queues, counters)
    }

    /// Takes back the room of finished requests. A failed one completes even if not signalled.
    #[inline(never)]
    pub fn reap(&mut self, queues: &Queues) -> Result<(), Damage> {
        let mut completions = [abi::Wc::zeroed(); 4];
        let polled = queues.poll_departures(&mut completions)?;
        for completion in completions.iter().take(polled) {
            if completion.status != abi::WC_SUCCESS {
                return Err(Damage::QueuePair);
            }
            self.completed = Progress::from_id(completion.wr_id);
            (self.departures).complete(self.completed.requests, completion.ticks);
        }
        Ok(())
    }

    #[inline]
    fn offset(&self) -> u32 {
        self.head & (self.size - 1)
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.buffer.wrapping_add(self.offset() as usize)
    }
}
