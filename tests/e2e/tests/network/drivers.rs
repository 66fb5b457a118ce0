//! Real drivers, on the emulated cards of a guest. `scripts/test-guests drivers` runs these.
//!
//! The client host has the library, and the server host is a plain peer.

use std::net::UdpSocket;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use warmwire_e2e::Stage;
use warmwire_e2e::servers::{curl, nginx};
use warmwire_e2e::traffic::{assert_pattern, pattern};
use warmwire_harness::Backend::{self, Kernel, Packet, Xdp};
use warmwire_harness::{
    CLIENT_V4, Host, PATIENCE, Pair, Process, SERVER_V4, library, run, time_limit,
};

use crate::rig::*;

/// IPv4, and TCP with timestamps.
const TCP_HEADERS: usize = 52;
const UDP_HEADERS: usize = 28;
const LARGEST_ZERO_COPY_MTU: usize = 3034;

macro_rules! on_cards {
    ($($model:ident: $($test:ident),+;)+) => {$(
        mod $model {$(
            #[test]
            #[ignore = "needs a guest: scripts/test-guests drivers"]
            fn $test() {
                let _limit = super::time_limit(super::PATIENCE * 8);
                super::$test(stringify!($model));
            }
        )+}
    )+};
}

on_cards! {
    igb:
        auto_and_doctor_disturb_nothing,
        zero_copy_carries_every_size_at_mtu_1500,
        zero_copy_carries_its_longest_frames,
        at_mtu_9000_xdp_is_refused_and_auto_carries_every_size,
        curl_downloads_from_nginx_with_zero_copy_at_both_ends,
        main_begins_once_the_carrier_is_back,
        the_longest_ring_of_the_card_is_filled;
    virtio:
        auto_and_doctor_disturb_nothing,
        zero_copy_carries_every_size_at_mtu_1500,
        zero_copy_carries_its_longest_frames,
        at_mtu_9000_xdp_is_refused_and_auto_carries_every_size,
        curl_downloads_from_nginx_with_zero_copy_at_both_ends;
}

fn carrier_changes(host: &Host) -> String {
    host.sh("cat /sys/class/net/eth0/carrier_changes")
}

/// The kernel's own account of the host's XDP sockets.
fn xdp_sockets(host: &Host) -> String {
    host.sh("ss --xdp --all --extended")
}

#[track_caller]
fn assert_zero_copy(host: &Host) {
    let sockets = xdp_sockets(host);
    assert!(
        sockets.contains("zc:1") && !sockets.contains("zc:0"),
        "{sockets}"
    );
}

/// Runs `work` while datagrams of each size in turn bounce between the two kernels. Nothing sends
/// them again, so one that is lost, cut or altered fails the test. Goes on until all `sizes` are done.
fn beside_plain_traffic(net: &Pair, sizes: std::ops::RangeInclusive<usize>, work: impl FnOnce()) {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let near = net.client.enter(|| UdpSocket::bind((CLIENT_V4, 7001)));
    let far = net.server.enter(|| UdpSocket::bind((SERVER_V4, 7001)));
    let (near, far) = (near.unwrap(), far.unwrap());
    for (socket, peer) in [(&near, &far), (&far, &near)] {
        socket.connect(peer.local_addr().unwrap()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
    }
    let (bytes, mut buffer) = (pattern(2 * sizes.end()), vec![0; sizes.end() + 1]);
    let mut bounce = |len: usize| {
        for (from, to) in [(&far, &near), (&near, &far)] {
            let sent = &bytes[len..2 * len];
            from.send(sent).unwrap();
            let got = to.recv(&mut buffer);
            let got =
                got.unwrap_or_else(|error| panic!("a plain datagram of {len} bytes: {error}"));
            assert!(
                buffer[..got] == *sent,
                "a plain datagram of {len} bytes was harmed"
            );
        }
    };
    let is_finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            sizes.clone().for_each(&mut bounce);
            // From here on it only watches for a gap, and leaves the processor to the work.
            for len in sizes
                .clone()
                .rev()
                .cycle()
                .take_while(|_| !is_finished.load(Relaxed))
            {
                bounce(len);
                thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        let _finish = Finish(&is_finished);
        work();
    });
}

/// Has `program` exchange segments of every size from `least` up, as client and then as server.
fn carries_every_size(
    net: &Pair,
    program: &mut Puppet,
    backend: Backend,
    least: usize,
    mtu: usize,
) {
    let mss = mtu - TCP_HEADERS;
    let mut peer = Puppet::serving(&net.server, Kernel);
    let exchange = |caller: &mut Puppet, target| {
        caller.must(&format!("connect {target}"));
        // The kernel keeps its segments below half of the largest window that it has seen.
        caller.must("stream 200000");
        assert_eq!(caller.must("mss"), mss.to_string());
        // In parts, since the harness waits only so long for an answer.
        for first in (least..=mss).step_by(1000) {
            caller.must(&format!("sizes {first} {}", mss.min(first + 999)));
        }
    };
    program.must(&format!("serve {ANY}"));
    beside_plain_traffic(net, least..=mtu - UDP_HEADERS, || {
        carried(&net.client, backend, || {
            exchange(program, V4);
            exchange(&mut peer, NEAR_V4);
        });
    });
    // Full-sized TCP segments of another program, while ours is idle.
    let mut plain = Puppet::start(&net.client, Kernel);
    plain.calls(V4);
    plain.must("stream 200000");
}

