//! The bound socket that keeps one port from the kernel.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::sockopt::{self, DROP};

/// The values of `TCP_REPAIR` that switch it on, and off without sending anything.
const REPAIR_ON: i32 = 1;
const REPAIR_OFF: i32 = -1;

pub fn tcp_socket(family: AddressFamily) -> Result<OwnedFd> {
    net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

/// How to bind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bind {
    IfFree,
    /// In repair mode, which ignores the port's other sockets. Needs `CAP_NET_ADMIN`.
    Forced,
}

/// Makes the holders of one interface's ports.
pub struct Holders {
    wildcard: Wildcard,
    interface: u32,
    /// Each socket listens and drops all, which keeps the kernel from answering with a reset.
    silent: bool,
}

impl Holders {
    pub fn new(interface: u32, silent: bool) -> Holders {
        Holders {
            wildcard: Wildcard::find(),
            interface,
            silent,
        }
    }

    pub fn take(&self, port: u16, bind: Bind) -> Result<OwnedFd> {
        let (family, address): (_, SocketAddr) = match self.wildcard {
            Wildcard::Ipv4 => (AddressFamily::INET, (Ipv4Addr::UNSPECIFIED, port).into()),
            _ => (AddressFamily::INET6, (Ipv6Addr::UNSPECIFIED, port).into()),
        };
        let socket = tcp_socket(family)?;
        if self.wildcard == Wildcard::Ipv6Only {
            net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // The same port can then serve another interface. The kernel's `connect` avoids it on all.
        sockopt::set(
            &socket,
            libc::SOL_SOCKET,
            libc::SO_BINDTOIFINDEX,
            &self.interface,
        )?;
        match net::bind(&socket, &address) {
            // Only now: a port that was empty would be marked as open to all with `SO_REUSEADDR`.
            Err(Errno::ADDRINUSE) if bind == Bind::Forced => {
                sockopt::set(&socket, libc::SOL_TCP, libc::TCP_REPAIR, &REPAIR_ON)?;
                net::bind(&socket, &address)?;
                sockopt::set(&socket, libc::SOL_TCP, libc::TCP_REPAIR, &REPAIR_OFF)?;
            }
            outcome => outcome?,
        }
        if self.silent {
            match sockopt::attach_filter(&socket, &[DROP]) {
                // Newer kernels keep filters on TCP sockets for CAP_NET_ADMIN.
                Err(Errno::PERM) => demand_signatures(&socket, self.wildcard)?,
                other => other?,
            }
            net::listen(&socket, 0)?;
        }
        Ok(socket)
    }
}

/// Makes a listener drop every segment that is not signed (RFC 2385) with a key that nobody has.
fn demand_signatures(socket: &OwnedFd, wildcard: Wildcard) -> Result<()> {
    // Offsets in `struct tcp_md5sig`, which starts with the peers' address.
    const FLAGS: usize = 128;
    const KEY_LEN: usize = 130;
    const KEY: usize = 136;
    const HAS_PREFIX: u8 = 1;
    let mut option = [0; KEY + libc::TCP_MD5SIG_MAXKEYLEN];
    // The prefix length stays zero, which means every peer.
    option[FLAGS] = HAS_PREFIX;
    option[KEY_LEN..][..2].copy_from_slice(&16_u16.to_ne_bytes());
    getrandom(&mut option[KEY..][..16], GetRandomFlags::empty())?;
    let (family, peers) = match wildcard {
        Wildcard::Ipv4 => (libc::AF_INET, &[Ipv6Addr::UNSPECIFIED][..]),
        _ => (
            libc::AF_INET6,
            &[
                Ipv6Addr::UNSPECIFIED,
                Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(),
            ][..],
        ),
    };
    option[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    peers.iter().try_for_each(|peers| {
        option[8..24].copy_from_slice(&peers.octets());
        sockopt::set(socket, libc::SOL_TCP, libc::TCP_MD5SIG_EXT, &option)
    })
}

/// What the widest kind of socket covers, as the kernel makes it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wildcard {
    Both,
    Ipv6Only,
    Ipv4,
}

impl Wildcard {
    fn find() -> Wildcard {
        match tcp_socket(AddressFamily::INET6).and_then(net::sockopt::ipv6_v6only) {
            Ok(false) => Wildcard::Both,
            Err(Errno::AFNOSUPPORT) => Wildcard::Ipv4,
            Ok(true) | Err(_) => Wildcard::Ipv6Only,
        }
    }
}
