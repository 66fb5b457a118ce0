//! VLANs, bonds and ipvlan, as a guest's kernel makes them. `scripts/test-guests links` runs these.
//!
//! The client host has the library, with `auto` as its backend, and the server host is a plain peer.

/// Turns each named `fn(Cards)` into a module of tests, one for each of the named [`Cards`].
macro_rules! in_a_guest {
    ($($test:ident: $($cards:ident),+;)+) => {$(
        mod $test {$(
            #[test]
            #[ignore = "needs a guest: scripts/test-guests links"]
            fn $cards() {
                $crate::links::cards::$cards(super::$test);
            }
        )+}
    )+};
}

mod bonds;
mod cards;
mod feed;
mod ipvlan;
mod vlans;

use warmwire_harness::Backend::Kernel;
use warmwire_harness::{Host, Pair};

use crate::rig::*;
use cards::Cards;

/// Two hosts that are joined by veth pairs of these names, and have no addresses.
fn joined_by(names: &[&str]) -> Pair {
    let (client, server) = (Host::new(), Host::new());
    (names.iter()).for_each(|name| client.link(name, &server, name, ""));
    Pair { client, server }
}

/// Gives the interfaces of this name, in both hosts, the addresses of a [`Pair`].
fn add_addresses(net: &Pair, name: &str) {
    for (host, number) in [(&net.client, 1), (&net.server, 2)] {
        host.sh(&format!(
            "ip address add 198.51.100.{number}/24 dev {name}
             ip address add 2001:db8::{number}/64 dev {name} nodad"
        ));
    }
}

/// The kernel's list of a host's packet sockets, of which every kind of ring here has its own.
fn rings(host: &Host) -> Vec<String> {
    let listing = host.sh("cat /proc/net/packet");
    let inodes = listing
        .lines()
        .skip(1)
        .flat_map(|it| it.split(' ').next_back());
    let mut inodes = Vec::from_iter(inodes.map(String::from));
    inodes.sort();
    inodes
}

/// A program in the client host, with a connection that it made and one that it accepted.
struct Session<'a> {
    net: &'a Pair,
    near: Puppet<'a>,
    far: Puppet<'a>,
}

impl<'a> Session<'a> {
    #[track_caller]
    fn open(net: &'a Pair, cards: Cards, interface: &str) -> Self {
        let mut far = Puppet::serving(&net.server, Kernel);
        let mut near = cards.start(&net.client, interface);
        near.must(&format!("serve {ANY}"));
        near.calls(V6);
        carried(&net.client, cards.backend(), || far.calls(NEAR_V4));
        Self { net, near, far }
    }

    /// Runs `change` while both connections stream, and checks that they go on afterwards. The
    /// kernel must carry none of it.
    #[track_caller]
    fn streams_through(&mut self, change: impl FnOnce()) {
        let before = self.net.client.tcp_counters();
        let mut both = [&mut self.near, &mut self.far];
        (both.iter_mut()).for_each(|it| it.order("stream 300000"));
        change();
        for puppet in both {
            assert_eq!(puppet.answer(), "ok ");
            puppet.must("talk");
        }
        let counters = self.net.client.tcp_counters() - before;
        assert!(counters.is_offloaded(), "{counters:?}");
        assert_eq!(counters.out_rsts, 0);
    }
}
