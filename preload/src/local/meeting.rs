//! How the two ends of a connection find each other, and come to share memory with nobody else.
//!
//! They meet at an abstract Unix address that is named after the connection. The first to come
//! listens, and the second calls. Any process can do either, so that is only a hint. The proof is a
//! *mark* on each TCP socket, which only its holder can set, and which the other end reads from the kernel:
//!
//! 1. The caller binds a random name, marks its TCP socket with that, and connects.
//! 2. The listener checks that the peer's TCP socket has the mark of the name that called. Only then
//!    does it mark its own socket with the answer to that, and send the memory.
//! 3. The caller checks the listener's mark. Its socket has connected only once, so the memory has
//!    come straight from the peer.
//!
//! No step waits, and none sends a byte on the TCP connection.

use std::os::fd::{AsFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use warmwire_host::network::Flow;

use super::budget::Budgeted;
use super::memory::{self, Region};
use super::{Local, kernel_socket};
use crate::descriptors::Reason;
use crate::sys::{self, channel};

/// Every name starts with it. A change to the names, the memory or its use needs a new number, so
/// that two versions that differ never meet.
const PREFIX: &str = "warmwire/1/";
const MARKED: u64 = 1 << 63;
/// Set in the listener's mark. That may outlast the caller's name, so it must never prove a caller.
const ANSWER: u64 = 1;
/// Impostors that one step turns away.
const CALLERS: i32 = 4;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A meeting under way. It must end by [`cancel`](Self::cancel) while the TCP socket is open.
pub struct Meeting {
    socket: Budgeted,
    /// The caller's mark. `None` for the listener.
    mark: Option<u64>,
}

/// What a meeting yields.
pub struct Met {
    /// Carries wake-ups, and hangs up when the peer leaves or dies.
    pub channel: Budgeted,
    pub outgoing: Region,
    pub incoming: Region,
    /// How many bytes had been read from the TCP socket.
    pub bytes_read: u64,
    /// Our TCP socket keeps its mark until the peer has joined.
    pub is_marked: bool,
}

pub enum Progress {
    Waiting(Meeting),
    Met(Met),
    /// Another attempt may succeed.
    Failed(Errno),
    Refused(Reason),
}

fn address(name: std::fmt::Arguments) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{name}").as_bytes())
}

/// The same for both ends. Two IPv6 addresses with their ports are at most 95 bytes.
fn meeting_place(flow: &Flow) -> Result<SocketAddrUnix> {
    let (low, high) = (flow.local.min(flow.remote), flow.local.max(flow.remote));
    address(format_args!("{low}-{high}"))
}

fn mark_of(caller: &SocketAddrUnix) -> Option<u64> {
    let name = str::from_utf8(caller.abstract_name()?).ok()?;
    let mark = u64::from_str_radix(name.strip_prefix(PREFIX)?, 16).ok()?;
    // Another spelling of the number would be another name. A socket with no mark has all ones.
    let is_canonical = address(format_args!("{mark:x}")).ok()? == *caller;
    (is_canonical && mark & (MARKED | ANSWER) == MARKED).then_some(mark)
}

/// Listens or calls, for the TCP socket `fd`.
pub fn begin(local: &Local, fd: RawFd, flow: &Flow) -> Progress {
    let attempt = || {
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
        let (socket, place) = (local.budget.keep(open()?)?, meeting_place(flow)?);
        match net::bind(&socket, &place) {
            Ok(()) => net::listen(&socket, CALLERS)?,
            Err(Errno::ADDRINUSE) => return call(local, fd, flow, socket, &place),
            Err(error) => return Err(error),
        }
        Ok(Progress::Waiting(Meeting { socket, mark: None }))
    };
    attempt().unwrap_or_else(Progress::Failed)
}

fn call(
    local: &Local,
    fd: RawFd,
    flow: &Flow,
    socket: Budgeted,
    place: &SocketAddrUnix,
) -> Result<Progress> {
    if let Err(reason) = local.policy.check_move(flow) {
        // A call without a mark makes the listener look for itself, and so find the true reason.
        let _ = net::connect(&socket, place);
        return Ok(Progress::Refused(reason));
    }
    let mark = (u64::from_ne_bytes(sys::random_bytes()?) | MARKED) & !ANSWER;
    net::bind(&socket, &address(format_args!("{mark:x}"))?)?;
    kernel_socket::set_mark(fd, Some(mark))?;
    let (outcome, mark) = (net::connect(&socket, place), Some(mark));
    let meeting = Meeting { socket, mark };
    Ok(match outcome {
        Ok(()) => Progress::Waiting(meeting),
        Err(error) => {
            meeting.cancel(fd);
            Progress::Failed(error)
        }
    })
}

