//! Sends each call on a UDP socket to the code for it. The kernel's socket answers most by itself.

use std::ffi::{c_int, c_ulong};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use rustix::io::Result as IoResult;
use rustix::net::SocketFlags;
use smallvec::SmallVec;
use warmwire_host::stats::{self, ByPath, Carrier};

use super::binding::BUSY;
use super::{Standing, State, UdpSocket, hand_off, receive};
use crate::descriptors::{File, Reason};
use crate::readiness::{Change, EpollSet};
use crate::sys::outcome::{Outcome, Stop};
use crate::sys::sync::Arc;
use crate::sys::{Instant, kernel};
use crate::transport::{
    Accepted, Ancillary, Arrival, Blocked, DatagramSocket, Delivery, Inbound, Inheritance,
    OptionName, Outbound, Polled, Receiving, Sending, SetOption, Socket,
    describe_kernel_udp_socket,
};
use crate::udp::source_filter::group_in_option;

impl UdpSocket {
    /// For a call that only the kernel can serve.
    fn leave<T>(&self, reason: Reason) -> Outcome<T> {
        hand_off(&self.state, reason);
        Err(Stop::Kernel)
    }

    /// Runs a call that may change who gets a port's datagrams.
    fn moving(&self, call: impl FnOnce(&mut State) -> IoResult<()>) -> Outcome<()> {
        let mut state = self.lock()?;
        let outcome = call(&mut state);
        let is_unicast = state.place.local.is_some_and(|it| !it.ip().is_multicast());
        let (udp, has_siblings) = (state.udp, is_unicast && state.options.may_share_port());
        drop(state);
        if has_siblings {
            udp.rivals.check(udp);
        }
        Ok(outcome?)
    }
}

impl DatagramSocket for UdpSocket {
    fn bind(
        &self,
        address: Option<SocketAddr>,
        apply: &dyn Fn(RawFd) -> IoResult<()>,
    ) -> Outcome<()> {
        self.moving(|state| state.bind(address, apply))
    }

    fn connect(
        &self,
        peer: Option<SocketAddr>,
        apply: &dyn Fn(RawFd) -> IoResult<()>,
    ) -> Outcome<()> {
        self.moving(|state| state.connect(peer, apply))
    }

    fn send(&self, request: &Outbound) -> Outcome<usize> {
        self.lock()?.send(request)
    }

    fn flush(&self) {
        self.state.lock().flush();
    }

    fn note_left_to_kernel(&self, request: &Outbound) {
        if let Ok(mut state) = self.lock()
            && let Ok(Some(stamp)) = state.stamp_request(request)
        {
            state.note_stamped(&stamp, None);
        }
    }

    fn receive_error(&self, request: &mut Inbound) -> Outcome<()> {
        Ok(self.lock()?.receive_error(request)?)
    }

    fn last_arrival(&self) -> Outcome<Duration> {
        Ok(self.lock()?.last_arrival()?)
    }

    fn receive(&self, request: &mut Inbound, thorough: bool) -> Outcome<Option<Blocked>> {
        Ok(self.lock()?.receive(request, thorough)?)
    }

    fn spin(&self, request: &mut Inbound, has_slept: bool) -> Option<(Instant, bool)> {
        receive::spin(self, request, has_slept)
    }
}

impl State {
    /// The datagrams that it has received, and sent.
    pub(super) fn totals(&self) -> (ByPath, ByPath) {
        let (mut received, mut sent) = (self.received, self.sent);
        for lane in self.own_lanes() {
            if let Some(endpoint) = lane.attached().lock_for_service().endpoint(self.key) {
                received.ring += endpoint.received;
                sent.ring += endpoint.sent;
            }
        }
        (received, sent)
    }

    /// What its lanes' queues hold, and have dropped.
    fn queued_and_dropped(&self) -> (u32, u32) {
        self.own_lanes()
            .fold((0, self.drops), |(queued, dropped), lane| {
                match lane.lock_drained().endpoint(self.key).map(|it| &it.queue) {
                    Some(queue) => (
                        queued + queue.charged as u32,
                        dropped.wrapping_add(queue.drops),
                    ),
                    None => (queued, dropped),
                }
            })
    }

    /// `SO_MEMINFO`.
    fn memory(&self) -> IoResult<SmallVec<[u8; 16]>> {
        let mut fields = [[0; 4]; 16];
        let read =
            |fd| kernel::get_option(fd, SOL_SOCKET, libc::SO_MEMINFO, fields.as_flattened_mut());
        let len = self.file.with_fd(read)?;
        let (queued, dropped) = self.queued_and_dropped();
        for (index, ours) in [
            (libc::SK_MEMINFO_RMEM_ALLOC, queued),
            (libc::SK_MEMINFO_DROPS, dropped),
        ] {
            let field = &mut fields[index as usize];
            *field = u32::from_ne_bytes(*field).wrapping_add(ours).to_ne_bytes();
        }
        Ok(fields.as_flattened()[..len].into())
    }

