//! The emulated network cards of a guest that `scripts/guest` has started.

use std::process::Command;

use crate::{Host, run, wait_until};

/// Moves two cards of `model`, which are joined only to each other, into two hosts, and names them
/// `name` there. They are left down, and go back to the guest when their host is dropped, so tests
/// that use them must run one at a time. Where `--nics` names a model twice, `nth` chooses the pair.
pub fn take_cards(model: &str, nth: usize, hosts: [&Host; 2], name: &str) {
    let models = std::env::var("GUEST_NICS").unwrap_or_default();
    let pairs = models.split(' ').enumerate();
    let Some((pair, _)) = pairs.filter(|(_, other)| *other == model).nth(nth) else {
        panic!("this test needs `scripts/guest --nics {model}`");
    };
    for (end, host) in (1..).zip(hosts) {
        let address = format!("02:00:00:01:{pair:02x}:{end:02x}");
        let mut card = None;
        wait_until("the last test has given its cards back", || {
            card = find(&address);
            card.is_some()
        });
        let (card, netns) = (card.expect("just found"), host.netns_path());
        run(Command::new("ip").args(["link", "set", "dev", &card, "netns", &netns])).success();
        host.sh(&format!("ip link set dev {card} name {name} mtu 1500"));
    }
}

/// The name of the guest's own interface that has this hardware address.
fn find(address: &str) -> Option<String> {
    let listing = run(Command::new("ip").args(["-brief", "link"])).success();
    let line = listing.stdout.lines().find(|line| line.contains(address))?;
    Some(line.split(' ').next()?.to_owned())
}
