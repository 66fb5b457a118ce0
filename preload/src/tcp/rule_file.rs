//! The rule file's say over new TCP sockets.

use std::net::{IpAddr, SocketAddr};

use warmwire_host::rules::Rule;
use warmwire_stack::ListenAddress;

use crate::descriptors::Reason;
use crate::lane::Host;

#[inline]
pub fn check_client(host: &Host, remote: SocketAddr, source: IpAddr) -> Result<(), Reason> {
    obey(host.rules.forbid_client(remote, (source, 0).into()))
}

pub fn check_server(host: &Host, bound: SocketAddr, answers: &ListenAddress) -> Result<(), Reason> {
    if host.rules.list().is_empty() {
        return Ok(());
    }
    let is_answered = |ip: &IpAddr| match ip {
        IpAddr::V4(_) => answers.ipv4 && !ip.is_loopback(),
        IpAddr::V6(_) => answers.ipv6 && !ip.is_loopback(),
    };
    let network = host.network.lock();
    let own = network.links().flat_map(|link| &link.addresses);
    let own: Vec<_> = own.copied().filter(is_answered).collect();
    obey(host.rules.forbid_server(bound, &own))
}

#[inline]
fn obey(forbidding: Option<&Rule>) -> Result<(), Reason> {
    forbidding.map_or(Ok(()), |rule| {
        tracing::debug!("line {} of the rule file applies: {rule}", rule.line);
        Err(Reason::Rule.naming(format_args!("line {}", rule.line)))
    })
}
