//! Brings a socket's rules in line with its addresses, without losing or repeating a datagram.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use warmwire_host::diag::DatagramSocket;
use warmwire_ring::DatagramRule;

use super::binding::obey;
use super::{Standing, State};
use crate::descriptors::Reason;
use crate::lane::Host;
use crate::readiness::SourceSet;
use crate::sys::{heap, kernel};
use crate::udp::address::End;
use crate::udp::lane::{Locked, Taker};
use crate::udp::rivals::Census;
use crate::udp::{Udp, UdpLane};

/// Each address of an interface costs a wildcard socket a rule.
const MOST_ADDRESSES: usize = 16;

/// A rule on a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Steered {
    pub lane: u8,
    pub rule: DatagramRule,
}

pub fn by_lane<'a>(
    udp: &'a Udp,
    rules: &[Steered],
) -> impl Iterator<Item = (&'a UdpLane, Vec<DatagramRule>)> {
    let lanes = (rules.iter()).fold(0, |lanes, it| lanes | SourceSet::of(it.lane).0);
    udp.lanes_in(SourceSet(lanes)).map(|lane| {
        let own = rules.iter().filter(|it| it.lane == lane.index);
        (lane, own.map(|it| it.rule).collect())
    })
}

/// The addresses on which a lane takes a wildcard socket's datagrams.
pub fn served_addresses(lane: &UdpLane) -> Vec<IpAddr> {
    let network = lane.host.network.lock();
    let addresses = network
        .link(lane.interface.index)
        .into_iter()
        .flat_map(|it| &it.addresses);
    addresses.take(MOST_ADDRESSES).copied().collect()
}

