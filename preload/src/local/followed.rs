//! A connection within this host that the library follows, wherever its bytes go.
//!
//! While the kernel carries it, the library makes the program's calls itself, without blocking and
//! under a lock, so that none is under way when the connection moves.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, socket_timeout};
use smallvec::SmallVec;
use warmwire_host::network::Flow;

use super::meeting::{self, Meeting, Met, Progress};
use super::{Local, kernel_socket};
use crate::descriptors::{File, Holders, Reason};
use crate::readiness::Watches;
use crate::sys::kernel::{self, Descriptor};
use crate::sys::sync::Arc;
use crate::sys::{self, Instant};

/// A call counts once more for each so many bytes that it moves.
const BYTES_PER_CALL: usize = 16 << 10;
/// A peer that has not come after this many calls, and this long, is taken to lack the library.
const PATIENCE: (u64, Duration) = (1024, Duration::from_millis(250));
/// The longest wait between two attempts, in calls.
const LONGEST_WAIT: u64 = 1 << 14;
const MOST_FAILURES: u32 = 8;

pub struct Followed {
    pub file: Arc<File>,
    pub watches: Watches,
    pub role: Role,
    /// `None` unless another process has had a copy.
    pub holders: Option<Holders>,
    /// Each hangs up when a child that got a copy, and its descendants, have ended or called `exec`.
    pub heirs: SmallVec<[Arc<Descriptor>; 1]>,
    /// `SO_RCVTIMEO` and `SO_SNDTIMEO`, once a call has needed them.
    timeouts: [Option<Option<Duration>>; 2],
    has_checked_options: bool,
    has_checked_low_water: bool,
    /// Known once the connection is busy.
    pub flow: Option<Flow>,
    meeting: Option<Meeting>,
    /// The calls that moved bytes through the kernel, and the count at which the next step is due.
    calls: u64,
    due: u64,
    /// The count, and the time, at which the search for the peer began.
    since: (u64, Instant),
    failures: u32,
    /// How many times in a row it has come back from shared memory too soon.
    setbacks: u32,
    has_met: bool,
    /// Why the kernel carries it for now.
    pub reason: Reason,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Unconnected,
    Client,
    Server,
}

/// What is to become of a connection after a call.
pub enum Next {
    Stay,
    Share(Met),
    /// It must stay on the kernel although its peer has come.
    Refuse(Reason),
    Leave(Reason),
}

impl Followed {
    pub fn new(local: &Local, file: Arc<File>, role: Role) -> Box<Self> {
        Box::new(Self {
            file,
            watches: Watches::default(),
            role,
            holders: None,
            heirs: SmallVec::new(),
            timeouts: [None; 2],
            has_checked_options: false,
            has_checked_low_water: false,
            flow: None,
            meeting: None,
            calls: 0,
            due: local.busy_after.load(Relaxed).into(),
            since: (0, Instant::default()),
            failures: 0,
            setbacks: 0,
            has_met: false,
            reason: Reason::Local,
        })
    }

    /// The same connection in a forked child.
    pub fn inherit(&self, local: &Local, file: Arc<File>) -> Box<Self> {
        let mut heir = Self::new(local, file, self.role);
        let has_watches = self.watches.iter().next().is_some();
        heir.holders = (self.holders.as_ref()).map(|holders| holders.inherit(has_watches));
        heir.has_met = self.has_met;
        heir
    }

    /// Runs `action` on a descriptor of the socket. There is none after a `close` that bypassed libc.
    #[inline]
    pub fn with_fd<T>(&self, action: impl FnOnce(RawFd) -> T) -> Option<T> {
        self.file.with_fd(|fd| Ok(action(fd))).ok()
    }

    /// The socket's timeout for a call with these flags that has to wait.
    #[inline]
    pub fn timeout(&mut self, which: Timeout, flags: c_int) -> Option<Duration> {
        if flags & libc::MSG_DONTWAIT != 0 || self.file.is_nonblocking() {
            return None;
        }
        let read = || (self.file).with_fd(|fd| socket_timeout(kernel::borrow(fd), which));
        *self.timeouts[usize::from(which == Timeout::Send)].get_or_insert_with(|| read().ok()?)
    }

    /// Notes that the program has changed an option, a flag or a watch.
    pub fn note_change(&mut self) {
        self.timeouts = [None; 2];
        self.holders.iter_mut().for_each(Holders::note_change);
    }

    /// Whether we know all that other holders have done to the socket.
    #[inline]
    pub fn is_known(&self) -> bool {
        self.holders.as_ref().is_none_or(Holders::is_known)
    }

    pub fn check_options(&mut self) -> Result<(), Reason> {
        match std::mem::replace(&mut self.has_checked_options, true) {
            true => Ok(()),
            false => self.with_fd(kernel_socket::check_options).unwrap_or(Ok(())),
        }
    }

