//! Multicast memberships.
//!
//! A ring gets a copy of a group, and the kernel goes on serving its other members. To keep it from
//! serving ours too, the membership moves to an unbound twin of the socket. The socket itself then
//! admits only this host's own addresses, whose looped-back datagrams no ring sees.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use rustix::io::{Errno, Result as IoResult};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use smallvec::SmallVec;
use warmwire_host::stats::{Carrier, Membership, Sources};
use warmwire_ring::{DatagramRule, descriptor};

use super::State;
use super::binding::obey;
use crate::descriptors::Reason;
use crate::lane::Host;
use crate::sys::kernel::{self, Descriptor};
use crate::udp::UdpLane;
use crate::udp::address::{End, Ip};
use crate::udp::lane::Member;
use crate::udp::source_filter::{SourceFilter, Subject};

/// Linux's default for `igmp_max_msf`.
const MOST_OWN_SOURCES: usize = 10;

/// A group that the socket has joined on some interface.
#[derive(Default)]
pub struct Group {
    carried: SmallVec<[Carried; 1]>,
    /// On how many interfaces. `None` until they have been counted.
    interfaces: Option<usize>,
    /// Why the kernel delivers it on an interface that has a lane.
    obstacle: Option<Reason>,
}

/// A membership that a ring carries.
#[derive(Clone, PartialEq, Eq)]
pub struct Carried {
    pub group: Ip,
    lane: u8,
    /// The program's, which the twin has.
    filter: SourceFilter,
    /// What the socket has instead. With no source, it is no member.
    own: SourceFilter,
}

fn rules_for(memberships: &[Carried]) -> Vec<DatagramRule> {
    let rule = |it: &Carried| DatagramRule::Group {
        group: it.group.get(),
    };
    memberships.iter().map(rule).collect()
}

impl Carried {
    fn subject(&self, lane: &UdpLane) -> Subject {
        let (group, interface) = (self.group, lane.interface.index);
        Subject { group, interface }
    }

    /// Another host may have one of our IPv6 addresses, such as `fe80::1`. The kernel delivers its datagrams.
    fn ring_filter(&self) -> SourceFilter {
        match self.group.is_v4() {
            true => self.filter.clone(),
            false => self.filter.without(&self.own.sources),
        }
    }

    /// Whether the socket itself is no member meanwhile.
    fn is_only_on_twin(&self) -> bool {
        self.own.sources.is_empty()
    }
}

impl State {
    fn carried(&self) -> impl Iterator<Item = &Carried> {
        self.groups.values().flat_map(|group| &group.carried)
    }

    pub(super) fn carries_groups(&self) -> bool {
        self.carried().next().is_some()
    }

    pub(super) fn carries_all_groups(&self) -> bool {
        (self.groups.values()).all(|it| !it.carried.is_empty() && it.obstacle.is_none())
    }

    /// Makes the program's own call that changes a membership, on the socket as the program left it.
    pub(super) fn change_membership(
        &mut self,
        group: Ip,
        apply: impl Fn(RawFd) -> IoResult<()>,
    ) -> IoResult<()> {
        let old = self.groups.get(&group).map(|it| it.carried.to_vec());
        self.release(&old.unwrap_or_default());
        (self.udp.host().into_iter()).for_each(|host| host.catch_up());
        let mut outcome = self.change_within_limits(group, &apply);
        // Our filters count against `optmem_max`.
        let needs_room =
            matches!(outcome, Err(Errno::NOBUFS | Errno::NOMEM)) && self.carries_groups();
        if needs_room {
            self.release_groups(|_| true);
            outcome = self.file.with_fd(&apply);
        }
        if outcome.is_ok() {
            self.groups.entry(group).or_default().interfaces = None;
        }
        self.note_change();
        if !self.is_due && self.place.local.is_some() && outcome.is_ok() {
            self.is_due = true;
            self.review();
        } else {
            // If the room did not help, the rings may have the other groups back.
            self.review_groups(Some(group).filter(|_| outcome.is_ok() || !needs_room));
        }
        outcome
    }

