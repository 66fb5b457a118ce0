//! The `packet` backend: an `AF_PACKET` socket with a receive ring and a socket filter.
//!
//! It works on any Ethernet interface. Frames skip the kernel's TCP, but not its drivers and
//! queueing disciplines, and the kernel sees every received frame too. A ring can instead have
//! its frames [diverted](Diversion) to it.

mod covers;
mod datagrams;
mod diversion;
mod filter;
mod inbox;
mod instructions;
mod parcel;
mod receive;
mod sieve;
mod socket;
mod splitter;
mod transmit;
mod virtio;

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use branches::unlikely;
use rustix::io::Errno;

use crate::error::{Context, Obstacle};
use crate::steering::Counted;
use crate::{
    Backend, Capabilities, Counters, HardwareStamps, Head, Interface, Opened, Outgoing, Received,
    Ring, RingDescriptors, RingFailure, RingSize, Stamps, frame,
};
pub use diversion::Diversion;
use diversion::Inlet;
use filter::Filter;
pub use inbox::Inbox;
use inbox::Intake;
pub use parcel::Parcel;
use receive::Receiver;
use sieve::Sieve;
use socket::Socket;
use splitter::Splitter;
use transmit::Transmitter;

const MIB: usize = 1 << 20;
/// The most that a `packet` ring wants for each of its socket's buffers. Whoever makes the socket
/// for a process without `CAP_NET_ADMIN` should force this size on it.
pub const PACKET_BUFFER_BYTES: usize = 32 * MIB;
const LARGE_RING: usize = 8 * MIB;
/// 800 slots.
const FIRST_RING: usize = 5 * MIB / 4;

/// A large ring that `starts_small` gets its size when it [grows](Ring::begin_growth).
pub fn open(
    interface: &Interface,
    (size, starts_small): (RingSize, bool),
    given: Option<OwnedFd>,
    diversion: Option<Diversion>,
) -> Result<Opened, Obstacle> {
    // Only the ring is allocated up front. The socket buffers are limits.
    let (ring_bytes, buffer_bytes) = match size {
        RingSize::Small => (2 * MIB, 16 * MIB),
        RingSize::Large => (LARGE_RING, PACKET_BUFFER_BYTES),
    };
    let socket = Arc::new(Socket::new(given)?);
    let receive_buffer = socket.grow_buffers(buffer_bytes);
    let sieve = Arc::<Sieve>::default();
    let can_grow = starts_small && size == RingSize::Large;
    let (fd, first_bytes) = (
        socket.descriptor().as_fd(),
        if can_grow { FIRST_RING } else { ring_bytes },
    );
    let receiver =
        receive::make_ring(fd, first_bytes).and_then(|()| Receiver::map(fd, first_bytes));
    let receiver = receiver.context("cannot map a receive ring")?;
    let intake = Intake::new(&socket);
    let transmitter = Transmitter::new(diversion.as_ref().map(|_| interface.index))
        .context("cannot allocate a send buffer")?;
    // Binding comes last: a running socket would wait for more grace periods, and take frames unfiltered.
    let (inlet, steering) = match diversion {
        Some(diversion) => {
            let inlet = Inlet::open(&socket, interface.index, diversion.ether_type);
            let inlet = inlet.context("cannot bind a packet socket")?;
            (Some(inlet), diversion.steering)
        }
        None => {
            let filter = Filter::new(Arc::clone(&intake), Arc::clone(&sieve))
                .context("cannot attach a socket filter")?;
            (socket.bind(interface.index)).context("cannot bind a packet socket")?;
            (None, Counted::boxed(filter))
        }
    };
    let ring = PacketRing {
        receive_burst: receive_buffer.min(receive::slots_in(ring_bytes) * interface.mtu as usize),
        receiver,
        splitter: Splitter::new(),
        loses_merged_datagrams: splitter::are_dropped_by_kernel(&socket, interface.index),
        transmitter,
        socket,
        intake,
        can_grow,
        successor: None,
        wants_hardware_stamps: false,
        sieve,
        inlet,
        interface: interface.index,
        counters: Counters::default(),
    };
    Ok(Opened {
        ring: Box::new(ring),
        steering,
        passed_over: Vec::new(),
    })
}

