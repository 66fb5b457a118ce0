//! The keeper process. It trusts nothing that a client sends.
//!
//! Each session has threads of its own, so a slow or hostile one holds up nobody else.

mod client;
mod farewell;
mod firewall;
mod ports;
mod rights;
mod sockets;
mod worker;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::launch::{CAPABILITIES, DOOR};
use super::line::{self, Message};
use super::protocol::{KNOCK, Privileges};

pub(super) use rights::is_in_our_network;

const MAX_SESSIONS: usize = 4096;
/// Room for every port there is. The limit applies to each session separately.
const DESCRIPTORS: u64 = 1 << 17;

/// Is the keeper, in a process that [`Door::launch`](super::Door::launch) started.
pub fn serve() -> ! {
    // SAFETY: nothing closes this number; if it is not open, every call on it fails.
    let door = unsafe { BorrowedFd::borrow_raw(DOOR) };
    if rustix::net::sockopt::socket_type(door) != Ok(rustix::net::SocketType::SEQPACKET) {
        eprintln!("warmwire: this is a library; load it into a program with LD_PRELOAD");
        exit(2);
    }
    let privileges = settle();
    let mut sessions: Vec<JoinHandle<()>> = Vec::new();
    while let Some(lines) = next_visitor(door) {
        sessions.retain(|session| !session.is_finished());
        if sessions.len() < MAX_SESSIONS {
            sessions.extend(worker::spawn(lines, move |lines| {
                client::serve(lines, privileges)
            }));
        }
    }
    for session in sessions {
        let _ = session.join();
    }
    exit(0)
}

/// Skips the exit handlers of a library whose constructors may not have run.
fn exit(status: i32) -> ! {
    loop {
        // SAFETY: takes no pointer.
        let _ = unsafe { syscalls::syscall!(syscalls::Sysno::exit_group, status) };
    }
}

/// Lets go of what the program bequeathed, and of every capability that we do not need.
fn settle() -> Privileges {
    let _ = process::chdir(c"/");
    let _ = thread::set_name(c"warmwire-keeper");
    let hard = process::getrlimit(Resource::Nofile).maximum;
    let _ = [hard.map(|hard| hard.max(DESCRIPTORS)), hard]
        .into_iter()
        .find(|&most| {
            process::setrlimit(
                Resource::Nofile,
                Rlimit {
                    current: most,
                    maximum: most,
                },
            )
            .is_ok()
        });
    // SAFETY: no other thread allocates yet. With these fixed, the memory of a large hand-off goes
    // back to the kernel, and a session costs no arena.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    let permitted =
        thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted);
    let kept = permitted & CapabilitySet::from_iter(CAPABILITIES);
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    let has_more = thread::capabilities(None)
        .is_ok_and(|held| held.permitted != kept || held.effective != kept);
    if has_more && !crate::seccomp::is_fatal(libc::SYS_capset) {
        let _ = thread::set_capabilities(None, sets);
    }
    // A capability counts only in the user namespace that owns the network, so try them.
    let may_repair = |socket| crate::sockopt::set(socket, libc::SOL_TCP, libc::TCP_REPAIR, &1);
    Privileges {
        net_admin: ports::tcp_socket(rustix::net::AddressFamily::INET)
            .and_then(may_repair)
            .is_ok(),
        net_raw: crate::forward::raw::open(false).is_ok(),
    }
}

/// The lines of the next session, or `None` once nobody has the door.
fn next_visitor(door: BorrowedFd<'_>) -> Option<[OwnedFd; 2]> {
    loop {
        let mut watched = [PollFd::new(&door, PollFlags::IN | PollFlags::RDHUP)];
        let _ = poll(&mut watched, None);
        let is_shut = watched[0].revents().intersects(!PollFlags::IN);
        let (mut knock, mut message) = ([0; KNOCK.len() + 1], Message::default());
        match line::receive_some(door, &mut knock, &mut message) {
            Ok(len) if knock[..len] == *KNOCK => {
                if let Ok(lines) = message.descriptors.try_into() {
                    return Some(lines);
                }
            }
            // An empty message reads like the end of the stream.
            Ok(1..) | Err(Errno::INTR) => {}
            Ok(0) | Err(_) if is_shut => return None,
            Ok(0) | Err(_) => {}
        }
    }
}
