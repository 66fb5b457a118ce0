//! Attempts at take-overs. The service thread makes all but the hurried ones.

use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Weak;
use std::time::Duration;

use warmwire_host::network::{Route, RouteQuery};
use warmwire_host::takeover::{Live, TakeOverError, inspect};
use warmwire_stack::Flow;

use super::{Candidate, leave_to_kernel};
use crate::descriptors::{Reason, totals};
use crate::lane::TRANSLATED;
use crate::sys::sync::Arc;
use crate::sys::{self, Instant, heap, kernel, thread};
use crate::tcp::lane::TcpLane;
use crate::tcp::socket::{TcpSocket, read_flags};
use crate::tcp::{Tcp, read_back, rule_file};
use crate::transport::Socket;

/// How long a flow's rule waits for a frame. Idle trading sessions send a heartbeat every 30 s.
const UNSEEN: Duration = Duration::from_secs(35);
/// How long the service thread polls a ring that has begun to steal a kernel socket's frames.
const ATTENDED: Duration = Duration::from_millis(1);
/// Copying longer queues would hold the connection up, so the first attempts wait for shorter ones.
const SHORT_QUEUES: usize = 256 << 10;
const PATIENT_ATTEMPTS: u8 = 3;
/// The calls of two requests. If no frame has come by then, the rest is left to the service thread.
const HURRIED_CALLS: u8 = 6;

/// A connection whose flow is steered to a lane.
pub(super) struct Expected {
    socket: Weak<TcpSocket>,
    lane: u8,
    flow: Flow,
    since: Instant,
}

/// Why an attempt failed.
enum Setback {
    Passing(String),
    /// Another process holds it, or may.
    Shared,
    /// With the reason to show from now on, if it is a new one.
    Lasting(Option<Reason>, String),
}

impl Setback {
    fn passing(cause: impl Display) -> Self {
        Self::Passing(cause.to_string())
    }
}

impl From<TakeOverError> for Setback {
    fn from(error: TakeOverError) -> Self {
        match error {
            TakeOverError::NotEstablished | TakeOverError::Unsupported(_) => {
                Self::Lasting(None, error.to_string())
            }
            _ => Self::passing(error),
        }
    }
}

impl From<Reason> for Setback {
    fn from(reason: Reason) -> Self {
        match reason.kind() {
            Reason::Local | Reason::Rule => Self::Lasting(Some(reason), reason.to_string()),
            Reason::Firewall if reason.name() == Some(TRANSLATED) => {
                Self::Lasting(Some(reason), reason.to_string())
            }
            _ => Self::passing(reason),
        }
    }
}

/// Steers the flows of the candidates that are due, and lifts those whose frames have been seen.
pub fn run(tcp: &Tcp) {
    let due = std::mem::take(&mut *tcp.candidates.due.lock());
    for weak in due {
        let Some(socket) = weak.upgrade() else {
            continue;
        };
        match steer(tcp, &socket) {
            Ok((lane, flow)) => {
                attend(lane, &flow);
                tcp.candidates.expected.lock().push(Expected {
                    socket: weak,
                    lane: lane.index,
                    flow,
                    since: sys::now(),
                });
            }
            Err(setback) => note(&socket, setback),
        }
        drop(socket);
        lift_seen(tcp);
        thread::current().allow_pause();
    }
    lift_seen(tcp);
}

/// Steers the flow of a connection that has just been accepted, and is expected to be busy but brief.
/// The service thread might get its turn too late, so the program's calls [`hurry`] the lift.
pub fn start_now(tcp: &Tcp, socket: &Arc<TcpSocket>) {
    match steer(tcp, socket) {
        Ok((lane, flow)) => {
            if let Some(candidate) = socket.candidate().as_mut() {
                (candidate.is_queued, candidate.hurried_calls) = (true, HURRIED_CALLS);
            }
            tcp.candidates.expected.lock().push(Expected {
                socket: Arc::downgrade(socket),
                lane: lane.index,
                flow,
                since: sys::now(),
            });
        }
        Err(setback) => note(socket, setback),
    }
}

