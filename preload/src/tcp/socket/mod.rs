//! An open TCP socket: unconnected, listening, connected on a lane, a candidate for take-over, or the
//! kernel's for good.
//!
//! Its placeholder is a real kernel socket. Whatever that can answer correctly is left to it.

mod ancillary;
mod connect;
mod delivery;
mod interface;
mod on_kernel;
mod query;
mod set_option;
mod sharing;
mod timestamping;
mod transfer;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{OnceLock, Weak};

pub use connect::is_on;
use on_kernel::OnKernel;
pub use on_kernel::accepted_by_kernel;
use rustix::net::SocketFlags;
pub use sharing::{borrow, read_flags};
pub use transfer::{try_receive, try_receive_one, try_send, try_send_one};
use warmwire_stack::ConnectionId;

use super::Tcp;
use super::attributes::Attributes;
use super::lane::{Connection, Locked};
use super::listener::{self, Listening};
use super::options::Linger;
use super::take_over::{self, Candidate};
use crate::descriptors::{Entry, File, Reason, totals};
use crate::sys::kernel;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::settings::settings;
use crate::sys::sync::{Arc, Mutex, MutexGuard};

pub struct TcpSocket {
    tcp: &'static Tcp,
    /// Its entry says whether the socket is connected, and where.
    file: Arc<File>,
    /// Stays locked until the socket has arrived in its next state.
    unconnected: Mutex<Option<Box<Unconnected>>>,
    /// The same, for a connection that the kernel carries for now.
    candidate: Mutex<Option<Box<Candidate>>>,
    this: Weak<Self>,
    /// It came by a `fork`.
    is_inherited: AtomicBool,
    /// It would have been taken over, had the process warmed.
    wants_lane: AtomicBool,
    /// Its key among the listeners, once it has listened.
    listener: OnceLock<usize>,
}

/// A socket that neither connects nor listens. Its placeholder is in the kernel's epoll sets.
struct Unconnected {
    attributes: Attributes,
    binding: Binding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Binding {
    None,
    /// The program asked for any port, and has not looked at it, so the pool can still give one.
    Deferred(SocketAddr),
    /// The placeholder is bound.
    Real,
}

/// A socket in its present state, locked.
enum Stage<'a> {
    Unconnected(Fresh<'a>),
    Listening(Listening<'static>),
    Connected(Connected),
    OnKernel(OnKernel<'a>),
}

/// The two states in which a socket has a connection.
enum Carried<'a> {
    OnLane(Connected),
    OnKernel(OnKernel<'a>),
}

/// An unconnected socket, locked. The option is `Some` until it is taken for the next state.
struct Fresh<'a>(MutexGuard<'a, Option<Box<Unconnected>>>);

/// A connection with its lane locked and polled.
struct Connected {
    locked: Locked,
    key: u32,
    id: ConnectionId,
}

impl TcpSocket {
    pub fn open(tcp: &'static Tcp, v6: bool, flags: SocketFlags) -> rustix::io::Result<Arc<Self>> {
        let (file, reuse) = tcp.placeholders.obtain(v6, flags)?;
        let socket = Self::new(tcp, Arc::clone(&file));
        let mut attributes = Attributes::new(file, v6, reuse);
        if settings().tcp_nodelay {
            attributes.switch_nagle_off();
        }
        *socket.unconnected.lock() = Some(Unconnected::new(attributes));
        Ok(socket)
    }

    /// For a file that is about to become a connection or a listener.
    pub fn new(tcp: &'static Tcp, file: Arc<File>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            tcp,
            file,
            unconnected: Mutex::new(None),
            candidate: Mutex::new(None),
            this: Weak::clone(this),
            is_inherited: AtomicBool::new(false),
            wants_lane: AtomicBool::new(false),
            listener: OnceLock::new(),
        })
    }

