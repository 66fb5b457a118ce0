//! Applying the peer's SACK and D-SACK blocks (RFC 2018, RFC 2883) to the scoreboard.

use super::scoreboard::Status;
use super::{Delivery, Scoreboard};
use crate::sequence::Span;

/// The blocks of the previous ACK. Skipping them makes an ACK cost only what is new in it.
#[derive(Default)]
pub struct SackHistory([Span; 4]);

impl SackHistory {
    /// Marks what `blocks` cover of `flight`, and returns the D-SACK block if there is one.
    pub fn apply(
        &mut self,
        board: &mut Scoreboard,
        flight: Span,
        blocks: impl Iterator<Item = Span>,
        delivery: &mut Delivery,
    ) -> Option<Span> {
        let mut new = [Span::default(); 4];
        let count = new
            .iter_mut()
            .zip(blocks)
            .map(|(to, block)| *to = block)
            .count();
        if count == 0 {
            return None;
        }
        let [first, second, ..] = new;
        let nested = count > 1 && second.start <= first.start && first.end <= second.end;
        let possible = first.start < first.end && first.end <= flight.end;
        let duplicate = (possible && (first.start < flight.start || nested)).then_some(first);

        if board.sacked == 0 {
            *self = Self::default();
        }
        for block in &mut new[..count] {
            let valid = flight.contains(block.start) && block.end.within(block.start, flight.end);
            if !valid {
                *block = Span::default();
            }
        }
        // Lowest first, or blocks of one ACK would look like reordering.
        new.sort_unstable_by_key(|block| block.start - flight.start);
        for block in new.into_iter().filter(|block| block.len() > 0) {
            self.mark(board, block, delivery);
        }
        self.0 = new;
        duplicate
    }

    fn mark(&self, board: &mut Scoreboard, block: Span, delivery: &mut Delivery) {
        let mut index = board.find(block.start);
        while let Some(&record) = board.records.get(index) {
            let Span { start, end } = record.span;
            if start >= block.end {
                break;
            }
            if record.status == Status::Sacked {
                let known = self.0.iter().find(|known| known.contains(end));
                index = known.map_or(index + 1, |known| board.find(known.end));
                continue;
            }
            // Only whole segments count, so a peer cannot split the records into tiny ones.
            let size = u32::from(record.size);
            if start < block.start {
                board.split(index, (block.start - start).next_multiple_of(size));
            } else {
                let mut whole = true;
                if end > block.end {
                    let only_fin_left = record.fin && end == block.end + 1;
                    let len = block.end - start;
                    let len = if only_fin_left {
                        len
                    } else {
                        len / size * size
                    };
                    board.split(index, len);
                    whole = len > 0;
                }
                if whole {
                    board.deliver(&board.records[index], delivery);
                    board.set_status(index, Status::Sacked);
                }
            }
            index += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Instant;
    use crate::sequence::Seq;

    /// Applies blocks to one frame of ten segments, from 1000 to 2000.
    fn apply(blocks: &[(u32, u32)]) -> (Scoreboard, Option<Span>) {
        let (mut board, flight) = (Scoreboard::default(), Span::new(Seq(1000), Seq(2000)));
        board.push(Instant::default(), flight, 10, 100, false);
        let blocks = blocks
            .iter()
            .map(|&(start, end)| Span::new(Seq(start), Seq(end)));
        let duplicate =
            SackHistory::default().apply(&mut board, flight, blocks, &mut Delivery::default());
        (board, duplicate)
    }

    #[test]
    fn only_whole_segments_count() {
        let (board, _) = apply(&[(1150, 1450), (1701, 1702)]);
        assert_eq!((board.outstanding, board.sacked), (10, 2));
    }

    #[test]
    fn blocks_outside_the_flight_mark_nothing() {
        let (board, duplicate) = apply(&[(1900, 2100), (1500, 1400), (0x8000_0500, 1500)]);
        assert_eq!((board.sacked, duplicate), (0, None));
    }

    #[test]
    fn a_first_block_below_the_ack_or_inside_the_second_is_a_duplicate() {
        assert!(apply(&[(900, 1000)]).1.is_some());
        assert!(apply(&[(1200, 1300), (1100, 1400)]).1.is_some());
        assert!(apply(&[(1500, 1600), (1100, 1400)]).1.is_none());
    }
}
