//! Leaving a socket to the kernel: for good, or while another process holds it.

use std::any::Any;
use std::sync::atomic::Ordering::Acquire;

use super::{Standing, State, UdpSocket};
use crate::descriptors::{File, Holders, Reason};
use crate::readiness::Watches;
use crate::sys::sync::Mutex;
use crate::transport::Inheritance;
use crate::udp::Udp;

/// After this many datagrams of a socket that stays shared, its calls go straight to the kernel.
const MOST_WHILE_SHARED: u64 = 4096;

/// The caller holds no lock.
pub fn hand_off(socket: &Mutex<State>, reason: Reason) {
    let mut state = socket.lock();
    if state.options.may_share_port() && !state.rules.is_empty() {
        // Or the rules of its siblings would take its datagrams.
        state.set_cooperating(false);
        let udp = state.udp;
        drop(state);
        udp.rivals.check(udp);
        state = socket.lock();
    }
    state.hand_off(reason);
}

impl State {
    pub fn is_chosen(&self, choose: &dyn Fn(&File, &Watches) -> bool) -> bool {
        self.home.is_some() && choose(&self.file, &self.watches)
    }

    pub fn hand_off(&mut self, reason: Reason) {
        if !self.is_followed() {
            return;
        }
        if self.options.may_share_port() && !self.rules.is_empty() {
            // Its siblings' rules must go too.
            self.udp.wake_in(std::time::Duration::ZERO);
        }
        self.withdraw();
        match reason {
            Reason::Fork | Reason::FailedExec => self.standing = Standing::Shared,
            _ => {
                self.standing = Standing::Gone;
                // Otherwise the other holders are told that it has gone where we cannot follow.
                let holders = self.holders.take().filter(|_| reason == Reason::Exit);
                holders.into_iter().for_each(Holders::release);
                self.file.leave_to_kernel(reason);
            }
        }
    }

    /// Makes the kernel's socket whole: it gets the unread datagrams, and all that follow.
    fn withdraw(&mut self) {
        self.is_due |= !self.rules.is_empty();
        self.set_cooperating(false);
        // These go first, or later ones would overtake them.
        for lane in self
            .own_lanes()
            .filter(|_| !self.needs_membership())
            .collect::<Vec<_>>()
        {
            let queued = lane
                .lock_drained()
                .endpoint(self.key)
                .map(|it| it.queue.take_all());
            self.hand_back(vec![(lane.interface.index, queued.unwrap_or_default())]);
        }
        self.release_groups(|_| true);
        self.stop_rules(|_| true);
        let unread = self.remove_endpoints();
        self.hand_back(unread);
        (self.twins, self.obstacle, self.is_stale) = ([None, None], None, true);
    }

    pub fn leave_lane(&mut self, index: u8) {
        if self.own_lanes().any(|lane| lane.index == index) {
            // A child that asks for it by its old home would not be answered.
            match self.holders {
                Some(_) => self.hand_off(Reason::Fork),
                None => self.withdraw(),
            }
            self.udp.wake_in(std::time::Duration::ZERO);
        }
    }

    /// Counts in the child that is about to be forked.
    pub fn add_heir(&mut self) {
        if self.holders.is_none() {
            self.holders = self.udp.holders.lock().make();
        }
        match &self.holders {
            Some(holders) => holders.add_heir(),
            None => return self.hand_off(Reason::Memory),
        }
        // A child asks only for a socket that is on a lane.
        if self.home.is_none() {
            self.standing = Standing::Shared;
        }
    }

    /// Tells the other holders of a change to its addresses, options, flags or watches.
    pub(super) fn note_change(&mut self) {
        self.holders.iter_mut().for_each(Holders::note_change);
    }

    pub(super) fn is_alone(&self) -> bool {
        let has_descendants = self.udp.newest_child.load(Acquire) > self.file.born;
        (self.holders.as_ref()).is_none_or(|holders| holders.is_alone(has_descendants))
    }

    /// Takes up a shared socket again, if no other process holds it any more.
    pub(super) fn resume(&mut self) -> bool {
        // Another holder may have used ids of timestamps, and the kernel does not say how many.
        let has_ids = (self.options.timestamps).has(libc::SOF_TIMESTAMPING_OPT_ID);
        let may_resume = self.udp.open_host().is_some() && self.is_alone() && !has_ids;
        if may_resume {
            (self.standing, self.holders, self.obstacle) = (Standing::Alone, None, None);
            // Another holder's send may have given it a port.
            self.read_place();
        }
        may_resume
    }

    /// Notes that the kernel has carried a datagram, which is counted already.
    pub(super) fn note_kernel_use(&mut self) {
        let count = self.received.kernel + self.sent.kernel;
        if self.standing == Standing::Shared
            && count.is_multiple_of(MOST_WHILE_SHARED)
            && !self.is_alone()
        {
            self.holders = None;
            self.standing = Standing::Gone;
            self.file.leave_to_kernel(Reason::Fork);
        }
    }

    /// The socket as a forked child has it.
    pub(super) fn inherit(&self, child: &Inheritance) -> Option<UdpSocket> {
        let transport: &'static dyn Any = child.transports[usize::from(self.udp.index)];
        let file = self.file.inherit().for_datagrams();
        let socket = UdpSocket::new(transport.downcast_ref::<Udp>()?, file, self.is_v6);
        let mut heir = socket.state.lock();
        let has_watches = self.watches.iter().next().is_some();
        heir.holders = Some(self.holders.as_ref()?.inherit(has_watches));
        heir.standing = Standing::Shared;
        (heir.options, heir.place) = (self.options.clone(), self.place);
        (heir.bound_at, heir.is_due) = (self.bound_at, self.is_due);
        heir.groups = (self.groups.keys())
            .map(|&group| (group, Default::default()))
            .collect();
        drop(heir);
        Some(socket)
    }
}