fn auto_and_doctor_disturb_nothing(model: &str) {
    let net = Pair::on_cards(model, 1500);
    let _server = Puppet::serving(&net.server, Kernel);
    let before = carrier_changes(&net.client);
    beside_plain_traffic(&net, 1400..=1472, || {
        let mut program = Puppet::with(&net.client, Packet, &[("WARMWIRE_BACKEND", "auto")]);
        program.logs("passed over the xdp backend on eth0: it is used only on request");
        program.calls(V4);
        program.must("stream 200000");
        assert!(!traces(&net.client).contains("xdp"));
        program.process.wait().success();
        for (backend, says) in [("auto", "eth0: packet"), ("xdp", "the driver offers it")] {
            let mut doctor = net.client.command(library("warmwire"));
            let report = run(doctor.arg("doctor").env("WARMWIRE_BACKEND", backend)).success();
            assert!(report.stdout.contains(says), "{}", report.stdout);
        }
    });
    assert_eq!(carrier_changes(&net.client), before);
}

fn zero_copy_carries(model: &str, least: usize, mtu: usize) {
    let net = Pair::on_cards(model, mtu);
    let mut program = Puppet::start(&net.client, Xdp);
    assert_zero_copy(&net.client);
    carries_every_size(&net, &mut program, Xdp, least, mtu);
}

fn zero_copy_carries_every_size_at_mtu_1500(model: &str) {
    zero_copy_carries(model, 1, 1500);
}

fn zero_copy_carries_its_longest_frames(model: &str) {
    zero_copy_carries(model, 2900, LARGEST_ZERO_COPY_MTU);
}

/// Neither driver has zero-copy for frames that span several buffers.
fn at_mtu_9000_xdp_is_refused_and_auto_carries_every_size(model: &str) {
    let net = Pair::on_cards(model, 9000);
    let before = carrier_changes(&net.client);
    Puppet::start(&net.client, Xdp).logs("an MTU of 9000 does not fit");
    let mut program = Puppet::with(&net.client, Packet, &[("WARMWIRE_BACKEND", "auto")]);
    carries_every_size(&net, &mut program, Packet, 1, 9000);
    assert_eq!(carrier_changes(&net.client), before);
}

fn curl_downloads_from_nginx_with_zero_copy_at_both_ends(model: &str) {
    const LEN: usize = 5_000_000;
    let stage = Stage::on(Pair::on_cards(model, 1500), Xdp, Xdp).over_ipv6();
    stage.write("file", pattern(LEN));
    let _nginx = nginx(&stage);
    assert_zero_copy(&stage.server);
    let mut curl = curl(&stage, &stage.client, "file");
    curl.args(["--output", &stage.path("copy")]);
    let log = run(curl.env("WARMWIRE_LOG", "debug")).success().stderr;
    assert!(log.contains("ZeroCopy"), "{log}");
    assert_pattern(&stage.read("copy"), LEN);
    stage.assert_carried();
}

/// The emulated card is back sooner than a program starts. So the link is held dormant, as it is
/// during 802.1X authentication, until the library is seen to wait.
fn main_begins_once_the_carrier_is_back(model: &str) {
    let net = Pair::on_cards(model, 1500);
    let before = carrier_changes(&net.client);
    net.client.sh("ip link set eth0 mode dormant state dormant");
    let mut cat = net.client.preloaded(Xdp, "cat");
    cat.envs([("WARMWIRE_PREWARM", "always"), ("WARMWIRE_LOG", "info")]);
    let mut cat = Process::spawn(cat.arg("/sys/class/net/eth0/operstate"));
    cat.wait_for_output("waiting for the carrier of eth0");
    net.client.sh("ip link set eth0 mode default state up");
    let done = cat.wait().success();
    assert_eq!(done.stdout, "up\n", "{}", done.stderr);
    assert!(!done.stderr.contains("no carrier"), "{}", done.stderr);
    assert_ne!(
        carrier_changes(&net.client),
        before,
        "the link never went down"
    );
}

/// A driver that finds the fill ring empty asks for a system call at every poll. With too little
/// locked memory it does find it so, which shows that the kernel counts that.
fn the_longest_ring_of_the_card_is_filled(model: &str) {
    let net = Pair::on_cards(model, 1500);
    net.client.sh("ethtool -G eth0 rx 4096");
    let _server = Puppet::serving(&net.server, Kernel);
    let ran_dry = |limits: &str| {
        // The library enters only after the limits are set.
        let mut command = net.client.command("prlimit");
        command.args(limits.split(' ')).arg("env");
        for (name, value) in Xdp.preload(&mut Command::new(PUPPET)).get_envs() {
            command.arg(format!("{}={}", name.display(), value.unwrap().display()));
        }
        let mut program = Puppet::spawn(&net.client, Xdp, command.arg(PUPPET));
        program.calls(V4);
        assert_zero_copy(&net.client);
        let sockets = xdp_sockets(&net.client);
        program.process.wait().success();
        let mut counts = sockets.split("rx fill ring empty:").skip(1);
        counts.any(|count| !count.starts_with("0,"))
    };
    assert!(!ran_dry("--memlock=unlimited"));
    assert!(ran_dry(
        "--memlock=12000000 setpriv --bounding-set=-ipc_lock"
    ));
    net.client.sh("ethtool -G eth0 rx 256");
}
