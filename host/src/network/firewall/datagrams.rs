//! What the rules mean for UDP.
//!
//! A flow of datagrams has no handshake that the kernel could make for us, and connection tracking
//! sees none of what a ring carries. So each must pass as the first of its flow would. It must also
//! pass as a later one, since the kernel may have carried some.

use std::net::{IpAddr, SocketAddr};

use rustc_hash::FxHashMap;

use super::Filtering;
use super::judge::{self, MOST_CACHED};
use super::packet::{Device, End, Packet, Segment, Tracking, Traffic, Way};
use super::ruleset::{Action, Rule, Ruleset, SAME_PORT, Step};
use super::walk::{self, Fates};

/// Remembers its findings until the rules change.
#[derive(Default)]
pub struct Judge {
    findings: FxHashMap<Traffic, Fates>,
    translations: FxHashMap<(bool, Option<u16>), Option<Filtering>>,
}

impl Judge {
    /// Asks first about all ports and peers, and adds detail only while the answer depends on it. So
    /// most sockets and peers share one finding.
    pub fn ends(
        &mut self,
        ruleset: &Ruleset,
        device: Device,
        (local, remote): (SocketAddr, Option<SocketAddr>),
        route_back: impl FnOnce(IpAddr, IpAddr) -> Option<u32>,
    ) -> Result<(), Filtering> {
        let address = local.ip().to_canonical();
        let ipv6 = address.is_ipv6();
        if let Some(why) = judge::unreadable(ruleset, ipv6) {
            return Err(why.clone());
        }
        let (own, peer) = (end(local), remote.map(end).unwrap_or_default());
        let any_port = End::default().port;
        let mut traffic = Traffic {
            local: End {
                port: any_port,
                ..own
            },
            remote: End {
                address: peer.address.filter(IpAddr::is_multicast),
                port: any_port,
            },
            device: Some(device),
            ..Traffic::any(ipv6)
        };
        let is_open = |fates: Fates| !fates.is_within(Fates::ACCEPT) && fates.doubt.is_open;
        let mut fates = self.find(ruleset, traffic);
        if is_open(fates) {
            traffic.local = own;
            fates = self.find(ruleset, traffic);
        }
        if is_open(fates) {
            traffic.remote = peer;
            traffic.route_back = peer.address.and_then(|peer| route_back(address, peer));
            fates = self.find(ruleset, traffic);
        }
        if !fates.is_within(Fates::ACCEPT) {
            return Err(judge::describe_for("UDP", ruleset, ipv6, fates.cause));
        }
        let port = (local.port() != 0).then_some(local.port());
        let translation = (self.translations.entry((ipv6, port)))
            .or_insert_with(|| translation_to(ruleset, ipv6, port));
        translation.clone().map_or(Ok(()), Err)
    }

    fn find(&mut self, ruleset: &Ruleset, traffic: Traffic) -> Fates {
        if self.findings.len().max(self.translations.len()) >= MOST_CACHED {
            *self = Judge::default();
        }
        *self.findings.entry(traffic).or_insert_with(|| {
            let mut all = Fates::default();
            for fates in judge::fates_of(ruleset, &traffic, kinds(&traffic)) {
                all.add(fates);
            }
            // Rings get a group's fragments too, and leave all others to the kernel.
            if is_group(traffic.local) {
                for part in [Segment::FirstFragment, Segment::LaterFragment] {
                    let packet = Packet::new(&traffic, Way::In, part, Tracking::Unknown);
                    all.add(walk::fates(ruleset, &packet, false));
                }
            }
            all
        })
    }
}

/// Nobody answers from a group's address, so its flows stay new.
fn kinds(traffic: &Traffic) -> &'static [(Way, Segment)] {
    use Segment::*;
    use Way::*;
    if is_group(traffic.local) {
        &[(In, NewDatagram)]
    } else if is_group(traffic.remote) {
        &[(Out, NewDatagram)]
    } else {
        &[
            (In, NewDatagram),
            (Out, NewDatagram),
            (In, LaterDatagram),
            (Out, LaterDatagram),
        ]
    }
}

/// A rule that may send other datagrams to this port. The kernel's socket gets those, and answers to
/// them must be translated back.
fn translation_to(ruleset: &Ruleset, ipv6: bool, port: Option<u16>) -> Option<Filtering> {
    let has_port =
        |ports: &std::ops::RangeInclusive<u16>| port.is_none_or(|it| ports.contains(&it));
    let subsystems = ruleset.subsystems_for(ipv6).into_iter();
    let mut subsystems = subsystems.filter(|it| it.uses.translated_ports.iter().any(has_port));
    subsystems.find_map(|subsystem| {
        let may_translate = |rule: &Rule| match rule.last() {
            Some(Step::Act(Action::Translate(Some(ports)))) if has_port(ports) => {
                let mut traffic = Traffic::any(ipv6);
                if let Some(port) = port.filter(|_| *ports == SAME_PORT) {
                    traffic.local.port = port.to_be_bytes().map(Some);
                }
                let packet =
                    Packet::new(&traffic, Way::In, Segment::NewDatagram, Tracking::Tracked);
                walk::may_translate(ruleset, subsystem, rule, &packet)
            }
            _ => false,
        };
        let mut chains = subsystem.chains.iter();
        let name = &chains.find(|it| it.rules.iter().any(may_translate))?.name;
        Some(Filtering(format!(
            "{name} has a rule that may translate UDP to its port"
        )))
    })
}

fn is_group(end: End) -> bool {
    end.address.is_some_and(|it| it.is_multicast())
}

fn end(address: SocketAddr) -> End {
    let port = address.port();
    End {
        address: Some(address.ip().to_canonical()).filter(|it| !it.is_unspecified()),
        port: port.to_be_bytes().map(|byte| (port != 0).then_some(byte)),
    }
}
