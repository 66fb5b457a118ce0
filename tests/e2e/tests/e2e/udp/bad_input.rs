//! Damaged datagrams, bursts and floods.

use std::net::SocketAddr;
use std::thread;

use smoltcp::wire::UdpPacket;
use socket2::{Domain, Protocol, Socket, Type};
use warmwire_e2e::{PORT, Stage, datagrams, skip, traffic};
use warmwire_harness::{Backend, on_each_backend};

use super::{Puppet, assert_carried, client_ip, far_socket, in_both_families, stage, wildcard};

on_each_backend!(
    that carries_udp:
    bad_lengths_and_checksums_are_counted_and_dropped,
    a_buffer_keeps_10000_unread_datagrams,
    a_flood_fills_only_its_own_buffer,
    a_sender_that_outruns_the_link_hears_of_room,
);

const HEADER: usize = 8;
const WHOLE: usize = HEADER + datagrams::LEN;

/// A numbered datagram with its header, which claims `len` bytes. Its checksum is right if they exist.
fn forged(stage: &Stage, number: u32, len: usize) -> Vec<u8> {
    let mut packet =
        UdpPacket::new_unchecked([vec![0; HEADER], datagrams::numbered(number)].concat());
    packet.set_src_port(PORT);
    packet.set_dst_port(PORT);
    packet.set_len(WHOLE as u16);
    packet.fill_checksum(&client_ip(stage).into(), &stage.address.ip().into());
    packet.set_len(len as u16);
    packet.into_inner()
}

fn bad_lengths_and_checksums_are_counted_and_dropped(backend: Backend) {
    for stage in in_both_families(backend) {
        let mut puppet = Puppet::start(&stage);
        puppet.order(&format!("feed bind {}", wildcard(&stage)));
        let open = || {
            Socket::new(
                Domain::for_address(stage.address),
                Type::RAW,
                Some(Protocol::UDP),
            )
        };
        let raw = stage.client.enter(open).unwrap();
        let altered = |number, at: usize, bytes: &[u8]| {
            let mut packet = forged(&stage, number, WHOLE);
            packet[at..at + bytes.len()].copy_from_slice(bytes);
            packet
        };
        for packet in [
            forged(&stage, 0, WHOLE),
            forged(&stage, 100, WHOLE + 1),
            forged(&stage, 101, 65_535),
            forged(&stage, 102, HEADER - 1),
            altered(103, WHOLE - 1, b"x"),
            altered(104, 0, b"x"),
            // What follows the stated length is padding.
            [&forged(&stage, 1, WHOLE)[..], b"padding"].concat(),
            // Only IPv4 allows a datagram to have no checksum.
            altered(2, 6, &[0, 0]),
        ] {
            raw.send_to(&packet, &SocketAddr::new(stage.address.ip(), 0).into())
                .unwrap();
        }
        puppet.settle(&stage);
        let (good, bad_checksums) = if stage.address.is_ipv4() {
            ("0..3", 2)
        } else {
            ("0..2", 3)
        };
        assert_eq!(puppet.order("feed drain"), good);
        assert_carried(&stage.server);
        if stage.server.offloads() {
            assert_eq!(
                ["bad_length", "bad_checksum"].map(|name| puppet.counted(name)),
                [3, bad_checksums]
            );
        } else {
            assert_eq!(stage.server.udp_counters().in_errors, 3 + bad_checksums);
        }
    }
}

/// The sender waits for the ring to be emptied, so the outcome does not depend on speed.
/// `scripts/bench udp-feed` sends the burst without a pause.
fn a_buffer_keeps_10000_unread_datagrams(backend: Backend) {
    const BUFFER: usize = 8 << 20;
    let stage = stage(Backend::Kernel, backend);
    let (mut puppet, sender) = (Puppet::start(&stage), far_socket(&stage, 0));
    let granted = puppet.order(&format!(
        "feed bind {}\nfeed buffer {BUFFER}",
        stage.address
    ));
    if granted != (2 * BUFFER).to_string() {
        return skip("a buffer beyond net.core.rmem_max needs real root");
    }
    for first in (0..10_000).step_by(200) {
        datagrams::send(&sender, stage.address, first..first + 200).unwrap();
        puppet.settle(&stage);
    }
    assert_eq!(puppet.order("feed drain"), "0..10000");
    assert_carried(&stage.server);
}

fn a_flood_fills_only_its_own_buffer(backend: Backend) {
    const FLOOD: u32 = 10_000;
    const BUFFER: usize = 32_768;
    let stage = stage(Backend::Kernel, backend);
    let (mut puppet, sender) = (Puppet::start(&stage), far_socket(&stage, 0));
    let (flooded, other) = (stage.address, SocketAddr::new(stage.address.ip(), PORT + 1));
    puppet.order(&format!(
        "flooded bind {flooded}
         flooded buffer {BUFFER}
         other bind {other}
         other echo
         session serve-tcp {flooded}"
    ));
    // No datagram of the other socket is lost, though the flooded one is full nearly all the time.
    for round in 0..FLOOD / 100 {
        datagrams::send(&sender, flooded, round * 100..(round + 1) * 100).unwrap();
        datagrams::send(&sender, other, round..round + 1).unwrap();
        assert_eq!(datagrams::receive(&sender, 1).unwrap(), [round]);
    }
    let dropped = puppet.stat(PORT)["drops"].as_u64().unwrap() as u32;
    let kept = FLOOD - dropped;
    assert!(
        (1..=2 * BUFFER / datagrams::LEN).contains(&(kept as usize)),
        "{kept} were kept"
    );
    if stage.server.offloads() {
        assert_eq!(puppet.counted("buffer_full"), u64::from(dropped));
    }
    // A flood with no pause may overrun the ring, as it may a card's, but TCP gets through.
    let session = stage.connect();
    thread::scope(|scope| {
        scope.spawn(|| datagrams::send(&sender, flooded, FLOOD..4 * FLOOD).unwrap());
        traffic::talk(&session, 200).unwrap();
    });
    assert_eq!(
        puppet.order(&format!("flooded receive {kept}")),
        format!("0..{kept}")
    );
    assert_carried(&stage.server);
    stage.server.assert_began_offloaded();
}

fn a_sender_that_outruns_the_link_hears_of_room(backend: Backend) {
    let stage = stage(Backend::Kernel, backend);
    let _far = far_socket(&stage, PORT);
    (stage.server).sh("tc qdisc add dev eth0 root tbf rate 1mbit burst 2k limit 100m");
    let to = SocketAddr::new(client_ip(&stage), PORT);
    let has_filled =
        Puppet::start(&stage).order(&format!("feed open {}\nfeed outrun {to}", to.ip()));
    // The frames of the other rings do not wait in that queue.
    if [Backend::Kernel, Backend::Packet].contains(&backend) {
        assert_eq!(has_filled, "true");
    }
    assert_carried(&stage.server);
}
