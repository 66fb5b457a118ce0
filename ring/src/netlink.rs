//! Netlink: requests to the kernel, and its notifications. Nothing here waits.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NlasIterator,
};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::descriptor::Descriptor;

const HEADER_LEN: usize = 16;
/// The largest datagram that the kernel builds for a dump.
const DATAGRAM_LEN: usize = 32 * 1024;
/// Room for a burst of about 2,000 notifications, if `rmem_max` allows it.
const NOTIFICATION_BUFFER: usize = 1 << 20;
/// Keeps one call short while notifications pour in. The socket stays readable for the rest.
const DATAGRAMS_PER_DRAIN: usize = 4096;
const DUMP_ATTEMPTS: usize = 8;

/// One message from the kernel.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    /// In a notification, the socket whose request caused it, or zero for the kernel itself.
    pub cause: u32,
    sequence: u32,
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// The messages in a datagram.
    pub fn all_in(mut datagram: &'a [u8]) -> impl Iterator<Item = Message<'a>> {
        std::iter::from_fn(move || {
            let header = NetlinkBuffer::new(datagram).ok()?;
            let len = header.length() as usize;
            let message = Message {
                kind: header.message_type(),
                flags: header.flags(),
                cause: header.port_number(),
                sequence: header.sequence_number(),
                payload: datagram.get(HEADER_LEN..len)?,
            };
            datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some(message)
        })
    }

    /// Separates the family's own header, of `LEN` bytes, from the attributes.
    pub fn split<const LEN: usize>(&self) -> Option<(&'a [u8; LEN], Value<'a>)> {
        let (header, attributes) = self.payload.split_first_chunk()?;
        Some((header, Value(attributes)))
    }
}

/// An attribute's value, or a run of attributes.
#[derive(Clone, Copy, Default)]
pub struct Value<'a>(pub &'a [u8]);

impl<'a> Value<'a> {
    pub fn attributes(self) -> impl Iterator<Item = (u16, Value<'a>)> {
        let attributes = NlasIterator::new(self.0).into_iter().flatten();
        attributes.map(|attribute| (attribute.kind_bare(), Value(attribute.value())))
    }

    pub fn get(self, kind: u16) -> Option<Value<'a>> {
        self.attributes()
            .find(|(other, _)| *other == kind)
            .map(|(_, value)| value)
    }

    pub fn bytes_at<const LEN: usize>(self, offset: usize) -> Option<[u8; LEN]> {
        self.0.get(offset..)?.first_chunk().copied()
    }

    pub fn u16_at(self, offset: usize) -> Option<u16> {
        self.bytes_at(offset).map(u16::from_ne_bytes)
    }

    pub fn u32_at(self, offset: usize) -> Option<u32> {
        self.bytes_at(offset).map(u32::from_ne_bytes)
    }

    pub fn u32(self) -> Option<u32> {
        self.u32_at(0)
    }

    pub fn big_endian(self) -> Option<u32> {
        self.bytes_at(0).map(u32::from_be_bytes)
    }

    pub fn address(self) -> Option<IpAddr> {
        match self.0.len() {
            4 => self.bytes_at::<4>(0).map(IpAddr::from),
            16 => self.bytes_at::<16>(0).map(IpAddr::from),
            _ => None,
        }
    }

    /// The bytes of a C string.
    pub fn name(self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn text(self) -> String {
        String::from_utf8_lossy(self.name()).into_owned()
    }
}

/// A message to the kernel.
pub struct Request(Vec<u8>);

impl Request {
    /// `header` is the family's own.
    pub fn new(kind: u16, flags: u16, header: &[u8]) -> Request {
        let mut bytes = vec![0; HEADER_LEN];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags | NLM_F_REQUEST).to_ne_bytes());
        Request(bytes).padded(header)
    }

    pub fn dump(kind: u16, header: &[u8]) -> Request {
        Request::new(kind, NLM_F_DUMP, header)
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Request {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.padded(value)
    }

    pub fn with_address(self, kind: u16, address: IpAddr) -> Request {
        match address {
            IpAddr::V4(address) => self.with(kind, &address.octets()),
            IpAddr::V6(address) => self.with(kind, &address.octets()),
        }
    }

    fn padded(mut self, bytes: &[u8]) -> Request {
        self.0.extend(bytes);
        let len = self.0.len().next_multiple_of(4);
        self.0.resize(len, 0);
        self.0[..4].copy_from_slice(&(len as u32).to_ne_bytes());
        self
    }
}

