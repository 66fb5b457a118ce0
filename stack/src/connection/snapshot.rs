//! Exporting a connection for another TCP to carry on, and importing one.

use super::{Connection, Due, Extensions};
use crate::buffer::Priority;
use crate::sequence::{Seq, Span};
use crate::shared::Shared;
use crate::{Fin, ImportError, Instant, Snapshot, State, Timestamps};

/// RFC 7323, 2.3.
const LARGEST_WINDOW: u32 = 0xffff << 14;
/// The bytes of imported data that are tracked as one frame.
const RECORD: u32 = 32_768;

fn check(snapshot: &Snapshot) -> Result<(), &'static str> {
    let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
    let Snapshot {
        flow,
        fin,
        peer_fin,
        ..
    } = *snapshot;
    let closing = matches!(fin, Fin::Queued | Fin::Sent);
    let fins_fit = match snapshot.state {
        State::SynSent | State::SynReceived | State::Established => fin == Fin::None && !peer_fin,
        State::FinWait1 => closing && !peer_fin,
        State::FinWait2 => fin == Fin::Acknowledged && !peer_fin,
        State::CloseWait => fin == Fin::None && peer_fin,
        State::Closing | State::LastAck => closing && peer_fin,
        State::Closed => true,
        State::TimeWait => return Err("TIME_WAIT has no owner"),
    };
    require(fins_fit, "the FINs do not fit the state")?;
    let is_v4 = |end: std::net::SocketAddr| end.ip().to_canonical().is_ipv4();
    require(
        is_v4(flow.local) == is_v4(flow.remote),
        "the ends differ in family",
    )?;
    require(
        fin < Fin::Sent || snapshot.unsent.is_empty(),
        "unsent bytes before a sent FIN",
    )?;
    let sends = !snapshot.unsent.is_empty() || !snapshot.unacknowledged.is_empty();
    require(
        fin < Fin::Acknowledged || !sends,
        "bytes before an acknowledged FIN",
    )?;
    let holds = sends || !snapshot.unread.is_empty() || !snapshot.out_of_order.is_empty();
    require(
        !snapshot.state.is_connecting() || !holds,
        "data during the handshake",
    )?;
    let scale = snapshot.window_scale.unwrap_or_default();
    require(
        scale.send.max(scale.receive) <= 14,
        "a window scale above 14",
    )?;
    let windows = [
        snapshot.send_window,
        snapshot.max_send_window,
        snapshot.receive_window,
    ];
    require(
        windows.iter().all(|&window| window <= LARGEST_WINDOW),
        "a window above 1 GiB",
    )?;
    let next = Seq(snapshot.receive_next) + u32::from(peer_fin);
    let behind = next - Seq(snapshot.receive_window_start);
    require(
        behind <= LARGEST_WINDOW,
        "the receive window starts beyond the data",
    )
}

impl Connection {
    pub fn export(&self, now: Instant) -> Snapshot {
        let (tx, rx, extensions) = (&self.tx, &self.rx, self.extensions);
        let sent = (tx.buffered - tx.unsent) as usize;
        let out_of_order = rx.reassembly.ranges().iter().filter_map(|range| {
            let len = rx
                .reassembly
                .fin()
                .map_or(range.end, |fin| fin.min(range.end))
                - range.start;
            let offset = (rx.unread + (range.start - rx.next)) as usize;
            (len > 0).then(|| (range.start.0, rx.pages.to_vec(offset, len as usize)))
        });
        Snapshot {
            flow: self.flow(),
            state: self.state,
            send_unacknowledged: tx.unacknowledged.0,
            unacknowledged: tx.pages.to_vec(0, sent),
            unsent: tx.pages.to_vec(sent, tx.unsent as usize),
            fin: tx.fin,
            receive_next: (rx.next - u32::from(rx.fin)).0,
            unread: rx.pages.to_vec(0, rx.unread as usize),
            out_of_order: out_of_order.collect(),
            peer_fin: rx.fin,
            read_shut: rx.shut,
            failure: self.failure,
            mss: self.path.peer_mss,
            sack: extensions.sack,
            ecn: extensions.ecn,
            window_scale: extensions.scaling.then_some(extensions.scale),
            timestamps: extensions.timestamps.then(|| Timestamps {
                now: self.clock(now),
                recent: self.recent_timestamp,
            }),
            send_window: tx.window,
            max_send_window: tx.max_window,
            send_wl1: tx.window_seq.0,
            receive_window: rx.edge.beyond(rx.acknowledged).max(rx.offered),
            receive_window_start: rx.acknowledged.0,
            options: self.options.to_options(),
        }
    }

