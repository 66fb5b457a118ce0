//! Many groups, many members, and what the switch is told.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use smoltcp::wire::IgmpPacket;
use socket2::{Domain, Protocol, Socket, Type};
use warmwire_e2e::{PORT, Stage, datagrams};
use warmwire_harness::{Backend, CLIENT_V4, Process, on_each_backend};

use super::{Puppet, far_socket, group, in_both_families, stage, takes_multicast, wildcard};

on_each_backend!(
    that carries_udp:
    a_process_hears_1000_groups,
    each_member_gets_each_datagram_once_whether_preloaded_or_not,
    the_switch_hears_of_each_membership,
);

fn wait_for_groups(stage: &Stage, puppet: &mut Puppet, socket: &str) {
    if takes_multicast(&stage.server) {
        puppet.wait_until_offloaded(socket, true);
    }
}

fn a_process_hears_1000_groups(backend: Backend) {
    // The default `net.core.optmem_max` of older kernels allows a socket fewer than 400.
    const EACH: u16 = 250;
    let stage = stage(Backend::Kernel, backend).over_ipv6();
    let (mut puppet, sender) = (Puppet::start(&stage), far_socket(&stage, 0));
    let groups = |socket: u16| socket * EACH..(socket + 1) * EACH;
    for socket in 0..4 {
        let joins =
            groups(socket).map(|nth| format!("\n{socket} join {}", group(&stage, nth).ip()));
        let joins: String = joins.collect();
        puppet.order(&format!(
            "{socket} bind [::]:{}\n{socket} buffer 1000000{joins}",
            PORT + socket
        ));
    }
    let send = |socket: u16| {
        for nth in groups(socket) {
            let to = SocketAddr::new(group(&stage, nth).ip(), PORT + socket);
            datagrams::send(&sender, to, nth.into()..u32::from(nth) + 1).unwrap();
        }
    };
    for socket in 0..4 {
        wait_for_groups(&stage, &mut puppet, &socket.to_string());
        send(socket);
        assert_eq!(
            puppet.order(&format!("{socket} receive {EACH}")),
            format!("{:?}", groups(socket))
        );
    }
    let by_kernel = if takes_multicast(&stage.server) {
        0
    } else {
        1000
    };
    assert_eq!(stage.server.udp_counters().in_datagrams, by_kernel);

    let leaves = groups(1)
        .skip(1)
        .map(|nth| format!("1 leave {}\n", group(&stage, nth).ip()));
    puppet.order(&leaves.collect::<String>());
    send(1);
    puppet.settle(&stage);
    assert_eq!(puppet.order("1 drain"), "250..251");
}

fn each_member_gets_each_datagram_once_whether_preloaded_or_not(backend: Backend) {
    for stage in in_both_families(backend) {
        let (sender, feed) = (far_socket(&stage, 0), group(&stage, 1));
        let plain = Puppet::spawn(&mut stage.server.command(Puppet::PROGRAM));
        // On `packet` the third ring of an interface is a diverted one. On `xdp` only one opens.
        let mut puppets = vec![plain];
        for nth in 0..4 {
            if nth > 0 {
                puppets.push(Puppet::start(&stage));
            }
            for (socket, address) in [("wild", wildcard(&stage)), ("exact", feed)] {
                puppets[nth].order(&format!(
                    "{socket} share {address}\n{socket} join {}",
                    feed.ip()
                ));
                if nth > 0 && nth < 3 {
                    wait_for_groups(&stage, &mut puppets[nth], socket);
                }
            }
        }
        let each_gets = |puppets: &mut [Puppet], numbers: &str| {
            for (nth, puppet) in puppets.iter_mut().enumerate() {
                for socket in ["wild", "exact"] {
                    let got = [format!("{socket} receive 100"), format!("{socket} drain")];
                    assert_eq!(
                        got.map(|order| puppet.order(&order)),
                        [numbers, ""],
                        "{socket} of {nth}"
                    );
                }
            }
        };
        datagrams::send(&sender, feed, 0..100).unwrap();
        each_gets(&mut puppets, "0..100");
        let by_kernel = stage.server.udp_counters().in_datagrams;
        let expected: &[u64] = if takes_multicast(&stage.server) {
            &[200, 400]
        } else {
            &[800]
        };
        assert!(
            expected.contains(&by_kernel),
            "the kernel delivered {by_kernel}"
        );

        // From a preloaded member, which hears itself too.
        puppets[1].order(&format!("wild send {feed} 100 200"));
        each_gets(&mut puppets, "100..200");
        // A member that is killed takes nothing from the others.
        drop(puppets.remove(1));
        datagrams::send(&sender, feed, 200..300).unwrap();
        each_gets(&mut puppets, "200..300");
    }
}