/// After a call on such a connection, with no lock held. If it `has_sent`, an answer may soon come.
pub fn hurry(tcp: &Tcp, socket: &TcpSocket, has_sent: bool) {
    let is_its = |it: &&Expected| std::ptr::eq(it.socket.as_ptr(), socket);
    let expected =
        (tcp.candidates.expected.lock().iter().find(is_its)).map(|it| (it.lane, it.flow));
    if let Some((lane, flow)) = expected.filter(|_| has_sent) {
        (tcp.lane(lane).into_iter()).for_each(|lane| attend(lane, &flow));
    }
    lift_seen(tcp);
}

fn steer<'a>(tcp: &'a Tcp, socket: &TcpSocket) -> Result<(&'a TcpLane, Flow), Setback> {
    // A copy, so that the program's calls need not wait for the keeper.
    let copy = socket.file().duplicate().map_err(Setback::passing)?;
    let live = inspect(copy.as_fd())?;
    settle_loan(tcp, socket, copy.as_raw_fd())?;
    let (lane, _) = judge(tcp, socket, &live)?;
    (lane.expect(live.flow, copy.as_fd())).map_err(Setback::passing)?;
    Ok((lane, live.flow))
}

/// Makes a connection that another process has sent, and let go of, this one's own.
fn settle_loan(tcp: &Tcp, socket: &TcpSocket, fd: RawFd) -> Result<(), Setback> {
    let Some(loan) = socket
        .candidate()
        .as_ref()
        .and_then(|candidate| candidate.loan)
    else {
        return Ok(());
    };
    let lasting = |reason: Reason| Setback::Lasting(Some(reason), reason.to_string());
    let host = tcp.open_host().ok_or(Reason::NoOffload)?;
    if !loan.is_released(fd) {
        return Err(Setback::Shared);
    } else if !loan.is_direct(&mut host.diag.lock()) {
        return Err(lasting(Reason::Passed));
    }
    let mut slot = socket.candidate();
    let candidate = slot.as_mut().ok_or(Setback::passing("it has gone"))?;
    let options = read_back::options(host, fd, &mut candidate.attributes);
    options.and_then(|outcome| outcome).map_err(lasting)?;
    read_flags(&candidate.attributes.file);
    candidate.loan = None;
    Ok(())
}

/// Finds the connection's lane and route, unless something stands in the way.
fn judge<'a>(
    tcp: &'a Tcp,
    socket: &TcpSocket,
    live: &Live,
) -> Result<(&'a TcpLane, Route), Setback> {
    let (flow, slot) = (live.flow, socket.candidate());
    let candidate = slot.as_ref().ok_or(Setback::passing("it has gone"))?;
    check(tcp, candidate)?;
    if live.unread + live.unacknowledged > SHORT_QUEUES && candidate.failures < PATIENT_ATTEMPTS {
        return Err(Setback::passing("its queues are long"));
    }
    let (options, needs_rule_check) = (candidate.attributes.options(), candidate.needs_rule_check);
    let tos = options.towards(flow.remote).traffic_class;
    drop(slot);
    // A link-local connection is bound to its interface, too.
    let bound = |fd| kernel::get_int_option(fd, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);
    let device = socket.file().with_fd(bound).map_err(Setback::passing)?;
    let host = tcp.open_host().ok_or(Reason::NoOffload)?;
    let route = host.route(&RouteQuery {
        destination: flow.remote.ip(),
        source: Some(flow.local.ip()),
        interface: (device != 0).then_some(device as u32),
        tos,
    })?;
    if needs_rule_check {
        rule_file::check_client(host, flow.remote, flow.local.ip())?;
    }
    host.may_take_over(&flow, route.interface)?;
    let lanes = || (tcp.lanes()).filter(|lane| lane.interface.index == route.interface);
    let lane =
        lanes().nth(usize::from(flow.remote.port() ^ flow.local.port()) % lanes().count().max(1));
    let lane = lane.filter(|lane| lane.lock_for_service().has_address(flow.local.ip()));
    Ok((lane.ok_or(Reason::Interface)?, route))
}

