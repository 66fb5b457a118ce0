//! Frames packed into one small buffer and sent with one system call.
//!
//! A `PACKET_TX_RING` would cost another RCU grace period at start-up, and 64 KiB for each slot.

use std::mem;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use branches::unlikely;
use rustix::io::{Errno, Result};
use rustix::net::SendFlags;
use syscalls::Sysno;

use super::parcel::Parcel;
use super::socket::{Socket, link_address};
use super::virtio;
use crate::mapping::Mapping;
use crate::{Counters, Outgoing, frame, syscall};

/// Beyond this, the system call's own cost no longer shows.
const BATCH: usize = 64;
/// A batch of ordinary frames or two of the largest. It stays in the second-level cache.
const BUFFER: usize = 176 << 10;
/// From this length on, a copy costs more than a system call of the frame's own.
const WORTH_GATHERING: usize = 16 << 10;
/// The most parts that a frame is gathered from, its headers included.
const MOST_PARTS: usize = 24;
const ROOM: usize = virtio::HEADER + frame::LARGEST;
const FLAGS: usize = SendFlags::DONTWAIT.bits() as usize;

pub struct Transmitter {
    buffer: Mapping,
    /// Where the next frame goes.
    used: usize,
    /// `messages[i]` points at `parts[i]`, and that into `buffer`.
    messages: Vec<libc::mmsghdr>,
    parts: Vec<libc::iovec>,
    /// Where frames go, if the socket is bound elsewhere. Each message points at it.
    address: Option<Box<libc::sockaddr_ll>>,
    /// The interface's MAC address, if it has changed since the ring opened.
    pub new_mac: Option<[u8; 6]>,
    committed: usize,
    sent: usize,
}

// SAFETY: the pointers lead only to memory that the value owns.
unsafe impl Send for Transmitter {}

impl Transmitter {
    /// Frames leave by `interface`, or else by the one that the socket is bound to.
    pub fn new(interface: Option<u32>) -> Result<Self> {
        let mut address = interface.map(|index| Box::new(link_address(index)));
        let mut parts = vec![
            libc::iovec {
                iov_base: std::ptr::null_mut(),
                iov_len: 0
            };
            BATCH
        ];
        let messages = (0..BATCH)
            .map(|index| {
                // SAFETY: all zeroes is a message with no address, parts or control data.
                let mut message: libc::mmsghdr = unsafe { mem::zeroed() };
                message.msg_hdr.msg_iov = parts.as_mut_ptr().wrapping_add(index);
                message.msg_hdr.msg_iovlen = 1;
                if let Some(address) = &mut address {
                    message.msg_hdr.msg_name = (&raw mut **address).cast();
                    message.msg_hdr.msg_namelen = size_of::<libc::sockaddr_ll>() as u32;
                }
                message
            })
            .collect();
        let buffer = Mapping::anonymous(BUFFER)?;
        Ok(Self {
            buffer,
            used: 0,
            messages,
            parts,
            address,
            new_mac: None,
            committed: 0,
            sent: 0,
        })
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.committed == BATCH || self.used + ROOM > BUFFER
    }

    #[inline]
    pub fn reserve(&mut self) -> Option<&mut [u8]> {
        if self.is_full() {
            return None;
        }
        // SAFETY: the kernel reads the buffer only during `flush`.
        Some(unsafe {
            self.buffer
                .bytes_mut(self.used + virtio::HEADER, frame::LARGEST)
        })
    }

    /// The same for an empty batch, which starts at the start of the buffer.
    #[inline]
    pub fn reserve_first(&mut self) -> &mut [u8] {
        &mut first_message(&mut self.buffer)[virtio::HEADER..]
    }

    #[inline]
    pub fn commit(&mut self, layout: Outgoing, checksum_offset: usize) {
        // SAFETY: as in `reserve`.
        let message = unsafe {
            self.buffer
                .bytes_mut(self.used, virtio::HEADER + layout.len)
        };
        let (header, frame) = message.split_at_mut(virtio::HEADER);
        if let Some(mac) = &self.new_mac {
            frame[frame::SOURCE_MAC].copy_from_slice(mac);
        }
        header.copy_from_slice(&virtio::header(frame, layout, checksum_offset));
        self.parts[self.committed] = libc::iovec {
            iov_base: message.as_mut_ptr().cast(),
            iov_len: message.len(),
        };
        self.committed += 1;
        self.used += frame::whole_lines(message.len());
    }

    /// Sends a lone frame without entering it in the batch. `None` if it must be entered.
    #[inline]
    pub fn send_alone(
        &mut self,
        layout: Outgoing,
        checksum_offset: usize,
        socket: &Socket,
    ) -> Option<Result<usize>> {
        if unlikely(self.has_unsent() || self.new_mac.is_some() || layout.segment_size.is_some()) {
            return None;
        }
        let message = first_message(&mut self.buffer).get_mut(..virtio::HEADER + layout.len)?;
        let (header, frame) = message.split_at_mut_checked(virtio::HEADER)?;
        header.copy_from_slice(&virtio::header(frame, layout, checksum_offset));
        Some(send_to(socket, message, self.address.as_deref()))
    }