    fn set_option(&mut self, request: &SetOption) -> IoResult<()> {
        let (level, name, value) = (request.level, request.name, request.value);
        let apply = |fd| (request.apply)(fd).map(drop);
        match group_in_option(level, name, value) {
            Some(Some(group)) => return self.change_membership(group, apply),
            Some(None) => return self.file.with_fd(apply),
            None => {}
        }
        let mut options = self.options.clone();
        let follow = |fd| apply(fd).map(|()| options.follow(fd, level, name, value));
        // An option such as a filter must not meet the datagrams that we hand back.
        let mut trial = self.options.clone();
        if !trial.follow(-1, level, name, value) || self.would_miss_stamps(trial.timestamps.flags())
        {
            self.hand_off(Reason::SocketOption.naming(OptionName(level, name)));
            return self.file.with_fd(apply);
        }
        self.file.with_fd(follow)?;
        let before = std::mem::replace(&mut self.options, options);
        self.follow_timestamps(before.timestamps);
        match (level, name) {
            (
                SOL_SOCKET,
                libc::SO_BINDTODEVICE
                | libc::SO_BINDTOIFINDEX
                | libc::SO_REUSEADDR
                | libc::SO_REUSEPORT,
            ) => {
                self.place.device = self.int_option(SOL_SOCKET, libc::SO_BINDTOIFINDEX) as u32;
                self.is_due |= !self.rules.is_empty();
                self.after_move();
            }
            (IPPROTO_IP, libc::IP_MULTICAST_ALL) | (IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL) => {
                self.note_change();
                self.restore_hearing();
            }
            _ => {
                self.note_change();
                self.update_endpoints();
            }
        }
        Ok(())
    }

    /// Whether it is connected to a group. It then hears no unicast, and needs no rule to be offloaded.
    fn publishes_on_a_lane(&self) -> bool {
        self.place.peer.is_some_and(|peer| peer.ip.is_multicast()) && !self.lanes.is_empty()
    }

    fn carrier(&self) -> Carrier {
        let on_kernel = |reason: Reason| Carrier::Kernel(reason.to_string().into());
        match self.carrying_host() {
            _ if self.place.local.is_none() => Carrier::Undecided,
            Err(reason) => on_kernel(reason),
            Ok(_)
                if !self.rules.is_empty()
                    || self.carries_groups()
                    || self.publishes_on_a_lane() =>
            {
                match self.lanes.count() {
                    1 => self.home.map_or(Carrier::Lanes, Carrier::Lane),
                    _ => Carrier::Lanes,
                }
            }
            Ok(_) if self.is_due => on_kernel(self.obstacle.unwrap_or(Reason::NoGroup)),
            Ok(_) => on_kernel(Reason::Brief),
        }
    }
}

impl Socket for UdpSocket {
    fn file(&self) -> &Arc<File> {
        &self.file
    }

    fn datagrams(&self) -> Option<&dyn DatagramSocket> {
        Some(self)
    }

    fn bind(&self, _: Option<SocketAddr>) -> Outcome<()> {
        self.leave(Reason::Call)
    }

    fn connect(&self, _: Option<SocketAddr>) -> Outcome<bool> {
        self.leave(Reason::Call)
    }

    fn finish_connect(&self) -> Outcome<Option<Blocked>> {
        Ok(None)
    }

    fn listen(&self, _: c_int) -> Outcome<()> {
        Err(Stop::Kernel)
    }

    fn is_listener(&self) -> bool {
        false
    }

    fn listener_obstacle(&self) -> Option<Reason> {
        None
    }

    fn accept(&self, _: SocketFlags, _: bool) -> Outcome<Result<Accepted, Blocked>> {
        Err(Stop::Kernel)
    }

    fn send(&self, _: &mut Sending) -> Outcome<Option<Blocked>> {
        self.leave(Reason::Call)
    }

    fn receive(&self, _: &mut Receiving) -> Outcome<Option<Blocked>> {
        self.leave(Reason::Call)
    }

    fn send_room(&self) -> Outcome<usize> {
        self.leave(Reason::Call.naming("sendfile"))
    }

    fn shutdown(&self, _: Shutdown) -> Outcome<()> {
        self.leave(Reason::Call.naming("shutdown"))
    }

    fn local_address(&self) -> Outcome<SocketAddr> {
        Err(Stop::Kernel)
    }

