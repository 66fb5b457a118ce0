//! What start-up and hand-off cost: `cargo test --release --test keeper timing -- --ignored --nocapture`.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::thread::CapabilitySet;
use warmwire_host::keeper::Door;
use warmwire_ring::DatagramRule;

use crate::checkpoint;
use crate::handoff::{freeze, placement};
use crate::rig::*;

#[derive(Default)]
struct Laps(Vec<(&'static str, Vec<Duration>)>);

impl Laps {
    fn time<T>(&mut self, name: &'static str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        let took = start.elapsed();
        match self.0.iter_mut().find(|(other, _)| *other == name) {
            Some((_, times)) => times.push(took),
            None => self.0.push((name, vec![took])),
        }
        outcome
    }

    fn print(self) {
        for (name, mut times) in self.0 {
            times.sort();
            println!(
                "{name:32} least {:9.1?}  median {:9.1?}",
                times[0],
                times[times.len() / 2]
            );
        }
    }
}

#[test]
#[ignore = "a benchmark"]
fn start_up_and_hand_off() {
    let mut laps = Laps::default();
    with_session(|net, session| {
        let (eth0, placement) = (eth0(), placement());
        println!("idle keeper: {}", status(keeper_of(&net.client), "VmRSS"));
        for _ in 0..21 {
            let door = laps.time("launch", || Door::launch(&launcher())).unwrap();
            let session = laps.time("enter", || door.enter()).unwrap();
            let block = laps
                .time("reserve 256", || session.reserve_ports(&eth0, 256))
                .unwrap();
            let rules = FAMILIES.map(|(local, _)| ports_rule(local, block));
            laps.time("silence", || session.silence(eth0.index, &rules))
                .unwrap();
            let flows = [flow(FAMILIES[0], block.first, 7000)];
            laps.time("exempt", || session.exempt(&flows)).unwrap();
            laps.time("ledger", || session.ledger());
            laps.time("icmp", || session.icmp()).unwrap();
            laps.time("reserve 4096", || session.reserve_ports(&eth0, 4096))
                .unwrap();
            laps.time("leave", || session.leave());
            laps.time("close", || drop((session, door)));

            let door = without(CapabilitySet::NET_ADMIN, || Door::launch(&launcher())).unwrap();
            let session = door.enter().unwrap();
            laps.time("reserve 256 without NET_ADMIN", || {
                session.reserve_ports(&eth0, 256)
            })
            .unwrap();
            drop((session, door));
            warmwire_harness::wait_until("those keepers have left", || {
                net.client.processes().len() == 1
            });
        }
        let (snapshot, _peer) = freeze(session, Link::new(net, session, FAMILIES[0].0));
        for _ in 0..501 {
            let ours = socket(false);
            laps.time("restore", || {
                session.restore(ours.as_fd(), &snapshot, &placement)
            })
            .unwrap();
            checkpoint::take(ours, snapshot.flow);
            let ours = socket(false);
            unprivileged(|| {
                laps.time("restore in the keeper", || {
                    session.restore(ours.as_fd(), &snapshot, &placement)
                })
            })
            .unwrap();
            checkpoint::take(ours, snapshot.flow);
        }
    });
    laps.print();
}

#[test]
#[ignore = "a benchmark"]
fn flow_rules() {
    let mut laps = Laps::default();
    with_session(|_, session| {
        let (index, mut opened) = (eth0().index, open_ring(session));
        let listener = std::net::TcpListener::bind("[::]:80").unwrap();
        session.hold(listener.as_fd()).unwrap();
        let rule = |n: u16| [flow_rule(flow(FAMILIES[0], 80, 1024 + n))];
        for n in 0..5000 {
            let name = match n {
                ..20 => "add, the first 20",
                20..250 => "add, up to 250",
                _ => "add, up to 5,000",
            };
            laps.time(name, || {
                opened.steering.add(&rule(n)).unwrap();
                session.silence(index, &rule(n)).unwrap();
            });
        }
        for n in 0..5000 {
            laps.time("remove", || {
                session.unsilence(index, &rule(n)).unwrap();
                opened.steering.remove(&rule(n));
            });
        }
    });
    laps.print();
}

#[test]
#[ignore = "a benchmark"]
fn silencing_datagrams() {
    let mut laps = Laps::default();
    with_session(|_, session| {
        let index = eth0().index;
        for (standing, names) in [
            (0, ["add", "remove"]),
            (10_000, ["add beside 10,000", "remove beside 10,000"]),
        ] {
            for port in (20_000..20_000 + standing).chain(5000..5201) {
                let socket = std::net::UdpSocket::bind(("::", port)).unwrap();
                let rules = FAMILIES.map(|(ip, _)| DatagramRule::Port {
                    local: (ip, port).into(),
                });
                let add = || {
                    session
                        .silence_datagrams(index, &[socket.as_fd()], &rules)
                        .unwrap()
                };
                if port >= 20_000 {
                    add();
                } else {
                    laps.time(names[0], add);
                    laps.time(names[1], || session.unsilence_datagrams(index, &rules))
                        .unwrap();
                }
            }
        }
    });
    laps.print();
}
