//! A membership's source filter (RFC 3678), and how to read and write it on a kernel socket.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::*;
use rustix::io::{Errno, Result};

use super::address::Ip;
use crate::sys::kernel;

/// The size of `sockaddr_storage`, and its offsets in `group_req`, `group_source_req` and `group_filter`.
const STORAGE: usize = 128;
const GROUP_AT: usize = 8;
const AFTER_GROUP: usize = GROUP_AT + STORAGE;
const SOURCES_AT: usize = AFTER_GROUP + 8;
/// Linux's default limits are 10 for IPv4 and 64 for IPv6.
const MOST_SOURCES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFilter {
    /// Only the sources are heard. Otherwise all but them are.
    pub includes: bool,
    pub sources: Box<[Ip]>,
}

/// A group on an interface.
#[derive(Clone, Copy)]
pub struct Subject {
    pub group: Ip,
    pub interface: u32,
}

impl SourceFilter {
    #[inline(always)]
    pub fn allows(&self, source: Ip) -> bool {
        self.sources.contains(&source) == self.includes
    }

    /// The same, but for some of the sources that it allows.
    pub fn without(&self, unwanted: &[Ip]) -> Self {
        let others = self.sources.iter().filter(|ip| !unwanted.contains(ip));
        let added = unwanted.iter().filter(|_| !self.includes);
        Self {
            includes: self.includes,
            sources: others.chain(added).copied().collect(),
        }
    }
}

fn put_address(storage: &mut [u8], ip: Ip) {
    let (family, at, skipped) = if ip.is_v4() {
        (AF_INET, 4, 12)
    } else {
        (AF_INET6, 8, 0)
    };
    storage[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    storage[at..at + 16 - skipped].copy_from_slice(&ip.octets()[skipped..]);
}

fn address_in(storage: &[u8]) -> Option<Ip> {
    match u16::from_ne_bytes(*storage.first_chunk()?).into() {
        AF_INET => Some(Ip::v4(*storage.get(4..)?.first_chunk()?)),
        AF_INET6 => Some(Ip::v6(*storage.get(8..)?.first_chunk()?)),
        _ => None,
    }
}

/// Whether a socket option changes memberships, and if so the group in its value, if there is one.
pub fn group_in_option(level: c_int, name: c_int, value: &[u8]) -> Option<Option<Ip>> {
    let group = match (level, name) {
        (IPPROTO_IP, IP_ADD_MEMBERSHIP..=IP_MSFILTER) => value.first_chunk().copied().map(Ip::v4),
        (IPPROTO_IPV6, IPV6_ADD_MEMBERSHIP | IPV6_DROP_MEMBERSHIP) => {
            value.first_chunk().copied().map(Ip::v6)
        }
        (IPPROTO_IP | IPPROTO_IPV6, MCAST_JOIN_GROUP..=MCAST_MSFILTER) => {
            value.get(GROUP_AT..).and_then(address_in)
        }
        _ => return None,
    };
    Some(group.filter(|group| group.is_multicast()))
}

impl Subject {
    fn level(self) -> c_int {
        if self.group.is_v4() {
            IPPROTO_IP
        } else {
            IPPROTO_IPV6
        }
    }

    fn request(self, len: usize) -> Vec<u8> {
        let mut request = vec![0; len];
        request[..4].copy_from_slice(&self.interface.to_ne_bytes());
        put_address(&mut request[GROUP_AT..], self.group);
        request
    }

    fn filter_request(self, includes: bool, count: usize) -> Vec<u8> {
        let mut request = self.request(SOURCES_AT + count * STORAGE);
        let mode = if includes {
            MCAST_INCLUDE
        } else {
            MCAST_EXCLUDE
        };
        let words = [mode, count as c_int].map(c_int::to_ne_bytes);
        request[AFTER_GROUP..SOURCES_AT].copy_from_slice(words.as_flattened());
        request
    }

    /// `None` if the socket is no member.
    pub fn read(self, fd: RawFd) -> Option<SourceFilter> {
        let mut room = 0;
        loop {
            let mut answer = self.filter_request(false, room);
            kernel::get_option(fd, self.level(), MCAST_MSFILTER, &mut answer).ok()?;
            let word = |at: usize| Some(c_int::from_ne_bytes(*answer[at..].first_chunk()?));
            let (mode, count) = (word(AFTER_GROUP)?, word(AFTER_GROUP + 4)? as usize);
            if count <= room {
                let sources = answer[SOURCES_AT..].chunks(STORAGE).take(count);
                return Some(SourceFilter {
                    includes: mode == MCAST_INCLUDE,
                    sources: sources.map(address_in).collect::<Option<_>>()?,
                });
            }
            room = Some(count).filter(|&count| count <= MOST_SOURCES)?;
        }
    }

    /// Gives a member this filter. With no source to include, it leaves.
    pub fn write(self, fd: RawFd, filter: &SourceFilter) -> Result<()> {
        let mut request = self.filter_request(filter.includes, filter.sources.len());
        let places = request[SOURCES_AT..].chunks_mut(STORAGE);
        (places.zip(&filter.sources)).for_each(|(place, &source)| put_address(place, source));
        kernel::set_option(fd, self.level(), MCAST_MSFILTER, &request)
    }

    /// Makes a socket a member with this filter, without ever asking the network for other sources.
    pub fn join(self, fd: RawFd, filter: &SourceFilter) -> Result<()> {
        let first = filter.sources.first().filter(|_| filter.includes);
        let (name, request) = match first {
            None => (MCAST_JOIN_GROUP, self.request(AFTER_GROUP)),
            Some(&source) => {
                let mut request = self.request(AFTER_GROUP + STORAGE);
                put_address(&mut request[AFTER_GROUP..], source);
                (MCAST_JOIN_SOURCE_GROUP, request)
            }
        };
        kernel::set_option(fd, self.level(), name, &request)?;
        if filter.sources.len() > usize::from(first.is_some()) {
            (self.write(fd, filter)).inspect_err(|_: &Errno| self.leave(fd))?;
        }
        Ok(())
    }

    pub fn leave(self, fd: RawFd) {
        let request = self.request(AFTER_GROUP);
        let _ = kernel::set_option(fd, self.level(), MCAST_LEAVE_GROUP, &request);
    }
}
