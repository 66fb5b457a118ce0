//! `setsockopt`.
//!
//! The placeholder takes every option first, so errors, rounding and reading back are the kernel's
//! own, and a hand-off finds the options in place. We then act on what it accepted. The exception is
//! a connection's [usual options](crate::tcp::deferred_options).

use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};

use libc::*;
use rustix::io::Errno;
use rustix::net::SocketFlags;
use warmwire_stack::Readiness;

use super::{Connected, Stage, TcpSocket, timestamping};
use crate::descriptors::{Reason, tcp_socket};
use crate::sys::kernel;
use crate::sys::outcome::{Outcome, Stop};
use crate::tcp::options::{self, Context, Effect, SocketOptions};
use crate::transport::OptionName;
use crate::transport::{SetOption, Timestamps};

pub fn set(socket: &TcpSocket, request: &SetOption) -> Outcome<()> {
    let option = (request.level, request.name);
    let reason = || Reason::SocketOption.naming(OptionName(request.level, request.name));
    if options::conflicts_with_hand_off(request.level, request.name) {
        if let Some(outcome) = switch_off(request) {
            return socket.stage().and(outcome);
        }
        socket.leave(reason());
    }
    let mut stage = socket.stage()?;
    let is_deferred = matches!(stage, Stage::Connected(_))
        && (stage.attributes().deferred_options).add(option, request.value);
    if !is_deferred {
        prepare(&mut stage, option)?;
    }
    let is_connection = matches!(stage, Stage::Connected(_));
    let is_unconnected = matches!(stage, Stage::Unconnected(_));
    let host = socket.tcp.host();
    let default_keepalive = host.map(|host| host.defaults.keepalive);
    let applied = socket.file.with_fd(|fd| {
        let is_timestamping = Timestamps::is_timestamping(option.0, option.1);
        let value = match &mut stage {
            Stage::Connected(it) if is_timestamping => timestamping::apply(it, request, fd)?,
            _ if is_deferred => request.value.into(),
            _ => (request.apply)(fd)?,
        };
        if is_connection && option == (IPPROTO_TCP, TCP_WINDOW_CLAMP) {
            keep_window_clamp(fd, &value, stage.attributes().options())?;
        }
        let context = Context {
            fd,
            is_unconnected,
            can_hand_off: host.is_some_and(|host| host.privileges.net_admin),
            default_keepalive: default_keepalive.unwrap_or_default(),
        };
        let attributes = stage.attributes();
        let effect = match options::apply(attributes.options_mut(), option, &value, &context) {
            Effect::Unknown if options::is_at_default(fd, attributes.v6, option, &value) => {
                Effect::Own
            }
            Effect::Unknown => Effect::Unsupported,
            effect => effect,
        };
        match is_timestamping && timestamping::would_miss_stamps(socket.tcp, &mut stage, fd) {
            true => Ok((Effect::Unsupported, value)),
            false => Ok((effect, value)),
        }
    });
    let (effect, value) = match applied {
        Ok(applied) => applied,
        // The placeholder refuses some options for being unconnected, as it does kernel TLS.
        Err(error @ Errno::NOTCONN) if is_connection => {
            drop(stage);
            return Err(match socket.leave(reason()) {
                true => Stop::Kernel,
                false => error.into(),
            });
        }
        Err(error) => return Err(error.into()),
    };
    if effect == Effect::Inherited && !is_connection {
        stage.attributes().options_mut().pass_on(option, &value);
    }
    let is_timestamp = Timestamps::is_option(option.0, option.1);
    let timestamps = stage.attributes().options().timestamps;
    if is_timestamp && let Stage::Connected(connected) = &mut stage {
        let (state, port) = connected.locked.parts();
        state.follow_timestamps(port, connected.key);
    }
    match stage {
        stage if effect == Effect::Unsupported => {
            drop(stage);
            socket.leave(reason());
        }
        Stage::Listening(listening) => listening.reconcile(),
        Stage::Connected(connected) => update_connection(connected, option, &value),
        stage @ (Stage::Unconnected(_) | Stage::OnKernel(_)) => drop(stage),
    }
    if is_timestamp && !is_connection && effect != Effect::Unsupported {
        timestamping::start_on_all_lanes(socket.tcp, timestamps);
    }
    Ok(())
}

