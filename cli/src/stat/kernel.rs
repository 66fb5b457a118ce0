//! The kernel's sockets of a process, from `/proc/PID/net`, which follows its namespace.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use warmwire_host::stats::{Carrier, Socket, UdpSocket};

// Columns of the tables.
const INODE: usize = 9;
const UDP_DROPS: usize = 12;

/// Those of `descriptors` that are TCP sockets.
pub fn sockets<'a>(
    pid: u32,
    descriptors: impl Iterator<Item = &'a (RawFd, String)>,
    reason: &str,
) -> Vec<Socket> {
    find(pid, "tcp", descriptors, |fd, columns| {
        parse(fd, columns, reason)
    })
}

/// Those of `descriptors` that are bound UDP sockets.
pub fn udp_sockets<'a>(
    pid: u32,
    descriptors: impl Iterator<Item = &'a (RawFd, String)>,
    reason: &str,
) -> Vec<UdpSocket> {
    find(pid, "udp", descriptors, |fd, columns| {
        // The two tables begin with the same columns.
        let shared = parse(fd, columns, reason)?;
        let mut socket = UdpSocket::new(fd, shared.carrier);
        (socket.local, socket.remote) = (shared.local, shared.remote);
        socket.receive_queue = shared.receive_queue;
        socket.drops = columns.get(UDP_DROPS)?.parse().ok()?;
        Some(socket)
    })
}

/// Gives `parse` the columns of each descriptor that is in one of the protocol's tables.
fn find<'a, T>(
    pid: u32,
    protocol: &str,
    descriptors: impl Iterator<Item = &'a (RawFd, String)>,
    parse: impl Fn(RawFd, &[&str]) -> Option<T>,
) -> Vec<T> {
    let inode = |target: &'a str| target.strip_prefix("socket:[")?.strip_suffix(']');
    let wanted: Vec<_> = descriptors
        .filter_map(|(fd, target)| Some((*fd, inode(target)?)))
        .collect();
    if wanted.is_empty() {
        return Vec::new();
    }
    let tables = ["", "6"].map(|family| {
        std::fs::read_to_string(format!("/proc/{pid}/net/{protocol}{family}")).unwrap_or_default()
    });
    let rows = tables.iter().flat_map(|table| table.lines());
    let by_inode: HashMap<_, _> = rows
        .filter_map(|row| Some((row.split_ascii_whitespace().nth(INODE)?, row)))
        .collect();
    wanted
        .into_iter()
        .filter_map(|(fd, inode)| {
            let columns: Vec<_> = by_inode.get(inode)?.split_ascii_whitespace().collect();
            parse(fd, &columns)
        })
        .collect()
}

fn parse(fd: RawFd, columns: &[&str], reason: &str) -> Option<Socket> {
    let [_, local, remote, state, queues, ..] = *columns else {
        return None;
    };
    let (send_queue, receive_queue) = queues.split_once(':')?;
    Some(Socket {
        fd,
        carrier: Carrier::Kernel(reason.to_owned().into()),
        state: u8::from_str_radix(state, 16).ok()?,
        local: address(local),
        remote: address(remote).filter(|remote| remote.port() != 0),
        receive_queue: u64::from_str_radix(receive_queue, 16).ok()?,
        send_queue: u64::from_str_radix(send_queue, 16).ok()?,
        rtt_us: None,
        retransmits: None,
    })
}

/// The kernel prints each 32-bit word of the address as a number in its own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (digits, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..digits.len()).step_by(8) {
        bytes.extend(
            u32::from_str_radix(digits.get(start..start + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    let ip = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(
        ip.ok()?,
        u16::from_str_radix(port, 16).ok()?,
    ))
}
