//! The manual's container on the host's network, beside Docker's own rules and bridge.

use warmwire_harness::Backend::{Kernel, Verbs};
use warmwire_harness::{Host, PATIENCE, time_limit};

use crate::firewall_tools::load;
use crate::rig::*;

#[test]
fn the_manuals_container_for_verbs_is_offloaded_behind_dockers_rules() {
    let _limit = time_limit(PATIENCE);
    let (net, neighbour) = (Verbs.pair(), Host::new());
    net.client.link("docker0", &neighbour, "eth0", "");
    net.client.sh("ip address add 203.0.113.1/24 dev docker0");
    load(&net.client, "docker.iptables");
    let mut far = Puppet::serving(&net.server, Kernel);
    let mut container = net.client.preloaded(Verbs, "setpriv");
    container.args(["--bounding-set=-all,+net_raw,+net_admin", "--inh-caps=-all"]);
    container.arg(PUPPET).env("WARMWIRE_INTERFACES", "eth0");
    let mut near = Puppet::spawn(&net.client, Verbs, &mut container);
    near.must(&format!("serve {ANY}"));
    near.calls(V4);
    carried(&net.client, Verbs, || far.calls(NEAR_V4));
    assert_eq!(near.process.stderr(), "");
}
