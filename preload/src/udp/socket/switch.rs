//! A change of steering, during which a datagram may reach both the ring and a kernel socket.
//!
//! The ring's are set aside meanwhile, and then compared with what the kernel has queued. Nobody reads
//! that, since the sockets are locked.

use std::time::Duration;

use warmwire_ring::DatagramRule;

use super::{Standing, State, kernel_queue};
use crate::descriptors::File;
use crate::sys::sync::{Arc, Mutex, MutexGuard, back_off};
use crate::sys::{self, Instant, kernel};
use crate::udp::UdpLane;
use crate::udp::lane::Locked;

/// How long a frame that a ring has seen may take to reach the kernel's socket.
const IN_FLIGHT: Duration = Duration::from_micros(100);
/// How long to wait for a sibling's call to end.
const SIBLING_WAIT: Duration = Duration::from_millis(20);

/// The kernel's queues that may get copies, each with where it ended when the change began.
#[must_use]
#[derive(Default)]
pub struct Switch(Vec<(Arc<File>, usize)>);

/// Lets one socket at a time change a shared port's rules.
#[derive(Default)]
pub struct Turns {
    current: Mutex<()>,
    /// The sockets that wait for their turn. They stay locked, and so unread, throughout the current one.
    waiting: Mutex<Vec<KernelSocket>>,
}

/// A kernel socket that nobody reads just now.
#[derive(Clone)]
struct KernelSocket {
    key: u32,
    port: Option<u16>,
    file: Arc<File>,
    hears_errors: bool,
}

impl KernelSocket {
    fn mark(self) -> (Arc<File>, usize) {
        let mark = (self.file).with_fd(|fd| kernel_queue::mark(fd, self.hears_errors));
        (self.file, mark.unwrap_or(0))
    }
}

impl Turns {
    fn take(&self, socket: &KernelSocket) -> MutexGuard<'_, ()> {
        self.waiting.lock().push(socket.clone());
        let turn = self.current.lock();
        self.waiting.lock().retain(|it| it.key != socket.key);
        turn
    }

    /// `None` if the socket waits for its turn, or has stayed locked for another reason.
    fn lock<'a>(
        &self,
        (key, socket): &'a (u32, Arc<Mutex<State>>),
        deadline: Instant,
    ) -> Option<MutexGuard<'a, State>> {
        let is_waiting = || self.waiting.lock().iter().any(|it| it.key == *key);
        let goes_on = |&nth: &u32| nth == 0 || (sys::now() < deadline && !is_waiting());
        (0..).take_while(goes_on).find_map(|nth| {
            back_off(nth);
            socket.try_lock()
        })
    }
}

impl State {
    fn kernel_socket(&self) -> KernelSocket {
        KernelSocket {
            key: self.key,
            port: self.place.local.map(|local| local.port()),
            file: Arc::clone(&self.file),
            hears_errors: self.hears_errors(),
        }
    }

    /// For groups, of which the kernel gives each socket its own copy.
    pub(super) fn group_switch(&self) -> Switch {
        Switch(vec![self.kernel_socket().mark()])
    }

    /// Runs a change of unicast rules, which starts or ends the silencing of those that have so many
    /// `users`. The kernel may then give the copy of this socket's datagram to any other on the port.
    pub(super) fn with_port_switch<R>(
        &mut self,
        lane: &UdpLane,
        (rules, users): (&[DatagramRule], u32),
        change: impl FnOnce(&mut Self, Switch) -> R,
    ) -> R {
        if lane.hides_frames() {
            return change(self, Switch::default());
        }
        let (udp, own) = (self.udp, self.kernel_socket());
        let Some(port) = own.port.filter(|_| self.options.may_share_port()) else {
            return change(self, Switch(vec![own.mark()]));
        };
        let _turn = udp.turns.take(&own);
        let alters_silencing = lane
            .attached()
            .lock_only()
            .has_rule_with_users(rules, users);
        if !alters_silencing {
            return change(self, Switch(vec![own.mark()]));
        }
        let (siblings, deadline) = (udp.siblings(port, self.key), sys::now() + SIBLING_WAIT);
        let locked = siblings
            .iter()
            .filter_map(|it| udp.turns.lock(it, deadline));
        // One that has gone to the kernel meanwhile is read without its lock.
        let locked: Vec<_> = locked.filter(|it| it.standing == Standing::Alone).collect();
        let mut all = udp.turns.waiting.lock().clone();
        all.extend(locked.iter().map(|it| it.kernel_socket()).chain([own]));
        all.retain(|it| it.port == Some(port));
        change(
            self,
            Switch(all.into_iter().map(KernelSocket::mark).collect()),
        )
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