    /// Has the rings carry what they may of one group, or of all.
    pub(super) fn review_groups(&mut self, only: Option<Ip>) {
        let groups: Vec<Ip> = match only {
            Some(group) => self.groups.get(&group).map(|_| group).into_iter().collect(),
            None => self.groups.keys().copied().collect(),
        };
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for group in groups {
            let (mut obstacle, interfaces) = (None, self.count_interfaces(group));
            for lane in self.udp.lanes() {
                let carried = self.groups[&group]
                    .carried
                    .iter()
                    .find(|it| it.lane == lane.index);
                let subject = Subject {
                    group,
                    interface: lane.interface.index,
                };
                let read = || self.file.with_fd(|fd| Ok(subject.read(fd))).ok()?;
                let Some(filter) = carried.map(|it| it.filter.clone()).or_else(read) else {
                    continue;
                };
                let wanted = match interfaces {
                    // Linux applies the filter of one such membership to every interface.
                    Some(2..) if !group.is_v4() => {
                        Err(Reason::Limit.naming("an IPv6 group on several interfaces"))
                    }
                    _ => self.plan_membership(lane, group, filter),
                };
                obstacle = obstacle.or(wanted.as_ref().err().copied());
                if wanted.as_ref().ok() != carried {
                    old.extend(carried.cloned());
                    new.extend(wanted.ok());
                }
            }
            self.groups.entry(group).or_default().obstacle = obstacle;
            if only.is_some() && interfaces == Some(0) {
                self.groups.remove(&group);
            }
        }
        self.release(&old);
        for lane in self.udp.lanes() {
            let new: Vec<_> = new.extract_if(.., |it| it.lane == lane.index).collect();
            if !new.is_empty() {
                self.carry(lane, new);
            }
        }
    }

    fn count_interfaces(&mut self, group: Ip) -> Option<usize> {
        let record = self.groups.get(&group)?;
        let count = || Some(record.carried.len() + self.uncarried(group)?.len());
        let count = record.interfaces.or_else(count);
        self.groups.get_mut(&group)?.interfaces = count;
        count
    }

    /// The memberships of a group that only the socket itself has. `None` without a host.
    pub(super) fn uncarried(&self, group: Ip) -> Option<Vec<(Subject, SourceFilter)>> {
        let carried = self
            .groups
            .get(&group)
            .into_iter()
            .flat_map(|it| &it.carried);
        let lanes = carried.filter_map(|it| self.udp.lane(it.lane));
        let own = self.memberships_in_kernel(group)?.into_iter();
        let own = own.filter(|it| lanes.clone().all(|lane| lane.interface.index != it.0));
        Some(
            own.map(|(interface, _, filter)| (Subject { group, interface }, filter))
                .collect(),
        )
    }

    /// The groups that may have such memberships.
    pub(super) fn partly_carried(&self) -> impl Iterator<Item = Ip> {
        let groups = self.groups.iter();
        (groups.filter(|(_, it)| it.interfaces != Some(it.carried.len()))).map(|(&group, _)| group)
    }

    /// Whether a twin has a membership of this family that the socket lacks.
    pub(super) fn lacks_memberships(&self, is_v6: bool) -> bool {
        (self.carried()).any(|it| it.group.is_v4() != is_v6 && it.is_only_on_twin())
    }

    fn plan_membership(
        &self,
        lane: &UdpLane,
        group: Ip,
        filter: SourceFilter,
    ) -> Result<Carried, Reason> {
        let host = self.carrying_host()?;
        let is_heard = self.answers(group.get()) && self.hears(lane);
        let port = self
            .place
            .local
            .filter(|_| is_heard)
            .ok_or(Reason::NoGroup)?
            .port();
        let local = SocketAddr::new(group.get(), port);
        obey(host.rules.forbid_receiver(local, &[]))?;
        host.judge_datagrams(lane.interface.index, local, self.place.peer.map(End::get))?;
        Ok(Carried {
            group,
            lane: lane.index,
            own: own_sources(host, lane.interface.index, group, &filter),
            filter,
        })
    }

