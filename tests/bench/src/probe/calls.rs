//! Single calls for callgrind to count. It finds the `measured_` functions by name.

use std::fs::File;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};
use rustix::thread::move_into_link_name_space;
use warmwire_harness::SERVER_V4;

use super::MESSAGE;
use crate::plan::PORT;

const CALLS: usize = 100;
/// Exchanges before each counted one. Writing out a count takes so long that timers expire and the
/// service thread takes the lane, and the next count must not depend on that.
const LEAD_IN: usize = 40;

/// The peer is a kernel socket of this same thread. veth delivers within the sender's system call,
/// so each message is in the ring before `recv` starts, and no waiting is counted.
pub fn exchange(peer_namespace: &Path) {
    let listener = listen_in(peer_namespace).expect("a listener in the peer's host");
    let stream = TcpStream::connect((SERVER_V4, PORT)).expect("connect");
    stream.set_nodelay(true).expect("TCP_NODELAY");
    let peer = retry_on_intr(|| net::accept(&listener)).expect("accept");
    let mut message = [0; MESSAGE];
    for is_counted in counted_calls() {
        assert_eq!(net::send(&peer, &message, SendFlags::empty()), Ok(MESSAGE));
        let moved = match is_counted {
            true => measured_exchange(stream.as_raw_fd(), &mut message),
            false => receive_and_send(stream.as_raw_fd(), &mut message),
        };
        assert_eq!(moved, MESSAGE as isize);
        assert_eq!(
            net::recv(&peer, &mut message, RecvFlags::WAITALL),
            Ok((MESSAGE, MESSAGE))
        );
    }
}

/// For each exchange, whether it is counted.
pub fn counted_calls() -> impl Iterator<Item = bool> {
    (0..CALLS).flat_map(|_| (0..=LEAD_IN).map(|nth| nth == LEAD_IN))
}

pub fn pass_through() {
    // libc's `write` takes a longer way in a process that has ever had a second thread.
    std::thread::spawn(|| ()).join().expect("no panic");
    let null = File::create("/dev/null").expect("/dev/null");
    (0..CALLS).for_each(|_| assert_eq!(measured_pass_through(null.as_raw_fd()), 1));
}

/// A kernel socket of another host.
pub fn socket_in(
    namespace: &Path,
    family: AddressFamily,
    kind: SocketType,
) -> std::io::Result<OwnedFd> {
    let (home, away) = (
        File::open("/proc/thread-self/ns/net")?,
        File::open(namespace)?,
    );
    move_into_link_name_space(away.as_fd(), None)?;
    let socket = net::socket(family, kind, None)?;
    move_into_link_name_space(home.as_fd(), None)?;
    Ok(socket)
}

pub fn listen_in(namespace: &Path) -> std::io::Result<OwnedFd> {
    let listener = socket_in(namespace, AddressFamily::INET, SocketType::STREAM)?;
    net::bind(&listener, &SocketAddr::from((SERVER_V4, PORT)))?;
    net::listen(&listener, 1)?;
    Ok(listener)
}

#[unsafe(no_mangle)]
#[inline(never)]
fn measured_exchange(fd: RawFd, message: &mut [u8; MESSAGE]) -> isize {
    receive_and_send(fd, message)
}

#[inline(always)]
fn receive_and_send(fd: RawFd, message: &mut [u8; MESSAGE]) -> isize {
    // SAFETY: `message` has the stated length.
    let (received, sent) = unsafe {
        (
            libc::recv(fd, message.as_mut_ptr().cast(), MESSAGE, 0),
            libc::send(fd, message.as_ptr().cast(), MESSAGE, 0),
        )
    };
    received.min(sent)
}

#[unsafe(no_mangle)]
#[inline(never)]
fn measured_pass_through(fd: RawFd) -> isize {
    // SAFETY: the literal has that one byte. `black_box` prevents a tail call.
    std::hint::black_box(unsafe { libc::write(fd, c"x".as_ptr().cast(), 1) })
}
