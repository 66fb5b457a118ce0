//! The packet socket and its options.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use syscalls::Sysno;

use crate::descriptor::Descriptor;
use crate::error::{Context, Obstacle};
use crate::syscall;

pub struct Socket {
    fd: Descriptor,
    lost_parcels: AtomicU64,
}

impl Socket {
    pub fn new(given: Option<OwnedFd>) -> std::result::Result<Self, Obstacle> {
        // With no protocol, the socket receives nothing until it is bound.
        let create = || {
            socket_with(
                AddressFamily::PACKET,
                SocketType::RAW,
                SocketFlags::CLOEXEC,
                None,
            )
        };
        let fd = given
            .map_or_else(create, Ok)
            .context("cannot open a packet socket")
            .map_err(|obstacle| {
                obstacle.cure_for(Errno::AFNOSUPPORT, "use a kernel with CONFIG_PACKET")
            })?;
        let socket = Self::of(Descriptor::keep(fd).context("cannot keep a packet socket")?);
        socket
            .set(libc::PACKET_VNET_HDR, &1)
            .context("cannot enable PACKET_VNET_HDR")?;
        Ok(socket)
    }

    pub fn of(fd: Descriptor) -> Self {
        let lost_parcels = AtomicU64::new(0);
        let socket = Self { fd, lost_parcels };
        // Only saves a clone for each frame that others send: the filter refuses them anyway.
        let _ = socket.set(libc::PACKET_IGNORE_OUTGOING, &1);
        socket
    }

    #[inline]
    pub fn descriptor(&self) -> &Descriptor {
        &self.fd
    }

    pub fn set<T>(&self, option: i32, value: &T) -> Result<()> {
        syscall::set_option(&self.fd, libc::SOL_PACKET, option, value)
    }

    /// Raises both buffers to `bytes`, or as far as allowed, and returns the receive buffer's size.
    /// A socket that was enlarged by someone with more privilege is left as it is.
    pub fn grow_buffers(&self, bytes: usize) -> usize {
        let fd = &self.fd;
        // The kernel doubles what it is told.
        let half = bytes / 2;
        let receive_buffer = || sockopt::socket_recv_buffer_size(fd).unwrap_or(0);
        if receive_buffer() < bytes {
            let _ = sockopt::set_socket_recv_buffer_size_force(fd, half)
                .or_else(|_| sockopt::set_socket_recv_buffer_size(fd, half));
        }
        if sockopt::socket_send_buffer_size(fd).unwrap_or(0) < bytes {
            let _ = sockopt::set_socket_send_buffer_size_force(fd, half)
                .or_else(|_| sockopt::set_socket_send_buffer_size(fd, half));
        }
        receive_buffer()
    }

    /// Binds to every protocol: such sockets get a frame before the kernel's IP path does.
    pub fn bind(&self, interface: u32) -> Result<()> {
        self.bind_to_type(interface, libc::ETH_P_ALL as u16)
    }

    pub fn bind_to_type(&self, interface: u32, ether_type: u16) -> Result<()> {
        if interface == 0 {
            // To the kernel this would mean every interface.
            return Err(Errno::NODEV);
        }
        let address = libc::sockaddr_ll {
            sll_protocol: ether_type.to_be(),
            ..link_address(interface)
        };
        let arguments = [
            syscall::number(&self.fd),
            &raw const address as usize,
            size_of_val(&address),
        ];
        // SAFETY: the address is as long as stated.
        unsafe { syscall::call(Sysno::bind, arguments) }.map(drop)
    }

    /// The binding outlasts a link that goes down, but not one that leaves the namespace.
    pub fn is_bound_to(&self, interface: u32) -> bool {
        let mut address = link_address(interface);
        let mut len = size_of_val(&address) as libc::socklen_t;
        let arguments = [
            syscall::number(&self.fd),
            &raw mut address as usize,
            &raw mut len as usize,
        ];
        // SAFETY: the kernel writes no more than `len` bytes.
        let _ = unsafe { syscall::call(Sysno::getsockname, arguments) };
        address.sll_ifindex == interface as i32
    }

    /// Forgets the `ENETDOWN` that a link leaves when it goes down.
    pub fn clear_error(&self) {
        let _ = sockopt::socket_error(&self.fd);
    }

    /// A slot holds one stamp. It is then the card's, for each frame that has one.
    pub fn use_hardware_stamps(&self) {
        let _ = self.set(libc::PACKET_TIMESTAMP, &libc::SOF_TIMESTAMPING_RAW_HARDWARE);
    }

    pub fn note_lost_parcel(&self) {
        self.lost_parcels.fetch_add(1, Relaxed);
    }

    pub fn take_lost_parcels(&self) -> u64 {
        self.lost_parcels.swap(0, Relaxed)
    }

    /// Frames that found the ring full since the last call.
    pub fn take_drops(&self) -> u64 {
        syscall::option_words::<u32, 2>(&self.fd, libc::SOL_PACKET, libc::PACKET_STATISTICS)
            .map_or(0, |[_packets, drops]| drops.into())
    }
}

pub fn link_address(interface: u32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: interface as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}
