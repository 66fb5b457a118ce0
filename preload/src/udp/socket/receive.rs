//! Receiving, from the lanes' queues and the kernel's as if they were one.
//!
//! Asking the kernel costs a system call. So a lane's datagram is taken without that if the kernel's
//! queue was empty a moment before it came.

use std::ffi::c_int;
use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, POLLERR, POLLIN};
use rustix::io::{Errno, Result};
use warmwire_host::settings::Profile;

use super::binding::BUSY;
use super::{State, UdpSocket, kernel_queue, stamps};
use crate::descriptors::Entry;
use crate::lane::Port;
use crate::readiness::SourceSet;
use crate::sys::outcome::Attempt;
use crate::sys::settings::settings;
use crate::sys::{self, Instant, kernel, message};
use crate::transport::{Blocked, Control, Inbound, Polled};
use crate::udp::UdpLane;
use crate::udp::lane::{Locked, reader, scatter};

const PLAIN_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_WAITALL;
/// The moment by which a lane's datagram may overtake one in the kernel's queue.
const SLACK: Duration = Duration::from_micros(50);
/// The most datagrams of one lane between two looks at the socket's other queues.
const CREDIT: u32 = 64;
/// How long after one of the kernel's datagrams there is no slack.
const MIXED: Duration = Duration::from_secs(1);

/// The fast path.
#[inline(always)]
pub fn try_receive(
    locked: &mut Locked,
    key: u32,
    buffers: &mut [IoSliceMut],
    flags: c_int,
    mut report: impl FnMut(SocketAddr),
) -> Attempt {
    if flags & !PLAIN_FLAGS != 0 {
        return Attempt::DECLINED;
    }
    if let [buffer] = buffers {
        if let Some((len, _)) = locked.poll_and_read(reader(key, buffer, &mut report), None) {
            return Attempt::moved(len);
        }
    } else {
        locked.poll();
    }
    let interface = locked.lane.interface.index;
    if let Some(endpoint) = locked.endpoint(key)
        && let Some(datagram) = endpoint.sure_front()
    {
        let len = scatter(&datagram.payload, buffers);
        report((datagram.header.source()).for_socket(endpoint.terms.is_v6, interface));
        endpoint.consume();
        return Attempt::moved(len);
    }
    Attempt::DECLINED
}

/// One turn of a waiting reader's spin.
pub(super) fn spin(
    socket: &UdpSocket,
    request: &mut Inbound,
    has_slept: bool,
) -> Option<(Instant, bool)> {
    let (entry @ Entry::Connected(to), [buffer]) = (socket.file.entry(), &mut *request.buffers)
    else {
        return None;
    };
    if !request.is_bare || request.flags & !PLAIN_FLAGS != 0 {
        return None;
    }
    let lane = (socket.udp.lane(to.lane())).filter(|lane| !lane.is_contended())?;
    let message = &mut request.message;
    let (now, len) = lane.attached().with_lock_only(|locked| {
        let read = reader(to.key(), buffer, |source| message.source = Some(source));
        let len = (socket.file.entry() == entry).then(|| locked.spin_and_read(read, has_slept))?;
        Some((locked.port().now, len))
    })?;
    match len {
        Some(len) => message.len = len,
        None => lane.postpone_tick(now),
    }
    Some((now, len.is_some()))
}

