//! Listeners.
//!
//! Each is a real kernel listener too, which takes whatever no lane does. The listeners of one
//! address form a [`Group`], which other processes may share: they divide the clients by remote
//! port, and pass on what they leave unaccepted.

mod accept;
mod deliveries;
mod firewall;
mod group;
mod habits;
mod overflow;
mod queues;
mod relay;
mod rendezvous;
mod share;
mod start;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use accept::Acceptor;
use group::Group;
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL};
pub use overflow::pass_on_unaccepted;
use slab::Slab;
pub use start::{adopt, is_for_serving, prepare};

use super::Tcp;
use super::attributes::Attributes;
use crate::descriptors::{File, Reason, Reuse};
use crate::readiness::{Change, EpollSet, SourceSet, Watches};
use crate::sys::sync::{Arc, MutexGuard};
use crate::sys::thread;
use crate::transport::{Arrival, Delivery, Inheritance};

/// One process's listeners.
#[derive(Default)]
pub struct Registry {
    listeners: Slab<Listener>,
    next_group: u32,
    heartbeat: relay::Timer,
}

struct Listener {
    attributes: Attributes,
    group: Arc<Group>,
    /// `None` while it is only bound: a master may leave `listen` to its workers.
    backlog: Option<usize>,
    /// The lanes that it accepts from.
    lanes: SourceSet,
}

/// A listener, with the registry locked.
pub struct Listening<'a> {
    tcp: &'a Tcp,
    registry: MutexGuard<'a, Registry>,
    key: usize,
}

/// The listener with this key, unless it has been left to the kernel.
pub fn find<'a>(tcp: &'a Tcp, key: usize, file: &Arc<File>) -> Option<Listening<'a>> {
    let registry = tcp.listeners.lock();
    let is_it = |listener: &Listener| Arc::ptr_eq(&listener.attributes.file, file);
    (registry.listeners.get(key).is_some_and(is_it)).then(|| Listening { tcp, registry, key })
}

impl Registry {
    fn groups(&self) -> Vec<Arc<Group>> {
        let listeners = self.listeners.iter();
        let mut groups: Vec<_> = listeners.map(|(_, it)| Arc::clone(&it.group)).collect();
        groups.sort_by_key(|group| group.key);
        groups.dedup_by_key(|group| group.key);
        groups
    }

    fn members(&self, group: u32) -> impl Iterator<Item = (usize, &Listener)> {
        (self.listeners.iter()).filter(move |(_, listener)| listener.group.key == group)
    }

    /// Has a kernel set report a group's overflow as it would the listener itself.
    fn mirror_overflow(&self, group: &Group, set: &EpollSet) {
        let overflow = group.share.overflow();
        let _ = set.control(EPOLL_CTL_DEL, overflow, 0, 0);
        let mut watches =
            (self.members(group.key)).flat_map(|(_, it)| it.attributes.watches.iter());
        if let Some(watch) = watches.find(|watch| watch.is_in(set)) {
            let ignored = (libc::EPOLLOUT | libc::EPOLLWRNORM | libc::EPOLLWRBAND) as u32;
            set.mirror(EPOLL_CTL_ADD, overflow, watch.events & !ignored, watch.data);
        }
    }
}

