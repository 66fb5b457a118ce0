//! Sends each call on a TCP socket to the code for it.

use std::any::Any;
use std::ffi::{c_int, c_ulong};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, Result as IoResult};
use rustix::net::SocketFlags;
use smallvec::SmallVec;
use warmwire_host::stats;

use super::{
    Carried, Stage, TcpSocket, ancillary, connect, delivery, query, set_option, sharing, transfer,
};
use crate::descriptors::{Entry, File, Reason};
use crate::readiness::{Change, EpollSet, READABLE, SourceSet, Watches};
use crate::sys::Instant;
use crate::sys::kernel;
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::Arc;
use crate::tcp::Tcp;
use crate::transport::{
    Accepted, Ancillary, Arrival, Blocked, Delivery, Inheritance, Polled, Receiving, SendPoints,
    Sending, SetOption, Socket, StampReport,
};

impl Socket for TcpSocket {
    fn file(&self) -> &Arc<File> {
        &self.file
    }

    fn bind(&self, address: Option<SocketAddr>) -> Outcome<()> {
        connect::bind(self, address)
    }

    fn connect(&self, peer: Option<SocketAddr>) -> Outcome<bool> {
        connect::start(self, peer)
    }

    fn finish_connect(&self) -> Outcome<Option<Blocked>> {
        connect::finish(self)
    }

    fn listen(&self, backlog: c_int) -> Outcome<()> {
        connect::listen(self, backlog)
    }

    fn listener_obstacle(&self) -> Option<Reason> {
        self.listening().ok()?.obstacle()
    }

    fn is_listener(&self) -> bool {
        self.listener.get().is_some()
    }

    fn accept(&self, flags: SocketFlags, thorough: bool) -> Outcome<Result<Accepted, Blocked>> {
        self.listening()?
            .acceptor()
            .accept(self.tcp, flags, thorough)
    }

    fn send(&self, request: &mut Sending) -> Outcome<Option<Blocked>> {
        transfer::send(self, request)
    }

    fn receive(&self, request: &mut Receiving) -> Outcome<Option<Blocked>> {
        transfer::receive(self, request)
    }

    fn spin(&self, buffer: &mut [u8], has_slept: bool) -> Option<(Instant, usize)> {
        transfer::spin(self, buffer, has_slept)
    }

    fn send_cached(&self, file: RawFd, start: u64, len: usize) -> bool {
        (self.connected()).is_ok_and(|it| transfer::send_cached(it, file, start, len))
    }

    fn send_room(&self) -> Outcome<usize> {
        Ok(match self.carried()? {
            Carried::OnLane(connected) => connected.locked.stack.send_room(connected.id),
            Carried::OnKernel(_) => usize::MAX,
        })
    }

    fn send_from(
        &self,
        buffer: &mut [u8],
        more: bool,
        source: &mut dyn FnMut(&mut [u8]) -> IoResult<usize>,
    ) -> Outcome<Result<usize, Blocked>> {
        transfer::send_from(self.on_lane_or_leave()?, buffer, more, source)
    }

    fn receive_into(
        &self,
        buffer: &mut [u8],
        sink: &mut dyn FnMut(&[u8]) -> IoResult<usize>,
    ) -> Outcome<Result<usize, Blocked>> {
        transfer::receive_into(self.on_lane_or_leave()?, buffer, sink)
    }

    fn shutdown(&self, how: Shutdown) -> Outcome<()> {
        match self.stage()? {
            Stage::Connected(mut connected) => {
                let (state, port) = connected.locked.parts();
                let outcome = state.stack.shutdown(port.now, connected.id, how);
                // Data that comes now may cause a reset.
                port.commit_batch(state);
                return outcome.map_err(transfer::stop);
            }
            // It ends the listening for every holder.
            Stage::Listening(listening) if how != Shutdown::Write => listening.dissolve(),
            Stage::Listening(_) => {}
            Stage::OnKernel(on_kernel) => return Err(on_kernel.leave(None)),
            // It fails, but the kernel remembers it.
            Stage::Unconnected(fresh) => fresh.hand_off(Reason::Call),
        }
        Err(Stop::Kernel)
    }

    fn local_address(&self) -> Outcome<SocketAddr> {
        query::local_address(self)
    }

    fn peer_address(&self) -> Outcome<SocketAddr> {
        match self.carried()? {
            Carried::OnLane(connected) => query::peer_address(connected),
            Carried::OnKernel(on_kernel) => on_kernel.peer_address(),
        }
    }

    fn option(&self, level: c_int, name: c_int) -> Outcome<SmallVec<[u8; 16]>> {
        query::option(self, level, name)
    }

    fn set_option(&self, request: &SetOption) -> Outcome<()> {
        sharing::note_change(self);
        set_option::set(self, request)
    }

    fn queue_length(&self, request: c_ulong) -> Outcome<c_int> {
        match self.carried()? {
            Carried::OnLane(connected) => query::queue_length(connected, request),
            Carried::OnKernel(on_kernel) => on_kernel.queue_length(request),
        }
    }

    fn ancillary(&self) -> Ancillary {
        ancillary::gather(self)
    }