struct PacketRing {
    receiver: Receiver,
    splitter: Splitter,
    loses_merged_datagrams: bool,
    transmitter: Transmitter,
    socket: Arc<Socket>,
    intake: Arc<Intake>,
    can_grow: bool,
    /// Takes the frames while the last ones of a small ring are read.
    successor: Option<Inbox>,
    wants_hardware_stamps: bool,
    sieve: Arc<Sieve>,
    /// Set if the frames are diverted to the ring.
    inlet: Option<Inlet>,
    interface: u32,
    receive_burst: usize,
    counters: Counters,
}

impl PacketRing {
    /// Out of line, so that an empty ring and an ordinary frame save no registers.
    #[inline(never)]
    fn receive_any(&mut self) -> Option<Received<'_>> {
        if self.splitter.has_more() {
            return Some(self.splitter.next(&mut self.counters));
        }
        if self.sieve.is_needed() && !self.receiver.sift(&self.sieve, &self.socket) {
            return None;
        }
        let bytes = self.receiver.next(&self.socket, &mut self.counters)?;
        if self.inlet.is_some() {
            diversion::restore_type(&mut bytes[virtio::HEADER..]);
        }
        if let Some(size) = virtio::datagram_size(bytes)
            && self.splitter.load(&bytes[virtio::HEADER..], size)
        {
            return Some(self.splitter.next(&mut self.counters));
        }
        Some(receive::deliver(bytes, &mut self.counters))
    }

    #[inline(never)]
    fn receive_any_head(&mut self) -> Option<Head<'_>> {
        let is_direct =
            self.inlet.is_none() && !self.splitter.has_more() && !self.sieve.is_needed();
        match is_direct && self.receiver.is_next_long() {
            true => self.receiver.long_head(),
            false => self.receive_any().map(Head::from),
        }
    }

    fn collect_drops(&mut self) {
        self.counters.receive_drops += self.socket.take_drops();
        self.counters.send_drops += self.socket.take_lost_parcels();
    }

    #[cold]
    #[inline(never)]
    fn commit_refused(&mut self, frame: &Outgoing, checksum_offset: usize, refusal: Errno) {
        self.counters.doorbells += 1;
        match refusal {
            Errno::AGAIN | Errno::NETDOWN => self.commit_and_send_all(frame, checksum_offset),
            _ => self.counters.send_drops += 1,
        }
    }

    #[inline(never)]
    fn commit_and_send_all(&mut self, frame: &Outgoing, checksum_offset: usize) {
        self.transmitter.commit(*frame, checksum_offset);
        self.flush();
    }

    #[inline(always)]
    fn send_at_once(&mut self, frame: Outgoing, checksum_offset: usize) {
        self.counters.count_sent(frame.len);
        match self
            .transmitter
            .send_alone(frame, checksum_offset, &self.socket)
        {
            Some(Ok(_)) => self.counters.doorbells += 1,
            Some(Err(refusal)) => self.commit_refused(&frame, checksum_offset, refusal),
            None => self.commit_and_send_all(&frame, checksum_offset),
        }
    }

    #[inline(never)]
    fn reserve_in_batch(&mut self) -> Option<&mut [u8]> {
        if self.transmitter.is_full() {
            self.flush();
        }
        self.transmitter.reserve()
    }

    /// The next frame if it needs no special care, and otherwise what `unusual` gives.
    #[inline(always)]
    fn next<'a, T: From<Received<'a>>>(
        &'a mut self,
        unusual: impl FnOnce(&'a mut Self) -> Option<T>,
    ) -> Option<T> {
        if unlikely(self.splitter.has_more() || self.sieve.is_needed()) {
            return unusual(self);
        }
        if !self.receiver.has_next() {
            return None;
        }
        // SAFETY: there is a next frame.
        if unlikely(self.inlet.is_some() || !unsafe { self.receiver.is_next_plain() }) {
            return unusual(self);
        }
        // SAFETY: both were just checked.
        let bytes = unsafe { self.receiver.take_plain() };
        Some(receive::deliver(bytes, &mut self.counters).into())
    }
}