    /// The one option that matters to a plain receive, and only to one that may wait.
    #[inline]
    pub fn check_low_water(&mut self) -> Result<(), Reason> {
        let (level, name) = (libc::SOL_SOCKET, libc::SO_RCVLOWAT);
        let is_set = !std::mem::replace(&mut self.has_checked_low_water, true)
            && (self
                .file
                .with_fd(|fd| kernel::get_int_option(fd, level, name)))
            .is_ok_and(|it| it > 1);
        match is_set {
            true => Err(kernel_socket::option_reason(level, name)),
            false => Ok(()),
        }
    }

    /// Counts a call that moved `bytes` through the kernel.
    #[inline]
    pub fn note_call(&mut self, bytes: usize) {
        self.calls += (1 + bytes / BYTES_PER_CALL) as u64;
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.calls >= self.due
    }

    /// Takes the next step towards shared memory.
    #[cold]
    pub fn advance(&mut self, local: &Local) -> Next {
        let flow = match self.flow.map_or_else(|| self.examine(local), Ok) {
            Ok(flow) => flow,
            Err(reason) => return Next::Leave(reason),
        };
        let progress = match self.meeting.take() {
            Some(meeting) => self.with_fd(|fd| meeting.advance(local, fd, &flow)),
            None if !local.policy.is_on() => return Next::Leave(Reason::Local),
            None if !self.is_alone() => return self.wait(Reason::Fork),
            None if !local.budget.has_room() => return Next::Leave(Reason::Limit),
            None => {
                self.since = (self.calls, sys::now());
                self.with_fd(|fd| meeting::begin(local, fd, &flow))
            }
        };
        let Some(progress) = progress else {
            return Next::Leave(Reason::Local);
        };
        match progress {
            Progress::Met(met) => Next::Share(met),
            Progress::Refused(reason) => Next::Refuse(reason),
            Progress::Waiting(meeting) => {
                self.meeting = Some(meeting);
                self.wait(Reason::PlainPeer)
            }
            Progress::Failed(error) => {
                self.failures += 1;
                self.due = self.calls + (4 << self.failures);
                match self.failures < MOST_FAILURES {
                    true => Next::Stay,
                    false => Next::Leave(Reason::PlainPeer.naming(error)),
                }
            }
        }
    }

    fn examine(&mut self, local: &Local) -> Result<Flow, Reason> {
        local.churn.lock().note_busy();
        self.check_options()?;
        let flow = self
            .file
            .with_fd(kernel_socket::flow)
            .or(Err(Reason::Local))?;
        local.policy.check_rules(&flow, self.role == Role::Client)?;
        self.since = (self.calls, sys::now());
        Ok(*self.flow.insert(flow))
    }

    /// Looks again later, and less and less often. A pair that has met before never gives up.
    fn wait(&mut self, reason: Reason) -> Next {
        let waited = self.calls - self.since.0;
        (self.due, self.reason) = (self.calls + (1 + waited / 8).min(LONGEST_WAIT), reason);
        let has_hope = self.has_met || self.meeting.as_ref().is_some_and(Meeting::has_called);
        match !has_hope && waited >= PATIENCE.0 && sys::now() >= self.since.1 + PATIENCE.1 {
            true => Next::Leave(reason),
            false => Next::Stay,
        }
    }

    pub fn forget_dead_heirs(&mut self) {
        self.heirs
            .retain(|pipe| !kernel::is_ready(pipe.as_raw_fd(), 0));
    }

    fn is_alone(&mut self) -> bool {
        self.forget_dead_heirs();
        let has_descendants = !self.heirs.is_empty();
        (self.holders).take_if(|holders| holders.is_alone(has_descendants));
        self.holders.is_none()
    }

    pub fn cancel_meeting(&mut self) {
        if let Some(meeting) = self.meeting.take() {
            self.with_fd(|fd| meeting.cancel(fd));
        }
    }

    /// Notes that it is back on the kernel. Unless its stay paid, the next must wait twice as long.
    pub fn note_return(&mut self, local: &Local, reason: Reason, has_paid: bool) {
        self.setbacks = if has_paid {
            0
        } else {
            (self.setbacks + 1).min(10)
        };
        let wait = u64::from(local.busy_after.load(Relaxed)) << self.setbacks;
        (self.due, self.since) = (
            self.calls + wait.min(LONGEST_WAIT),
            (self.calls, sys::now()),
        );
        (self.has_met, self.failures, self.reason) = (true, 0, reason);
    }

    /// Stops following it.
    pub fn leave_to_kernel(mut self: Box<Self>, reason: Reason) {
        self.cancel_meeting();
        self.file.leave_to_kernel(reason);
    }
}
