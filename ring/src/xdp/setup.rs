//! Claiming an interface's queues: one socket for each, all on the same memory.

use std::time::Duration;

use rustix::io::Errno;

use super::bpf::PRIVILEGE;
use super::cursor::{Consumer, Producer};
use super::plan::{Mode, Plan};
use super::receive::Queue;
use super::socket::{Binding, RingKind, Socket};
use super::transmit::Transmitter;
use crate::error::{ANOTHER_BACKEND, Context, LOCKED_MEMORY, Obstacle};
use crate::mapping::Mapping;

/// The kernel frees a queue some time after its socket is closed, and does not say when.
const RELEASE_PAUSE: Duration = Duration::from_millis(2);
const RELEASE_PAUSES: usize = 500;

pub struct Claim {
    pub queues: Vec<Queue>,
    pub transmitter: Transmitter,
    pub memory: Mapping,
    pub plan: Plan,
}

/// Binds every queue, with as much of the plan as may be locked.
pub fn claim(interface: u32, mut plan: Plan) -> Result<Claim, Obstacle> {
    let mut flags = match plan.mode {
        Mode::ZeroCopy => libc::XDP_ZEROCOPY,
        Mode::Copy => libc::XDP_COPY,
        // This hook sees the long frames of a sender on the same machine before they are cut up.
        Mode::Generic => libc::XDP_COPY | libc::XDP_USE_SG,
    };
    loop {
        let obstacle = match when_released(|| bind_all(interface, flags, plan)) {
            Ok(claim) => return Ok(claim),
            Err(obstacle) => obstacle,
        };
        if obstacle.is(Errno::INVAL) && flags & libc::XDP_USE_SG != 0 {
            // Before Linux 6.6.
            flags &= !libc::XDP_USE_SG;
        } else if obstacle.is(Errno::NOBUFS) {
            tracing::info!("halving the ring: {obstacle}; {LOCKED_MEMORY}");
            plan = plan.halved().ok_or(obstacle)?;
        } else {
            return Err(obstacle);
        }
    }
}

/// Outwaits the sockets of a process that has just ended. For use once our program is attached:
/// a live owner of the queues would have had its own there.
fn when_released<T>(mut attempt: impl FnMut() -> Result<T, Obstacle>) -> Result<T, Obstacle> {
    for _ in 0..RELEASE_PAUSES {
        match attempt() {
            Err(obstacle) if obstacle.is(Errno::BUSY) => {}
            outcome => return outcome,
        }
        let _ = rustix::thread::nanosleep(&RELEASE_PAUSE.try_into().unwrap_or_default());
    }
    Err(Obstacle::new(
        "another XDP socket holds its queues",
        ANOTHER_BACKEND,
    ))
}

fn bind_all(interface: u32, flags: u16, plan: Plan) -> Result<Claim, Obstacle> {
    let memory = Mapping::anonymous(plan.bytes()).context("cannot allocate frames")?;
    let socket = new_socket()?;
    register(&socket, &memory, plan.chunk)?;
    socket.grow_send_buffer(2 * plan.chunk * plan.send_frames as usize);
    let outgoing = socket
        .ring(RingKind::Transmit, plan.send_frames)
        .context("cannot create an XDP ring")?;
    let completed = socket
        .ring(RingKind::Completion, plan.send_frames)
        .context("cannot create an XDP ring")?;
    let transmitter = Transmitter::new(Producer::new(outgoing), Consumer::new(completed), &plan);
    let mut queues = vec![bind(socket, interface, 0, Binding::Own(flags), &plan)?];
    for number in 1..plan.queues {
        // Only this queue is waited for: starting afresh would leave our own to be released.
        let queue = when_released(|| {
            let socket = new_socket()?;
            socket
                .create_ring(RingKind::Completion, 1)
                .context("cannot create an XDP ring")?;
            bind(
                socket,
                interface,
                number,
                Binding::SharedWith(&queues[0].socket),
                &plan,
            )
        })?;
        queues.push(queue);
    }
    Ok(Claim {
        queues,
        transmitter,
        memory,
        plan,
    })
}

fn bind(
    socket: Socket,
    interface: u32,
    number: u32,
    binding: Binding<'_>,
    plan: &Plan,
) -> Result<Queue, Obstacle> {
    let arrived = socket
        .ring(RingKind::Receive, plan.receive_ring())
        .context("cannot create an XDP ring")?;
    let fill = socket
        .ring(RingKind::Fill, plan.receive_ring())
        .context("cannot create an XDP ring")?;
    let mut fill = Producer::new(fill);
    plan.receive_chunks(number)
        .for_each(|chunk| fill.push(chunk));
    fill.publish();
    socket
        .bind(interface, number, binding)
        .context(&format!("cannot bind to queue {number}"))?;
    Ok(Queue {
        arrived: Consumer::new(arrived),
        fill,
        socket,
    })
}

pub fn new_socket() -> Result<Socket, Obstacle> {
    Socket::new()
        .context("cannot open an XDP socket")
        .map_err(|obstacle| {
            obstacle
                .cure_for(Errno::PERM, PRIVILEGE)
                .cure_for(Errno::AFNOSUPPORT, "use a kernel with CONFIG_XDP_SOCKETS")
        })
}

fn register(socket: &Socket, memory: &Mapping, chunk: usize) -> Result<(), Obstacle> {
    socket
        .register(memory, chunk)
        .context(&format!(
            "cannot register {} KiB of memory",
            memory.len() >> 10
        ))
        .map_err(|obstacle| obstacle.cure_for(Errno::NOBUFS, LOCKED_MEMORY))
}
