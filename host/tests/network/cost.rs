//! A benchmark. `docs/network.md` has its command.

use std::hint::black_box;
use std::io::Write;
use std::time::{Duration, Instant};

use warmwire_harness::Process;
use warmwire_host::network::{Network, RouteQuery};

use crate::rig::{address, follow, index_of, ip_batch, on_host};
use crate::routes::many_routes;

fn timed<T>(samples: &mut Vec<Duration>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    samples.push(start.elapsed());
    result
}

fn report(title: &str) {
    const LOOKUPS: u32 = 1000;
    let [mut open, mut refresh, mut close, mut v4, mut v6] = [const { Vec::new() }; 5];
    let [mut first, mut again] = [const { Vec::new() }; 2];
    for _ in 0..101 {
        let mut network = timed(&mut open, || Network::open().unwrap());
        timed(&mut refresh, || network.refresh());
        for (samples, to) in [(&mut v4, "203.0.113.1"), (&mut v6, "2001:db8:ffff::1")] {
            let query = RouteQuery::to(address(to));
            let mut look_up = || black_box(network.route(black_box(&query))).unwrap();
            timed(samples, || (0..LOOKUPS).for_each(|_| _ = look_up()));
            *samples.last_mut().unwrap() /= LOOKUPS;
        }
        let (interface, local) = (
            index_of(&network, "eth0"),
            "198.51.100.1:53".parse().unwrap(),
        );
        let mut judge =
            || black_box(network.judge_datagrams(interface, black_box(local), None)).unwrap();
        timed(&mut first, &mut judge);
        timed(&mut again, || (0..LOOKUPS).for_each(|_| judge()));
        *again.last_mut().unwrap() /= LOOKUPS;
        timed(&mut close, || drop(network));
    }
    println!("{title}");
    let names = [
        "open",
        "idle refresh",
        "drop",
        "IPv4 route",
        "IPv6 route",
        "judge UDP",
        "and again",
    ];
    for (name, mut samples) in names
        .into_iter()
        .zip([open, refresh, close, v4, v6, first, again])
    {
        samples.sort();
        println!(
            "  {name:12} median {:9.1?}, worst {:9.1?}",
            samples[50], samples[100]
        );
    }
}

#[test]
#[ignore = "a benchmark"]
fn opening_looking_up_and_dropping() {
    on_host(|host, _| {
        host.sh("ip route add default via 198.51.100.9; ip route add default via 2001:db8::9");
        report("default routes");
        host.sh("iptables-nft -t nat -A OUTPUT -d 127.0.0.11 -j REDIRECT
                 iptables-legacy -w -t nat -A OUTPUT -d 127.0.0.11 -j REDIRECT");
        report("and harmless firewall rules");
        ip_batch(host, &[], &many_routes(10_000)).success();
        report("and 10,000 routes of each family");
    });
}

#[test]
#[ignore = "a benchmark"]
fn dropping_just_after_an_nftables_deletion() {
    on_host(|host, _| {
        let mut nft = Process::spawn(host.command("nft").arg("-i"));
        for held in [false, true] {
            let mut samples = Vec::new();
            for _ in 0..21 {
                let mut network = Network::open().unwrap();
                let slow = network.slow_to_close().filter(|_| held);
                let _copies: Vec<_> = slow.map(|fd| fd.try_clone_to_owned().unwrap()).collect();
                let table = "table ip t { chain c { type filter hook input priority 0; drop; }; }";
                for (command, filtered) in [(table, true), ("delete table ip t", false)] {
                    writeln!(nft.stdin(), "{command}").unwrap();
                    follow(&mut network, |it| it.filtered(false).is_some() == filtered);
                }
                timed(&mut samples, || drop(network));
            }
            samples.sort();
            println!(
                "drop after a deletion, copies held: {held}, median {:.1?}",
                samples[10]
            );
        }
    });
}
