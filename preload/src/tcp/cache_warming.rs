//! Runs the code of a connection without a peer, so that the real one finds it in the caches.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use warmwire_host::network::RouteQuery;
use warmwire_stack::{
    Config, Flow, Instant, ListenAddress, ListenerId, Options, Path, ReadMode, Stack, Verdict,
};

use super::Tcp;
use crate::sys;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const PATH: Path = Path {
    next_hop: Some(MAC),
    mtu: 1500,
    hop_limit: 64,
};
const FLOW: Flow = Flow {
    local: SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2)), 2),
    remote: SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), 1),
};

/// Runs before `main`, and on a thread that has spun for long: other work on the machine evicts the
/// code that a spin skips.
pub fn run(tcp: &Tcp) {
    let (Some(host), Some(mut scratch)) = (tcp.host(), tcp.scratch.try_lock()) else {
        return;
    };
    if let Some(mut network) = host.network.try_lock() {
        let _ = network.has_news();
        let _ = network.route(&RouteQuery::to(FLOW.remote.ip()));
    }
    let scratch = scratch.get_or_insert_with(|| Box::new(Scratch::new()));
    scratch.converse(sys::now());
}

/// Two stacks that talk only to each other. Nothing of theirs reaches a ring.
pub struct Scratch {
    client: Stack,
    server: Stack,
    listener: Option<ListenerId>,
}

impl Scratch {
    fn new() -> Self {
        let [client, mut server] =
            [(); 2].map(|()| Stack::new(Config::new(MAC, [0; 32]), sys::now()));
        let address = ListenAddress {
            port: FLOW.remote.port(),
            address: None,
            ipv4: true,
            ipv6: false,
        };
        Self {
            listener: server.listen(address, 1, &Options::default()).ok(),
            client,
            server,
        }
    }

    /// Opens a connection, passes a message each way, and forgets it.
    fn converse(&mut self, now: Instant) -> Option<()> {
        let Self { client, server, .. } = self;
        let near = client.connect(now, FLOW, PATH, &Options::default()).ok()?;
        carry(now, client, server);
        carry(now, server, client);
        carry(now, client, server);
        let far = server.accept(now, self.listener?)?;
        let mut message = [0; 64];
        let mut pass = |from: &mut Stack, sender, to: &mut Stack, receiver| {
            from.send(now, sender, &[IoSlice::new(&message)], false)
                .ok()?;
            carry(now, from, to);
            to.receive(
                now,
                receiver,
                &mut [IoSliceMut::new(&mut message)],
                ReadMode::Consume,
            )
            .ok()
        };
        let passed = pass(client, near, server, far).and(pass(server, far, client, near));
        for (stack, id) in [(client, near), (server, far)] {
            stack.forget(id);
            stack.handle_timers(now);
        }
        passed.map(drop)
    }
}

fn carry(now: Instant, from: &mut Stack, to: &mut Stack) {
    let mut buffer = [0; 256];
    while let Some(sent) = from.poll_transmit(now, &mut buffer) {
        let frame = &buffer[..sent.len];
        if let Verdict::Opening { .. } = to.handle_frame(now, frame, false) {
            to.handle_opening(now, frame, PATH);
        }
    }
    while to.poll_event().is_some() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_conversation_gets_to_its_end_and_leaves_nothing() {
        let mut scratch = Scratch::new();
        for _ in 0..100 {
            assert_eq!(scratch.converse(sys::now()), Some(()));
        }
        assert_eq!(
            scratch.client.flows().chain(scratch.server.flows()).count(),
            0
        );
    }
}
