//! `SOFTVERBS_CABLE`: devices that name the same file pass steered frames through its memory.
//!
//! Each context takes one port of the cable, and shows its address and rules there. A sender matches
//! each frame against them. The interface carries whatever a kernel must see too, or nobody claims.

mod doorbell;
mod file;
mod port;
mod queue;

use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, getpid};
use rustix::time::{ClockId, clock_gettime};

use crate::kernel::link::Link;
use crate::kernel::{Offload, complain};
use crate::steering::{Key, Rule};
use crate::wire::{ETHER_TYPE_VLAN, ETHERNET_LEN, Headers};
use doorbell::Doorbell;
use file::{PORTS, SharedFile};
use port::Claim;

/// How often to ask whether a peer that leaves frames unread is alive. Less than TCP's shortest
/// timeout, so that the first retransmission reaches a killed peer's kernel.
const LIVENESS_MILLIS: i64 = 100;

#[derive(Clone, Copy, Default)]
struct Peer {
    checked_at: i64,
    /// The version of its rules that a killed owner left behind.
    dead_version: Option<u64>,
}

/// One context's end of the cable.
pub struct Cable {
    file: SharedFile,
    doorbell: Doorbell,
    index: usize,
    owner: Pid,
    mac: [u8; 6],
    rules: Vec<Rule>,
    peers: [Peer; PORTS],
}

impl Cable {
    pub fn plug(path: &Path, mac: [u8; 6]) -> Result<Cable> {
        Self::take_free_port(path, mac).inspect_err(|&error| {
            let cause = match error {
                Errno::ILSEQ => "it holds something else; name a new file".into(),
                Errno::USERS => format!("all {PORTS} of its ports are in use"),
                other => other.to_string(),
            };
            complain(&format!("cannot use SOFTVERBS_CABLE={path:?}: {cause}"));
        })
    }

    fn take_free_port(path: &Path, mac: [u8; 6]) -> Result<Cable> {
        let (file, _lock) = SharedFile::open_locked(path)?;
        let mut doorbell = Doorbell::new(path)?;
        let index = (0..PORTS).find(|&index| !doorbell.has_owner(index));
        let index = index.ok_or(Errno::USERS)?;
        doorbell.bind(index)?;
        file.port(index).show(mac, &[]);
        for other in (0..PORTS).filter(|&other| other != index) {
            file.queue(index, other).take_over_writing();
            file.queue(other, index).take_over_reading();
        }
        file.ports_used().fetch_max(index + 1, SeqCst);
        Ok(Cable {
            file,
            doorbell,
            index,
            owner: getpid(),
            mac,
            rules: Vec::new(),
            peers: [Peer::default(); PORTS],
        })
    }

    pub fn add_rule(&mut self, rule: &Rule) {
        self.rules.push(*rule);
        self.show();
    }

    /// Frames that the rule claimed may still wait to be [drained](Self::drain).
    pub fn remove_rule(&mut self, rule: &Rule) {
        if let Some(at) = self.rules.iter().position(|other| other == rule) {
            self.rules.swap_remove(at);
            self.show();
        }
    }

    pub fn remove_all_rules(&mut self) {
        self.rules.clear();
        self.show();
    }

    pub fn set_mac(&mut self, mac: [u8; 6]) {
        self.mac = mac;
        self.show();
    }

    fn show(&self) {
        self.file.port(self.index).show(self.mac, &self.rules);
    }

    /// Passes an [`Offload`] and a frame to the devices that steal it. False if the interface must
    /// carry it.
    pub fn send(&mut self, message: &[u8], link: &Link) -> bool {
        let Some((key, to)) = address(message, link) else {
            return false;
        };
        let mut takers = [None; PORTS];
        let used = self.ports_used();
        for index in (0..used).filter(|&index| index != self.index) {
            match self.file.port(index).claim(to, &key) {
                (_, version) if self.peers[index].dead_version == Some(version) => {}
                (Claim::Nothing, _) => {}
                (Claim::Steals, version) => takers[index] = Some(version),
                (Claim::NeedsInterface, _) => return false,
            }
        }
        let mut is_taken = false;
        for (index, &version) in takers[..used].iter().enumerate() {
            // If the rule went meanwhile, its owner may have drained the queue for the last time.
            is_taken |= version.is_some_and(|version| {
                let has_arrived = self.send_to(index, version, message);
                let port = self.file.port(index);
                has_arrived
                    && (port.version() == version || port.claim(to, &key).0 == Claim::Steals)
            });
        }
        is_taken
    }

    /// False if the port's owner is dead. A full queue loses the frame, as a full receive queue would.
    fn send_to(&mut self, index: usize, version: u64, message: &[u8]) -> bool {
        let (queue, peer) = (self.file.queue(self.index, index), &mut self.peers[index]);
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now = now.tv_sec * 1000 + now.tv_nsec / 1_000_000;
        let mut is_alive = true;
        if now - peer.checked_at >= LIVENESS_MILLIS {
            peer.checked_at = now;
            is_alive = queue.is_all_read() || self.doorbell.has_owner(index);
        }
        if is_alive {
            queue.push(message);
            // Pairs with the fences in `arm` and `Port::show`.
            fence(SeqCst);
            let is_armed = &self.file.port(index).is_armed;
            if is_armed.load(Relaxed) && is_armed.swap(false, Relaxed) {
                is_alive = self.doorbell.ring(index);
            }
        }
        if !is_alive {
            peer.dead_version = Some(version);
        }
        is_alive
    }

    /// Hands over each [`Offload`] and frame that has arrived.
    pub fn drain(&mut self, mut receive: impl FnMut(Offload, &mut [u8])) {
        for from in (0..self.ports_used()).filter(|&from| from != self.index) {
            self.file.queue(from, self.index).drain(|message| {
                if let Some((offload, frame)) = message.split_first_chunk_mut() {
                    receive(Offload::from_bytes(*offload), frame);
                }
            });
        }
    }

    /// Says whether the next frame is to make the descriptor readable. Drain afterwards.
    pub fn arm(&self, is_armed: bool) {
        self.file.port(self.index).is_armed.store(is_armed, Relaxed);
        fence(SeqCst);
    }

    /// Makes the descriptor quiet again. Drain afterwards.
    pub fn acknowledge(&self) {
        self.doorbell.silence();
    }

    fn ports_used(&self) -> usize {
        self.file.ports_used().load(Relaxed).min(PORTS)
    }
}

impl AsFd for Cable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        // A forked child's copy leaves the port to its parent.
        if getpid() == self.owner {
            self.remove_all_rules();
            self.doorbell.unlink(self.index);
        }
    }
}

/// What rules see of a frame, and its destination, unless it is one for the interface to deal with.
fn address(message: &[u8], link: &Link) -> Option<(Key, [u8; 6])> {
    let (offload, frame) = message.split_first_chunk()?;
    let to = *frame.first_chunk()?;
    let longest = match Offload::from_bytes(*offload).segment_size {
        0 => frame.len(),
        size => Headers::parse(frame)?.payload(frame)? + usize::from(size),
    };
    let is_ordinary = link.up
        && to != link.mac
        && longest <= ETHERNET_LEN + link.mtu
        && frame.get(12..ETHERNET_LEN)? != ETHER_TYPE_VLAN;
    Some((Key::of_frame(frame, None).filter(|_| is_ordinary)?, to))
}
