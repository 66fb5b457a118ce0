//! The `xdp` backend: an `AF_XDP` socket on every receive queue, and a program that feeds them.
//!
//! A queue has one owner, so an interface has at most one such ring. The kernel never sees a
//! steered frame; in zero-copy mode it does not even copy one.

mod bpf;
mod checksum;
mod cursor;
mod driver;
mod link;
mod plan;
mod receive;
mod setup;
mod socket;
mod survey;
mod transmit;

use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::descriptor::Descriptor;
use crate::error::{Context, Obstacle};
use crate::mapping::Mapping;
use crate::steering::Counted;
use crate::{
    Backend, Capabilities, Counters, Interface, Opened, Outgoing, Received, Ring, RingDescriptors,
    RingFailure, RingSize, sysfs,
};
use bpf::{Board, Hook, Program};
use driver::Driver;
pub use link::wait_for_carrier;
use plan::{Mode, Plan};
use receive::{Prompting, Receiver};
use setup::Claim;
pub use survey::{XdpSurvey, survey, why_not_by_default};
use transmit::Transmitter;

pub fn open(interface: &Interface, size: RingSize) -> Result<Opened, Obstacle> {
    let index = interface.index;
    let (program, mut rules, board) =
        Program::load(interface, survey::check(interface)?.most_queues)?;
    let (link, hook) = match program.attach(index, Hook::Native) {
        Ok(link) => (link, Hook::Native),
        Err(_) => (program.attach(index, Hook::Generic)?, Hook::Generic),
    };
    // Only now, since virtio-net adds queues for a program.
    let driver = Driver::of(index).context("cannot query the driver")?;
    // A native program makes a veth's peer cut its frames up, and a generic one turns GRO off.
    rules.sees_merged_datagrams = hook == Hook::Generic && driver.is_virtual;
    let claim = |mode| setup::claim(index, Plan::new(interface.mtu, &driver, size, mode)?);
    let Claim {
        queues,
        transmitter,
        memory,
        plan,
    } = match hook {
        Hook::Generic => claim(Mode::Generic)?,
        Hook::Native if survey::zero_copy(interface, &driver) == Some(false) => claim(Mode::Copy)?,
        // A driver may still refuse it for this device, and copy mode needs less memory.
        Hook::Native => claim(Mode::ZeroCopy).or_else(|obstacle| {
            tracing::info!("no zero-copy on {}: {obstacle}", interface.name);
            claim(Mode::Copy)
        })?,
    };
    for (number, queue) in (0..).zip(&queues) {
        program.redirect(number, &queue.socket)?;
    }
    let prompting = if defers_interrupts(interface)
        && queues
            .iter()
            .all(|queue| queue.socket.prefer_busy_polling().is_ok())
    {
        Prompting::Always
    } else if plan.mode == Mode::ZeroCopy {
        Prompting::WhenAsked
    } else {
        Prompting::Never
    };
    tracing::debug!(
        mode = ?plan.mode,
        ?prompting,
        queues = plan.queues,
        frames = plan.receive_frames,
        "attached an XDP program"
    );
    let ring = XdpRing {
        link: Some(link),
        receiver: Receiver::new(queues, plan.chunk, prompting, driver.is_virtual),
        transmitter,
        memory,
        board,
        plan,
        counters: Counters::default(),
    };
    Ok(Opened {
        ring: Box::new(ring),
        steering: Counted::boxed(rules),
        passed_over: Vec::new(),
    })
}

/// This is how an operator asks for busy polling, which does not work without it.
fn defers_interrupts(interface: &Interface) -> bool {
    sysfs::Directory::of(interface).is_some_and(|directory| {
        ["napi_defer_hard_irqs", "gro_flush_timeout"]
            .iter()
            .all(|name| directory.number(name).is_some_and(|value| value > 0))
    })
}

struct XdpRing {
    /// First, so that the program stops before the sockets close. `None` once the interface is gone.
    link: Option<Descriptor>,
    receiver: Receiver,
    transmitter: Transmitter,
    memory: Mapping,
    board: Arc<Board>,
    plan: Plan,
    counters: Counters,
}

impl XdpRing {
    #[cold]
    fn send_what_waits(&mut self) {
        self.transmitter
            .send(&self.receiver.queues[0].socket, &mut self.counters);
    }
}

impl Ring for XdpRing {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            backend: Backend::Xdp,
            checksum: false,
            segmentation: None,
            steals: true,
            mtu: self.plan.mtu as u32,
            receive_burst: self.plan.receive_frames as usize * self.plan.mtu,
        }
    }

    fn receive(&mut self) -> Option<Received<'_>> {
        self.receiver.next(&self.memory, &mut self.counters)
    }

    fn reserve(&mut self) -> Option<&mut [u8]> {
        if self.transmitter.is_full() {
            self.send_what_waits();
        }
        self.transmitter.reserve(&mut self.memory)
    }

    fn commit(&mut self, frame: Outgoing) {
        self.counters.count_sent(frame.len);
        self.transmitter.commit(frame.len, &mut self.counters);
    }

    fn commit_datagram(&mut self, len: usize, udp_offset: usize) {
        self.commit(Outgoing::datagram(len, udp_offset));
    }

    fn flush(&mut self) {
        self.transmitter
            .flush(&self.receiver.queues[0].socket, &mut self.counters);
    }

    fn has_unsent(&self) -> bool {
        self.transmitter.has_unsent()
    }

    fn descriptors(&self) -> RingDescriptors {
        let sockets = self
            .receiver
            .queues
            .iter()
            .map(|queue| queue.socket.descriptor());
        RingDescriptors {
            frames: sockets.map(AsRawFd::as_raw_fd).collect(),
            faults: None,
        }
    }

    // A socket is readable exactly while its ring holds frames, so there is nothing to set or clear.
    fn arm(&mut self) {}

    fn acknowledge(&mut self) {}

    fn maintain(&mut self) -> Result<(), RingFailure> {
        self.send_what_waits();
        let queues = &self.receiver.queues;
        self.counters.receive_drops = queues.iter().map(|queue| queue.socket.drops()).sum();
        if queues[0].socket.take_unbound() {
            // An interface that only moved to another namespace would take the program along.
            self.link = None;
        }
        if self.link.is_none() {
            Err(RingFailure::InterfaceGone)
        } else if self.board.has_strays() {
            Err(RingFailure::Device("it has gained a receive queue".into()))
        } else {
            Ok(())
        }
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
