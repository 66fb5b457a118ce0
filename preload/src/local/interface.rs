//! What the engine and the calls ask of the transport, with the fast paths.

use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::Ordering::*;

use super::connection::{Departure, PART};
use super::source::SharedSource;
use rustix::io::Errno;
use rustix::net::SocketFlags;

use crate::descriptors::{ENTRIES, File, Reason, Shortcut, tcp_socket};
use crate::lane::Lane;
use crate::readiness::{Change, SourceSet, Watches};
use crate::sys::outcome::{Attempt, Outcome};
use crate::sys::sync::Arc;
use crate::transport::{Arrival, Event, Socket, Transport};

use super::{Local, connection, socket};

/// After this many receives in a row that found nothing, one takes the slow path, which polls.
const EMPTY_RECEIVES: u32 = 64;

impl Local {
    /// Runs a fast path on the connection behind `fd`.
    #[inline(always)]
    fn follow(
        &self,
        fd: RawFd,
        to: Shortcut,
        action: impl FnOnce(&mut connection::Connection) -> Attempt,
    ) -> Attempt {
        let Some(mut locked) = self.source().map(SharedSource::lock) else {
            return Attempt::DECLINED;
        };
        if !ENTRIES.leads_to(fd, to) {
            return Attempt::DECLINED;
        }
        let attempt = action(locked.get(to.key()));
        locked.after_call(to.key());
        locked.count_transfer();
        attempt
    }
}

impl Transport for Local {
    fn serves(&self, domain: c_int, kind: c_int, protocol: c_int) -> bool {
        matches!(domain, libc::AF_INET | libc::AF_INET6)
            && kind == libc::SOCK_STREAM
            && matches!(protocol, 0 | libc::IPPROTO_TCP)
            && self.policy.is_on()
    }

    fn open(&'static self, domain: c_int, flags: SocketFlags) -> Outcome<Arc<dyn Socket>> {
        let fd = tcp_socket(domain == libc::AF_INET6, flags)?.into_raw_fd();
        let file = File::new(fd, flags.contains(SocketFlags::NONBLOCK), u64::MAX);
        Ok(self.adopt_unconnected(file, Watches::default()))
    }

    fn can_adopt(&self, _: RawFd) -> bool {
        false
    }

    /// The other holders of a socket that comes from elsewhere are unknown.
    fn adopt(&'static self, _: RawFd, _: Arrival) -> Result<Arc<dyn Socket>, Reason> {
        Err(Reason::Passed)
    }

    fn try_send(&self, fd: RawFd, to: Shortcut, buffers: &[IoSlice], flags: c_int) -> Attempt {
        let len: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        if flags & !socket::SEND_FLAGS != 0 || !(1..=PART).contains(&len) {
            return Attempt::DECLINED;
        }
        self.follow(fd, to, |connection| {
            let fits = connection.may_write()
                && connection.is_reader_there()
                && connection.writer.room(len).is_ok_and(|room| room >= len);
            match fits.then(|| connection.write(buffers, len)) {
                Some(moved @ 1..) => Attempt::moved(moved),
                _ => Attempt::DECLINED,
            }
        })
    }

    fn try_receive(
        &self,
        fd: RawFd,
        to: Shortcut,
        buffers: &mut [IoSliceMut],
        flags: c_int,
    ) -> Attempt {
        let len: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        if flags & !(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) != 0 || len == 0 {
            return Attempt::DECLINED;
        }
        self.follow(fd, to, |connection| {
            if connection.reader.refresh().is_err() || !connection.reads_only_ring() {
                return Attempt::DECLINED;
            }
            let may_wait =
                flags & libc::MSG_DONTWAIT == 0 && !connection.followed.file.is_nonblocking();
            if may_wait && connection.reader.available() == 0 {
                connection.await_answer();
            }
            let count = len.min(connection.reader.available());
            if count > 0 {
                return match (count <= PART).then(|| connection.read(buffers, count)) {
                    Some(moved @ 1..) => Attempt::moved(moved),
                    _ => Attempt::DECLINED,
                };
            }
            let empty = self.empty_receives.load(Relaxed).wrapping_add(1);
            self.empty_receives.store(empty, Relaxed);
            match may_wait || empty.is_multiple_of(EMPTY_RECEIVES) {
                true => Attempt::DECLINED,
                false => Attempt::failed(Errno::AGAIN),
            }
        })
    }

    fn try_poll(&self, fd: RawFd, to: Shortcut, polled: &mut SourceSet) -> Option<u32> {
        let source = self.source()?;
        let mut locked = source.lock();
        if !source.set.without(*polled).is_empty() {
            locked.poll(crate::sys::now());
            *polled |= source.set;
        }
        (ENTRIES.leads_to(fd, to)).then(|| locked.poll_and_wait(to.key()))
    }

    fn try_change_watch(&self, fd: RawFd, to: Shortcut, change: &Change) -> Option<Outcome<()>> {
        // Another thread may hold the lock through a hand-off, which waits for the peer.
        let mut locked = self.source()?.lock_if_biased()?;
        let connection = ENTRIES.leads_to(fd, to).then(|| locked.get(to.key()))?;
        // Anything else may end the connection's stay, which is too long a job for a fast path.
        let is_calm = connection.is_active && !connection.needs_kernel() && !connection.has_news();
        is_calm.then(|| Ok(locked.change_watch(to.key(), change)?))
    }

    fn attach(&self, _: &'static Lane) -> io::Result<()> {
        Ok(())
    }

    fn handle(&self, event: Event) {
        match event {
            Event::Started(host) => _ = self.policy.host.set(host),
            Event::Network(changes) if changes.firewall => self.review_firewall(),
            _ => {}
        }
    }

    fn hand_off(&self, reason: Reason, choose: &dyn Fn(&File, &Watches) -> bool) -> bool {
        self.source()
            .map(SharedSource::lock)
            .is_none_or(|mut locked| {
                let keys = locked.keys_where(|it| choose(&it.followed.file, &it.followed.watches));
                let is_for_good = reason != Reason::Fork;
                keys.is_empty()
                    || locked.hand_off(
                        &keys,
                        Departure {
                            reason,
                            is_for_good,
                        },
                    )
            })
    }

    fn warm_peer(&self, _: SocketAddr) -> Result<(), Reason> {
        Err(Reason::Local)
    }
}