impl Listening<'_> {
    fn listener(&self) -> &Listener {
        &self.registry.listeners[self.key]
    }

    fn group(&self) -> Arc<Group> {
        Arc::clone(&self.listener().group)
    }

    pub fn attributes(&mut self) -> &mut Attributes {
        &mut self.registry.listeners[self.key].attributes
    }

    /// Why new clients go to the kernel, if they do.
    pub fn obstacle(&self) -> Option<Reason> {
        self.listener().group.obstacle()
    }

    /// How many connections wait on this process's lanes.
    pub fn waiting(&self) -> usize {
        let Listener { group, lanes, .. } = self.listener();
        let lanes = self.tcp.lanes_in(*lanes);
        lanes
            .map(|lane| lane.lock_for_service().acceptable(group.key))
            .sum()
    }

    /// Readies a call that accepts or waits, which makes this process a member of the group.
    pub fn acceptor(mut self) -> Acceptor {
        let group = self.group();
        group.is_used.store(true, Relaxed);
        if !group.is_member.load(Relaxed) {
            group.join(self.tcp, &mut self.registry);
        }
        Acceptor::new(self.listener())
    }

    /// Follows another call of `listen`.
    pub fn note_listen(mut self) {
        let group = self.group();
        group.reconcile_rivals(self.tcp, &mut self.registry);
        group.share.signal_change();
        self.reconcile();
    }

    /// A socket that was only bound may turn out to be a client's.
    pub fn before_connect(self) {
        if start::backlog(&self.listener().attributes).is_none() {
            self.leave(Reason::Fork);
        }
    }

    /// Follows a change of options.
    pub fn reconcile(mut self) {
        self.group().reconcile(self.tcp, &mut self.registry);
    }

    pub fn change_watch(mut self, change: &Change) -> rustix::io::Result<()> {
        let (group, watch) = (self.group(), &change.to_watch());
        let mut one_shots = watch.set.lock_one_shots();
        if watch.is_one_shot() {
            one_shots.expect();
        }
        let attributes = self.attributes();
        (attributes.watches).change_in_kernel(change, &attributes.file)?;
        match change.operation {
            EPOLL_CTL_DEL => one_shots.forget(watch, &attributes.file),
            _ => one_shots.arm(watch, &attributes.file, group.share.overflow()),
        }
        self.registry.mirror_overflow(&group, &watch.set);
        drop(one_shots);
        self.apply_watches();
        Ok(())
    }

    /// In a forked child: puts the listener's watches in an inherited set into effect on the lanes.
    pub fn resume_watch(self, set: &EpollSet) {
        let (group, watches) = (self.group(), &self.listener().attributes.watches);
        // The processes that share the set could not tell each other that the watch has fired.
        if watches.iter().any(|it| it.is_in(set) && it.is_one_shot()) {
            return self.hand_off(Reason::Epoll);
        }
        self.registry.mirror_overflow(&group, set);
        self.apply_watches();
    }

    fn apply_watches(mut self) {
        let group = self.group();
        match group.is_used.swap(true, Relaxed) && group.is_member.load(Relaxed) {
            true => group.update_queues(self.tcp, &mut self.registry),
            false => group.join(self.tcp, &mut self.registry),
        }
    }

    /// Leaves all new clients to the kernel, in every process, if `reason` concerns a listener. Those
    /// that wait can still be accepted.
    pub fn hand_off(mut self, reason: Reason) {
        let reason = match reason.kind() {
            // Stdio never accepts.
            Reason::Stdio | Reason::Replaced => return,
            Reason::Exec => return self.deliver(Delivery::Spawn),
            Reason::Clone | Reason::Passed => Reason::UnknownHolder,
            _ => reason,
        };
        self.group().withdraw(self.tcp, &mut self.registry, reason);
    }

    /// Leaves new clients to the kernel until a preloaded process has claimed the copy.
    pub fn deliver(self, delivery: Delivery) {
        self.listener().group.share.deliver(delivery);
        self.reconcile();
    }

    /// Claims a further copy of a listener that this process has already.
    pub fn claim(self, arrival: Arrival) {
        self.listener().group.share.claim(arrival);
        self.reconcile();
    }

    /// Ends the listening for every holder, and drops the clients that wait.
    pub fn dissolve(mut self) {
        (self.group()).withdraw(self.tcp, &mut self.registry, Reason::Call);
        self.leave(Reason::Call);
    }

    /// Makes the listener the kernel's alone, as far as this process goes.
    fn leave(self, reason: Reason) {
        self.listener().attributes.file.leave_to_kernel(reason);
        self.remove();
        // A thread in `accept` goes on with the kernel's listener.
        thread::wake_all();
    }

    pub fn close(mut self) {
        if self.listener().group.share.is_inherited_only() {
            // As in Linux, the watches last while any process holds the listener. They may be in
            // a set that those processes share.
            let Attributes { watches, file, .. } = self.attributes();
            (watches.iter()).for_each(|watch| watch.set.lock_one_shots().forget(watch, file));
            *watches = Watches::default();
        }
        self.remove();
    }

    fn remove(mut self) {
        let Listener {
            attributes, group, ..
        } = self.registry.listeners.remove(self.key);
        for watch in attributes.watches.iter() {
            watch.set.lock_one_shots().forget(watch, &attributes.file);
            self.registry.mirror_overflow(&group, &watch.set);
        }
        if self.registry.members(group.key).next().is_some() {
            group.reconcile(self.tcp, &mut self.registry);
        } else {
            drop(self.registry);
            group.close(self.tcp, &attributes);
        }
    }

    /// Adds the listener to a forked child's registry, and gives its key there. The child joins the
    /// group when it first uses it.
    pub fn inherit(self, tcp: &Tcp, file: &Arc<File>, child: &mut Inheritance) -> usize {
        let (old, mut registry) = (self.listener(), tcp.listeners.lock());
        registry.next_group = self.registry.next_group;
        let known = registry.members(old.group.key).next();
        let group = match known {
            Some((_, sibling)) => Arc::clone(&sibling.group),
            None => Arc::new(old.group.inherit(child.descriptors)),
        };
        registry.listeners.insert(Listener {
            attributes: Attributes {
                watches: old.attributes.watches.inherit(child.set_of),
                options: old.attributes.options.clone(),
                ..Attributes::new(Arc::clone(file), old.attributes.v6, Reuse::Never)
            },
            group,
            backlog: old.backlog,
            lanes: SourceSet::default(),
        })
    }
}