/// Readies the placeholder, or refuses what only an unconnected socket takes.
fn prepare(stage: &mut Stage, option: (c_int, c_int)) -> Outcome<()> {
    match option {
        // The commonest option is cheaper to undo than a placeholder is to replace.
        (IPPROTO_TCP, TCP_NODELAY) => {
            stage.attributes().apply_pending_options();
            stage.attributes().has_set_no_delay = true;
        }
        _ => stage.attributes().alter_placeholder(),
    }
    let v6 = stage.attributes().v6;
    match (stage, option) {
        (Stage::Unconnected(fresh), (IPPROTO_IPV6, IPV6_V6ONLY)) => fresh.get().bind_placeholder(),
        (Stage::Connected(_), (IPPROTO_IPV6, IPV6_V6ONLY)) if v6 => return Err(Errno::INVAL.into()),
        (
            Stage::Connected(_),
            (IPPROTO_TCP, TCP_FASTOPEN | TCP_FASTOPEN_CONNECT | TCP_FASTOPEN_NO_COOKIE),
        ) => {
            return Err(Errno::INVAL.into());
        }
        _ => {}
    }
    Ok(())
}

/// Answers a call that switches off what is off on every socket of ours. The value is not known
/// until the kernel has taken it, so a scratch socket takes it.
fn switch_off(request: &SetOption) -> Option<Outcome<()>> {
    let option = (request.level, request.name);
    if option != (SOL_SOCKET, SO_LOCK_FILTER) && option != (IPPROTO_TCP, TCP_REPAIR) {
        return None;
    }
    let scratch = tcp_socket(false, SocketFlags::CLOEXEC).ok()?;
    match (request.apply)(scratch.as_raw_fd()) {
        Ok(value) => (options::integer(&value, 0) == 0).then_some(Ok(())),
        Err(error) => Some(Err(error.into())),
    }
}

/// A connection's clamp cannot be removed, though its placeholder has just allowed that.
fn keep_window_clamp(fd: RawFd, value: &[u8], old: &SocketOptions) -> Result<(), Errno> {
    if options::integer(value, 0) != 0 {
        return Ok(());
    }
    let clamp = old.extra(false).window_clamp.map_or(0, u32::from);
    kernel::set_option(fd, IPPROTO_TCP, TCP_WINDOW_CLAMP, &clamp.to_ne_bytes())?;
    Err(Errno::INVAL)
}

fn update_connection(mut connected: Connected, option: (c_int, c_int), value: &[u8]) {
    let (key, id) = (connected.key, connected.id);
    let (state, port) = connected.locked.parts();
    if option == (IPPROTO_TCP, TCP_QUICKACK) {
        return (state.stack).set_quick_ack(port.now, id, options::integer(value, 0) != 0);
    }
    let remote = state.stack.flow(id).remote;
    // Earlier writes leave on the earlier terms.
    port.commit_batch(state);
    let all = state.connections[key].attributes.options();
    let (options, extra) = (all.towards(remote), all.extra(remote.is_ipv6()));
    state.stack.set_extra_options(port.now, id, extra);
    state.stack.set_options(port.now, id, &options);
    if (option == (IPPROTO_TCP, TCP_NODELAY) && options.no_delay)
        || (option == (IPPROTO_TCP, TCP_CORK) && !options.cork)
    {
        state.stack.push(id);
    }
    // Linux wakes readers whenever this is set, even to the same value.
    if option == (SOL_SOCKET, SO_RCVLOWAT)
        && (state.stack.has_peer_fin(id)
            || state.stack.queued(id).unread >= options.receive_low_water)
    {
        state.wake_connection(port, id, Readiness::READABLE);
    }
}