    /// Has the kernel fetch a long payload from its parts, unless the frame must wait.
    pub fn commit_gathered(
        &mut self,
        layout: Outgoing,
        payload: &[&[u8]],
        socket: &Socket,
        counters: &mut Counters,
    ) {
        let (start, index) = (self.used, self.committed);
        self.commit(layout, frame::TCP_CHECKSUM_OFFSET);
        if layout.len >= WORTH_GATHERING && payload.len() < MOST_PARTS {
            let mut parts = [self.parts[index]; MOST_PARTS];
            parts[0].iov_len = virtio::HEADER + layout.header_len;
            for (part, bytes) in parts[1..].iter_mut().zip(payload) {
                (part.iov_base, part.iov_len) = (bytes.as_ptr().cast_mut().cast(), bytes.len());
            }
            let usual = self.messages[index];
            let message = &mut self.messages[index].msg_hdr;
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 1 + payload.len());
            self.send_all::<true>(socket, counters);
            self.messages[index] = usual;
        }
        if self.has_unsent() {
            // SAFETY: as in `reserve`.
            let frame = unsafe { self.buffer.bytes_mut(start + virtio::HEADER, layout.len) };
            layout.fill(frame, payload);
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.committed != 0
    }

    #[inline]
    pub fn flush(&mut self, socket: &Socket, counters: &mut Counters) {
        if self.has_unsent() {
            self.send_all::<false>(socket, counters);
        }
    }

    /// Takes the batch, if that is one ordinary frame.
    #[inline]
    pub fn detach(&mut self, socket: &Arc<Socket>) -> Option<Parcel> {
        let len = (self.committed == 1).then_some(self.parts[0].iov_len)?;
        // SAFETY: as in `reserve`. A batch starts at the start of the buffer.
        let message = unsafe { self.buffer.bytes(0, len) };
        let parcel = Parcel::new(socket, self.address.as_deref().copied(), message)?;
        (self.used, self.committed) = (0, 0);
        Some(parcel)
    }

    /// Offers a frame that is shorter than an Ethernet header. The kernel refuses it only after it
    /// has allocated and filled a buffer.
    pub fn rehearse(&self, socket: &Socket) {
        let _ = rustix::net::send(
            socket.descriptor(),
            &[0; virtio::HEADER + 8],
            SendFlags::DONTWAIT,
        );
    }

    /// Out of line, so that an idle flush saves no registers.
    #[inline(never)]
    fn send_all<const GATHERS: bool>(&mut self, socket: &Socket, counters: &mut Counters) {
        let mut suspect_stale_error = true;
        while self.sent < self.committed {
            counters.doorbells += 1;
            match self.send::<GATHERS>(socket) {
                Ok(frames) => self.sent += frames,
                // Megabytes of ours wait in the interface's queue. Holding on to the rest spares
                // the caller a retransmission.
                Err(Errno::AGAIN) => return,
                // A link that was down is reported once, even if it is up again.
                Err(Errno::NETDOWN) if mem::take(&mut suspect_stale_error) => {}
                Err(_) => {
                    counters.send_drops += 1;
                    self.sent += 1;
                }
            }
        }
        (self.used, self.committed, self.sent) = (0, 0, 0);
    }

    /// Sends at least one frame, and returns how many.
    #[inline]
    fn send<const GATHERS: bool>(&mut self, socket: &Socket) -> Result<usize> {
        let messages = &mut self.messages[self.sent..self.committed];
        if messages.len() == 1 && !GATHERS {
            let libc::iovec { iov_base, iov_len } = self.parts[self.sent];
            // SAFETY: the part lies in `buffer`.
            let message = unsafe { std::slice::from_raw_parts(iov_base.cast(), iov_len) };
            return send_to(socket, message, self.address.as_deref()).map(|_| 1);
        }
        let socket = syscall::number(socket.descriptor());
        let arguments = [
            socket,
            messages.as_mut_ptr() as usize,
            messages.len(),
            FLAGS,
        ];
        // SAFETY: each message's parts lie in `buffer`, or `commit_gathered` has borrowed them.
        unsafe { syscall::call(Sysno::sendmmsg, arguments) }
    }
}

/// The room for a batch's first message.
#[inline(always)]
fn first_message(buffer: &mut Mapping) -> &mut [u8; ROOM] {
    // SAFETY: a transmitter's buffer is longer, and the kernel reads it only during a send.
    unsafe { &mut *buffer.at(0, 0).cast() }
}

/// Saves the kernel from fetching a header and a vector.
#[inline(always)]
pub fn send_to(socket: &Socket, message: &[u8], to: Option<&libc::sockaddr_ll>) -> Result<usize> {
    let (to, to_len) = to.map_or((0, 0), |to| {
        (std::ptr::from_ref(to) as usize, size_of_val(to))
    });
    let socket = socket.descriptor().as_raw_fd() as usize;
    let arguments = [
        socket,
        message.as_ptr() as usize,
        message.len(),
        FLAGS,
        to,
        to_len,
    ];
    // SAFETY: the kernel only reads the message and the address, whose lengths it is given.
    unsafe { syscall::call(Sysno::sendto, arguments) }
}