/// A socket for requests. The kernel has answered by the time that `send` returns.
pub struct Channel {
    socket: Descriptor,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Channel {
    pub fn open(protocol: Option<Protocol>) -> Result<Channel> {
        let socket = open(protocol)?;
        Ok(Channel {
            socket,
            buffer: Vec::with_capacity(DATAGRAM_LEN),
            sequence: 0,
        })
    }

    /// Sends `request` and collects what `parse` makes of the answers. A dump that a change
    /// interrupted may have gaps, so it is repeated; `INTR` means that this went on happening.
    pub fn ask<T>(
        &mut self,
        mut request: Request,
        mut parse: impl FnMut(Message<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut answers = Vec::new();
            match self.exchange(&mut request, &mut |message| answers.extend(parse(message))) {
                Err(Errno::INTR) => continue,
                outcome => return outcome.map(|()| answers),
            }
        }
        Err(Errno::INTR)
    }

    fn exchange(&mut self, request: &mut Request, each: &mut dyn FnMut(Message<'_>)) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        request.0[8..12].copy_from_slice(&self.sequence.to_ne_bytes());
        net::send(&self.socket, &request.0, SendFlags::NOSIGNAL)?;
        let mut outcome = Ok(());
        loop {
            match receive(&self.socket, &mut self.buffer) {
                // Read on, since an unfinished dump would block the next one.
                Err(Errno::MSGSIZE) => outcome = Err(Errno::MSGSIZE),
                other => other?,
            }
            for message in Message::all_in(&self.buffer).filter(|m| m.sequence == self.sequence) {
                if message.flags & NLM_F_DUMP_INTR != 0 {
                    outcome = Err(Errno::INTR);
                }
                if let libc::NLMSG_DONE | libc::NLMSG_ERROR = message.kind.into() {
                    return match Value(message.payload).bytes_at(0).map(i32::from_ne_bytes) {
                        Some(code @ -4095..0) => Err(Errno::from_raw_os_error(-code)),
                        _ => outcome,
                    };
                }
                each(message);
                if i32::from(message.flags) & libc::NLM_F_MULTI == 0 {
                    return outcome;
                }
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Notifications were lost, so whatever was learnt from them must be read again.
pub struct Overrun;

/// A socket for notifications.
pub struct Subscription {
    socket: Descriptor,
    buffer: Vec<u8>,
}

impl Subscription {
    /// `groups` are numbered from 1 to 32.
    pub fn open(protocol: Option<Protocol>, groups: &[u32]) -> Result<Subscription> {
        let socket = open(protocol)?;
        net::sockopt::set_socket_recv_buffer_size(&socket, NOTIFICATION_BUFFER)?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        Ok(Subscription {
            socket,
            buffer: Vec::with_capacity(DATAGRAM_LEN),
        })
    }

    pub fn drain(&mut self, mut each: impl FnMut(Message<'_>)) -> std::result::Result<(), Overrun> {
        for _ in 0..DATAGRAMS_PER_DRAIN {
            match receive(&self.socket, &mut self.buffer) {
                Ok(()) => Message::all_in(&self.buffer).for_each(&mut each),
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    // What is queued is older than what was lost, and must not be applied later.
                    // The kernel adds nothing to an overrun socket until it is empty.
                    while receive(&self.socket, &mut self.buffer).is_ok() {}
                    return Err(Overrun);
                }
            }
        }
        Ok(())
    }
}

/// For a socket that another process has subscribed.
impl From<Descriptor> for Subscription {
    fn from(socket: Descriptor) -> Subscription {
        let buffer = Vec::with_capacity(DATAGRAM_LEN);
        Subscription { socket, buffer }
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn open(protocol: Option<Protocol>) -> Result<Descriptor> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
    Descriptor::keep(socket).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::MFILE))
}

fn receive(socket: &Descriptor, buffer: &mut Vec<u8>) -> Result<()> {
    buffer.clear();
    let (kept, sent) = net::recv(socket, spare_capacity(buffer), RecvFlags::TRUNC)?;
    if sent > kept {
        Err(Errno::MSGSIZE)
    } else {
        Ok(())
    }
}
