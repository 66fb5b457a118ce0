//! Runs in which the peer's sockets are the probe's own, so that shared memory carries each connection.

use std::sync::LazyLock;

use super::setting;
use super::socket::Socket;
use super::sys::*;
use super::tcp_info::TcpInfo;

/// More than any connection needs in order to count as busy.
const MOST_ROUNDS: usize = 5000;
const PROVING_ROUNDS: usize = 40;

pub fn is_same_host() -> bool {
    static IS: LazyLock<bool> = LazyLock::new(|| setting::<u8>("SAME_HOST").is_some());
    *IS
}

/// The library's `warmwire_v1_is_offloaded`, if it is loaded.
fn is_offloaded() -> Option<extern "C" fn(c_int) -> c_int> {
    // SAFETY: the name is a C string, and `warmwire.h` gives the function this type.
    unsafe { std::mem::transmute(dlsym(RTLD_DEFAULT, c"warmwire_v1_is_offloaded".as_ptr())) }
}

/// Keeps a new connection busy until it is in shared memory, and proves from the kernel's counters
/// that it is. Without the library, proves that the check can fail.
#[track_caller]
pub fn make_busy(ours: &Socket, peer: &Socket) {
    if !is_same_host() {
        return;
    }
    let round = || {
        for (from, to) in [(ours, peer), (peer, ours)] {
            assert_eq!(from.send(b"w", 0).count(), Some(1));
            to.wait_for(POLLIN);
            assert_eq!(to.recv(1, 0).bytes, b"w");
        }
    };
    let is_shared = || is_offloaded().is_none_or(|it| it(ours.fd) + it(peer.fd) == 2);
    (0..MOST_ROUNDS)
        .take_while(|_| !is_shared())
        .for_each(|_| round());
    round();
    // The host's counters would include other threads' connections, which are not yet busy.
    let sent = || -> usize {
        let of = |end: &Socket| TcpInfo::in_kernel(end.fd).data_segments_sent() as usize;
        of(ours) + of(peer)
    };
    let before = sent();
    (0..PROVING_ROUNDS).for_each(|_| round());
    let segments = sent() - before;
    assert!(
        (segments < PROVING_ROUNDS) == is_offloaded().is_some(),
        "the kernel sent {segments} segments in {PROVING_ROUNDS} round trips"
    );
}
