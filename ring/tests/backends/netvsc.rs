//! `verbs` on Azure, where the RDMA device belongs to a member of the interface.
//!
//! A bridge stands in for `netvsc`, with a made-up sysfs. One of its ports is the virtual function,
//! and has a modelled card. The other is the hypervisor's synthetic path.

use rustix::thread::{UnshareFlags, unshare_unsafe};
use warmwire_harness::{Host, PATIENCE, connectx, run, time_limit, wait_until};
use warmwire_ring::Backend::Verbs;
use warmwire_ring::DatagramRule::{Group, Port};

use crate::datagram::Datagram;
use crate::multicast::{group, to_group};
use crate::rig::Family::V4;
use crate::rig::{Lane, Link, PORT, config};
use crate::udp::to_port;
use crate::wire::Wire;

#[test]
fn the_members_device_is_used_and_the_synthetic_path_is_heard() {
    let _limit = time_limit(PATIENCE * 2);
    connectx::rerun(&["--interfaces", "vf0"], || {
        let (link, hypervisor) = (Link::new(), Host::new());
        let direct = link.wire();
        link.near.link("synthetic", &hypervisor, "eth0", "");
        link.near.sh("ip link set eth0 down
             ip link set eth0 name vf0
             ip link add eth0 address 02:00:00:00:00:02 type bridge
             for port in vf0 synthetic; do ip link set $port master eth0 up; done
             ip link set eth0 up");
        wait_until("both ports forward", || {
            link.near.sh("bridge link").matches("forwarding").count() == 2
        });
        let synthetic = Wire::new(&hypervisor);

        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        show_in_sysfs("bridge");
        let refusal = link.try_open(config(Verbs)).err().unwrap().to_string();
        assert!(refusal.contains("no RDMA device serves"), "{refusal}");

        show_in_sysfs("hv_netvsc");
        let mut lane = Lane::new(link.try_open(config(Verbs)).unwrap());
        let capabilities = lane.ring.capabilities();
        assert_eq!((capabilities.backend, capabilities.steals), (Verbs, false));
        for round in 0..100u8 {
            for (path, wire) in [&synthetic, &direct].into_iter().enumerate() {
                let inbound = V4.inbound(PORT, &[round, path as u8]);
                wire.send(&inbound);
                assert_eq!(lane.receive(), inbound);
            }
            lane.send(&V4.outbound(&[round]));
            assert_eq!(direct.receive().payload, [round]);
        }
        lane.expect_nothing_more(&direct);
        assert_eq!(lane.ring.counters().received_frames, 201);

        let datagrams = [to_port(V4, 53), to_group(group(V4, 1), 53)];
        let rules = [
            Port { local: V4.near(53) },
            Group {
                group: group(V4, 1),
            },
        ];
        lane.steering.add_datagrams(&rules).unwrap();
        for wire in [&synthetic, &direct] {
            lane.probe(wire, datagrams.clone().map(|datagram| (datagram, true)));
        }
        let answer = Datagram::new(V4.near(53), V4.far(5000), b"answer");
        lane.send_datagram(&answer);
        assert_eq!(
            direct.receive_as(
                |frame| Datagram::parse(frame, false).filter(|it| it.source.port() == 53)
            ),
            answer
        );

        // Azure takes the virtual function away to service the host.
        link.near.sh("ip link delete vf0");
        wait_until("the ring fails", || lane.ring.maintain().is_err());
    });
}

/// Covers `/sys/class/net` for this thread, with `eth0` as a device of `driver`.
fn show_in_sysfs(driver: &str) {
    let script = format!(
        "mount --make-rslave /; mount -t tmpfs net /sys/class/net; cd /sys/class/net
         for name in eth0 vf0; do
             mkdir -p $name/device
             ip -o link show $name | cut -d: -f1 >$name/ifindex
             echo 02:00:00:00:00:02 >$name/address
         done
         ln -s ../vf0 eth0/lower_vf0
         ln -s ../../../bus/vmbus/drivers/{driver} eth0/device/driver"
    );
    run(std::process::Command::new("sh").args(["-ec", &script])).success();
}
