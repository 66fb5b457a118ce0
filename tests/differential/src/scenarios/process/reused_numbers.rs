//! A blocked call keeps its socket when another thread gives its number to another file.

use crate::probe::child::Companion;
use crate::probe::counters::KernelActivity;
use crate::probe::prelude::*;
use crate::probe::transcript::section;
use crate::scenarios::handoff::demote;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_send_goes_on).per_family(),
    scenario!(a_send_goes_on_although_disturbed)
        .once()
        .hands_off(),
    scenario!(a_sendfile_goes_on).once(),
    scenario!(a_sendfile_goes_on_although_disturbed)
        .once()
        .hands_off(),
    scenario!(a_recv_goes_on),
    scenario!(a_recv_goes_on_although_disturbed)
        .once()
        .hands_off(),
    scenario!(an_accept_goes_on).per_family(),
    scenario!(an_accept_goes_on_although_disturbed)
        .once()
        .uses_kernel(),
    scenario!(a_connect_goes_on).once(),
    scenario!(a_connect_goes_on_although_disturbed)
        .once()
        .uses_kernel(),
];

/// More than the buffers at both ends hold.
const LEN: usize = 600_000;

/// What else happens to the socket while the call is blocked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Disturbance {
    None,
    ForkedChild,
    HandOffBeforeClose,
    HandOffAfterClose,
}

/// What takes the number.
#[derive(Clone, Copy, Debug)]
enum Successor {
    UnixSocket,
    Connection,
    ConnectionByDup2,
    Listener,
}

const DISTURBANCES: [Disturbance; 3] = [
    Disturbance::ForkedChild,
    Disturbance::HandOffBeforeClose,
    Disturbance::HandOffAfterClose,
];
const SUCCESSORS: [Successor; 4] = [
    Successor::UnixSocket,
    Successor::Connection,
    Successor::ConnectionByDup2,
    Successor::Listener,
];

#[derive(Clone, Copy)]
struct Case {
    net: Net,
    disturbance: Disturbance,
    successor: Successor,
}

impl Case {
    fn each(net: Net, disturbances: &[Disturbance], successors: &[Successor], run: fn(Self)) {
        for &disturbance in disturbances {
            for &successor in successors {
                section(&format!("{net:?}, {disturbance:?}, {successor:?}"));
                run(Self {
                    net,
                    disturbance,
                    successor,
                });
            }
        }
    }

    /// Blocks in `call`, gives the number of `ours` away, and then lets `release` end the call.
    fn run<T: Send>(
        self,
        ours: Socket,
        call: impl FnOnce(&Socket) -> T + Send,
        release: impl FnOnce(),
    ) -> T {
        let (number, mut taken) = (Socket::borrowed(ours.fd), None);
        let result = while_blocked(
            || call(&number),
            |_| {
                taken = Some(self.give_away(ours));
                release();
            },
        );
        let (mut successor, far) = taken.expect("the action has run");
        if let Successor::Listener = self.successor {
            see!(successor.poll_for(POLLIN, 0));
            successor = Socket::from(successor.accept());
        }
        successor.wait_for(POLLIN);
        see!(
            successor.read(99),
            successor.write(b"from the successor"),
            far.read(99)
        );
        result
    }

    /// Returns the number's new file, on which something waits, and its far end.
    fn give_away(self, ours: Socket) -> (Socket, Socket) {
        let fd = ours.fd;
        let _child = (self.disturbance == Disturbance::ForkedChild).then(Companion::idle);
        if self.disturbance == Disturbance::HandOffBeforeClose {
            demote(&ours);
        }
        let is_late = self.disturbance == Disturbance::HandOffAfterClose;
        let copy = is_late.then(|| Socket::from(call!(dup(fd))));
        let (successor, far) = self.replace(ours);
        assert_eq!(successor.fd, fd);
        far.write(b"for the successor").must();
        successor.wait_for(POLLIN);
        copy.iter().for_each(demote);
        (successor, far)
    }

