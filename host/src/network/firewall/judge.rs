//! What the rules mean for a flow or a listener.

use std::net::SocketAddr;

use rustc_hash::FxHashMap;
use warmwire_stack::Flow;

use super::Filtering;
use super::packet::{Device, End, Packet, Segment, Tracking, Traffic, Way};
use super::ruleset::{Rejection, Ruleset};
use super::walk::{self, Cause, Fates};

/// When there are this many findings, they are all forgotten.
pub const MOST_CACHED: usize = 4096;

/// What the firewall leaves to a ring.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Judgement {
    /// Every packet would be accepted as it is.
    Accepted,
    /// Those after the handshake would, but the kernel must make that.
    AfterHandshake(Filtering),
    /// The first packet would be dropped, and perhaps answered.
    Refused(Filtering, Option<Rejection>),
    /// The kernel must see the packets.
    Kernel(Filtering),
}

/// Which packets of a flow are judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Packets {
    /// All, of a connection that this host opens.
    Connecting,
    /// All, of one that the peer opens.
    Accepting,
    /// Those after the handshake.
    Established,
    /// The peer's, after the handshake.
    Incoming,
    /// The same, when they are [forwarded](crate::keeper::Session::forward) through loopback.
    Forwarded,
}

impl Packets {
    /// Those of the handshake, and the later ones.
    fn kinds(self) -> [&'static [(Way, Segment)]; 2] {
        use Segment::*;
        use Way::*;
        let later = &[(In, Ack), (In, Reset), (Out, Ack), (Out, Reset)];
        match self {
            Packets::Connecting => [&[(Out, Syn), (In, SynAck)], later],
            Packets::Accepting => [&[(In, Syn), (Out, SynAck)], later],
            Packets::Established => [&[], later],
            Packets::Incoming => [&[], &later[..1]],
            Packets::Forwarded => [&[], &[(Loopback, Ack)]],
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Finding {
    first: Fates,
    all: Fates,
    /// After the handshake.
    later: Fates,
    /// Some kind of packet is accepted in no flow, and whether that is a later one.
    has_barrier: bool,
    has_later_barrier: bool,
}

impl Finding {
    fn of(ruleset: &Ruleset, traffic: &Traffic, packets: Packets) -> Finding {
        let [handshake, later] = packets.kinds();
        let each = fates_of(ruleset, traffic, &[handshake, later].concat());
        let mut finding = Finding {
            first: each[0],
            ..Finding::default()
        };
        for (nth, &fates) in each.iter().enumerate() {
            finding.all.add(fates);
            finding.has_barrier |= !fates.may(Fates::ACCEPT);
            if nth >= handshake.len() {
                finding.later.add(fates);
                finding.has_later_barrier |= !fates.may(Fates::ACCEPT);
            }
        }
        finding
    }

    /// More detail about the flow would not change the judgement.
    fn is_final(&self) -> bool {
        !self.all.doubt.is_open || self.is_refused()
    }

    fn is_refused(&self) -> bool {
        self.first.is_within(Fates::DROP) || self.first.is_within(Fates::REJECT)
    }
}

/// The fates of each kind of packet in a flow, which rules may keep from connection tracking.
pub fn fates_of(ruleset: &Ruleset, traffic: &Traffic, kinds: &[(Way, Segment)]) -> Vec<Fates> {
    let walk = |tracking, heeds_untrack| -> Vec<Fates> {
        let packets = (kinds.iter()).map(|&(way, kind)| Packet::new(traffic, way, kind, tracking));
        (packets.map(|packet| walk::fates(ruleset, &packet, heeds_untrack))).collect()
    };
    let mut each = walk(Tracking::Tracked, true);
    if each.iter().all(|fates| fates.is_within(Fates::UNTRACK)) {
        each = walk(Tracking::Untracked, false);
    } else if each.iter().any(|fates| fates.may(Fates::UNTRACK)) {
        let is_open = each.iter().any(|fates| fates.doubt.is_open);
        each = walk(Tracking::Unknown, false);
        each[0].doubt.is_open |= is_open;
    }
    each
}

/// Remembers its findings until the rules change.
#[derive(Default)]
pub struct Judge {
    findings: FxHashMap<(Traffic, Packets), Finding>,
}

impl Judge {
    /// Asks first about all flows like this one, and adds detail only while the answer depends on
    /// it. So a server's clients, or the connections to one server, mostly share one finding.
    pub fn flow(
        &mut self,
        ruleset: &Ruleset,
        (flow, connection_mark): (&Flow, u32),
        device: Device,
        packets: Packets,
        route_back: impl FnOnce() -> Option<u32>,
    ) -> Judgement {
        let ipv6 = flow.local.is_ipv6();
        if let Some(why) = unreadable(ruleset, ipv6) {
            return Judgement::Kernel(why.clone());
        }
        let is_server = match packets {
            Packets::Connecting => false,
            Packets::Accepting => true,
            _ => flow.local.port() < flow.remote.port(),
        };
        let mut traffic = Traffic {
            connection_mark,
            ..to_port(flow.local, device)
        };
        let mut finding = is_server.then(|| self.find(ruleset, traffic, packets));
        if !finding.is_some_and(|it| it.is_final()) {
            (traffic.remote, traffic.route_back) = (end(flow.remote), route_back());
            let client = if is_server { flow.remote } else { flow.local };
            let [high, low] = client.port().to_be_bytes().map(Some);
            for port in [[None, None], [high, None], [high, low]] {
                match is_server {
                    true => traffic.remote.port = port,
                    false => traffic.local.port = port,
                }
                if (finding.insert(self.find(ruleset, traffic, packets))).is_final() {
                    break;
                }
            }
        }
        let finding = finding.unwrap_or_default();
        let name = |fates: Fates| describe(ruleset, ipv6, fates.cause);
        if finding.all.is_within(Fates::ACCEPT) {
            Judgement::Accepted
        } else if finding.is_refused() {
            Judgement::Refused(name(finding.first), finding.first.rejection)
        } else if !finding.later.is_within(Fates::ACCEPT) {
            Judgement::Kernel(name(finding.later))
        } else if finding.first.is_within(Fates::TRANSLATE) {
            Judgement::Kernel(name(finding.first))
        } else {
            Judgement::AfterHandshake(name(finding.all))
        }
    }

    /// [`Judgement::Accepted`] if some clients are accepted, and a client's flow tells whether it is
    /// accepted or refused.
    pub fn listener(
        &mut self,
        ruleset: &Ruleset,
        local: SocketAddr,
        device: Device,
        forwards: bool,
    ) -> Judgement {
        let ipv6 = local.is_ipv6();
        if let Some(why) = unreadable(ruleset, ipv6) {
            return Judgement::Kernel(why.clone());
        }
        let finding = self.find(ruleset, to_port(local, device), Packets::Accepting);
        let forwarded = match forwards {
            true => self.find(ruleset, to_port(local, device), Packets::Forwarded),
            false => finding,
        };
        let name = |fates: Fates| describe(ruleset, ipv6, fates.cause);
        let is_plain = |fates: Fates| fates.is_within(Fates::PLAIN) && !fates.doubt.is_random;
        // A bridge runs the prerouting hook before its rings get the frame.
        let is_target = || {
            let subsystems = ruleset.subsystems_for(ipv6).into_iter();
            (subsystems.flat_map(|it| &it.uses.translated_ports))
                .any(|ports| ports.contains(&local.port()))
        };
        if is_plain(finding.first) && !finding.first.may(Fates::ACCEPT) {
            Judgement::Refused(name(finding.first), finding.first.rejection)
        } else if finding.first.is_within(Fates::TRANSLATE) {
            Judgement::Kernel(name(finding.first))
        } else if finding.has_later_barrier {
            Judgement::Kernel(name(finding.later))
        } else if !is_plain(finding.all) || finding.has_barrier {
            Judgement::AfterHandshake(name(finding.all))
        } else if !is_plain(forwarded.all) || forwarded.has_barrier {
            Judgement::AfterHandshake(name(forwarded.all))
        } else if device.is_stacked && is_target() {
            Judgement::AfterHandshake(Filtering("a rule may translate to its port".into()))
        } else {
            Judgement::Accepted
        }
    }

    fn find(&mut self, ruleset: &Ruleset, traffic: Traffic, packets: Packets) -> Finding {
        if self.findings.len() >= MOST_CACHED {
            self.findings.clear();
        }
        *(self.findings.entry((traffic, packets)))
            .or_insert_with(|| Finding::of(ruleset, &traffic, packets))
    }
}

/// The first rule that could act on any of a family's TCP, stray packets included.
pub fn first_acting(ruleset: &Ruleset, ipv6: bool) -> Option<Filtering> {
    if let Some(why) = unreadable(ruleset, ipv6) {
        return Some(why.clone());
    }
    let traffic = Traffic::any(ipv6);
    let [connecting, later] = Packets::Connecting.kinds();
    let [accepting, _] = Packets::Accepting.kinds();
    let cause = [accepting, connecting, later]
        .concat()
        .into_iter()
        .find_map(|(way, kind)| {
            let packet = Packet::new(&traffic, way, kind, Tracking::Unknown);
            walk::fates(ruleset, &packet, false).cause
        });
    cause.map(|cause| describe(ruleset, ipv6, Some(cause)))
}

/// What keeps every flow of a family on the kernel.
pub fn barrier(ruleset: &Ruleset, ipv6: bool) -> Option<Filtering> {
    unreadable(ruleset, ipv6).cloned().or_else(|| {
        let finding = Finding::of(ruleset, &Traffic::any(ipv6), Packets::Established);
        (finding.has_later_barrier).then(|| describe(ruleset, ipv6, finding.later.cause))
    })
}

pub fn unreadable(ruleset: &Ruleset, ipv6: bool) -> Option<&Filtering> {
    (ruleset.subsystems_for(ipv6).into_iter()).find_map(|it| it.unreadable.as_ref())
}

fn end(address: SocketAddr) -> End {
    End {
        address: Some(address.ip()),
        port: address.port().to_be_bytes().map(Some),
    }
}

/// Every flow with this local end.
fn to_port(local: SocketAddr, device: Device) -> Traffic {
    Traffic {
        local: end(local),
        device: Some(device),
        ..Traffic::any(local.is_ipv6())
    }
}

fn describe(ruleset: &Ruleset, ipv6: bool, cause: Option<Cause>) -> Filtering {
    describe_for("TCP", ruleset, ipv6, cause)
}

/// It leaves out the rule's number, which changes with every ban.
pub fn describe_for(
    protocol: &str,
    ruleset: &Ruleset,
    ipv6: bool,
    cause: Option<Cause>,
) -> Filtering {
    let text = cause.and_then(|cause| {
        let subsystem = ruleset.subsystems_for(ipv6)[usize::from(cause.subsystem)];
        let chain = &subsystem.chains.get(cause.chain as usize)?.name;
        let verb = match cause.kind {
            Fates::DROP => "drop",
            Fates::REJECT => "reject",
            Fates::TRANSLATE => "translate",
            Fates::ENCRYPT => "protect or block",
            _ => "alter or record",
        };
        Some(match cause.is_policy {
            true if cause.kind == Fates::DROP => format!("{chain} drops by default"),
            true => format!("{chain} may {verb} {protocol}"),
            false => format!("{chain} has a rule that may {verb} {protocol}"),
        })
    });
    Filtering(text.unwrap_or_else(|| format!("the firewall may act on {protocol}")))
}
