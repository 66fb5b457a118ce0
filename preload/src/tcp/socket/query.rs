//! The questions about a socket that its placeholder cannot answer.

use std::ffi::{c_int, c_ulong};
use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::*;
use rustix::io::Errno;
use smallvec::SmallVec;
use warmwire_host::stats::{self, Carrier};
use warmwire_stack::{Congestion, State as Phase};

use super::{Connected, Stage, TcpSocket, connect, timestamping};
use crate::descriptors::{Entry, Reason};
use crate::sys::kernel::SIOCOUTQNSD;
use crate::sys::outcome::{Outcome, Stop};
use crate::tcp::info;
use crate::transport::{Timestamps, describe_kernel_socket};

pub fn local_address(socket: &TcpSocket) -> Outcome<SocketAddr> {
    match socket.stage()? {
        Stage::Connected(connected) => {
            let local = connected.locked.stack.flow(connected.id).local;
            return Ok(present(connected, local));
        }
        Stage::Unconnected(mut fresh) => connect::look_up_port(socket.tcp, fresh.get()),
        Stage::OnKernel(on_kernel) => return on_kernel.local_address(),
        Stage::Listening(_) => {}
    }
    Err(Stop::Kernel)
}

pub(super) fn peer_address(connected: Connected) -> Outcome<SocketAddr> {
    let (stack, id) = (&connected.locked.stack, connected.id);
    if matches!(
        stack.state(id),
        Phase::SynSent | Phase::Closed | Phase::TimeWait
    ) {
        return Err(Errno::NOTCONN.into());
    }
    let remote = stack.flow(id).remote;
    Ok(present(connected, remote))
}

fn present(mut connected: Connected, address: SocketAddr) -> SocketAddr {
    let interface = connected.locked.lane.interface.index;
    connected.attributes().present(address, interface)
}

/// The value of an option, unless the placeholder has it.
pub fn option(socket: &TcpSocket, level: c_int, name: c_int) -> Outcome<SmallVec<[u8; 16]>> {
    let file = &socket.file;
    let mut connected = match socket.stage()? {
        Stage::Connected(connected) => connected,
        Stage::OnKernel(on_kernel) => return on_kernel.option(level, name),
        Stage::Listening(listening) if (level, name) == (IPPROTO_TCP, TCP_INFO) => {
            let waiting = listening.waiting();
            return Ok(file
                .with_fd(|fd| Ok(info::of_listener(fd, waiting)))?
                .into());
        }
        _ => return Err(Stop::Kernel),
    };
    if Timestamps::is_timestamping(level, name)
        && let Some(value) = timestamping::read(connected.attributes().options().timestamps, name)
    {
        return Ok(value);
    }
    let (key, id) = (connected.key, connected.id);
    let (state, port) = connected.locked.parts();
    if (level, name) == (IPPROTO_TCP, TCP_INFO) {
        port.commit_batch(state);
    }
    let attributes = &mut state.connections[key].attributes;
    let (stack, now, options) = (&mut state.stack, port.now, &attributes.options().stack);
    let number = match (level, name) {
        (SOL_SOCKET, SO_ERROR) => (stack.take_failure(id))
            .or_else(|| stack.take_soft_failure(id))
            .map_or(0, |failure| failure.errno()),
        // The kernel counts its overhead too.
        (SOL_SOCKET, SO_SNDBUF) if options.send_buffer.is_none() => {
            2 * stack.info(now, id).send_buffer as c_int
        }
        (SOL_SOCKET, SO_RCVBUF) if options.receive_buffer.is_none() => {
            2 * stack.info(now, id).receive_buffer as c_int
        }
        (IPPROTO_TCP, TCP_MAXSEG) => stack.info(now, id).send_mss as c_int,
        (IPPROTO_TCP, TCP_WINDOW_CLAMP)
            if attributes.options().extra(false).window_clamp.is_none() =>
        {
            stack.info(now, id).receive_buffer as c_int
        }
        (IPPROTO_TCP, TCP_QUICKACK) => stack.quick_ack(id).into(),
        (IPPROTO_IP, IP_MTU) | (IPPROTO_IPV6, IPV6_MTU) if level == IPPROTO_IP || attributes.v6 => {
            stack.info(now, id).path_mtu as c_int
        }
        (IPPROTO_TCP, TCP_INFO) => {
            return Ok(file
                .with_fd(|fd| Ok(info::encode(&stack.info(now, id), fd)))?
                .into());
        }
        (IPPROTO_TCP, TCP_CONGESTION) => {
            let mut name = SmallVec::from_slice(match options.congestion {
                Congestion::Cubic => b"cubic".as_slice(),
                Congestion::Reno => b"reno",
            });
            name.resize(16, 0);
            return Ok(name);
        }
        _ => {
            attributes.apply_pending_options();
            return Err(Stop::Kernel);
        }
    };
    Ok(SmallVec::from_slice(&number.to_ne_bytes()))
}

/// The answer to an `ioctl` about the queues.
pub(super) fn queue_length(mut connected: Connected, request: c_ulong) -> Outcome<c_int> {
    if request == SIOCOUTQNSD {
        let (state, port) = connected.locked.parts();
        port.commit_batch(state);
    }
    let stack = &connected.locked.stack;
    let (queued, phase) = (stack.queued(connected.id), stack.state(connected.id));
    // Our FIN takes a sequence number until it is acknowledged.
    let fin = usize::from(matches!(
        phase,
        Phase::FinWait1 | Phase::Closing | Phase::LastAck
    ));
    Ok(match request {
        FIONREAD => queued.unread,
        TIOCOUTQ => queued.unsent + queued.unacknowledged + fin,
        SIOCOUTQNSD if queued.unsent > 0 => queued.unsent + fin,
        SIOCOUTQNSD => 0,
        _ => return Err(Stop::Kernel),
    } as c_int)
}

/// This does not count as the program's use of the lane, nor does it compete for the lock's bias.
pub fn describe(socket: &TcpSocket, fd: RawFd) -> Option<stats::Socket> {
    let entry @ Entry::Connected(shortcut) = socket.file.entry() else {
        let Ok(listening) = socket.listening() else {
            let reason = socket.candidate().as_ref().map(|it| it.reason.to_string());
            let carrier = reason.map_or(Carrier::Undecided, |it| Carrier::Kernel(it.into()));
            return describe_kernel_socket(fd, carrier);
        };
        let kernels = |reason: Reason| Carrier::Kernel(reason.to_string().into());
        let mut described =
            describe_kernel_socket(fd, listening.obstacle().map_or(Carrier::Lanes, kernels))?;
        described.receive_queue += listening.waiting() as u64;
        return Some(described);
    };
    let mut locked = socket.tcp.lane(shortcut.lane())?.lock_for_service();
    let (state, port) = locked.parts();
    let id = (socket.file.entry() == entry).then(|| state.connections[shortcut.key()].id)?;
    let (flow, queued) = (state.stack.flow(id), state.stack.queued(id));
    let info = state.stack.info(port.now, id);
    Some(stats::Socket {
        fd,
        carrier: Carrier::Lane(shortcut.lane()),
        state: info.state as u8,
        local: Some(flow.local),
        remote: Some(flow.remote),
        receive_queue: queued.unread as u64,
        send_queue: (queued.unsent + queued.unacknowledged) as u64,
        rtt_us: Some(info.rtt)
            .filter(|rtt| !rtt.is_zero())
            .map(|rtt| rtt.as_micros() as u32),
        retransmits: Some(info.total_retransmits),
    })
}