/// Which queue has the next datagram.
enum Next {
    Lane(&'static UdpLane),
    /// Or else that lane, if the kernel turns out to have none.
    Kernel(Option<&'static UdpLane>),
    None,
}

impl State {
    /// It may skip an empty kernel's queue unless it is `thorough`.
    pub(super) fn receive(
        &mut self,
        request: &mut Inbound,
        thorough: bool,
    ) -> Result<Option<Blocked>> {
        let home = self.home.and_then(|index| self.udp.lane(index));
        if home.is_some_and(|lane| self.take(lane, request, true)) {
            return Ok(None);
        }
        if request.has_begun
            && thorough
            && self.hears_errors()
            && self.kernel_events()? & POLLERR != 0
        {
            return Err(Errno::AGAIN);
        }
        loop {
            let lane = match self.next(thorough || self.lanes.is_empty())? {
                Next::Lane(lane) => Some(lane),
                Next::Kernel(_) if self.take_from_kernel(request)? => return Ok(None),
                Next::Kernel(otherwise) => otherwise,
                Next::None => None,
            };
            let Some(lane) = lane else {
                self.waiters.add_current();
                return Ok(Some(Blocked {
                    sources: self.lanes,
                    timeout: self.options.receive_timeout,
                    // That has the kernel's socket watched too.
                    overflow: Some(-1),
                    expects_kernel: self.is_unsteered_query(),
                }));
            };
            // Another thread's fast path may have been quicker.
            if self.take(lane, request, false) {
                self.note_use(lane);
                return Ok(None);
            }
        }
    }

    /// The lane whose first datagram came first, and when. An empty lane wakes the caller later.
    fn oldest(&self, wakes: bool) -> Option<(&'static UdpLane, Instant)> {
        let first = |lane: &'static UdpLane| {
            let mut locked = lane.lock();
            let endpoint = locked.endpoint(self.key)?;
            let arrived = endpoint.queue.front().map(|datagram| datagram.arrived);
            if arrived.is_none() && wakes {
                endpoint.waiters.add_current();
            }
            Some((lane, arrived?))
        };
        self.own_lanes()
            .filter_map(first)
            .min_by_key(|&(_, arrived)| arrived)
    }

    fn next(&mut self, thorough: bool) -> Result<Next> {
        let Some((lane, arrived)) = self.oldest(true) else {
            return Ok(if thorough {
                Next::Kernel(None)
            } else {
                Next::None
            });
        };
        let now = sys::now();
        let events = self.kernel_events()?;
        // An error comes before any datagram.
        let may_fail = events & POLLERR != 0 && self.hears_errors();
        if !may_fail && events & POLLIN == 0 {
            self.note_kernel_empty(now, Some(lane.index));
            return Ok(Next::Lane(lane));
        }
        let is_kernels_turn = may_fail
            || self
                .file
                .with_fd(|fd| kernel_queue::has_older(fd, arrived))?;
        Ok(if is_kernels_turn {
            Next::Kernel(Some(lane))
        } else {
            Next::Lane(lane)
        })
    }

    fn kernel_events(&self) -> Result<i16> {
        self.file.with_fd(|fd| Ok(kernel::ready_events(fd, POLLIN)))
    }

    /// Lets the fast path go on, unless the oldest datagram is on another lane.
    fn note_kernel_empty(&self, now: Instant, oldest: Option<u8>) {
        let home = self
            .home
            .filter(|&home| oldest.is_none_or(|lane| lane == home));
        let until = match settings().profile {
            _ if now < self.mixed_until => now,
            Profile::Latency => Port::NEVER,
            _ => now + SLACK,
        };
        let credit = if self.keeps_last_arrival() { 0 } else { CREDIT };
        self.set_trust(home, until, credit);
    }

    fn set_trust(&self, lane: Option<u8>, until: Instant, credit: u32) {
        if let Some(lane) = lane.and_then(|index| self.udp.lane(index))
            && let Some(endpoint) = lane.attached().lock_only().endpoint(self.key)
        {
            (endpoint.kernel_clear_until, endpoint.credit) = (until, credit);
        }
    }

    /// False if the lane has no datagram, or none that is surely the next if `must_be_sure`.
    fn take(&mut self, lane: &UdpLane, request: &mut Inbound, must_be_sure: bool) -> bool {
        let (mut locked, interface) = (lane.lock(), lane.interface.index);
        let Some(endpoint) = locked.endpoint(self.key) else {
            return false;
        };
        let front = if must_be_sure {
            endpoint.sure_front()
        } else {
            endpoint.queue.front()
        };
        let Some(datagram) = front else {
            return false;
        };
        let (whole, copied) = (
            datagram.payload.len(),
            scatter(&datagram.payload, request.buffers),
        );
        let (control_len, flags) =
            self.write_control(lane, datagram, Control::new(request.control, request.flags));
        request.message = message::Message {
            len: if request.flags & MSG_TRUNC == 0 {
                copied
            } else {
                whole
            },
            source: Some(datagram.header.source().for_socket(self.is_v6, interface)),
            control_len,
            flags: flags | if copied < whole { MSG_TRUNC } else { 0 },
        };
        self.note_arrival_time(|_| stamps::as_duration(stamps::arrival(datagram).software));
        if request.flags & MSG_PEEK == 0 {
            endpoint.consume();
        }
        true
    }

    /// False if it has none.
    fn take_from_kernel(&mut self, request: &mut Inbound) -> Result<bool> {
        let began = (!self.lanes.is_empty()).then(sys::now);
        let receive = |fd| message::receive(fd, request.buffers, request.control, request.flags);
        request.message = match self.file.with_fd(receive) {
            Err(Errno::AGAIN) => {
                began
                    .into_iter()
                    .for_each(|now| self.note_kernel_empty(now, None));
                return Ok(false);
            }
            outcome => outcome?,
        };
        self.note_arrival_time(|state| state.file.with_fd(message::last_stamp));
        if let Some(now) = began {
            self.mixed_until = now + MIXED;
            self.set_trust(self.home, now, 0);
        }
        if request.flags & MSG_PEEK == 0 {
            self.received.kernel += 1;
            if self.received.kernel == BUSY {
                self.udp.wake_in(Duration::ZERO);
            }
            self.note_kernel_use();
        }
        Ok(true)
    }

    /// `FIONREAD`, which is the length of the next datagram. `None` if the kernel has the answer.
    pub(super) fn next_len(&self) -> Option<usize> {
        let (lane, arrived) = self.oldest(false)?;
        let is_kernels = |fd| {
            Ok(kernel_queue::can_peek(fd, self.hears_errors())
                && kernel_queue::has_older(fd, arrived)?)
        };
        let mut locked = (self.file.with_fd(is_kernels) != Ok(true)).then(|| lane.lock())?;
        Some(locked.endpoint(self.key)?.queue.front()?.payload.len())
    }

    pub(super) fn poll(&mut self) -> Polled {
        let mut polled = Polled {
            sources: SourceSet(self.lanes.0),
            asks_kernel: true,
            expects_kernel: self.is_unsteered_query(),
            ..Polled::default()
        };
        self.waiters.add_current();
        for lane in self.own_lanes() {
            if let Some(endpoint) = lane.lock().endpoint(self.key) {
                polled.events |= endpoint.events();
                endpoint.waiters.add_current();
            }
        }
        polled
    }
}