impl Meeting {
    /// Whether the peer seems to have come.
    pub fn has_called(&self) -> bool {
        self.mark.is_some()
    }

    /// The mark goes before its name is free for another process to take.
    pub fn cancel(self, fd: RawFd) {
        if self.mark.is_some() {
            let _ = kernel_socket::set_mark(fd, None);
        }
    }

    pub fn advance(self, local: &Local, fd: RawFd, flow: &Flow) -> Progress {
        match self.mark {
            None => self.answer(local, fd, flow),
            Some(mark) => self.collect(local, fd, flow, mark),
        }
    }

    fn answer(self, local: &Local, fd: RawFd, flow: &Flow) -> Progress {
        for _ in 0..CALLERS {
            let (channel, name) = match net::acceptfrom_with(&self.socket, FLAGS) {
                Ok(accepted) => accepted,
                Err(Errno::AGAIN) => break,
                Err(error) => return Progress::Failed(error),
            };
            if let Err(reason) = local.policy.check_move(flow) {
                return Progress::Refused(reason);
            }
            let mark = name.and_then(|name| mark_of(&name.try_into().ok()?));
            let Some(mark) = mark.filter(|&mark| local.peer_mark(fd, flow) == Some(mark)) else {
                continue;
            };
            drop(self);
            return offer(local, fd, channel, mark).map_or_else(Progress::Failed, Progress::Met);
        }
        Progress::Waiting(self)
    }

    fn collect(self, local: &Local, fd: RawFd, flow: &Flow, mark: u64) -> Progress {
        let files = match channel::receive(self.socket.as_fd(), &mut [0]) {
            Err(Errno::AGAIN) => return Progress::Waiting(self),
            outcome => outcome.map(|(_, files)| files),
        };
        let _ = kernel_socket::set_mark(fd, None);
        let take = || {
            let is_proved = |_: &_| local.peer_mark(fd, flow) == Some(mark | ANSWER);
            let file = files?.pop().filter(is_proved).ok_or(Errno::ACCESS)?;
            let [incoming, outgoing] = memory::map(&file)?;
            Ok(Met {
                channel: self.socket,
                outgoing,
                incoming,
                bytes_read: kernel_socket::bytes_read(fd).ok_or(Errno::AGAIN)?,
                is_marked: false,
            })
        };
        take().map_or_else(Progress::Failed, Progress::Met)
    }
}

fn offer(local: &Local, fd: RawFd, channel: OwnedFd, mark: u64) -> Result<Met> {
    let (channel, file) = (local.budget.keep(channel)?, memory::create()?);
    let bytes_read = kernel_socket::bytes_read(fd).ok_or(Errno::AGAIN)?;
    let [outgoing, incoming] = memory::map(&file)?;
    kernel_socket::set_mark(fd, Some(mark | ANSWER))?;
    channel::send(channel.as_fd(), &[0], &[file.as_fd()])
        .inspect_err(|_| _ = kernel_socket::set_mark(fd, None))?;
    Ok(Met {
        channel,
        outgoing,
        incoming,
        bytes_read,
        is_marked: true,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_spelling_of_a_name_stands_for_a_mark() {
        let mark = |name: &str| mark_of(&address(format_args!("{name}")).unwrap());
        assert_eq!(mark("80000000000000aa"), Some(MARKED | 0xaa));
        for other in [
            "80000000000000AA",
            "+80000000000000aa",
            "aa",
            "80000000000000ab",
            "ffffffffffffffff",
        ] {
            assert_eq!(mark(other), None, "{other}");
        }
    }

    #[test]
    fn the_longest_addresses_fit_a_name() {
        let end = "[2001:1db8:ffff:ffff:ffff:ffff:ffff:ffff]:65535"
            .parse()
            .unwrap();
        assert!(
            meeting_place(&Flow {
                local: end,
                remote: end
            })
            .is_ok()
        );
    }
}
