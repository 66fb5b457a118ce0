//! Restoring a connection that knows both sequence numbers.
//!
//! First comes all that can fail, which sends nothing: the socket is established and filled behind
//! a closed send window. Then replayed segments bring it to the snapshot's state, and it leaves
//! repair mode, which cannot be undone.

use rustix::net::{self, Shutdown};
use warmwire_stack::{Failure, Fin, Snapshot, State};

use super::repair::{Buffer, Mode, Queue, Repair, Window};
use super::replay::{Replay, ReplayFilter, timestamp_option};
use super::{RestoreError, Step};
use crate::forward::segment::{ACK, FIN, RST, Segment};
use crate::sockopt;

/// What `TCP_MAXSEG` accepts.
const MSS_RANGE: (u16, u16) = (88, 32767);
/// Covers the overhead of a queue that holds only a few bytes.
const SLACK: usize = 4096;
/// Gives about the shortest timeout that Linux allows. Being too long for most paths, it does not
/// stay in the kernel's minimum, which congestion control relies on.
const ASSUMED_ROUND_TRIP_MS: u32 = 40;
/// Fits an IP packet with any headers.
const LARGEST_PAYLOAD: usize = 60_000;

struct Restoration<'a> {
    repair: Repair<'a>,
    replay: Replay<'a>,
    snapshot: &'a Snapshot,
    /// The kernel's SND.UNA and RCV.NXT, as they move towards the snapshot's.
    unacknowledged: u32,
    receive_next: u32,
}

pub fn restore<'a>(
    repair: Repair<'a>,
    replay: Replay<'a>,
    snapshot: &'a Snapshot,
) -> Result<(), RestoreError> {
    let filter = ReplayFilter::attach(repair.socket).map_err(Step::Filter.failed())?;
    let una = snapshot.send_unacknowledged;
    let unacknowledged = match (snapshot.state, snapshot.fin) {
        (State::SynReceived, _) => una.wrapping_add(1),
        (_, Fin::Acknowledged) => una.wrapping_sub(1),
        _ => una,
    };
    let unacknowledged = unacknowledged.wrapping_sub(needs_round_trip(snapshot).into());
    let mut work = Restoration {
        repair,
        replay,
        snapshot,
        unacknowledged,
        receive_next: snapshot.receive_next,
    };
    if let Err(error) = work.establish().and_then(|()| work.fill()) {
        // Disconnect first, or the half-made socket might answer the peer.
        drop(work);
        return Err(error);
    }
    if work.has_ended() {
        work.end();
        drop(filter);
        let _ = work.repair.switch(Mode::Off);
    } else {
        work.replay_fins();
        let _ = work.repair.set_window(work.window());
        drop(filter);
        work.leave_repair_mode();
    }
    work.repair.finish();
    Ok(())
}

/// Whether the kernel will soon run its retransmission timer, and can be given a time for it.
fn needs_round_trip(snapshot: &Snapshot) -> bool {
    let has_bytes = !snapshot.unacknowledged.is_empty() || !snapshot.unsent.is_empty();
    let is_sending = has_bytes || matches!(snapshot.fin, Fin::Queued | Fin::Sent);
    is_sending
        && snapshot.timestamps.is_some()
        && !matches!(snapshot.state, State::Closed | State::TimeWait)
}

