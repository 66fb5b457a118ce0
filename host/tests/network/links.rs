//! Which interfaces a ring may serve. Not every kernel can make VLANs and bonds, which are tested in
//! a guest, or VRFs, which are tested beside the parser.

use warmwire_host::network::{Network, Unsuitable};

use crate::rig::{index_of, on_host};

#[test]
fn only_plain_ethernet_is_suitable() {
    on_host(|host, _| {
        let network = &mut Network::open().unwrap();
        host.sh("ip link add bridge0 type bridge
                 ip link set eth1 master bridge0
                 ip link add macvlan0 link eth0 type macvlan
                 ip link add vxlan0 type vxlan id 1 dstport 4789
                 ip link set eth2 arp off");
        assert!(network.refresh().links);
        let objection = |network: &Network, name| {
            let link = network.link(index_of(network, name)).unwrap();
            link.unsuitable.clone()
        };
        for (name, wanted) in [
            ("eth0", None),
            ("bridge0", None),
            ("macvlan0", None),
            ("lo", Some(Unsuitable::Loopback)),
            ("eth1", Some(Unsuitable::BridgePort)),
            ("eth2", Some(Unsuitable::NoArp)),
            ("vxlan0", Some(Unsuitable::Tunnel("vxlan".into()))),
        ] {
            assert_eq!(objection(network, name), wanted, "{name}");
        }
        // The bridge reports this as the deletion of a link.
        host.sh("ip link set eth1 nomaster");
        assert!(network.refresh().links);
        assert_eq!(objection(network, "eth1"), None);
    });
}