/// Runs `action`, which moves our own descriptor `fd`. If that is a group's lock file, closing its
/// old number frees all of our locks.
pub fn while_moving(tcp: &Tcp, fd: RawFd, action: &mut dyn FnMut()) {
    let mut registry = tcp.listeners.lock();
    match (registry.groups().iter()).find(|group| group.share.has_locks_on(fd)) {
        Some(group) => group.while_unlocked(tcp, &mut registry, action),
        None => action(),
    }
}

/// Makes every listener the kernel's alone, as far as this process goes.
pub fn leave_all(tcp: &Tcp, reason: Reason) {
    loop {
        let registry = tcp.listeners.lock();
        let Some((key, _)) = registry.listeners.iter().next() else {
            return;
        };
        let listening = Listening { tcp, registry, key };
        let group = listening.group();
        if group.share.is_shared() && ![Reason::Exit, Reason::Exec].contains(&reason) {
            // The process goes on, and can from now on accept only from the kernel.
            group.share.withdraw(Reason::UnknownHolder);
        }
        listening.leave(reason);
    }
}

/// Gives up this process's share of each listener's clients, but keeps those that wait.
pub fn step_aside(tcp: &Tcp) {
    let registry = tcp.listeners.lock();
    for group in registry.groups() {
        if let Some((_, listener)) = registry.members(group.key).next() {
            group.is_member.store(false, Relaxed);
            // They then go to the overflow.
            group.share.mark_shared();
            group.close(tcp, &listener.attributes);
        }
    }
}

/// Undoes [`step_aside`].
pub fn resume(tcp: &Tcp) {
    let mut registry = tcp.listeners.lock();
    for group in registry.groups() {
        group.share.cancel_exec();
        group.join(tcp, &mut registry);
    }
}

/// Answers siblings and newcomers, and follows the host's changes.
pub fn review(tcp: &Tcp) {
    let mut registry = tcp.listeners.lock();
    for group in registry.groups() {
        group.share.admit();
        group.reconcile(tcp, &mut registry);
    }
}

/// Shows siblings that this process runs, and stands in for those that do not.
pub fn beat(tcp: &Tcp) {
    let mut registry = tcp.listeners.lock();
    if registry.heartbeat.has_expired() {
        let groups = registry.groups().into_iter();
        if groups
            .filter(|group| group.beat(tcp, &mut registry))
            .count()
            == 0
        {
            registry.heartbeat = relay::Timer::default();
        }
    }
}

/// Before a fork: the child will hold every listener too.
pub fn note_fork(tcp: &Tcp) {
    let mut registry = tcp.listeners.lock();
    for group in registry.groups() {
        if !group.share.mark_shared() {
            group.reconcile(tcp, &mut registry);
        }
    }
}