    fn peer_address(&self) -> Outcome<SocketAddr> {
        Err(Stop::Kernel)
    }

    fn option(&self, level: c_int, name: c_int) -> Outcome<SmallVec<[u8; 16]>> {
        match (level, name) {
            (SOL_SOCKET, libc::SO_MEMINFO) => Ok(self.lock()?.memory()?),
            (IPPROTO_IP, libc::IP_MULTICAST_ALL) | (IPPROTO_IPV6, libc::IPV6_MULTICAST_ALL) => {
                let state = Some(self.lock()?)
                    .filter(|it| it.carries_groups())
                    .ok_or(Stop::Kernel)?;
                let hears_all = !state
                    .options
                    .family(level == IPPROTO_IPV6)
                    .hears_only_own_groups;
                Ok(c_int::from(hears_all).to_ne_bytes()[..].into())
            }
            (IPPROTO_IP, libc::IP_MSFILTER) | (IPPROTO_IP | IPPROTO_IPV6, libc::MCAST_MSFILTER) => {
                let is_altered = self.lock()?.carries_groups();
                match is_altered {
                    true => self.leave(Reason::Call.naming("reading a source filter")),
                    false => Err(Stop::Kernel),
                }
            }
            _ => Err(Stop::Kernel),
        }
    }

    fn set_option(&self, request: &SetOption) -> Outcome<()> {
        Ok(self.lock()?.set_option(request)?)
    }

    fn queue_length(&self, request: c_ulong) -> Outcome<c_int> {
        let state = self.lock()?;
        let len = (request == libc::FIONREAD).then(|| state.next_len());
        Ok(len.flatten().ok_or(Stop::Kernel)? as c_int)
    }

    fn ancillary(&self) -> Ancillary {
        Ancillary::default()
    }

    fn has_pending_error(&self) -> bool {
        self.file.with_fd(|fd| Ok(kernel::is_ready(fd, 0))) == Ok(true)
    }

    fn poll(&self, _: u32) -> Outcome<Polled> {
        Ok(self.lock()?.poll())
    }

    fn change_watch(&self, change: &Change) -> Outcome<()> {
        // The kernel's set and a lane could each fire it.
        if change.watch.is_one_shot() && change.operation != libc::EPOLL_CTL_DEL {
            return self.leave(Reason::Epoll.naming("EPOLLONESHOT"));
        }
        let mut state = self.lock()?;
        state.watches.change_in_kernel(change, &self.file)?;
        state.note_change();
        (state.own_lanes()).for_each(|lane| state.copy_watches(&mut lane.lock()));
        Ok(())
    }

    fn note_altered(&self) {}

    fn hand_off(&self, reason: Reason) -> bool {
        hand_off(&self.state, reason);
        true
    }

    fn note_flags_changed(&self) {
        self.state.lock().note_change();
    }

    fn wants_lane(&self) -> bool {
        let state = self.state.lock();
        let count = state.received.kernel + state.sent.kernel;
        count >= BUSY && count.is_power_of_two() && state.is_followed() && state.is_alone()
    }

    fn before_fork(&self) -> bool {
        self.state.lock().standing != Standing::Gone
    }

    fn note_delivery(&self, delivery: Delivery) -> bool {
        matches!(delivery, Delivery::Fork)
    }

    fn note_arrival(&self, _: Arrival) {}

    fn inherit(&self, child: &mut Inheritance) -> Option<Arc<dyn Socket>> {
        Some(Arc::new(self.lock().ok()?.inherit(child)?))
    }

    fn resume_watch(&self, _: &EpollSet) {}

    fn is_watched_by(&self, set: &EpollSet) -> bool {
        (self.state.lock().watches.iter()).any(|watch| watch.is_in(set))
    }

    fn describe(&self, _: RawFd) -> Option<stats::Socket> {
        None
    }

    fn describe_udp(&self, fd: RawFd) -> Option<stats::UdpSocket> {
        let state = self.state.lock();
        let mut socket = describe_kernel_udp_socket(fd, state.carrier())?;
        let ((queued, dropped), (received, sent)) = (state.queued_and_dropped(), state.totals());
        socket.receive_queue += u64::from(queued);
        socket.drops += u64::from(dropped);
        (socket.received, socket.sent) = (Some(received), Some(sent));
        socket.groups = state.describe_groups();
        Some(socket)
    }

    /// It may gain a lane while a thread waits for it.
    fn is_unconnected(&self) -> bool {
        false
    }

    fn is_offloaded(&self) -> bool {
        let state = self.state.lock();
        (!state.rules.is_empty() || !state.groups.is_empty() || state.publishes_on_a_lane())
            && state.carries_all_groups()
    }
}