impl Ring for PacketRing {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            backend: Backend::Packet,
            checksum: true,
            segmentation: Some(frame::LARGEST),
            steals: false,
            mtu: (frame::LARGEST - frame::ETHERNET_HEADER) as u32,
            receive_burst: self.receive_burst,
        }
    }

    fn receive(&mut self) -> Option<Received<'_>> {
        self.next(Self::receive_any)
    }

    fn receive_head(&mut self) -> Option<Head<'_>> {
        self.next(Self::receive_any_head)
    }

    fn scatter(&mut self, skip: usize, parts: &mut [IoSliceMut]) -> bool {
        (self.receiver).scatter(&self.socket, skip, parts, &mut self.counters)
    }

    fn loses_merged_datagrams(&self) -> bool {
        self.loses_merged_datagrams
    }

    fn reserve(&mut self) -> Option<&mut [u8]> {
        match unlikely(self.transmitter.has_unsent()) {
            true => self.reserve_in_batch(),
            false => Some(self.transmitter.reserve_first()),
        }
    }

    fn commit(&mut self, frame: Outgoing) {
        self.counters.count_sent(frame.len);
        self.transmitter.commit(frame, frame::TCP_CHECKSUM_OFFSET);
    }

    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        self.counters.count_sent(len);
        (self.transmitter).commit(
            Outgoing::datagram(len, udp_offset),
            frame::UDP_CHECKSUM_OFFSET,
        );
    }

    fn commit_gathered(&mut self, frame: Outgoing, payload: &[&[u8]]) {
        self.counters.count_sent(frame.len);
        (self.transmitter).commit_gathered(frame, payload, &self.socket, &mut self.counters);
    }

    fn flush(&mut self) {
        self.transmitter.flush(&self.socket, &mut self.counters);
    }

    fn commit_and_flush(&mut self, frame: Outgoing) {
        self.send_at_once(frame, frame::TCP_CHECKSUM_OFFSET);
    }

    fn commit_datagram_and_flush(&mut self, len: usize, udp_offset: usize) {
        self.send_at_once(
            Outgoing::datagram(len, udp_offset),
            frame::UDP_CHECKSUM_OFFSET,
        );
    }

    fn detach(&mut self) -> Option<Parcel> {
        let parcel = self.transmitter.detach(&self.socket);
        self.counters.doorbells += u64::from(parcel.is_some());
        self.flush();
        parcel
    }

    fn rehearse(&mut self) {
        self.transmitter.rehearse(&self.socket);
    }

    fn has_unsent(&self) -> bool {
        self.transmitter.has_unsent()
    }

    fn hardware_stamps(&self) -> HardwareStamps {
        HardwareStamps {
            receive: true,
            transmit: false,
        }
    }

    fn start_hardware_stamps(&mut self) {
        self.wants_hardware_stamps = true;
        self.socket.use_hardware_stamps();
    }

    fn received_stamps(&self) -> Stamps {
        self.receiver.stamps()
    }

    fn descriptors(&self) -> RingDescriptors {
        RingDescriptors {
            frames: vec![self.socket.descriptor().as_raw_fd()],
            faults: None,
        }
    }

    fn each_frames_descriptor(&self, visit: &mut dyn FnMut(RawFd)) {
        visit(self.socket.descriptor().as_raw_fd());
    }

    fn arm(&mut self) {
        // The socket is readable for as long as we hold the newest slot.
        self.receiver.release();
    }

    fn acknowledge(&mut self) {
        self.socket.clear_error();
    }

    fn maintain(&mut self) -> Result<(), RingFailure> {
        self.flush();
        self.collect_drops();
        match &self.inlet {
            Some(inlet) => inlet.check(&self.socket, self.interface),
            None if self.socket.is_bound_to(self.interface) => Ok(()),
            None => Err(RingFailure::InterfaceGone),
        }
    }

    fn can_grow(&self) -> bool {
        self.can_grow
    }

    fn begin_growth(&mut self, mut larger: Inbox) -> Result<(), Inbox> {
        let socket = &larger.socket;
        if self.wants_hardware_stamps {
            socket.use_hardware_stamps();
        }
        let bind = || match &self.inlet {
            Some(inlet) => inlet.bind(socket),
            None => socket.bind(self.interface),
        };
        if !self.can_grow || bind().and_then(|()| self.intake.move_to(socket)).is_err() {
            return Err(larger);
        }
        larger.receiver.void_copies(&self.receiver);
        (self.can_grow, self.successor) = (false, Some(larger));
        Ok(())
    }

    fn finish_growth(&mut self) -> Option<Inbox> {
        let mut other = self.successor.take()?;
        self.collect_drops();
        std::mem::swap(&mut self.socket, &mut other.socket);
        std::mem::swap(&mut self.receiver, &mut other.receiver);
        Some(other)
    }

    fn set_mac(&mut self, mac: [u8; 6]) -> bool {
        // The rules name no MAC address: the kernel says which frames are for the interface.
        self.transmitter.new_mac = Some(mac);
        true
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
