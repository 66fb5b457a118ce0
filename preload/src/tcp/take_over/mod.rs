//! Take-over: lifting a live connection out of the kernel, onto a lane.
//!
//! A connection that the kernel has for a passing cause stays a [`Candidate`]. The library makes
//! the program's calls on it, under a lock and without blocking, so it knows when none is under way.
//! Once it is busy and no other process holds it, the service thread lifts it.

mod attempt;
mod candidate;
pub mod loan;

use std::collections::HashMap;
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::*};

pub use attempt::{hurry, run, start_now};
pub use candidate::{Candidate, is_passing};

use super::Tcp;
use super::attributes::Attributes;
use super::socket::TcpSocket;
use crate::descriptors::{Entry, File, Holders, Reason, Records};
use crate::sys::sync::{Arc, Mutex};

/// What a process's candidates have in common. Each lock here is taken last.
#[derive(Default)]
pub struct Candidates {
    /// Those that a lane has handed off, by the address of their file. A lane may not lock a socket,
    /// so each waits here for its socket's next call.
    returned: Mutex<HashMap<usize, Box<Candidate>>>,
    due: Mutex<Vec<Weak<TcpSocket>>>,
    /// Unlike the others, this lock comes before all of a socket's and a lane's.
    expected: Mutex<Vec<attempt::Expected>>,
    records: Mutex<Records>,
    /// As [`Event::NewestChild`](crate::transport::Event::NewestChild) last said, or more.
    newest_child: AtomicU64,
}

impl Candidates {
    /// Takes a connection that has just been handed off. The caller has its lane locked.
    pub fn receive_from_lane(&self, attributes: Attributes, reason: Reason) {
        if !is_passing(reason) {
            return leave_to_kernel(attributes, reason);
        }
        let file = Arc::clone(&attributes.file);
        (self.returned.lock()).insert(
            Arc::as_ptr(&file).addr(),
            Candidate::new(attributes, reason),
        );
        file.publish(Entry::Open);
        reason.log(format_args!("socket {}", file.fd_to_poll()));
    }

    pub fn take_returned(&self, file: &Arc<File>) -> Option<Box<Candidate>> {
        self.returned.lock().remove(&Arc::as_ptr(file).addr())
    }

    pub fn note_newest_child(&self, fork: u64) {
        self.newest_child.store(fork, Release);
    }

    /// Counts in the child that is about to get a connection. False if there is no memory for that.
    pub fn add_heir(&self, attributes: &mut Attributes) -> bool {
        if attributes.holders.is_none() {
            attributes.holders = self.records.lock().make().map(Box::new);
        }
        attributes
            .holders
            .as_deref()
            .map(Holders::add_heir)
            .is_some()
    }

    /// Whether no other process holds it.
    pub fn is_alone(&self, attributes: &Attributes) -> bool {
        let has_descendants = self.newest_child.load(Acquire) > attributes.file.born;
        (attributes.holders.as_ref()).is_none_or(|holders| holders.is_alone(has_descendants))
    }
}

/// Has the service thread try a take-over. False if the process has no lane for one.
pub fn request(tcp: &Tcp, socket: Weak<TcpSocket>) -> bool {
    let lane = tcp.open_host().and_then(|_| tcp.lanes().next());
    lane.inspect(|lane| {
        tcp.candidates.due.lock().push(socket);
        lane.request_work();
    })
    .is_some()
}

/// Stops following a connection that the kernel carries.
pub fn leave_to_kernel(mut attributes: Attributes, reason: Reason) {
    if let Some(holders) = attributes.holders.take().filter(|_| reason == Reason::Exit) {
        holders.abandon();
    }
    attributes.file.leave_to_kernel(reason);
}
