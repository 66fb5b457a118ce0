//! TCP's part of one lane: a stack, and the connections, listeners and ports that it serves.

mod accept_queues;
mod addresses;
mod arrivals;
pub mod asymmetry;
mod chosen_ports;
mod connections;
mod firewall;
mod frames;
mod group_page;
mod hand_off;
mod paths;
mod port_pool;
mod slices;
mod stamps;
mod state;
mod steering;
mod take_over;
mod unmatched;

use std::io;
use std::ops::Deref;

pub use accept_queues::QueueSettings;
pub use addresses::check_source;
pub use chosen_ports::{Lease, Refusal};
pub use connections::Connection;
pub use firewall::forget_closed;
pub use group_page::{GroupPage, GroupWords};
pub use hand_off::hand_off_unaccepted;
pub use slices::Slices;
pub use state::State;
use warmwire_stack::Flow;

use super::Tcp;
use crate::descriptors::{File, Reason};
use crate::lane::{Attached, Guard, Lane};
use crate::sys::sync::Mutex;
use crate::sys::{self, heap};

/// The locked lane.
pub type Locked = Guard<'static, State>;

pub struct TcpLane {
    attached: Attached<State>,
    rules: Mutex<steering::Installed>,
    take_overs: Mutex<take_over::Installed>,
    mirror: Mutex<asymmetry::Mirror>,
}

impl Deref for TcpLane {
    type Target = Lane;

    #[inline(always)]
    fn deref(&self) -> &Lane {
        self.attached.lane
    }
}

impl TcpLane {
    pub fn attach(lane: &'static Lane, tcp: &Tcp) -> io::Result<Self> {
        let (secret, seed) = (sys::random_bytes()?, sys::random_bytes()?);
        Ok(Self {
            attached: lane.attach(|protocol| State::new(lane, tcp, protocol, secret, seed)),
            rules: Mutex::default(),
            take_overs: Mutex::default(),
            mirror: Mutex::default(),
        })
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked {
        self.attached.lock()
    }

    #[inline(always)]
    pub fn with_lock_only<R>(&self, action: impl FnOnce(&mut Locked) -> R) -> R {
        self.attached.with_lock_only(action)
    }

    #[inline(always)]
    pub fn with_bias<R>(&self, action: impl FnOnce(&mut Locked) -> R) -> Option<R> {
        self.attached.with_bias(action)
    }

    #[inline(always)]
    pub fn lock_only(&self) -> Locked {
        self.attached.lock_only()
    }

    pub fn lock_for_service(&self) -> Locked {
        self.attached.lock_for_service()
    }

    /// The state as a forked child finds it.
    ///
    /// # Safety
    /// The caller must be that child, and have one thread.
    pub unsafe fn as_inherited(&self) -> &State {
        // SAFETY: the caller's promise.
        unsafe { self.attached.as_inherited() }
    }

    /// Does what is too slow for the program's threads.
    pub fn do_work(&self) {
        self.forget_ended_entries();
        self.grow_port_pool_or_log();
        self.tidy_chosen_ports();
        unmatched::exempt_kernel_flows(self);
        self.remove_flow_rules();
    }

    /// Does what is due about once a second.
    pub fn sweep(&self) {
        let mut locked = self.lock_for_service();
        paths::check(&mut locked);
        if !heap::is_short() {
            locked.stack.guard_memory(heap::has_room);
        }
        drop(locked);
        self.hand_off_affected();
        port_pool::trim(self);
        self.sweep_chosen_ports();
        unmatched::forget_ended_flows(self);
        self.remove_flow_rules();
    }

    /// Brings every connection's path up to date. See [`paths::update`].
    pub fn update_paths(&self, confirm: bool) {
        paths::update(&mut self.lock_for_service(), confirm);
    }

    /// Hands off everything on a closed lane, and removes its rules.
    pub fn shut_down(&self, reason: Reason) {
        self.lock_for_service().paths.addresses.clear();
        self.hand_off_flows(reason, |_| true);
        take_over::remove_unused_rules(self);
        self.give_up_all_chosen_ports();
        self.steer_or_log();
        asymmetry::set_mirrored(self, Default::default());
    }

    /// Closes every connection, as the kernel would when the process ends.
    pub fn close_connections(&self) {
        let mut locked = self.lock_for_service();
        let (state, port) = locked.parts();
        for key in state.connections.keys_where(|_| true) {
            state.close(port, key).file.leave_to_kernel(Reason::Exit);
        }
    }

    /// Counts in the child that is about to get every connection. From the second fork on this writes
    /// only to shared memory, so it copies no page.
    pub fn add_heir(&self) {
        self.hand_off(Reason::Memory, |state| {
            let all = state.connections.iter_mut();
            let uncounted = all.filter_map(|(key, it)| {
                (!state.candidates.add_heir(&mut it.attributes)).then_some(key)
            });
            uncounted.collect()
        });
    }

    /// Hands off the connections whose keys `choose` gives. False if one had to stay.
    pub fn hand_off(&self, reason: Reason, choose: impl FnOnce(&mut State) -> Vec<u32>) -> bool {
        let mut locked = self.lock_for_service();
        let (state, port) = locked.parts();
        let keys = choose(state).into_iter();
        let stayed = keys.filter(|&key| !hand_off::connection(state, port, key, reason));
        let has_all_gone = stayed.count() == 0;
        drop(locked);
        self.remove_flow_rules();
        has_all_gone
    }

    /// Hands off the chosen flows, those that the program has closed included.
    pub fn hand_off_flows(&self, reason: Reason, choose: impl FnMut(&Flow) -> bool) {
        hand_off::flows(&mut self.lock_for_service(), reason, choose);
    }

    /// Makes the rules match the lane's addresses, ports, listeners and connections.
    pub fn steer(&self) -> io::Result<()> {
        steering::update(self, &mut self.rules.lock())
    }

    pub fn steer_or_log(&self) {
        if let Err(error) = self.steer() {
            let name = &self.interface.name;
            tracing::info!("cannot change the rules of {name}: {error}");
        }
    }

    /// Removes the rules of single connections that have ended, or that the kernel now carries.
    pub fn remove_flow_rules(&self) {
        take_over::remove_unused_rules(self);
        if self.lock_for_service().flow_rules > 0 {
            self.steer_or_log();
        }
    }

    /// Proves to the keeper that a listener's port is ours.
    pub fn hold_port(&self, port: u16, listener: &File) -> io::Result<()> {
        self.rules.lock().hold_port(self, port, listener)
    }

    /// Adds ports if the pool is low.
    pub fn grow_port_pool(&self) -> io::Result<()> {
        port_pool::grow(self)
    }

    /// Takes an unused port out of the pool, and gives it back to the kernel. False if it is not one.
    pub fn give_up_port(&self, port: u16) -> bool {
        port_pool::give_up(self, port)
    }

    pub fn grow_port_pool_or_log(&self) {
        if let Err(error) = self.grow_port_pool() {
            tracing::info!("no more ports for {}: {error}", self.interface.name);
        }
    }

    /// Gives a closed lane's ports back, once no connection needs them for its hand-off.
    pub fn free_ports(&self) {
        port_pool::free(self);
    }
}
