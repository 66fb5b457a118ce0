//! Multicast: the route to a group, and whether this host has a member of it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use rustc_hash::FxHashSet;

use super::address::family_of;
use super::netlink::{Message, Request, Subscription};
use super::{Network, Route, RouteQuery};
use crate::sockopt;

/// `RTNLGRP_IPV4_MCADDR` and `RTNLGRP_IPV6_MCADDR`, of Linux 6.13.
const MEMBERSHIP_NEWS: [i32; 2] = [37, 38];

impl Network {
    /// The interface and source address of a datagram to a group, as the kernel gives them.
    pub fn route_to_group(&mut self, query: &RouteQuery) -> Option<Route> {
        let group = query.destination;
        let host_len = if group.is_ipv6() { 128 } else { 32 };
        let mut header = [0; 12];
        header[..3].copy_from_slice(&[
            family_of(group),
            host_len,
            query.source.map_or(0, |_| host_len),
        ]);
        let mut request =
            Request::new(libc::RTM_GETROUTE, 0, &header).with_address(libc::RTA_DST, group);
        if let Some(source) = query.source {
            request = request.with_address(libc::RTA_SRC, source);
        }
        if let Some(interface) = query.interface {
            request = request.with(libc::RTA_OIF, &interface.to_ne_bytes());
        }
        let read = |answer: Message| {
            let (header, attributes) = answer.split::<12>()?;
            let source = || attributes.get(libc::RTA_PREFSRC)?.address();
            let is_plain = header[7] == libc::RTN_MULTICAST
                || group.is_ipv6() && header[7] == libc::RTN_UNICAST;
            let interface = attributes.get(libc::RTA_OIF)?.u32().filter(|_| is_plain)?;
            Some((interface, query.source.or_else(source)?))
        };
        let (interface, source) = self.kernel.ask(request, read).ok()?.pop()?;
        let device = self.routing.devices.get(&interface)?;
        let mtu = if group.is_ipv6() {
            device.ipv6.mtu
        } else {
            device.link.interface.mtu
        };
        let is_wanted = query.interface.is_none_or(|index| index == interface);
        (device.link.up && is_wanted).then_some(Route {
            interface,
            source,
            next_hop: group,
            mtu,
            hop_limit: 1,
        })
    }
}

/// The groups that any socket of this network namespace has joined. It reads nothing until asked.
#[derive(Default)]
pub struct LocalMembers {
    /// The inner `None` is a kernel that announces no memberships.
    news: Option<Option<Subscription>>,
    revision: u64,
    /// By interface, for the present revision.
    known: Option<FxHashSet<(u32, IpAddr)>>,
}

impl LocalMembers {
    /// A number that changes whenever [`has`](Self::has) may answer differently. One system call.
    pub fn revision(&mut self) -> u64 {
        if let Some(news) = self.news.get_or_insert_with(subscribe) {
            let mut has_changed = false;
            if news.drain(|_| has_changed = true).is_err() || has_changed {
                (self.revision, self.known) = (self.revision + 1, None);
            }
        }
        self.revision
    }

    /// Whether the group may have a member on this interface, as of the last [`revision`](Self::revision).
    pub fn has(&mut self, interface: u32, group: IpAddr) -> bool {
        if self.known.is_none() && matches!(self.news, Some(Some(_))) {
            let read = |name| std::fs::read(format!("/proc/thread-self/net/{name}")).ok();
            let text = |name| read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            self.known = text("igmp").map(|v4| parse(&v4, &text("igmp6").unwrap_or_default()));
        }
        (self.known.as_ref()).is_none_or(|known| known.contains(&(interface, group)))
    }
}

fn subscribe() -> Option<Subscription> {
    let news = Subscription::open(None, &[]).ok()?;
    for group in MEMBERSHIP_NEWS {
        sockopt::set(
            news.as_fd(),
            libc::SOL_NETLINK,
            libc::NETLINK_ADD_MEMBERSHIP,
            &group.to_ne_bytes(),
        )
        .ok()?;
    }
    Some(news)
}

/// Reads `/proc/net/igmp`, where an interface's groups are indented below it, and `igmp6`.
fn parse(v4: &str, v6: &str) -> FxHashSet<(u32, IpAddr)> {
    let (mut members, mut interface) = (FxHashSet::default(), 0);
    for line in v4.lines() {
        let word = line.split_whitespace().next().unwrap_or_default();
        match u32::from_str_radix(word, 16)
            .ok()
            .filter(|_| line.starts_with('\t'))
        {
            Some(group) => {
                _ = members.insert((interface, Ipv4Addr::from(group.to_ne_bytes()).into()))
            }
            None => interface = word.parse().unwrap_or(0),
        }
    }
    members.extend(v6.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let interface = words.next()?.parse().ok()?;
        let group = u128::from_str_radix(words.nth(1)?, 16).ok()?;
        Some((interface, IpAddr::from(Ipv6Addr::from_bits(group))))
    }));
    members
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_files_give_each_group_with_its_interface() {
        let v4 = "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n\
                  12\teth0      :     2      V3\n\
                  \t\t\t\t0700FCE9     1 0:00000000\t\t0\n";
        let v6 = "3    eth1            ff0500000000000000000db800000001     1 00000004 0\n";
        let members = [(12, "233.252.0.7"), (3, "ff05::db8:0:1")];
        let members = members.map(|(index, group)| (index, group.parse().unwrap()));
        assert_eq!(parse(v4, v6), members.into_iter().collect());
    }
}
