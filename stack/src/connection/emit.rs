//! Writing a segment into a frame.

use std::ops::Range;

use super::output::Piece;
use super::{Connection, Due};
use crate::sequence::Seq;
use crate::shared::Shared;
use crate::wire::{Flags, HEADROOM, Header, OptionBytes, Sum, Template};
use crate::{Instant, Transmit};

impl Connection {
    /// The header of a segment that acknowledges all there is.
    #[inline(always)]
    fn header(&mut self, shared: &Shared, now: Instant, seq: Seq, flags: Flags) -> Header {
        self.due -= Due::ACK;
        self.ack.held = false;
        self.deadlines.ack = Instant::NEVER;
        let echo = if self.rx.echo_congestion {
            Flags::ECE
        } else {
            Flags::empty()
        };
        Header {
            seq,
            ack: self.rx.next,
            flags: flags | echo | Flags::ACK,
            window: self.advertise(shared),
            timestamp: self.timestamp(now),
            ecn_capable: false,
            identification: self.tx.identification,
        }
    }

    #[inline(always)]
    pub(super) fn write_headers(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &mut [u8],
        piece: Piece,
    ) -> Option<Transmit> {
        let mut header = self.header(shared, now, piece.start, piece.flags);
        // RFC 3168, 6.1.5.
        header.ecn_capable = self.extensions.ecn && piece.new && piece.len > 0;
        let (template, tx) = (&self.path.template, &mut self.tx);
        let mut layout = template.write(frame.first_chunk_mut()?, &header, &[], piece.len as usize);
        let mut segments = 1;
        if piece.len > tx.mss {
            layout.segment_size = Some(tx.mss as u16);
            segments = piece.len.div_ceil(tx.mss) as u16;
        }
        tx.identification = tx.identification.wrapping_add(segments);
        self.totals.segments_out = self.totals.segments_out.wrapping_add(1);
        self.totals.bytes_sent += u64::from(piece.len);
        Some(layout)
    }

    #[inline(always)]
    pub(super) fn write_data(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &mut [u8],
        piece: Piece,
    ) -> Option<Transmit> {
        let layout = self.write_headers(shared, now, frame, piece)?;
        let tx = &self.tx;
        let offset = (piece.start - tx.unacknowledged) as usize;
        let payload = &mut frame[layout.header_len..layout.len];
        if layout.segment_size.is_some() && shared.offloads.gather {
            shared.left_out = Some((self.index, offset..offset + payload.len()));
        } else if shared.offloads.checksum {
            tx.pages.read(offset, payload);
        } else {
            let mut sum = Sum::default();
            (tx.pages).read_with(offset, payload, |at, to, from| sum = sum.copy(at, to, from));
            Template::finish(frame, &layout, sum);
        }
        Some(layout)
    }

    /// A part of the send buffer, where it lies.
    pub fn payload(&self, part: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.tx.pages.pieces(part)
    }

    /// A SYN, a probe or a pure ACK.
    #[inline(never)]
    pub(super) fn write_without_data(
        &mut self,
        shared: &mut Shared,
        now: Instant,
        frame: &mut [u8; HEADROOM],
    ) -> Transmit {
        if self.due.contains(Due::SYN) {
            return self.write_syn(shared, now, frame);
        }
        if self.due.contains(Due::PROBE) {
            // A probe has an old sequence number, which makes the peer send an ACK.
            self.due -= Due::PROBE;
            let header = Header {
                seq: self.tx.unacknowledged - 1,
                ack: self.rx.acknowledged,
                flags: Flags::ACK,
                window: (self.rx.offered >> self.extensions.scale.receive) as u16,
                timestamp: self.timestamp(now),
                ..Header::default()
            };
            return self.write_control(shared, frame, header, &OptionBytes::NONE);
        }
        match self.ack.duplicates.checked_sub(1) {
            Some(left) if !self.rx.reassembly.is_empty() => self.ack.duplicates = left,
            _ => (self.ack.duplicates, self.due) = (0, self.due - Due::REPORT),
        }
        let options = self.take_sack_option();
        let header = self.header(shared, now, self.acceptable_seq(), Flags::empty());
        self.write_control(shared, frame, header, &options)
    }

    /// SND.NXT, unless the peer has taken its window back and would refuse that.
    pub(super) fn acceptable_seq(&self) -> Seq {
        let edge = self.tx.unacknowledged + self.tx.window;
        let rounding = 1 << self.extensions.scale.send;
        if self.tx.next.beyond(edge) < rounding || !self.established {
            self.tx.next
        } else {
            edge
        }
    }

    pub(super) fn write_control(
        &mut self,
        shared: &Shared,
        frame: &mut [u8; HEADROOM],
        mut header: Header,
        options: &OptionBytes,
    ) -> Transmit {
        header.identification = self.tx.identification;
        self.tx.identification = self.tx.identification.wrapping_add(1);
        self.totals.segments_out = self.totals.segments_out.wrapping_add(1);
        let layout = (self.path.template).write(frame, &header, options.as_slice(), 0);
        if !shared.offloads.checksum {
            Template::finish(frame, &layout, Sum::default());
        }
        layout
    }
}