    /// Locks its state as a candidate, which is `None` in any other state.
    pub fn candidate(&self) -> MutexGuard<'_, Option<Box<Candidate>>> {
        let mut slot = self.candidate.lock();
        if slot.is_none() {
            *slot = self.tcp.candidates.take_returned(&self.file);
        }
        slot
    }

    fn stage(&self) -> Outcome<Stage<'_>> {
        loop {
            match self.file.entry() {
                Entry::Foreign | Entry::Kernel(_) => return Err(Stop::Kernel),
                Entry::Connected(_) => match self.connected() {
                    Ok(connected) => return Ok(Stage::Connected(connected)),
                    Err(_) => continue,
                },
                Entry::Open => {}
            }
            let unconnected = self.unconnected.lock();
            if unconnected.is_some() {
                return Ok(Stage::Unconnected(Fresh(unconnected)));
            }
            if self.file.entry() != Entry::Open {
                continue;
            } else if self.listener.get().is_some() {
                drop(unconnected);
                return self.listening().map(Stage::Listening);
            }
            let mut slot = self.candidate.lock();
            // With both locked, only a lane can change the state, and only from `Connected`.
            if self.file.entry() == Entry::Open {
                if slot.is_none() {
                    *slot = Some(
                        self.tcp
                            .candidates
                            .take_returned(&self.file)
                            .ok_or(Stop::Kernel)?,
                    );
                }
                return Ok(Stage::OnKernel(OnKernel { socket: self, slot }));
            }
        }
    }

    fn carried(&self) -> Outcome<Carried<'_>> {
        match self.stage()? {
            Stage::Connected(connected) => Ok(Carried::OnLane(connected)),
            Stage::OnKernel(on_kernel) => Ok(Carried::OnKernel(on_kernel)),
            Stage::Unconnected(_) | Stage::Listening(_) => Err(Stop::Kernel),
        }
    }

    /// For a call that the library cannot make on a kernel socket.
    fn on_lane_or_leave(&self) -> Outcome<Connected> {
        match self.carried()? {
            Carried::OnLane(connected) => Ok(connected),
            Carried::OnKernel(on_kernel) => Err(on_kernel.leave(None)),
        }
    }

    fn connected(&self) -> Outcome<Connected> {
        loop {
            let entry @ Entry::Connected(shortcut) = self.file.entry() else {
                return Err(Stop::Kernel);
            };
            let locked = self.tcp.lane(shortcut.lane()).ok_or(Stop::Kernel)?.lock();
            if self.file.entry() == entry {
                let key = shortcut.key();
                let id = locked.connections[key].id;
                return Ok(Connected { locked, key, id });
            }
        }
    }

    fn listening(&self) -> Outcome<Listening<'static>> {
        let key = *self.listener.get().ok_or(Stop::Kernel)?;
        listener::find(self.tcp, key, &self.file).ok_or(Stop::Kernel)
    }

    /// Makes the kernel carry it. False if a connection could not go.
    fn leave(&self, reason: Reason) -> bool {
        match self.stage() {
            Ok(Stage::Unconnected(fresh)) => fresh.hand_off(reason),
            Ok(Stage::Listening(listening)) => listening.hand_off(reason),
            Ok(Stage::Connected(mut connected)) => {
                let (state, port) = connected.locked.parts();
                let (has_gone, index) = (
                    state.hand_off(port, connected.key, reason),
                    state.lane.index,
                );
                drop(connected);
                (self.tcp.lane(index).into_iter()).for_each(|lane| lane.remove_flow_rules());
                return has_gone;
            }
            Ok(Stage::OnKernel(it)) if !take_over::is_passing(reason) => _ = it.leave(Some(reason)),
            Ok(Stage::OnKernel(_)) | Err(_) => {}
        }
        true
    }

    /// For a call that only the kernel can serve.
    #[cold]
    fn leave_for_call<T>(&self, reason: Reason) -> Outcome<T> {
        Err(Stop::after_hand_off(self.leave(reason)))
    }
}