    fn replace(self, ours: Socket) -> (Socket, Socket) {
        let (fd, net) = (ours.fd, Net::new(self.net.family, End::Connecting));
        let free = |ours: Socket| (ours.close().must(), Socket::fill_numbers_below(fd));
        match self.successor {
            Successor::UnixSocket => (free(ours), Socket::unix_pair()).1,
            Successor::Connection => (free(ours), net.connection()).1,
            Successor::Listener => {
                let listener = (free(ours), net.listener()).1;
                let far = net.dial(&listener);
                (listener, far)
            }
            Successor::ConnectionByDup2 => {
                let (other, far) = net.connection();
                call!(dup2(other.fd, fd)).must();
                (ours, far)
            }
        }
    }
}

fn transmit(case: Case, call: impl FnOnce(&Socket) -> Outcome + Send) {
    let (ours, peer) = case.net.connection();
    ours.set(SOL_SOCKET, SO_SNDBUF, 32_768).must();
    see!(case.run(ours, call, || see!(peer.drain(0, LEN))));
}

fn blocked_send(case: Case) {
    let bytes = pattern(0, LEN);
    transmit(case, |ours| ours.send(&bytes, MSG_NOSIGNAL));
}

fn blocked_sendfile(case: Case) {
    let file = Socket::file();
    file.write(&pattern(0, LEN)).must();
    transmit(case, |ours| {
        let mut offset: off_t = 0;
        call!(sendfile(ours.fd, file.fd, &raw mut offset, LEN))
    });
}

fn blocked_recv(case: Case) {
    let (ours, peer) = case.net.connection();
    peer.deliver(b"before, ", &ours);
    let release = || see!(peer.write(b"after"));
    see!(case.run(ours, |ours| ours.recv(13, MSG_WAITALL), release));
    peer.wait_for(POLLIN);
    see!(peer.read(99));
}

fn blocked_accept(case: Case) {
    let listener = case.net.listener();
    // This proves that the listener is offloaded.
    drop(case.net.accept(&listener));
    let (address, peer) = (case.net.address_of(&listener), case.net.peer_socket());
    let release = || see!(peer.connect(address), peer.write(b"the right client"));
    let accepted = Socket::from(case.run(listener, Socket::accept, release));
    see!(accepted.read(99), case.net.peer_socket().connect(address));
}

fn blocked_connect(case: Case) {
    let (ours, listener) = (case.net.socket(), case.net.peer_listener());
    let before = KernelActivity::now();
    listener.deafen();
    let release = || listener.hear();
    see!(case.run(ours, |ours| ours.connect(listener.local()), release));
    let peer = listener.accept_as_peer();
    peer.wait_for(POLLIN);
    see!(peer.read(99));
    // The successor is offloaded even if the first socket went to the kernel with its SYN.
    before.assert_offloaded_at_least(1, 2);
}

fn a_send_goes_on(net: Net) {
    Case::each(net, &[Disturbance::None], &SUCCESSORS, blocked_send);
}

fn a_send_goes_on_although_disturbed(net: Net) {
    Case::each(net, &DISTURBANCES, &SUCCESSORS, blocked_send);
}

fn a_sendfile_goes_on(net: Net) {
    Case::each(net, &[Disturbance::None], &SUCCESSORS, blocked_sendfile);
}

fn a_sendfile_goes_on_although_disturbed(net: Net) {
    Case::each(net, &DISTURBANCES, &SUCCESSORS[..2], blocked_sendfile);
}

fn a_recv_goes_on(net: Net) {
    Case::each(net, &[Disturbance::None], &SUCCESSORS, blocked_recv);
}

fn a_recv_goes_on_although_disturbed(net: Net) {
    Case::each(net, &DISTURBANCES, &SUCCESSORS, blocked_recv);
}

fn an_accept_goes_on(net: Net) {
    Case::each(net, &[Disturbance::None], &SUCCESSORS, blocked_accept);
}

fn an_accept_goes_on_although_disturbed(net: Net) {
    Case::each(net, &DISTURBANCES, &SUCCESSORS, blocked_accept);
}

/// Each case waits a second for the next SYN, so there are few.
fn a_connect_goes_on(net: Net) {
    Case::each(
        net,
        &[Disturbance::None],
        &SUCCESSORS[1..3],
        blocked_connect,
    );
}

fn a_connect_goes_on_although_disturbed(net: Net) {
    Case::each(
        net,
        &DISTURBANCES,
        &[Successor::Connection],
        blocked_connect,
    );
}
