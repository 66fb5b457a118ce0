//! A change of steering, during which a datagram may reach both the ring and a kernel socket.
//!
//! The ring's are set aside meanwhile, and then compared with what the kernel has queued. Nobody reads
//! that, since the sockets are locked.

use std::time::Duration;

use super::{State, kernel_queue};
use crate::descriptors::File;
use crate::sys::sync::{Arc, Mutex, MutexGuard, back_off};
use crate::sys::{self, Instant, kernel};
use crate::udp::UdpLane;
use crate::udp::lane::Locked;

/// How long a frame that a ring has seen may take to reach the kernel's socket.
const IN_FLIGHT: Duration = Duration::from_micros(100);
/// How long to wait for the siblings' locks. One may be in a change too, and waiting for ours.
const SIBLING_WAIT: Duration = Duration::from_millis(20);

/// The kernel's queues that may get copies, each with where it ended when the change began.
#[must_use]
#[derive(Default)]
pub struct Switch(Vec<(Arc<File>, usize)>);

fn lock_by(socket: &Mutex<State>, deadline: Instant) -> Option<MutexGuard<'_, State>> {
    let mut turns = (0..).take_while(|&turn| turn == 0 || sys::now() < deadline);
    turns.find_map(|turn| {
        back_off(turn);
        socket.try_lock()
    })
}

impl State {
    fn mark(&self) -> (Arc<File>, usize) {
        let mark = |fd| kernel_queue::mark(fd, self.hears_errors());
        (Arc::clone(&self.file), self.file.with_fd(mark).unwrap_or(0))
    }

    /// For groups, of which the kernel gives each socket its own copy.
    pub(super) fn group_switch(&self) -> Switch {
        Switch(vec![self.mark()])
    }

    /// Runs a change of unicast rules. If it `alters_silencing`, the kernel may give the copy of this
    /// socket's datagram to any other on the port.
    pub(super) fn with_port_switch<R>(
        &mut self,
        lane: &UdpLane,
        alters_silencing: bool,
        change: impl FnOnce(&mut Self, Switch) -> R,
    ) -> R {
        if lane.hides_frames() {
            return change(self, Switch::default());
        }
        let shared =
            (self.place.local).filter(|_| alters_silencing && self.options.may_share_port());
        let siblings = shared.map(|local| self.udp.siblings(local.port(), self.key));
        let deadline = sys::now() + SIBLING_WAIT;
        let locked = siblings
            .iter()
            .flatten()
            .filter_map(|it| lock_by(it, deadline));
        let locked: Vec<_> = locked.collect();
        let marks = locked
            .iter()
            .map(|it| it.mark())
            .chain([self.mark()])
            .collect();
        change(self, Switch(marks))
    }

    /// Starts to set the ring's datagrams aside.
    pub(super) fn begin_switch(
        &mut self,
        lane: &UdpLane,
        prepare: impl FnOnce(&mut Self, &mut Locked),
    ) {
        let mut locked = lane.lock_drained();
        (locked.endpoint(self.key).into_iter()).for_each(|it| it.doubtful = Some(Vec::new()));
        prepare(self, &mut locked);
    }

    /// Queues those of them that the kernel has not.
    pub(super) fn end_switch(
        &mut self,
        lane: &UdpLane,
        Switch(marks): Switch,
        finish: impl FnOnce(&mut Self, &mut Locked),
    ) {
        let key = self.key;
        let mut locked = lane.lock_drained();
        finish(self, &mut locked);
        let doubtful = locked.endpoint(key).and_then(|it| it.doubtful.as_mut());
        let mut doubtful = doubtful.map(std::mem::take).unwrap_or_default();
        if !doubtful.is_empty() && !marks.is_empty() {
            drop(locked);
            kernel::sleep(IN_FLIGHT);
            for (file, mark) in marks {
                let _ = file.with_fd(|fd| kernel_queue::strike_out(fd, mark, &mut doubtful));
            }
            locked = lane.lock_drained();
        }
        let Some(endpoint) = locked.endpoint(key) else {
            return;
        };
        endpoint.credit = 0;
        doubtful.extend(endpoint.doubtful.take().unwrap_or_default());
        (doubtful.iter()).for_each(|datagram| locked.deliver(key, datagram));
    }
}
