//! Counts the forked children that hold a connection. Only a lone holder may share memory.

use rustix::pipe::{PipeFlags, pipe_with};
use std::os::fd::{AsRawFd, RawFd};

use super::followed::Followed;
use crate::descriptors::Records;
use crate::sys::kernel::Descriptor;
use crate::sys::sync::{Arc, Mutex};

/// A connection with more living heirs than this, or a process with more such ancestors, is left to
/// the kernel: each costs a descriptor.
const MOST: usize = 32;

#[derive(Default)]
pub struct Heirs(Mutex<State>);

#[derive(Default)]
struct State {
    records: Records,
    /// The reading and writing ends of the pipe for the fork under way.
    pipe: Option<(Arc<Descriptor>, Descriptor)>,
    /// The writing ends that this process keeps open, to tell its ancestors that it lives.
    lifelines: Vec<&'static Descriptor>,
}

impl Heirs {
    /// Counts in the child that is about to be forked. False if it cannot be followed.
    pub fn add(&self, followed: &mut Followed) -> bool {
        let mut state = self.0.lock();
        followed.cancel_meeting();
        followed.forget_dead_heirs();
        if state.pipe.is_none() && state.lifelines.len() < MOST {
            state.pipe = pipe();
        }
        if followed.holders.is_none() {
            followed.holders = state.records.make();
        }
        let (Some((pipe, _)), Some(holders)) = (&state.pipe, &followed.holders) else {
            return false;
        };
        holders.add_heir();
        followed.heirs.push(Arc::clone(pipe));
        followed.heirs.len() <= MOST
    }

    pub fn finish_in_parent(&self) {
        self.0.lock().pipe = None;
    }

    /// Gives the descriptors that the child must keep.
    pub fn finish_in_child(&self, parent: &Self) -> Vec<RawFd> {
        let (mut own, mut parent) = (self.0.lock(), parent.0.lock());
        own.lifelines = parent.lifelines.clone();
        if let Some((reading, writing)) = parent.pipe.take() {
            std::mem::forget(reading);
            own.lifelines.push(Box::leak(Box::new(writing)));
        }
        own.lifelines.iter().map(|it| it.as_raw_fd()).collect()
    }
}

fn pipe() -> Option<(Arc<Descriptor>, Descriptor)> {
    let (reading, writing) = pipe_with(PipeFlags::CLOEXEC).ok()?;
    Some((
        Arc::new(Descriptor::keep(reading).ok()?),
        Descriptor::keep(writing).ok()?,
    ))
}
