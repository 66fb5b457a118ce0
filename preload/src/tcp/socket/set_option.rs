//! `setsockopt`.
//!
//! The placeholder takes every option first, so errors, rounding and reading back are the kernel's
//! own, and a hand-off finds the options in place. We then act on what it accepted.

use std::ffi::c_int;

use libc::*;
use rustix::io::Errno;
use warmwire_stack::Readiness;

use super::{Connected, Stage, TcpSocket};
use crate::descriptors::Reason;
use crate::sys::outcome::{Outcome, Stop};
use crate::tcp::options::{self, Context, Effect};
use crate::transport::SetOption;

pub fn set(socket: &TcpSocket, request: &SetOption) -> Outcome<()> {
    let option = (request.level, request.name);
    if options::conflicts_with_hand_off(request.level, request.name) {
        socket.leave(Reason::SocketOption);
    }
    let mut stage = socket.stage()?;
    prepare(&mut stage, option)?;
    let is_connection = matches!(stage, Stage::Connected(_));
    let is_unconnected = matches!(stage, Stage::Unconnected(_));
    let default_keepalive = (socket.tcp.host()).map(|host| host.defaults.keepalive);
    let applied = socket.file.with_fd(|fd| {
        let value = (request.apply)(fd)?;
        let context = Context {
            fd,
            is_unconnected,
            default_keepalive: default_keepalive.unwrap_or_default(),
        };
        let effect = options::apply(stage.attributes().options_mut(), option, &value, &context);
        Ok((effect, value))
    });
    let (effect, value) = match applied {
        Ok(applied) => applied,
        Err(error) if is_connection && needs_connected_socket(option, error) => {
            drop(stage);
            return Err(match socket.leave(Reason::SocketOption) {
                true => Stop::Kernel,
                false => error.into(),
            });
        }
        Err(error) => return Err(error.into()),
    };
    if effect == Effect::Inherited && !is_connection {
        let inherited = &mut stage.attributes().options_mut().inherited;
        inherited.retain(|(level, name, _)| (*level, *name) != option);
        inherited.push((request.level, request.name, value.clone()));
    }
    match stage {
        stage if effect == Effect::Unsupported => {
            drop(stage);
            socket.leave(Reason::SocketOption);
        }
        Stage::Listening(listening) => listening.reconcile(),
        Stage::Connected(connected) => update_connection(connected, option, &value),
        Stage::Unconnected(_) => {}
    }
    Ok(())
}

/// Readies the placeholder, or refuses what only an unconnected socket takes.
fn prepare(stage: &mut Stage, option: (c_int, c_int)) -> Outcome<()> {
    match option {
        // The commonest option is cheaper to undo than a placeholder is to replace.
        (IPPROTO_TCP, TCP_NODELAY) => stage.attributes().apply_pending_options(),
        _ => stage.attributes().alter_placeholder(),
    }
    let v6 = stage.attributes().v6;
    match (stage, option) {
        (Stage::Unconnected(fresh), (IPPROTO_IPV6, IPV6_V6ONLY)) => fresh.get().bind_placeholder(),
        (Stage::Connected(_), (IPPROTO_IPV6, IPV6_V6ONLY)) if v6 => return Err(Errno::INVAL.into()),
        (Stage::Connected(_), (IPPROTO_TCP, TCP_FASTOPEN | TCP_FASTOPEN_CONNECT)) => {
            return Err(Errno::INVAL.into());
        }
        _ => {}
    }
    Ok(())
}

/// Whether the placeholder refused an option for being unconnected, as it does kernel TLS.
fn needs_connected_socket(option: (c_int, c_int), error: Errno) -> bool {
    let is_timestamping = matches!(option, (SOL_SOCKET, SO_TIMESTAMPING | SO_TIMESTAMPING_NEW));
    error == Errno::NOTCONN || (error == Errno::INVAL && is_timestamping)
}

fn update_connection(mut connected: Connected, option: (c_int, c_int), value: &[u8]) {
    let (key, id) = (connected.key, connected.id);
    let (state, port) = connected.locked.parts();
    if option == (IPPROTO_TCP, TCP_QUICKACK) {
        return (state.stack).set_quick_ack(port.now, id, options::integer(value, 0) != 0);
    }
    let remote = state.stack.flow(id).remote;
    let options = state.connections[key].attributes.options().towards(remote);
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
