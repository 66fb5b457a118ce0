//! Control messages: reading a sender's, and writing a receiver's.

use std::ffi::c_int;
use std::io::{IoSliceMut, Read};
use std::time::Duration;

use libc::{SOL_SOCKET, cmsghdr};
use warmwire_ring::Stamps;

use super::timestamps::StampMessage;
use super::{SendPoints, StampReport, Timestamps};

const HEADER: usize = size_of::<cmsghdr>();

/// The level, type and data of each message. A length that the kernel would reject ends them with `None`.
pub fn messages(mut rest: &[u8]) -> impl Iterator<Item = Option<(c_int, c_int, &[u8])>> {
    std::iter::from_fn(move || {
        let header = rest.first_chunk::<HEADER>()?;
        let len = usize::from_ne_bytes(header.as_chunks().0[0]);
        let [level, kind] = [2, 3].map(|at| c_int::from_ne_bytes(header.as_chunks().0[at]));
        let data = rest.get(HEADER..len);
        rest = (data.and_then(|_| rest.get(len.next_multiple_of(8)..))).unwrap_or_default();
        Some(data.map(|data| (level, kind, data)))
    })
}

/// What one message asks for, if it is an `SO_TIMESTAMPING` that we can serve.
pub fn send_points(level: c_int, kind: c_int, data: &[u8]) -> Option<SendPoints> {
    let flags = u32::from_ne_bytes(data.try_into().ok()?);
    SendPoints::new(flags).filter(|_| Timestamps::is_timestamping(level, kind))
}

/// The software stamp among the messages that came with a datagram.
pub fn software_stamp(control: &[u8]) -> Option<Duration> {
    messages(control).flatten().find_map(|(level, kind, data)| {
        let &[seconds, fraction] = data.as_chunks().0.first_chunk()?;
        let is_micros = matches!(kind, libc::SO_TIMESTAMP | libc::SO_TIMESTAMP_NEW);
        let nanos = u64::from_ne_bytes(fraction).wrapping_mul(if is_micros { 1000 } else { 1 });
        let time = || Duration::new(u64::from_ne_bytes(seconds), nanos as u32);
        Timestamps::is_option(level, kind)
            .then(time)
            .filter(|time| !time.is_zero())
    })
}

/// The control messages of one receive, and its flags.
pub struct Control<'a> {
    room: &'a mut [u8],
    pub used: usize,
    pub flags: c_int,
}

impl<'a> Control<'a> {
    /// `flags` are those of the call.
    pub fn new(room: &'a mut [u8], flags: c_int) -> Self {
        Self {
            room,
            used: 0,
            flags: flags & libc::MSG_CMSG_CLOEXEC,
        }
    }

    /// Appends as much of a message as fits.
    pub fn put(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let (room, whole) = (&mut self.room[self.used..], HEADER + data.len());
        let len = whole.min(room.len());
        if len < whole {
            self.flags |= libc::MSG_CTRUNC;
        }
        if len >= HEADER {
            room[..8].copy_from_slice(&len.to_ne_bytes());
            room[8..HEADER].copy_from_slice([level, kind].map(c_int::to_ne_bytes).as_flattened());
            room[HEADER..len].copy_from_slice(&data[..len - HEADER]);
            self.used += whole.next_multiple_of(8).min(room.len());
        }
    }

    /// The stamps of received data. Linux puts them before all other messages.
    pub fn put_arrival(&mut self, wanted: Timestamps, stamps: Stamps) {
        (wanted.of_arrival(stamps)).for_each(|message| self.put_stamp(message));
    }

    /// Serves `MSG_ERRQUEUE`, and says how much of the entry's packet is in `buffers`.
    pub fn put_report(&mut self, report: &StampReport, buffers: &mut [IoSliceMut]) -> usize {
        let mut rest = &report.stamp.packet[..];
        let copied = rest.read_vectored(buffers).unwrap_or(0);
        self.flags |= libc::MSG_ERRQUEUE | if rest.is_empty() { 0 } else { libc::MSG_TRUNC };
        (report.wanted.of_departure(report.stamp.stamps)).for_each(|it| self.put_stamp(it));
        self.put_extended_error(report);
        copied
    }

    fn put_stamp(&mut self, (kind, words): StampMessage) {
        let mut bytes = [[0; 8]; 6];
        (bytes.iter_mut().zip(&words)).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        self.put(SOL_SOCKET, kind, bytes[..words.len()].as_flattened());
    }

    /// A `sock_extended_err` and the address behind it.
    fn put_extended_error(&mut self, report: &StampReport) {
        const ERROR: usize = size_of::<libc::sock_extended_err>();
        let mut data = [0; ERROR + size_of::<libc::sockaddr_in6>()];
        data[..4].copy_from_slice(&libc::ENOMSG.to_ne_bytes());
        data[4] = libc::SO_EE_ORIGIN_TIMESTAMPING;
        data[8..12].copy_from_slice(&(report.stamp.point as u32).to_ne_bytes());
        data[12..ERROR].copy_from_slice(&report.stamp.id.to_ne_bytes());
        if !report.is_v6 {
            let data = &data[..ERROR + size_of::<libc::sockaddr_in>()];
            return self.put(libc::SOL_IP, libc::IP_RECVERR, data);
        }
        // Only IPv6 names the source, and only of a packet that has been to a device.
        if let Some(source) = report.source() {
            data[ERROR..][..2].copy_from_slice(&(libc::AF_INET6 as u16).to_ne_bytes());
            data[ERROR + 8..][..16].copy_from_slice(&source.octets());
        }
        self.put(libc::SOL_IPV6, libc::IPV6_RECVERR, &data);
    }
}
