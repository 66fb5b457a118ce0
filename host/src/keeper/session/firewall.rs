//! What the host's firewall says, and doing in its place what it would.

use std::io;

use rustix::io::Errno;
use warmwire_ring::descriptor::Descriptor;
use warmwire_stack::Flow;

use super::Session;
use crate::keeper::protocol::Request;
use crate::network::netlink::Subscription;
use crate::network::{Filtering, Rejection, Ruleset, Tracked, conntrack};

impl Session {
    /// What the firewall would do to IPv4 and to IPv6, as the keeper reads it now.
    pub fn firewall(&self) -> io::Result<[Option<Filtering>; 2]> {
        Ok(self.main.call(&Request::Firewall, &[])?.0)
    }

    /// The firewall's rules and their version, unless that is `known`.
    pub(crate) fn rules_since(&self, known: Option<u64>) -> io::Result<Option<(u64, Ruleset)>> {
        Ok(self.main.call(&Request::Rules(known), &[])?.0)
    }

    /// A socket that tells when the nftables ruleset changes.
    pub(crate) fn firewall_news(&self) -> io::Result<Subscription> {
        let ((), mut sockets) = self.main.call(&Request::FirewallNews, &[])?;
        Ok(Descriptor::keep(sockets.pop().ok_or(Errno::PROTO)?)?.into())
    }

    pub(crate) fn track(
        &self,
        flow: &Flow,
        order: conntrack::Order,
    ) -> io::Result<Option<Tracked>> {
        Ok(self.main.call(&Request::Track(*flow, order), &[])?.0)
    }

    /// Answers an IP packet of `flow`, which arrived on `interface`, as a rule that rejects it would.
    pub fn reject(
        &self,
        flow: &Flow,
        interface: u32,
        ip_packet: &[u8],
        rejection: Rejection,
    ) -> io::Result<()> {
        let raw = self
            .forwarder
            .socket(flow.local.is_ipv6())
            .ok_or(Errno::PERM)?;
        Ok(crate::reject::send(
            raw,
            (flow, interface),
            ip_packet,
            rejection,
        )?)
    }
}