    /// For a new connection. After an error it must be dismantled.
    pub fn import(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        snapshot: &Snapshot,
    ) -> Result<(), ImportError> {
        check(snapshot).map_err(ImportError::Inconsistent)?;
        self.extensions = Extensions {
            sack: snapshot.sack,
            timestamps: snapshot.timestamps.is_some(),
            ecn: snapshot.ecn,
            scaling: snapshot.window_scale.is_some(),
            scale: snapshot.window_scale.unwrap_or_default(),
        };
        if let Some(timestamps) = snapshot.timestamps {
            self.timestamp_offset = timestamps.now.wrapping_sub(now.ticks());
            self.recent_timestamp = timestamps.recent;
        }
        (self.state, self.failure) = (snapshot.state, snapshot.failure);
        self.established = !self.state.is_connecting();
        self.import_sender(shared, now, snapshot)?;
        self.import_receiver(shared, snapshot)?;

        if self.state.is_connecting() {
            self.tx.next += 1;
            // Which SYN an answer belongs to is unknown, so it must not be timed.
            self.totals.syns = 1;
            self.send_syn(shared, now);
        } else if self.state == State::Closed {
            self.end(shared, None);
        } else {
            self.restart_loss_timers(shared, now);
            self.restart_keepalive(shared, now, false);
            if self.rx.acknowledged != self.rx.next {
                self.due |= Due::ACK;
            }
            if self.has_more() {
                self.want_transmit(shared);
            }
        }
        Ok(())
    }

    fn import_sender(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        snapshot: &Snapshot,
    ) -> Result<(), ImportError> {
        let (sent, unsent) = (&snapshot.unacknowledged, &snapshot.unsent);
        let (tx, pool) = (&mut self.tx, &mut shared.pool);
        let len = sent.len() + unsent.len();
        if len > shared.defaults.max_send_buffer
            || tx.pages.write(pool, Priority::Backlog, 0, sent) < sent.len()
            || tx.pages.write(pool, Priority::Backlog, sent.len(), unsent) < unsent.len()
        {
            return Err(ImportError::NoMemory);
        }
        (tx.buffered, tx.unsent) = (len as u32, unsent.len() as u32);
        (tx.fin, tx.shut) = (snapshot.fin, snapshot.fin != Fin::None);
        (tx.window, tx.window_seq) = (snapshot.send_window, Seq(snapshot.send_wl1));
        tx.max_window = snapshot.max_send_window.max(tx.window);
        tx.inherited = tx.max_window;
        tx.unacknowledged = Seq(snapshot.send_unacknowledged);
        tx.next = tx.unacknowledged;
        self.path.peer_mss = snapshot.mss;
        self.size_segments();

        let (tx, mut left) = (&mut self.tx, sent.len() as u32);
        let mut track = |len: u32, fin: bool| {
            let span = Span::new(tx.next, tx.next + len + u32::from(fin));
            self.board
                .push(now, span, len.div_ceil(tx.mss).max(1), tx.mss, fin);
            tx.next = span.end;
        };
        while left > 0 {
            track(left.min(RECORD), false);
            left = left.saturating_sub(RECORD);
        }
        if snapshot.fin == Fin::Sent {
            track(0, true);
        }
        self.board.exclude_from_rtt();
        self.loss.slow_path = true;
        Ok(())
    }

    fn import_receiver(
        &mut self,
        shared: &mut Shared,
        snapshot: &Snapshot,
    ) -> Result<(), ImportError> {
        let (rx, unread) = (&mut self.rx, &snapshot.unread);
        let largest = shared.defaults.max_receive_buffer;
        if unread.len() > largest
            || rx
                .pages
                .write(&mut shared.pool, Priority::Backlog, 0, unread)
                < unread.len()
        {
            return Err(ImportError::NoMemory);
        }
        rx.unread = unread.len() as u32;
        rx.offered = snapshot.receive_window;
        rx.start_at(Seq(snapshot.receive_window_start));
        rx.next = Seq(snapshot.receive_next) + u32::from(snapshot.peer_fin);
        rx.edge = rx.edge.min(rx.next + (largest - unread.len()) as u32);
        (rx.fin, rx.shut) = (snapshot.peer_fin, snapshot.read_shut || snapshot.peer_fin);
        // A window that the other TCP had grown stays open.
        let promised = rx.unread + rx.edge.beyond(rx.next);
        rx.limit = rx.limit.max(promised);
        self.size_receive_buffer(shared);
        for (start, bytes) in snapshot.out_of_order.iter().filter(|_| !snapshot.peer_fin) {
            let (start, rx) = (Seq(*start), &self.rx);
            if start > rx.next && bytes.len() <= rx.edge.beyond(start) as usize && start < rx.edge {
                self.queue_out_of_order(shared, start, bytes, false);
            }
        }
        Ok(())
    }
}