    fn carry(&mut self, lane: &UdpLane, memberships: Vec<Carried>) {
        let refuse = |state: &mut Self, it: &Carried, reason| {
            state.groups.entry(it.group).or_default().obstacle = Some(reason);
        };
        let rules = rules_for(&memberships);
        if let Err(error) = lane.add_datagram_rules(&[], &rules) {
            tracing::info!(
                "the kernel delivers multicast on {}: {error}",
                lane.interface.name
            );
            return memberships
                .iter()
                .for_each(|it| refuse(self, it, Reason::Steering));
        }
        self.add_endpoint(lane);
        let switch = self.group_switch();
        self.begin_switch(lane, |state, locked| {
            for it in &memberships {
                let member = Member {
                    key: state.key,
                    port: state.place.local.map_or(0, |local| local.port()),
                    peer: state.place.peer,
                    filter: it.ring_filter(),
                };
                locked.sorting.add_member(it.group, member);
            }
        });
        let mut refused = Vec::new();
        for it in memberships {
            match self.move_to_twin(it.subject(lane), &it) {
                Ok(()) => self.groups.entry(it.group).or_default().carried.push(it),
                Err(_) => {
                    refuse(
                        self,
                        &it,
                        Reason::Limit.naming("optmem_max, igmp_max_msf or open files"),
                    );
                    refused.push(it);
                }
            }
        }
        self.end_switch(lane, switch, |state, locked| {
            (refused.iter()).for_each(|it| locked.sorting.remove_member(it.group, state.key));
        });
        let _ = lane.remove_datagram_rules(&rules_for(&refused));
    }

    fn move_to_twin(&mut self, subject: Subject, it: &Carried) -> IoResult<()> {
        let is_v6 = !it.group.is_v4();
        let twin = &mut self.twins[usize::from(is_v6)];
        if twin.is_none() {
            let family = if is_v6 {
                AddressFamily::INET6
            } else {
                AddressFamily::INET
            };
            let make = || net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
            *twin = descriptor::make_past_soft_limit(make)
                .ok()
                .and_then(|fd| Descriptor::keep(fd).ok());
        }
        let twin = twin.as_ref().ok_or(Errno::MFILE)?.as_raw_fd();
        subject.join(twin, &it.filter)?;
        let outcome = self.file.with_fd(|fd| {
            // By default, a socket that is no member hears what any other has joined.
            if it.is_only_on_twin() {
                set_hearing(fd, is_v6, false)?;
            }
            subject.write(fd, &it.own)
        });
        outcome.inspect_err(|_| subject.leave(twin))
    }

    /// Makes the socket itself the member again of the groups that `choose` picks.
    pub(super) fn release_groups(&mut self, choose: impl Fn(&Carried) -> bool) {
        let chosen: Vec<_> = self.carried().filter(|it| choose(it)).cloned().collect();
        self.release(&chosen);
    }

    fn release(&mut self, memberships: &[Carried]) {
        for lane in self.own_lanes() {
            let own = memberships.iter().filter(|it| it.lane == lane.index);
            let mut own: Vec<_> = own.cloned().collect();
            if own.is_empty() {
                continue;
            }
            // The others give back the room that these need.
            own.sort_by_key(Carried::is_only_on_twin);
            let switch = self.group_switch();
            self.begin_switch(lane, |_, _| ());
            own.iter()
                .for_each(|it| self.move_from_twin(it.subject(lane), it));
            self.end_switch(lane, switch, |state, locked| {
                (own.iter()).for_each(|it| locked.sorting.remove_member(it.group, state.key));
            });
            let _ = lane.remove_datagram_rules(&rules_for(&own));
        }
        if memberships.iter().any(|it| it.is_only_on_twin()) {
            self.restore_hearing();
        }
    }

    fn move_from_twin(&mut self, subject: Subject, it: &Carried) {
        let restored = self.file.with_fd(|fd| match it.is_only_on_twin() {
            true => subject.join(fd, &it.filter),
            false => subject.write(fd, &it.filter),
        });
        // An interface that has gone has taken its memberships along.
        if let Some(error) = restored.err().filter(|&error| error != Errno::NODEV) {
            tracing::warn!(
                "cannot give the kernel a membership of {}: {error}",
                it.group.get()
            );
        }
        (self.twins[usize::from(!it.group.is_v4())].iter())
            .for_each(|twin| subject.leave(twin.as_raw_fd()));
        (self.groups.entry(it.group).or_default().carried).retain(|other| other.lane != it.lane);
    }

    /// Sets `IP_MULTICAST_ALL` as the program has, unless a twin's group needs it off.
    pub(super) fn restore_hearing(&self) {
        for is_v6 in [false, true]
            .into_iter()
            .filter(|&is_v6| self.is_v6 || !is_v6)
        {
            let is_off =
                self.options.family(is_v6).hears_only_own_groups || self.lacks_memberships(is_v6);
            let _ = self.file.with_fd(|fd| set_hearing(fd, is_v6, !is_off));
        }
    }