/// What must still hold when the connection is lifted.
fn check(tcp: &Tcp, candidate: &Candidate) -> Result<(), Setback> {
    if candidate.has_fixed_watch() {
        Err(Setback::Lasting(
            Some(Reason::Epoll),
            Reason::Epoll.to_string(),
        ))
    } else if !candidate.can_be_served() || !tcp.candidates.is_alone(&candidate.attributes) {
        Err(Setback::Shared)
    } else if heap::is_short() {
        Err(Reason::Memory.into())
    } else {
        Ok(())
    }
}

/// The kernel now gets the flow's frames only when someone polls the lane.
fn attend(lane: &TcpLane, flow: &Flow) {
    let deadline = sys::now() + ATTENDED;
    while lane.hides_frames() && !lane.has_seen(flow) && sys::now() < deadline {
        rustix::thread::sched_yield();
    }
}

fn lift_seen(tcp: &Tcp) {
    // A hurried call waits here for a lift that the service thread has begun.
    tcp.candidates.expected.lock().retain(|expected| {
        let Some(lane) = tcp.lane(expected.lane) else {
            return false;
        };
        let socket = expected.socket.upgrade();
        let Some(socket) = socket.filter(|socket| socket.candidate().is_some()) else {
            lane.stop_expecting(&expected.flow);
            return false;
        };
        let outcome = if lane.has_seen(&expected.flow) {
            lift(tcp, &socket, lane, expected.flow)
        } else if lane.is_closed() || sys::now() > expected.since + UNSEEN {
            Err(Setback::passing("none of its frames reach the ring"))
        } else {
            return true;
        };
        if let Err(setback) = outcome {
            lane.stop_expecting(&expected.flow);
            note(&socket, setback);
        }
        false
    });
}

fn lift(tcp: &Tcp, socket: &TcpSocket, lane: &TcpLane, flow: Flow) -> Result<(), Setback> {
    let live = (socket.file()).with_fd(|fd| Ok(inspect(kernel::borrow(fd))));
    let live = live.map_err(Setback::passing)??;
    let (now_lane, route) = judge(tcp, socket, &live)?;
    if now_lane.index != lane.index || live.flow != flow {
        return Err(Reason::Rerouted.into());
    }
    let began = sys::now();
    let mut lift = lane.begin_lift(flow).map_err(Setback::passing)?;
    let mut slot = socket.candidate();
    let candidate = slot.as_ref().ok_or(Setback::passing("it has gone"))?;
    check(tcp, candidate)?;
    let Some(mut candidate) = slot.take() else {
        return Ok(());
    };
    let (reason, mut attributes) = (candidate.reason, candidate.attributes);
    let (take_overs, holders) = (attributes.take_overs, attributes.holders.take());
    attributes.take_overs = take_overs.saturating_add(1);
    if let Err(failure) = lift.finish(attributes, &route) {
        let (attributes, error) = *failure;
        candidate.attributes = attributes;
        (
            candidate.attributes.take_overs,
            candidate.attributes.holders,
        ) = (take_overs, holders);
        *slot = Some(candidate);
        return Err(error.into());
    }
    drop(slot);
    let pause = sys::now().saturating_duration_since(began).as_micros();
    totals::taken_over(reason);
    tracing::debug!("{flow} is taken over, in {pause} µs");
    Ok(())
}

fn note(socket: &TcpSocket, setback: Setback) {
    let mut slot = socket.candidate();
    let Some(candidate) = slot.as_mut() else {
        return;
    };
    let (goes_on, reason, cause) = match setback {
        Setback::Passing(cause) => (candidate.note_failure(), None, cause),
        Setback::Shared => (candidate.note_shared(), None, "it is shared".into()),
        Setback::Lasting(reason, cause) => (false, reason, cause),
    };
    tracing::debug!(
        "cannot take socket {} over: {cause}",
        socket.file().fd_to_poll()
    );
    if let Some(candidate) = slot.take_if(|_| !goes_on) {
        leave_to_kernel(candidate.attributes, reason.unwrap_or(candidate.reason));
    }
}