fn the_switch_hears_of_each_membership(backend: Backend) {
    for stage in in_both_families(backend) {
        let mut tcpdump = stage.client.command("tcpdump");
        tcpdump.args("-Z root --immediate-mode -lnv -Q in -i eth0".split(' '));
        let mut switch = Process::spawn(&mut tcpdump);
        switch.wait_for_output("listening on eth0");
        let mut puppet = Puppet::start(&stage);
        let [first, second, third] = [1, 2, 3].map(|nth| group(&stage, nth).ip());
        puppet.order(&format!(
            "feed bind {}\nfeed join {first}\nfeed join {second}",
            wildcard(&stage)
        ));
        switch.wait_for_output(&format!("gaddr {first} to_ex"));
        wait_for_groups(&stage, &mut puppet, "feed");
        // The query goes to the group's own address, which a ring listens to.
        stage.client.sh("ip address add fe80::1/64 dev eth0 nodad");
        stage.client.enter(|| query(first)).unwrap();
        switch.wait_for_output(&format!("gaddr {first} is_ex"));
        assert!(
            !switch.stdout().contains(&format!("gaddr {first} to_in")),
            "{}",
            switch.stdout()
        );
        puppet.order(&format!("feed leave {first}"));
        switch.wait_for_output(&format!("gaddr {first} to_in"));
        if third.is_ipv4() {
            puppet.order(&format!("feed join {third} from {CLIENT_V4}"));
            switch.wait_for_output(&format!("gaddr {third} allow, 1 source"));
        }
        puppet.order("feed close");
        switch.wait_for_output(&format!("gaddr {second} to_in"));
    }
}

/// Asks the link for the members of a group, by IGMPv3 or MLDv2, to answer within 0.1 s.
fn query(group: IpAddr) -> std::io::Result<usize> {
    match group {
        IpAddr::V4(ip) => {
            let igmp = Socket::new(Domain::IPV4, Type::RAW, Some(libc::IPPROTO_IGMP.into()))?;
            let mut message = [[0x11, 1, 0, 0], ip.octets(), [2, 125, 0, 0]].concat();
            IgmpPacket::new_unchecked(&mut message).fill_checksum();
            igmp.send_to(&message, &SocketAddr::new(group, 0).into())
        }
        IpAddr::V6(ip) => {
            let icmp = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
            let link = rustix::net::netdevice::name_to_index(&icmp, "eth0")?;
            icmp.bind(
                &SocketAddrV6::new(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1), 0, 0, link).into(),
            )?;
            let router_alert = [0_u8, 0, 5, 2, 0, 0, 1, 0];
            let (fd, option) = (
                std::os::fd::AsRawFd::as_raw_fd(&icmp),
                router_alert.as_ptr().cast(),
            );
            // SAFETY: the option has eight bytes.
            nix::errno::Errno::result(unsafe {
                libc::setsockopt(fd, libc::SOL_IPV6, libc::IPV6_HOPOPTS, option, 8)
            })?;
            let message = [
                &[130, 0, 0, 0, 0, 100, 0, 0][..],
                &ip.octets(),
                &[2, 125, 0, 0],
            ]
            .concat();
            icmp.send_to(&message, &SocketAddr::new(group, 0).into())
        }
    }
}
