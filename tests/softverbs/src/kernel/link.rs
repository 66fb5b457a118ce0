//! The Ethernet interfaces of the network namespace.

use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};

use super::{Descriptor, netlink};

const IFINFOMSG_LEN: usize = 16;
/// The kernel makes no dump datagram longer.
const DATAGRAM_LEN: usize = 32 * 1024;

#[derive(Clone)]
pub struct Link {
    pub index: u32,
    pub name: Vec<u8>,
    pub mac: [u8; 6],
    pub mtu: usize,
    pub up: bool,
    pub is_bond: bool,
}

impl Link {
    fn parse(body: &[u8]) -> Option<Link> {
        let (info, attributes) = body.split_first_chunk::<IFINFOMSG_LEN>()?;
        let word = |bytes: &[u8]| Some(u32::from_ne_bytes(*bytes.first_chunk()?));
        let attribute = |kind| netlink::attribute(attributes, kind);
        // A bridge reports its ports under a family of its own, also with RTM_DELLINK.
        if info[0] != 0 || u16::from_ne_bytes([info[2], info[3]]) != libc::ARPHRD_ETHER {
            return None;
        }
        Some(Link {
            index: word(&info[4..])?,
            name: attribute(libc::IFLA_IFNAME)?.strip_suffix(&[0])?.to_vec(),
            mac: attribute(libc::IFLA_ADDRESS)?.try_into().ok()?,
            mtu: word(attribute(libc::IFLA_MTU)?)? as usize,
            up: word(&info[8..])? & libc::IFF_LOWER_UP as u32 != 0,
            is_bond: attribute(libc::IFLA_LINKINFO)
                .and_then(|info| netlink::attribute(info, libc::IFLA_INFO_KIND))
                == Some(b"bond\0"),
        })
    }

    /// The interface identifier of RFC 4291, appendix A, from which mlx5 makes GUID and GID 0.
    pub fn eui64(&self) -> [u8; 8] {
        let mac = self.mac;
        [
            mac[0] ^ 2,
            mac[1],
            mac[2],
            0xff,
            0xfe,
            mac[3],
            mac[4],
            mac[5],
        ]
    }
}

pub fn all() -> Result<Vec<Link>> {
    let socket = Descriptor::from(netlink::open(None)?);
    let mut request = netlink::Writer::default();
    request.message(
        libc::RTM_GETLINK,
        libc::NLM_F_DUMP,
        &[0; IFINFOMSG_LEN],
        |_| {},
    );
    rustix::net::send(&socket, &request.0, SendFlags::empty())?;
    let mut links = Vec::new();
    let mut datagram = vec![0; DATAGRAM_LEN];
    loop {
        let (len, _) = rustix::net::recv(&socket, &mut datagram[..], RecvFlags::DONTWAIT)?;
        for message in netlink::messages(&datagram[..len]) {
            match message? {
                (libc::RTM_NEWLINK, body) => links.extend(Link::parse(body)),
                _ => return Ok(links),
            }
        }
    }
}

pub fn by_index(index: u32) -> Result<Link> {
    all()?
        .into_iter()
        .find(|link| link.index == index)
        .ok_or(Errno::NODEV)
}

pub enum Change {
    Now(Link),
    Removed,
}

/// Readable when any link changes.
pub struct Monitor(Descriptor);

impl Monitor {
    pub fn open() -> Result<Monitor> {
        let socket = Descriptor::hidden(netlink::open(None)?)?;
        netlink::bind(&socket, libc::RTMGRP_LINK as u32)?;
        Ok(Monitor(socket))
    }

    /// What has happened to one link since the last call.
    pub fn drain(&self, index: u32) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut datagram = vec![0; DATAGRAM_LEN];
        let mut overflowed = false;
        loop {
            match rustix::net::recv(&self.0, &mut datagram[..], RecvFlags::DONTWAIT) {
                Ok((len, _)) => {
                    changes.extend(netlink::messages(&datagram[..len]).flatten().filter_map(
                        |(kind, body)| {
                            let link = Link::parse(body).filter(|link| link.index == index)?;
                            Some(if kind == libc::RTM_DELLINK {
                                Change::Removed
                            } else {
                                Change::Now(link)
                            })
                        },
                    ));
                }
                Err(Errno::NOBUFS) => overflowed = true,
                Err(_) => break,
            }
        }
        match overflowed.then(|| by_index(index)) {
            Some(Ok(link)) => changes.push(Change::Now(link)),
            Some(Err(Errno::NODEV)) => changes.push(Change::Removed),
            _ => {}
        }
        changes
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
