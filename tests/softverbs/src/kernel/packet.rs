//! The packet socket through which a queue pair reaches its interface.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::{SOL_PACKET, SOL_SOCKET, tpacket2_hdr};
use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::{Descriptor, syscall};

/// Holds a frame of the usual MTU. A longer one waits in the socket's queue, at a system call each.
const SLOT_LEN: usize = 2048;
/// A multiple of every page size.
const BLOCK_LEN: usize = 64 * 1024;
/// More than the largest send window of a kernel peer.
const SOCKET_BUFFER: i32 = 16 << 20;
/// `GSO_MAX_SIZE`, with room for headers.
const LONGEST_FRAME: usize = 520 * 1024;

/// What is left to do to a frame: `struct virtio_net_hdr`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Offload {
    pub flags: u8,
    pub gso_type: u8,
    pub header_len: u16,
    pub segment_size: u16,
    pub checksum_start: u16,
    pub checksum_offset: u16,
}

impl Offload {
    pub const LEN: usize = size_of::<Offload>();
    pub const NEEDS_CHECKSUM: u8 = 1;
    pub const GSO_TCPV4: u8 = 1;
    pub const GSO_TCPV6: u8 = 4;
    pub const GSO_ECN: u8 = 0x80;

    pub fn to_bytes(self) -> [u8; Offload::LEN] {
        // SAFETY: it has no padding.
        unsafe { std::mem::transmute(self) }
    }

    pub fn from_bytes(bytes: [u8; Offload::LEN]) -> Offload {
        // SAFETY: any bytes are valid.
        unsafe { std::mem::transmute(bytes) }
    }
}

pub struct PacketSocket(Descriptor);

