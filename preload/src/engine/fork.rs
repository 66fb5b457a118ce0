//! Fork. The other threads are paused meanwhile, so the child finds no lock held and no change half
//! made. A fork only marks connections as shared; it hands off none.

use std::cell::RefCell;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use super::ancestors::{Claim, Subject};
use super::open::Inherited;
use super::{Epoll, Open, Process, retire};
use crate::descriptors::{Description, ENTRIES, Entry, Reason};
use crate::readiness::EpollSet;
use crate::sys::sync::Arc;
use crate::sys::{log, thread};
use crate::transport::{Event, Inheritance, Socket};

/// How long other threads wait for the program's own fork handlers, which may be waiting for them.
const OTHER_HANDLERS: Duration = Duration::from_millis(50);

/// glibc takes its own locks after our handler, and a paused thread may hold one: its signal handler
/// may have interrupted `malloc`, and be using a socket. So the pause ends by itself after this long.
const LONGEST_FORK: Duration = Duration::from_secs(5);

/// A fork under way.
pub struct Forking {
    parent: Option<&'static Process>,
    /// The child's end of its channel to the parent.
    channel: Option<OwnedFd>,
}

/// Comes before any fork handler. An allocator's handler locks it, and a thread of ours that called
/// into it afterwards, as libibverbs does, could never be paused.
pub fn hold_back_other_threads() {
    thread::pause_others().linger(OTHER_HANDLERS);
}

/// Comes after every other fork handler.
pub fn prepare() -> Forking {
    let paused = thread::pause_others();
    let parent = Process::current();
    let channel = parent.and_then(share_with_child);
    paused.linger(LONGEST_FORK);
    Forking { parent, channel }
}

fn share_with_child(process: &'static Process) -> Option<OwnedFd> {
    process.local.evacuate(Reason::Fork);
    // Either process might connect such a socket, and the other would not know.
    retire::hand_off_unconnected(process, Reason::Fork);
    process.tell(Event::Forking);
    process.sets.note_fork();
    let fork = process.placeholders.note_fork();
    let on_kernel = for_each_socket(process, |open| match open {
        Open::Inherited(inherited) => inherited.socket.before_fork(),
        _ => open.own_socket().is_some_and(Socket::before_fork),
    });
    if on_kernel > 0 && process.engine().is_none() {
        process.children.note_unwatched(fork);
    }
    let is_on_lane = |(_, entry)| matches!(entry, Entry::Connected(_));
    let engine = (process.engine()).filter(|_| on_kernel > 0 || ENTRIES.iter().any(is_on_lane))?;
    let expect = || process.children.expect(engine.host, fork).ok();
    let channel = process.ancestors.has_room().then(expect).flatten();
    if channel.is_none() {
        for transport in process.transports {
            transport.hand_off(Reason::Clone, &|_, _| true);
        }
        retire::hand_off_unconnected(process, Reason::Clone);
    }
    channel
}

/// Visits each that is not on a lane once, however many numbers it has.
/// Counts those for which `visit` gave true.
fn for_each_socket(process: &Process, visit: impl Fn(&Open) -> bool) -> usize {
    let is_counted = |&(fd, entry): &(RawFd, Entry)| {
        let visit_first = |open: &Open| open.file().is_lowest_number(fd) && visit(open);
        entry == Entry::Open && process.table.inspect(fd, visit_first) == Some(true)
    };
    ENTRIES.iter().filter(is_counted).count()
}

impl Forking {
    pub fn finish_in_parent(self) {
        (self.parent.into_iter()).for_each(|parent| parent.local.heirs.finish_in_parent());
        thread::resume_others();
    }

    /// # Safety
    /// The caller must be the child.
    pub unsafe fn finish_in_child(self) {
        if !thread::are_others_paused() {
            // Our state may be half changed. Without a `Process`, the child leaves it alone.
            // The parent must go on counting it as a holder.
            return std::mem::forget(self.channel);
        }
        // SAFETY: a forked child has one thread.
        unsafe { thread::keep_only_current() };
        let Some(parent) = self.parent else {
            return;
        };
        let mut ancestors = parent.ancestors.clone();
        let has_channel = self.channel.is_some();
        let index = self.channel.and_then(|channel| ancestors.add(channel));
        let lineage = *parent.lineage.lock();
        let child = Process::new(lineage, ancestors, parent.is_forbidden());
        let mut kept = inherit_descriptors(parent, child, index);
        kept.extend(child.local.inherit(parent.local));
        kept.extend(child.ancestors.descriptors());
        kept.extend(lineage.door.map(|door| door.descriptor()));
        kept.extend(log::descriptor());
        kept.extend(super::statistics::inherited());
        warmwire_ring::descriptor::close_in_child(&kept);
        Process::set_current(Some(child));
        if has_channel && index.is_none() {
            // The parent will believe that this process has gone.
            retire::hand_off_unconnected(child, Reason::Clone);
        }
    }
}

/// Fills the child's table. Gives the library's own descriptors that its sockets need.
fn inherit_descriptors(
    parent: &Process,
    child: &'static Process,
    ancestor: Option<usize>,
) -> Vec<i32> {
    let sets = RefCell::new(Vec::<(u32, Arc<EpollSet>)>::new());
    let set_of = |old: &EpollSet| {
        let mut sets = sets.borrow_mut();
        if old.file.has_numbers() && sets.iter().all(|(key, _)| *key != old.key) {
            sets.push((old.key, child.sets.inherit(old)));
        }
        let (_, new) = sets.iter().find(|(key, _)| *key == old.key)?;
        Some(Arc::clone(new))
    };
    let mut descriptors = Vec::new();
    let mut inheritance = Inheritance {
        transports: &child.transports,
        set_of: &set_of,
        descriptors: &mut descriptors,
    };
    let claim = |subject| Claim { ancestor, subject };
    child.table.inherit_from(&parent.table, |open| {
        let (socket, pending) = match open {
            Open::Socket(socket) => (socket, None),
            Open::Inherited(inherited) => (&inherited.socket, inherited.pending_claim()),
            Open::Epoll(old) => {
                let claim = match old.set.sources().is_empty() {
                    true => old.claim.filter(|_| !old.is_claimed()),
                    false => Some(claim(Subject::Set(old.set.key))),
                };
                return Some(Open::Epoll(Epoll::with_claim(
                    child,
                    set_of(&old.set)?,
                    claim,
                )));
            }
        };
        let claim = match socket.file().entry() {
            Entry::Connected(shortcut) => Some(claim(Subject::Connection(shortcut))),
            _ => pending,
        };
        let socket = socket.inherit(&mut inheritance)?;
        Some(match claim {
            Some(claim) => Open::Inherited(Inherited::new(socket, claim)),
            None => Open::Socket(socket),
        })
    });
    descriptors
}