impl Restoration<'_> {
    fn has_ended(&self) -> bool {
        matches!(self.snapshot.state, State::Closed | State::TimeWait)
    }

    fn establish(&mut self) -> Result<(), RestoreError> {
        let (repair, snapshot, failed) = (&mut self.repair, self.snapshot, Step::Repair.failed());
        let first_unread = snapshot
            .receive_next
            .wrapping_sub(snapshot.unread.len() as u32);
        repair
            .start_at(Queue::Send, self.unacknowledged)
            .map_err(&failed)?;
        repair
            .start_at(Queue::Receive, first_unread)
            .map_err(&failed)?;
        // `connect` fixes the segment size, and would assume 536 bytes.
        let chosen = snapshot.options.max_segment;
        let mss = snapshot
            .mss
            .min(chosen.unwrap_or(u16::MAX))
            .clamp(MSS_RANGE.0, MSS_RANGE.1);
        repair
            .borrow_option(libc::TCP_MAXSEG, mss.into(), chosen.unwrap_or(0).into())
            .map_err(&failed)?;
        repair.bind().map_err(Step::Bind.failed())?;
        repair.connect().map_err(Step::Connect.failed())?;
        repair.negotiate(snapshot).map_err(&failed)
    }

    fn fill(&mut self) -> Result<(), RestoreError> {
        self.fill_receive_queue()
            .map_err(Step::ReceiveQueue.failed())?;
        // The kernel cuts what it queues to half of the largest window, at a cost in memory.
        let closed = Window {
            send: 0,
            max_send: 1 << 30,
            ..self.window()
        };
        self.repair
            .set_window(closed)
            .map_err(Step::Repair.failed())?;
        if needs_round_trip(self.snapshot) {
            self.seed_round_trip().map_err(Step::SendQueue.failed())?;
        } else if !self.has_ended() {
            self.seed_timestamp();
        }
        if !self.has_ended() {
            self.fill_send_queue().map_err(Step::SendQueue.failed())?;
        }
        Ok(())
    }

    fn fill_receive_queue(&mut self) -> rustix::io::Result<()> {
        // The peer may send all that we have offered room for.
        let room = self.snapshot.unread.len() + self.window().receive as usize;
        self.repair.make_room(
            Buffer::RECEIVE,
            room + SLACK * usize::from(!self.snapshot.unread.is_empty()),
        )?;
        self.repair.write(&self.snapshot.unread)
    }

    /// With no round-trip time, the kernel waits three seconds before it repeats a lost segment. So
    /// it "sends" a byte from before the queue, and sees that acknowledged with an old timestamp.
    /// If the replay is lost, the peer drops the byte as a duplicate.
    fn seed_round_trip(&mut self) -> rustix::io::Result<()> {
        self.repair.choose(Queue::Send)?;
        self.repair.write(&[0])?;
        self.repair.choose(Queue::None)?;
        self.unacknowledged = self.unacknowledged.wrapping_add(1);
        if let Some(clocks) = self.snapshot.timestamps {
            let options = &timestamp_option(
                clocks.recent,
                clocks.now.wrapping_sub(ASSUMED_ROUND_TRIP_MS),
            );
            self.replay.acknowledge(Segment {
                options,
                ..self.segment(ACK)
            });
        }
        Ok(())
    }

    /// `TCP_REPAIR` cannot set TS.Recent, so the kernel would echo 0 until it hears from the peer.
    /// Nothing waits for this segment, which may arrive late, so it has the peer's true window.
    fn seed_timestamp(&mut self) {
        if let Some(clocks) = self.snapshot.timestamps {
            self.replay.send(Segment {
                options: &timestamp_option(clocks.recent, 0),
                ..self.open_segment()
            });
        }
    }

    fn fill_send_queue(&mut self) -> rustix::io::Result<()> {
        let (
            repair,
            Snapshot {
                unacknowledged,
                unsent,
                ..
            },
        ) = (&mut self.repair, self.snapshot);
        if unacknowledged.is_empty() && unsent.is_empty() {
            return Ok(());
        }
        repair.make_room(Buffer::SEND, unacknowledged.len() + unsent.len() + SLACK)?;
        let low_water = sockopt::get(repair.socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT)?;
        repair.borrow_option(libc::TCP_NOTSENT_LOWAT, i32::MAX, low_water)?;
        repair.choose(Queue::Send)?;
        repair.write(unacknowledged)?;
        // In repair mode these would count as sent, and wait for a retransmission.
        repair.switch(Mode::Off)?;
        repair.write(unsent)?;
        repair.switch(Mode::On)
    }

    fn window(&self) -> Window {
        let snapshot = self.snapshot;
        let edge = snapshot
            .receive_window_start
            .wrapping_add(snapshot.receive_window);
        // A replayed FIN needs room too.
        let least = i32::from(snapshot.peer_fin || self.has_ended());
        let is_ahead = snapshot.send_wl1.wrapping_sub(self.receive_next) as i32 > 0;
        Window {
            send_wl1: if is_ahead || self.has_ended() {
                self.receive_next
            } else {
                snapshot.send_wl1
            },
            send: snapshot.send_window,
            max_send: snapshot.max_send_window.max(snapshot.send_window),
            receive: if self.has_ended() {
                1
            } else {
                (edge.wrapping_sub(self.receive_next) as i32).max(least) as u32
            },
            receive_start: self.receive_next,
        }
    }

    /// A segment from the peer that says nothing new, and keeps the send window closed.
    fn segment(&self, flags: u8) -> Segment<'static> {
        Segment {
            sequence: self.receive_next,
            acknowledgement: self.unacknowledged,
            flags,
            ..Segment::default()
        }
    }

    /// An ACK from the peer that says nothing new, with its window.
    fn open_segment(&self) -> Segment<'static> {
        let scale = self.snapshot.window_scale.unwrap_or_default().send;
        let window = (self.snapshot.send_window >> scale).try_into();
        Segment {
            window: window.unwrap_or(u16::MAX),
            ..self.segment(ACK)
        }
    }

    fn replay_fins(&mut self) {
        let peer_was_first = matches!(self.snapshot.state, State::CloseWait | State::LastAck);
        if self.snapshot.peer_fin && peer_was_first {
            self.receive_fin();
        }
        match self.snapshot.fin {
            Fin::None => {}
            Fin::Queued => self.shut_down(Shutdown::Write),
            Fin::Sent | Fin::Acknowledged => self.pretend_to_send_fin(),
        }
        if self.snapshot.fin == Fin::Acknowledged {
            // If this is lost, the kernel repeats the FIN and the peer answers.
            self.unacknowledged = self.snapshot.send_unacknowledged;
            self.replay.change_state(self.segment(ACK));
        }
        if self.snapshot.peer_fin && !peer_was_first {
            self.receive_fin();
        }
    }

    fn receive_fin(&mut self) {
        if self.replay.change_state(self.segment(FIN | ACK)) {
            self.receive_next = self.receive_next.wrapping_add(1);
        } else {
            // The program still reads the end of the stream after the last byte.
            self.shut_down(Shutdown::Read);
        }
    }

    fn pretend_to_send_fin(&self) {
        let _ = self.repair.choose(Queue::Send);
        self.shut_down(Shutdown::Write);
        let _ = self.repair.choose(Queue::None);
    }

    fn shut_down(&self, how: Shutdown) {
        let _ = net::shutdown(self.repair.socket, how);
    }

    /// A reset closes the socket without a word to the peer, and leaves the unread bytes.
    fn end(&mut self) {
        let failure = self.snapshot.failure;
        if failure == Some(Failure::BrokenPipe) {
            self.receive_fin();
        }
        if !self.replay.change_state(self.segment(RST)) {
            self.pretend_to_send_fin();
            self.shut_down(Shutdown::Read);
        } else if failure.is_none() {
            let _ = net::sockopt::socket_error(self.repair.socket);
        }
    }

    fn leave_repair_mode(&mut self) {
        let snapshot = self.snapshot;
        let is_waiting = !snapshot.unsent.is_empty() || snapshot.fin == Fin::Queued;
        // The peer's latest acknowledgement or window may have been dropped during the hand-off.
        let needs_news = !snapshot.unacknowledged.is_empty() || snapshot.send_window == 0;
        let _ = self.repair.switch(if needs_news {
            Mode::OffAndProbe
        } else {
            Mode::Off
        });
        if snapshot.state == State::SynReceived {
            self.replay.repeat_syn_ack();
        }
        self.replay_received();
        if is_waiting {
            let _ = self.repair.push();
        }
        if snapshot.read_shut {
            self.shut_down(Shutdown::Read);
        }
    }

    /// Gives the kernel the bytes beyond a gap, which the peer may believe delivered, and makes it
    /// send the acknowledgement that we still owe.
    fn replay_received(&mut self) {
        let snapshot = self.snapshot;
        let plain = self.open_segment();
        for (first, bytes) in &snapshot.out_of_order {
            for (index, payload) in bytes.chunks(LARGEST_PAYLOAD).enumerate() {
                let sequence = first.wrapping_add((index * LARGEST_PAYLOAD) as u32);
                self.replay.send(Segment {
                    sequence,
                    payload,
                    ..plain
                });
            }
        }
        let owes_ack = snapshot
            .receive_next
            .wrapping_sub(snapshot.receive_window_start) as i32
            > 0;
        if owes_ack && snapshot.out_of_order.is_empty() && !snapshot.peer_fin {
            let sequence = self.receive_next.wrapping_sub(1);
            self.replay.send(Segment { sequence, ..plain });
        }
    }
}