impl State {
    /// The host, if the socket may use its lanes now.
    pub(super) fn carrying_host(&self) -> Result<&'static Host, Reason> {
        match self.standing {
            Standing::Alone if heap::is_short() => Err(Reason::Memory),
            // The option may be older than a lane.
            Standing::Alone if self.would_miss_stamps(self.options.timestamps.flags()) => {
                Err(Reason::SocketOption.naming("SO_TIMESTAMPING"))
            }
            Standing::Alone => self.udp.open_host().ok_or(Reason::NoOffload),
            _ => Err(Reason::Fork),
        }
    }

    /// Whether it is bound to this address, or to a wildcard that covers it.
    pub(super) fn answers(&self, ip: IpAddr) -> bool {
        match self.place.local.map(|local| local.ip()) {
            Some(own) if !own.is_unspecified() => own == ip,
            Some(own) if own.is_ipv6() => ip.is_ipv6() || !self.place.is_v6_only,
            Some(_) => ip.is_ipv4(),
            None => false,
        }
    }

    pub(super) fn hears(&self, lane: &crate::lane::Lane) -> bool {
        [0, lane.interface.index].contains(&self.place.device)
    }

    pub fn may_have_rivals(&self) -> bool {
        let is_unicast = self
            .place
            .local
            .is_some_and(|local| !local.ip().is_multicast());
        let may_share = self.options.may_share_port() && self.place.peer.is_none();
        self.is_due && is_unicast && may_share && self.carrying_host().is_ok()
    }

    /// True if they have changed.
    pub fn count_rivals(&mut self, census: &mut Census) -> bool {
        let subject = self.carrying_host().ok().zip(self.place.local);
        let mut new = match subject.filter(|_| self.may_have_rivals()) {
            Some((host, local)) => self.udp.rivals.on_port(host, census, local.port()),
            None => Some(Vec::new()),
        };
        (new.iter_mut()).for_each(|new| new.retain(|it| Some(it.inode) != self.inode));
        std::mem::replace(&mut self.rivals, new) != self.rivals
    }

    pub(super) fn read_inode(&mut self) -> Option<u64> {
        if self.inode.is_none() {
            let identity = self.file.with_fd(|fd| Ok(kernel::identity(fd)));
            self.inode = identity.ok().flatten().map(|(_, inode)| inode);
        }
        self.inode
    }

    /// Says whether the lanes sort this socket's datagrams, so that its siblings may be steered.
    pub(super) fn set_cooperating(&mut self, is_cooperating: bool) {
        if is_cooperating {
            self.read_inode();
        }
        let port = self.place.local.map_or(0, |local| local.port());
        let seat = is_cooperating.then_some((port, self.key));
        (self.inode.into_iter()).for_each(|inode| self.udp.rivals.set_ours(inode, seat));
    }

    /// After a change in the host's network.
    pub fn review_thoroughly(&mut self) {
        self.is_due |= !self.rules.is_empty();
        if self.is_due {
            self.review();
        }
    }

    /// Steers what may be steered, and nothing else.
    pub fn review(&mut self) {
        let (mut wanted, mut obstacle) = (Vec::new(), None);
        let host = self.carrying_host();
        // An option stays until the program changes it.
        self.is_stale = host.is_err_and(|reason| reason != Reason::SocketOption);
        match host {
            Ok(host) => self.plan(host, &mut wanted, &mut obstacle),
            Err(reason) => obstacle = Some(reason),
        }
        self.set_cooperating(self.options.may_share_port() && obstacle.is_none());
        self.count_rivals(&mut Census::default());
        if self.may_have_rivals() {
            self.udp.wake_in(Duration::from_millis(100));
            let count = wanted.len();
            wanted.retain(|it| !self.is_contested(&it.rule));
            obstacle = obstacle.or((wanted.len() < count).then_some(Reason::SharedPort));
        }
        let new: Vec<_> = (wanted.iter().copied())
            .filter(|it| !self.rules.contains(it))
            .collect();
        for (lane, rules) in by_lane(self.udp, &new) {
            if let Err(error) = self.start(lane, &rules) {
                tracing::debug!("cannot steer UDP to {}: {error}", lane.interface.name);
                obstacle = Some(Reason::Steering);
                self.set_cooperating(false);
            }
        }
        self.stop_rules(|it| !wanted.contains(it));
        if let Some(reason) = obstacle.filter(|_| self.obstacle != obstacle) {
            reason.log(format_args!("socket {}", self.file.fd_to_poll()));
        }
        self.obstacle = obstacle;
        self.review_groups(None);
    }

    fn plan(&self, host: &Host, wanted: &mut Vec<Steered>, obstacle: &mut Option<Reason>) {
        let Some(bound) = self.place.local.filter(|local| !local.ip().is_multicast()) else {
            return;
        };
        let peer = self.place.peer.map(End::get);
        let lanes = || self.udp.lanes().filter(|lane| self.hears(lane));
        let served =
            lanes().flat_map(|lane| served_addresses(lane).into_iter().map(move |ip| (lane, ip)));
        let mut ends: Vec<_> = served.filter(|&(_, ip)| self.answers(ip)).collect();
        if ends.is_empty() && !bound.ip().is_unspecified() {
            // An anycast address on `lo`, say, is reached through any interface.
            let may_take = |lane: &&UdpLane| {
                let (network, backend) = (host.network.lock(), lane.capabilities.backend);
                let holder = (network.links()).find(|it| it.addresses.contains(&bound.ip()));
                holder.is_some_and(|it| {
                    !network.would_intercept(lane.interface.index, backend, it.interface.index)
                })
            };
            ends.extend(lanes().filter(may_take).map(|lane| (lane, bound.ip())));
        }
        // Nothing comes from a group.
        ends.retain(|_| !peer.is_some_and(|peer| peer.ip().is_multicast()));
        *obstacle = ends.is_empty().then_some(Reason::Interface);
        for (lane, ip) in ends {
            let local = SocketAddr::new(ip, bound.port());
            let (rule, forbidding) = match peer {
                None => (
                    DatagramRule::Port { local },
                    host.rules.forbid_receiver(local, &[]),
                ),
                Some(remote) => (
                    DatagramRule::Flow { local, remote },
                    host.rules.forbid_connected(remote, local),
                ),
            };
            let firewall = || host.judge_datagrams(lane.interface.index, local, peer);
            match obey(forbidding).and_then(|()| firewall()) {
                Ok(()) => wanted.push(Steered {
                    lane: lane.index,
                    rule,
                }),
                Err(reason) => *obstacle = Some(reason),
            }
        }
    }

    /// Whether the kernel might give a rule's datagrams to a rival.
    fn is_contested(&self, rule: &DatagramRule) -> bool {
        let (DatagramRule::Port { local }, Some(rivals)) = (rule, &self.rivals) else {
            return self.rivals.is_none();
        };
        let is_wildcard = self.place.local.is_some_and(|it| it.ip().is_unspecified());
        rivals
            .iter()
            .any(|DatagramSocket { address, .. }| match address.address {
                Some(ip) => ip == local.ip(),
                None => {
                    is_wildcard
                        && if local.is_ipv4() {
                            address.ipv4
                        } else {
                            address.ipv6
                        }
                }
            })
    }

    fn start(&mut self, lane: &UdpLane, rules: &[DatagramRule]) -> io::Result<()> {
        let socket = self.file.duplicate()?;
        let sockets = [std::os::fd::AsFd::as_fd(&socket)];
        self.add_endpoint(lane);
        let steered = rules.iter().map(|&rule| Steered {
            lane: lane.index,
            rule,
        });
        let before = self.rules.len();
        self.rules.extend(steered);
        self.with_port_switch(lane, (rules, 0), |state, switch| {
            state.begin_switch(lane, |state, locked| state.update_takers(locked));
            let outcome = lane.add_datagram_rules(&sockets, rules);
            state.end_switch(lane, switch, |state, locked| match outcome {
                Ok(()) => locked.note_hidden(rules),
                Err(_) => {
                    state.rules.truncate(before);
                    state.update_takers(locked);
                }
            });
            outcome
        })
    }

    /// Gives the kernel the datagrams of these rules from now on.
    pub(super) fn stop_rules(&mut self, is_unwanted: impl Fn(&Steered) -> bool) {
        let old: Vec<_> = self.rules.iter().copied().filter(&is_unwanted).collect();
        for (lane, rules) in by_lane(self.udp, &old) {
            self.with_port_switch(lane, (&rules, 1), |state, switch| {
                state.begin_switch(lane, |_, locked| locked.note_shown(&rules));
                let outcome = lane.remove_datagram_rules(&rules);
                (state.rules).retain(|it| it.lane != lane.index || !is_unwanted(it));
                state.end_switch(lane, switch, |state, locked| {
                    state.update_takers(locked);
                    if outcome.is_err() {
                        // The lane goes on passing them to the kernel.
                        locked.note_hidden(&rules);
                    }
                });
            });
        }
    }

    /// For a socket that is closing.
    pub(super) fn drop_rules(&mut self) {
        if let Some(inode) = self.inode.filter(|_| self.standing == Standing::Alone) {
            self.udp.rivals.let_pass(inode);
        }
        self.set_cooperating(false);
        if self.is_due && !self.rules.is_empty() {
            self.note_lifetime();
        }
        let rules = std::mem::take(&mut self.rules);
        for lane in self.own_lanes() {
            self.update_takers(&mut lane.attached().lock_only());
        }
        // The next socket on a port that was chosen may be another preloaded process's, and at once.
        if self.is_due {
            by_lane(self.udp, &rules).for_each(|(lane, rules)| lane.remove_hidden(&rules));
        } else if !rules.is_empty() {
            self.udp.pool.retire(self.udp, rules);
        }
    }

    /// Makes a lane give the socket the datagrams of its rules that the kernel would.
    pub(super) fn update_takers(&mut self, locked: &mut Locked) {
        let (index, key) = (locked.lane.index, self.key);
        for (_, local) in self.takes.extract_if(.., |(lane, _)| *lane == index) {
            locked.sorting.remove_taker(local, key);
        }
        let Some(bound) = self.place.local.filter(|_| self.hears(locked.lane)) else {
            return;
        };
        let (peer, is_tied) = (self.place.peer, self.place.device != 0);
        let merits = [
            !bound.ip().is_unspecified(),
            peer.is_some(),
            is_tied,
            !self.is_v6,
        ];
        let taker = Taker {
            key,
            peer,
            rank: merits
                .into_iter()
                .fold(0, |rank, merit| rank << 1 | u8::from(merit)),
            order: self.bound_at.as_nanos(),
            shares_load: self.options.reuses_port,
        };
        for steered in self.rules.iter().filter(|it| it.lane == index) {
            let local = match steered.rule {
                DatagramRule::Port { local } => local,
                DatagramRule::Flow { local, remote } if peer == Some(remote.into()) => local,
                _ => continue,
            };
            let is_own = local.port() == bound.port() && self.answers(local.ip());
            if is_own && !self.takes.contains(&(index, local.into())) {
                self.takes.push((index, local.into()));
                locked.sorting.add_taker(local.into(), taker);
            }
        }
    }
}