    fn can_stamp(&self, points: SendPoints) -> bool {
        self.connected().is_ok_and(|it| {
            let misses =
                |fd| Ok((it.locked.lane).withholds_stamps(points.flags(), kernel::borrow(fd)));
            self.file.with_fd(misses) == Ok(false)
        })
    }

    fn end_partial_send(&self, points: Option<SendPoints>) {
        if let Ok(mut it) = self.connected() {
            let (state, port) = it.locked.parts();
            state.stamp_write(port, it.key, points);
        }
    }

    fn take_sent_stamp(&self) -> Option<IoResult<StampReport>> {
        let mut it = self.connected().ok()?;
        Some(it.locked.take_sent_stamp(it.key).ok_or(Errno::AGAIN))
    }

    fn has_pending_error(&self) -> bool {
        self.carried().is_ok_and(|carried| match carried {
            Carried::OnLane(it) => {
                it.locked.stack.has_failure(it.id) && it.locked.stack.queued(it.id).unread == 0
            }
            Carried::OnKernel(on_kernel) => on_kernel.has_pending_error(),
        })
    }

    fn poll(&self, wanted: u32) -> Outcome<Polled> {
        match self.stage()? {
            Stage::Connected(mut connected) => Ok(Polled {
                events: connected.locked.poll_and_wait(connected.key),
                sources: SourceSet::of(connected.locked.lane.index),
                ..Polled::default()
            }),
            Stage::Listening(listening) if wanted & READABLE != 0 => {
                Ok(listening.acceptor().poll(self.tcp))
            }
            Stage::Listening(_) | Stage::Unconnected(_) | Stage::OnKernel(_) => Err(Stop::Kernel),
        }
    }

    fn change_watch(&self, change: &Change) -> Outcome<()> {
        sharing::note_change(self);
        match self.stage()? {
            Stage::Connected(mut connected) => {
                let (state, port) = connected.locked.parts();
                state.change_watch(port, connected.key, change)?;
                connected.locked.tidy_ready_lists();
                Ok::<(), Errno>(())
            }
            Stage::Listening(listening) => listening.change_watch(change),
            mut stage @ (Stage::Unconnected(_) | Stage::OnKernel(_)) => {
                (stage.attributes().watches).change_in_kernel(change, &self.file)
            }
        }
        .map_err(Stop::Error)
    }

    fn note_altered(&self) {
        if let Ok(mut stage) = self.stage() {
            stage.attributes().alter_placeholder();
        }
    }

    fn hand_off(&self, reason: Reason) -> bool {
        self.leave(reason)
    }

    fn lend(&self, channel: u64) -> bool {
        sharing::lend(self, channel)
    }

    fn release(&self, peer: SocketAddr) -> Option<Watches> {
        match self.stage().ok()? {
            Stage::Unconnected(mut fresh) => {
                if connect::would_leave_host(self.tcp, fresh.get(), peer) {
                    return None;
                }
                fresh.get().bind_placeholder();
                fresh.get().attributes.release_source_port();
                Some(fresh.take().watches)
            }
            Stage::OnKernel(mut it) => (it
                .slot
                .take_if(|it| !it.has_moved_bytes && it.attributes.holders.is_none()))
            .map(|it| it.attributes.watches),
            Stage::Listening(_) | Stage::Connected(_) => None,
        }
    }

    fn note_flags_changed(&self) {
        sharing::note_change(self);
    }

    fn wants_lane(&self) -> bool {
        self.wants_lane.load(Relaxed)
    }

    fn before_fork(&self) -> bool {
        sharing::before_fork(self)
    }

    fn note_delivery(&self, delivery: Delivery) -> bool {
        delivery::note(self, delivery)
    }

    fn note_arrival(&self, arrival: Arrival) {
        if let Ok(listening) = self.listening() {
            listening.claim(arrival);
        }
    }

    fn inherit(&self, child: &mut Inheritance) -> Option<Arc<dyn Socket>> {
        let transport: &'static dyn Any = child.transports[usize::from(self.tcp.index)];
        let tcp = transport.downcast_ref::<Tcp>()?;
        let Ok(listening) = self.listening() else {
            // SAFETY: only a child that is still in `fork` has an `Inheritance`.
            return Some(unsafe { sharing::inherit(self, tcp) }?);
        };
        let socket = TcpSocket::new(tcp, Arc::new(self.file.inherit()));
        let _ = (socket.listener).set(listening.inherit(tcp, &socket.file, child));
        Some(socket)
    }

    fn resume_watch(&self, set: &EpollSet) {
        if let Ok(listening) = self.listening() {
            listening.resume_watch(set);
        }
    }

    fn is_watched_by(&self, set: &EpollSet) -> bool {
        (self.stage()).is_ok_and(|mut it| it.attributes().watches.iter().any(|it| it.is_in(set)))
    }

    fn describe(&self, fd: RawFd) -> Option<stats::Socket> {
        query::describe(self, fd)
    }

    fn is_unconnected(&self) -> bool {
        self.unconnected.lock().is_some()
    }

    fn is_offloaded(&self) -> bool {
        matches!(self.file.entry(), Entry::Connected(_))
            || (self.listening()).is_ok_and(|listening| listening.obstacle().is_none())
    }
}
