//! A process's first datagram, and what it leaves when it is killed.

use std::io::ErrorKind;
use std::net::SocketAddr;

use warmwire_e2e::{PORT, datagrams};
use warmwire_harness::{Backend, on_each_backend};

use super::{Puppet, assert_carried, client_ip, far_socket, group, in_both_families, wildcard};

on_each_backend!(
    that carries_udp:
    the_first_sendto_finds_everything_ready,
    a_killed_process_leaves_nothing
);

fn the_first_sendto_finds_everything_ready(backend: Backend) {
    for stage in in_both_families(backend) {
        let (far, log) = (far_socket(&stage, PORT), stage.write("verbs.log", ""));
        let mut puppet = Puppet::spawn(
            stage
                .server
                .program(Puppet::PROGRAM)
                .env("SOFTVERBS_LOG", &log),
        );
        // The software device's control-path calls, but for the service thread's.
        let own = format!("{0} {0} ", puppet.process.id());
        let calls = || -> Vec<_> {
            let log = std::fs::read_to_string(&log).unwrap();
            log.lines()
                .filter(|line| line.starts_with(&own))
                .map(String::from)
                .collect()
        };
        // An answer shows that `main` has begun.
        puppet.order("nothing close");
        let warming = calls();
        let to = SocketAddr::new(client_ip(&stage), PORT);
        puppet.order(&format!("query open {}\nquery send {to} 0 1", to.ip()));
        let (_, from) = far.recv_from(&mut [0]).unwrap();
        datagrams::send(&far, from, 1..2).unwrap();
        assert_eq!(puppet.order("query receive 1"), "1..2");
        assert_carried(&stage.server);
        assert_eq!(calls(), warming);
        assert_eq!(warming.is_empty(), backend != Backend::Verbs);
    }
}

fn a_killed_process_leaves_nothing(backend: Backend) {
    for stage in in_both_families(backend) {
        let (mut puppet, far) = (Puppet::start(&stage), far_socket(&stage, 0));
        let feed = group(&stage, 1).ip().to_string();
        far.connect(stage.address).unwrap();
        puppet.order(&format!("feed bind {}\nfeed join {feed}", wildcard(&stage)));
        datagrams::send(&far, stage.address, 0..10).unwrap();
        assert_eq!(puppet.order("feed receive 5"), "0..5");
        assert_carried(&stage.server);
        assert!(stage.server.sh("ip maddress").contains(&feed));

        puppet.process.signal(libc::SIGKILL);
        stage.server.assert_nothing_is_left();
        assert_eq!(stage.server.sh("ss -Huan"), "");
        assert!(!stage.server.sh("ip maddress").contains(&feed));
        datagrams::send(&far, stage.address, 0..1).unwrap();
        assert_eq!(
            far.recv(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        let successor = stage
            .server
            .enter(|| datagrams::bind(stage.address, false))
            .unwrap();
        datagrams::send(&far, stage.address, 7..8).unwrap();
        assert_eq!(datagrams::receive(&successor, 1).unwrap(), [7]);
    }
}
