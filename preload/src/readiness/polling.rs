//! One waiting thread's part in polling its sources.

use std::time::Duration;

use smallvec::SmallVec;

use super::{KernelFds, Pollers, Role, Source, SourceSet, Sources};
use crate::sys::Instant;
use crate::sys::thread::Thread;

/// After this many wake-ups for frames that a busier thread took, a poller steps back.
const MISSES: u32 = 4;
/// How often a backup checks whether the busier thread is still there.
const BACKUP_PERIOD: Duration = Duration::from_millis(1);

struct Membership {
    source: &'static dyn Source,
    role: Role,
    misses: u32,
}

#[derive(Default)]
pub struct Polling {
    members: SmallVec<[Membership; 2]>,
    joined: SourceSet,
    /// More threads are busy on one of the sources than there are cores.
    pub is_crowded: bool,
}

impl Polling {
    /// Joins the sources that are new, and takes over where the pollers have left. May give the time.
    #[inline]
    pub fn join(&mut self, sources: &Sources, wanted: SourceSet) -> Option<Instant> {
        let mut now = None;
        for member in (self.members.iter_mut()).filter(|member| member.role == Role::Standby) {
            member.change_role(Pollers::promote);
        }
        for source in sources.of(wanted.without(self.joined)) {
            let (role, is_crowded, time) = source.start_waiting();
            self.members.push(Membership {
                source,
                role,
                misses: 0,
            });
            self.is_crowded |= is_crowded;
            now = Some(time);
        }
        self.joined |= wanted;
        now
    }

    #[inline]
    pub fn sources(&self) -> impl Iterator<Item = &'static dyn Source> {
        self.members.iter().map(|member| member.source)
    }

    #[inline]
    pub fn is_poller(&self) -> bool {
        (self.members.iter()).any(|member| member.role != Role::Standby)
    }

    /// Whether it has one source, and a turn of the spin would poll that.
    #[inline]
    pub fn may_poll_alone(&self) -> bool {
        matches!(&self.members[..], [only] if self.is_crowded || only.role != Role::Standby)
    }

    /// One turn of the spin. May give the time.
    #[inline]
    pub fn poll(&self) -> Option<Instant> {
        let mut now = None;
        for member in &self.members {
            if self.is_crowded || member.role != Role::Standby {
                now = member.source.poll().or(now);
            }
        }
        if now.is_none() {
            std::hint::spin_loop();
        }
        now
    }

    /// Sleeps once. True if one of the caller's `fds` is ready.
    ///
    /// If its only source has woken it, `poll_first` may poll that, and says whether it did.
    pub fn sleep(
        &mut self,
        thread: &Thread,
        mut fds: KernelFds,
        mut timeout: Option<Duration>,
        mut poll_first: impl FnMut() -> bool,
    ) -> rustix::io::Result<bool> {
        let callers = fds.len();
        let mut armed = SmallVec::<[_; 2]>::new();
        for member in &self.members {
            let start = fds.len();
            let limit = match member.role {
                Role::Standby => None,
                Role::Backup => Some(BACKUP_PERIOD),
                Role::Poller => member.source.arm(&mut fds),
            };
            timeout = timeout.into_iter().chain(limit).min();
            armed.push((member.source.heartbeat(), start..fds.len()));
        }
        thread.sleep(&mut fds, timeout)?;
        let is_alone = self.members.len() == 1;
        for (member, (heartbeat, range)) in self.members.iter_mut().zip(armed) {
            member.review(member.source.heartbeat() != heartbeat);
            match fds[range].iter().fold(0, |events, fd| events | fd.revents) {
                0 => {}
                events if is_alone && poll_first() && !member.source.must_acknowledge(events) => {}
                events => member.source.acknowledge(events),
            }
        }
        Ok(fds[..callers].iter().any(|fd| fd.revents != 0))
    }
}

impl Membership {
    /// Changes the role by whether other threads polled the source during a sleep.
    fn review(&mut self, others_came: bool) {
        self.misses = if others_came && self.role == Role::Poller {
            self.misses + 1
        } else {
            0
        };
        if self.misses >= MISSES {
            self.change_role(Pollers::step_back);
        } else if self.role == Role::Backup && !others_came {
            self.change_role(Pollers::step_forward);
        }
    }

    fn change_role(&mut self, change: fn(&mut Pollers) -> Role) {
        (self.source).with_waiting(&mut |waiting| self.role = change(&mut waiting.pollers));
    }
}

impl Drop for Polling {
    #[inline]
    fn drop(&mut self) {
        for &Membership { source, role, .. } in &self.members {
            source.with_waiting(&mut |waiting| waiting.pollers.leave(role, &mut waiting.wakeups));
        }
    }
}
