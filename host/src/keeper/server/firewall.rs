//! Reading the firewall and mending connection tracking, for a process that may no longer.

use std::os::fd::{AsFd, OwnedFd};

use rustix::net::netlink::NETFILTER;
use warmwire_stack::Flow;

use crate::keeper::protocol::Refusal;
use crate::network::conntrack::{self, Order};
use crate::network::netlink::Channel;
use crate::network::{Firewall, Ruleset, Tracked};

/// Follows the firewall from the first time that the client asks about it.
#[derive(Default)]
pub struct Proxy(Option<Firewall>);

impl Proxy {
    fn firewall(&mut self) -> Result<&mut Firewall, Refusal> {
        Ok(match &mut self.0 {
            Some(firewall) => firewall,
            none => none.insert(Firewall::open(None)?),
        })
    }

    pub fn refreshed(&mut self) -> Result<&Firewall, Refusal> {
        let firewall = self.firewall()?;
        firewall.refresh(None);
        Ok(firewall)
    }

    pub fn rules_since(&mut self, known: Option<u64>) -> Result<Option<(u64, Ruleset)>, Refusal> {
        let rules = self.refreshed()?.rules_since(known);
        Ok(rules.map(|(version, rules)| (version, rules.clone())))
    }

    pub fn news(&mut self) -> Result<OwnedFd, Refusal> {
        let notifications = self.firewall()?.subscribe_for_another()?;
        Ok(rustix::io::fcntl_dupfd_cloexec(notifications.as_fd(), 0)?)
    }

    /// Any flow may be looked up, but only the session's own changed.
    pub fn track(
        &mut self,
        flow: &Flow,
        order: Order,
        is_own: bool,
    ) -> Result<Option<Tracked>, Refusal> {
        if !is_own && !matches!(order, Order::Find) {
            return Err(Refusal::NotHeld(flow.local.port()));
        }
        Ok(self.firewall()?.track(flow, order)?)
    }
}

/// Deletes what connection tracking has on the flows of a process that died. An entry from before a
/// take-over would make the peers' answers invalid, and stay for days.
pub fn forget(flows: &[(Flow, u32)]) {
    if !flows.is_empty()
        && let Ok(mut kernel) = Channel::open(Some(NETFILTER))
    {
        for (flow, _) in flows {
            let _ = conntrack::run(&mut kernel, flow, Order::Forget);
        }
    }
}