impl PacketSocket {
    pub fn set_filter(&self, program: &[libc::sock_filter]) -> Result<()> {
        let program = libc::sock_fprog {
            len: program.len() as u16,
            filter: program.as_ptr().cast_mut(),
        };
        syscall::set_option(self.as_fd(), SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    /// Taking the link down leaves an error on the socket, which would keep it ready.
    pub fn clear_error(&self) {
        let _ = rustix::net::sockopt::socket_error(self);
    }

    /// Sends messages, each an [`Offload`] and a frame, that lie end to end in `bytes`. Returns how
    /// many the kernel refused. A refusal splits the system call; so does a run of over 1024.
    pub fn send(&self, bytes: &[u8], lengths: &[usize], scratch: &mut SendScratch) -> u64 {
        let mut rest = bytes;
        scratch.parts.clear();
        scratch.parts.extend(lengths.iter().map(|&len| {
            let message;
            (message, rest) = rest.split_at(len);
            libc::iovec {
                iov_base: message.as_ptr().cast_mut().cast(),
                iov_len: len,
            }
        }));
        scratch.messages.clear();
        scratch
            .messages
            .extend(scratch.parts.iter_mut().map(|part| {
                // SAFETY: it holds only integers and raw pointers.
                let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
                message.msg_hdr.msg_iov = part;
                message.msg_hdr.msg_iovlen = 1;
                message
            }));
        let (mut next, mut refused, mut retried) = (0, 0, false);
        while next < lengths.len() {
            match syscall::send_many(self.as_fd(), &mut scratch.messages[next..]) {
                Ok(sent) => next += sent,
                // It may be the stale error of a link that is up again.
                Err(Errno::NETDOWN) if !retried => retried = true,
                Err(_) => (next, refused) = (next + 1, refused + 1),
            }
        }
        refused
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Saves [`PacketSocket::send`] from allocating.
#[derive(Default)]
pub struct SendScratch {
    parts: Vec<libc::iovec>,
    messages: Vec<libc::mmsghdr>,
}

pub struct Arrival<'a> {
    /// Without its VLAN tag. Only the start of it, if `truncated`.
    pub frame: &'a mut [u8],
    pub tag: Option<[u8; 4]>,
    pub offload: Offload,
    /// The socket had no room for the rest.
    pub truncated: bool,
}

/// A `TPACKET_V2` receive ring.
pub struct PacketRing {
    pub socket: Arc<PacketSocket>,
    memory: NonNull<u8>,
    slots: usize,
    next: usize,
    long_frame: Vec<u8>,
}

impl PacketRing {
    pub fn open(interface: u32, slots: usize, filter: &[libc::sock_filter]) -> Result<PacketRing> {
        let socket = rustix::net::socket_with(
            AddressFamily::PACKET,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let socket = Arc::new(PacketSocket(Descriptor::hidden(socket)?));
        let fd = socket.as_fd();
        socket.set_filter(filter)?;
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        syscall::set_option(fd, SOL_PACKET, libc::PACKET_VERSION, &version)?;
        for option in [
            libc::PACKET_VNET_HDR,
            libc::PACKET_COPY_THRESH,
            libc::PACKET_IGNORE_OUTGOING,
        ] {
            syscall::set_option(fd, SOL_PACKET, option, &1i32)?;
        }
        for (forced, capped) in [
            (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
            (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
        ] {
            syscall::set_option(fd, SOL_SOCKET, forced, &SOCKET_BUFFER)
                .or_else(|_| syscall::set_option(fd, SOL_SOCKET, capped, &SOCKET_BUFFER))?;
        }

        let len = (slots * SLOT_LEN).next_multiple_of(BLOCK_LEN);
        let layout = libc::tpacket_req {
            tp_block_size: BLOCK_LEN as u32,
            tp_block_nr: (len / BLOCK_LEN) as u32,
            tp_frame_size: SLOT_LEN as u32,
            tp_frame_nr: (len / SLOT_LEN) as u32,
        };
        syscall::set_option(fd, SOL_PACKET, libc::PACKET_RX_RING, &layout)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let memory =
            unsafe { rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, 0)? };
        let ring = PacketRing {
            socket,
            memory: NonNull::new(memory.cast()).ok_or(Errno::NOMEM)?,
            slots: len / SLOT_LEN,
            next: 0,
            long_frame: vec![0; LONGEST_FRAME],
        };
        // SAFETY: this is the mapping made above.
        unsafe { rustix::mm::madvise(memory, len, Advice::LinuxDontFork)? };

        // Only a socket for all protocols is served before the ingress hook drops the frame.
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: interface as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        syscall::bind(ring.socket.as_fd(), &address)?;
        Ok(ring)
    }

    /// Hands over what has arrived, but at most one lap, so that a flood cannot hold the caller.
    pub fn drain(&mut self, mut receive: impl FnMut(Arrival<'_>)) {
        for _ in 0..self.slots {
            // SAFETY: `next` is below `slots`.
            let slot = unsafe { self.memory.add(self.next * SLOT_LEN) }.as_ptr();
            // SAFETY: a slot starts with its aligned status word.
            let status = unsafe { AtomicU32::from_ptr(slot.cast()) };
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                return;
            }
            // SAFETY: the kernel leaves the slot alone until its status is reset.
            let header = unsafe { slot.cast::<tpacket2_hdr>().read() };
            // SAFETY: likewise, and the kernel put the offload header and the frame there.
            let mut message = unsafe {
                let start = slot.add(usize::from(header.tp_mac) - Offload::LEN);
                std::slice::from_raw_parts_mut(start, Offload::LEN + header.tp_snaplen as usize)
            };
            if header.tp_status & libc::TP_STATUS_COPY != 0 {
                let mut fetch = || {
                    rustix::net::recv(&self.socket, &mut self.long_frame[..], RecvFlags::DONTWAIT)
                };
                // The first try fails if taking the link down left an error on the socket.
                if let Ok((len, _)) = fetch().or_else(|_| fetch()) {
                    message = &mut self.long_frame[..len];
                }
            }
            if let Some((offload, frame)) = message.split_first_chunk_mut() {
                let tag = u32::from(header.tp_vlan_tpid) << 16 | u32::from(header.tp_vlan_tci);
                receive(Arrival {
                    truncated: frame.len() < header.tp_len as usize,
                    frame,
                    tag: (header.tp_status & libc::TP_STATUS_VLAN_VALID != 0)
                        .then(|| tag.to_be_bytes()),
                    offload: Offload::from_bytes(*offload),
                });
            }
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
            self.next = (self.next + 1) % self.slots;
        }
    }
}

impl Drop for PacketRing {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and no borrow of it outlives `drain`.
        let _ = unsafe { rustix::mm::munmap(self.memory.as_ptr().cast(), self.slots * SLOT_LEN) };
    }
}