    /// For a socket that is closing.
    pub(super) fn drop_groups(&mut self) {
        for lane in self.own_lanes() {
            let own: Vec<_> = self
                .carried()
                .filter(|it| it.lane == lane.index)
                .cloned()
                .collect();
            if !own.is_empty() {
                let mut locked = lane.attached().lock_only();
                (own.iter()).for_each(|it| locked.sorting.remove_member(it.group, self.key));
                drop(locked);
                // If the twin left first, the switch would be told only to block this host's own addresses.
                let _ = self.file.with_fd(|fd| {
                    own.iter().for_each(|it| it.subject(lane).leave(fd));
                    Ok(())
                });
                let _ = lane.remove_datagram_rules(&rules_for(&own));
            }
        }
        self.groups.clear();
        self.twins = [None, None];
    }

    /// The socket's own memberships of a group, by the interfaces' names. `None` without a host.
    fn memberships_in_kernel(&self, group: Ip) -> Option<Vec<(u32, String, SourceFilter)>> {
        let network = self.udp.host()?.network.lock();
        let read = |link: &warmwire_host::network::Link| {
            let interface = link.interface.index;
            let filter = self
                .file
                .with_fd(|fd| Ok(Subject { group, interface }.read(fd)));
            Some((interface, link.interface.name.clone(), filter.ok()??))
        };
        Some(network.links().filter_map(read).collect())
    }

    pub(super) fn describe_groups(&self) -> Vec<Membership> {
        let mut all = Vec::new();
        for (&group, record) in &self.groups {
            let mut add = |interface: &str, filter: &SourceFilter, carrier| {
                let list = filter.sources.iter().map(|ip| ip.get()).collect();
                let sources = if filter.includes {
                    Sources::Include(list)
                } else {
                    Sources::Exclude(list)
                };
                all.push(Membership::new(
                    group.get(),
                    interface.into(),
                    sources,
                    carrier,
                ));
            };
            let on_lanes =
                (record.carried.iter()).filter_map(|it| Some((self.udp.lane(it.lane)?, it)));
            (on_lanes.clone()).for_each(|(lane, it)| {
                add(&lane.interface.name, &it.filter, Carrier::Lane(it.lane))
            });
            for (index, name, filter) in self.memberships_in_kernel(group).unwrap_or_default() {
                if on_lanes
                    .clone()
                    .all(|(lane, _)| lane.interface.index != index)
                {
                    let has_lane = self.udp.lane_on(index).is_some();
                    let why = record
                        .obstacle
                        .or(self.carrying_host().err())
                        .filter(|_| has_lane);
                    add(
                        &name,
                        &filter,
                        Carrier::Kernel(why.unwrap_or(Reason::Interface).to_string().into()),
                    );
                }
            }
        }
        all
    }
}

/// The host's addresses that a filter admits, those of the membership's interface first.
fn own_sources(host: &Host, interface: u32, group: Ip, filter: &SourceFilter) -> SourceFilter {
    let network = host.network.lock();
    let others = network
        .links()
        .filter(|link| link.interface.index != interface);
    let addresses = network
        .link(interface)
        .into_iter()
        .chain(others)
        .flat_map(|it| &it.addresses);
    let addresses = addresses
        .filter(|ip| !ip.is_loopback())
        .map(|&ip| Ip::from(ip));
    let mut sources = Vec::new();
    for ip in addresses.filter(|&ip| ip.is_v4() == group.is_v4() && filter.allows(ip)) {
        if sources.len() < MOST_OWN_SOURCES && !sources.contains(&ip) {
            sources.push(ip);
        }
    }
    SourceFilter {
        includes: true,
        sources: sources.into(),
    }
}

fn set_hearing(fd: RawFd, is_v6: bool, hears_all: bool) -> IoResult<()> {
    let (level, name) = match is_v6 {
        true => (libc::IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL),
        false => (libc::IPPROTO_IP, libc::IP_MULTICAST_ALL),
    };
    kernel::set_option(fd, level, name, &libc::c_int::from(hears_all).to_ne_bytes())
}