impl Drop for TcpSocket {
    fn drop(&mut self) {
        let mut connected = match self.stage() {
            Ok(Stage::Connected(connected)) => connected,
            Ok(Stage::Listening(listening)) => return listening.close(),
            Ok(Stage::OnKernel(on_kernel)) => return on_kernel.close(),
            Ok(Stage::Unconnected(_)) | Err(_) => return,
        };
        let (key, lingers) = (connected.key, connected.attributes().options().linger);
        let (state, port) = connected.locked.parts();
        // The kernel does the waiting, in the program's own `close`.
        if lingers == Linger::Wait
            && self.file.has_numbers()
            && state.hand_off(port, key, Reason::Linger)
        {
            return;
        }
        let attributes = state.close(port, key);
        self.file.publish(Entry::Open);
        drop(connected);
        let undo = |fd| match attributes.has_set_no_delay {
            true => kernel::set_option(fd, libc::IPPROTO_TCP, libc::TCP_NODELAY, &[0; 4]),
            false => Ok(()),
        };
        (self.tcp.placeholders).recycle(&self.file, attributes.reuse, attributes.v6, undo);
    }
}

impl Stage<'_> {
    fn attributes(&mut self) -> &mut Attributes {
        match self {
            Stage::Unconnected(fresh) => &mut fresh.get().attributes,
            Stage::Listening(listening) => listening.attributes(),
            Stage::Connected(connected) => connected.attributes(),
            Stage::OnKernel(on_kernel) => &mut on_kernel.get().attributes,
        }
    }
}

impl Unconnected {
    fn new(attributes: Attributes) -> Box<Self> {
        let binding = match attributes.source_port {
            Some(_) => Binding::Real,
            None => Binding::None,
        };
        Box::new(Self {
            attributes,
            binding,
        })
    }

    /// Makes a deferred `bind` real, before the kernel is asked about the socket.
    fn bind_placeholder(&mut self) {
        if let Binding::Deferred(address) = self.binding {
            let file = &self.attributes.file;
            let _ = file.with_fd(|fd| rustix::net::bind(kernel::borrow(fd), &address));
            self.binding = Binding::Real;
        }
    }
}

impl Fresh<'_> {
    fn get(&mut self) -> &mut Unconnected {
        self.0.as_mut().expect("the socket is still unconnected")
    }

    /// The caller must put the socket in its next state before it drops `self`.
    fn take(&mut self) -> Attributes {
        let unconnected = self.0.take().expect("the socket is still unconnected");
        unconnected.attributes
    }

    fn hand_off(mut self, reason: Reason) {
        self.get().bind_placeholder();
        self.get().attributes.release_source_port();
        self.take().file.leave_to_kernel(reason);
    }

    /// Leaves the handshake with `peer` to the kernel, and perhaps only that.
    fn connect_by_kernel(mut self, socket: &TcpSocket, peer: Option<SocketAddr>, reason: Reason) {
        let is_only_handshake = [Reason::FirewallHandshake, Reason::OwnPort, Reason::NoPorts];
        if !peer.is_some_and(|peer| on_kernel::is_worth_following(socket.tcp, reason, peer))
            || (settings().require_all && !is_only_handshake.contains(&reason))
        {
            // It is counted, or refused, with its real `connect`.
            return self.hand_off(reason);
        }
        totals::left_to_kernel(reason);
        self.get().bind_placeholder();
        self.get().attributes.release_source_port();
        let mut candidate = Candidate::new(self.take(), reason);
        candidate.needs_rule_check = true;
        *socket.candidate.lock() = Some(candidate);
        reason.log(format_args!("socket {}", socket.file.fd_to_poll()));
    }
}

impl Connected {
    #[inline]
    fn connection(&mut self) -> &mut Connection {
        &mut self.locked.connections[self.key]
    }

    #[inline]
    fn attributes(&mut self) -> &mut Attributes {
        &mut self.connection().attributes
    }
}
