//! Finding the owner of an incoming frame or ICMP error.

use super::Stack;
use crate::connection::Owner;
use crate::time_wait::Reaction;
use crate::wire::{Plain, Report, Segment};
use crate::{Icmp, Instant, Malformed, State, Verdict};

/// Whether the fast path took a frame and, if not, what is known of its checksum.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prediction {
    Taken,
    Intact,
    Unverified,
}

impl Stack {
    /// Takes in one Ethernet frame, which may be padded or merged from many segments.
    ///
    /// A [`Verdict::Foreign`] frame is never answered. On a listener's port, so is anything but a
    /// SYN or the return of a cookie.
    #[inline]
    pub fn handle_frame(&mut self, now: Instant, frame: &[u8], checksum_verified: bool) -> Verdict {
        match self.predict(now, frame, checksum_verified) {
            Prediction::Taken => Verdict::Taken,
            missed => self.judge(now, frame, missed == Prediction::Intact),
        }
    }

    #[inline(never)]
    fn predict(&mut self, now: Instant, frame: &[u8], mut verified: bool) -> Prediction {
        self.shared.counters.frames_in += 1;
        let Some((key, segment)) = Plain::parse(frame, &mut verified) else {
            return if verified {
                Prediction::Intact
            } else {
                Prediction::Unverified
            };
        };

        let connection = match self.connections.get_mut(self.latest) {
            Some(latest) if latest.key == key && latest.hashed => latest,
            _ => {
                let index = self.table.guess(self.hasher.hash(&key));
                self.latest = index.unwrap_or(0) as usize;
                match self.connections.get_mut(self.latest) {
                    Some(found) if found.key == key => found,
                    _ => return Prediction::Intact,
                }
            }
        };
        if connection.on_predicted(&mut self.shared, now, segment) {
            Prediction::Taken
        } else {
            Prediction::Intact
        }
    }

    #[inline(never)]
    fn judge(&mut self, now: Instant, frame: &[u8], checksum_verified: bool) -> Verdict {
        let segment = match Segment::parse(frame, checksum_verified) {
            Ok(segment) => segment,
            Err(fault) => return self.reject(fault),
        };
        let hash = self.hasher.hash(&segment.key);
        let Some(index) = self.find(hash, &segment.key) else {
            return self.on_unmatched(now, hash, &segment, frame);
        };
        self.on_unpredicted(now, index, &segment);
        Verdict::Taken
    }

    #[cold]
    fn reject(&mut self, fault: Malformed) -> Verdict {
        // Another protocol's frame is not damaged.
        self.shared.counters.malformed += u64::from(fault != Malformed::NotTcp);
        Verdict::Malformed(fault)
    }

    #[inline(never)]
    pub(super) fn on_unpredicted(&mut self, now: Instant, index: u32, segment: &Segment) {
        let (connection, shared) = (&mut self.connections[index as usize], &mut self.shared);
        let mut room = true;
        if let Owner::HalfOpen(listener) = connection.owner {
            let listener = &self.listeners[listener as usize];
            // As in Linux, it inherits the options that hold when the handshake ends.
            connection.set_options(shared, now, &listener.options);
            room = !listener.is_full();
        }
        connection.on_segment(shared, now, segment, room);
        if connection.owner != Owner::Program
            || matches!(connection.state, State::Closed | State::TimeWait)
        {
            self.settle(now, index);
        }
    }

    #[inline(never)]
    fn on_unmatched(
        &mut self,
        now: Instant,
        hash: u32,
        segment: &Segment,
        frame: &[u8],
    ) -> Verdict {
        if !segment.has_possible_ends() {
            return self.reject(Malformed::Address);
        }
        let key = &segment.key;
        if let Some(time_wait) = self.time_wait.get_mut(hash, key) {
            let reaction = time_wait.react(now, segment);
            if matches!(reaction, Reaction::Acknowledge | Reaction::Restart) {
                self.shared.answer(time_wait.ack(now));
            }
            match reaction {
                Reaction::Restart => self.time_wait.restart(now, hash, key),
                Reaction::Reset => self.end_time_wait(hash, key),
                _ => {}
            }
            if reaction != Reaction::Reopen {
                return Verdict::Taken;
            }
        }
        self.offer_to_listener(now, segment, frame)
            .unwrap_or_else(|| {
                // Whoever takes this SYN must get the rest of the connection too.
                self.end_time_wait(hash, key);
                self.shared.counters.foreign += 1;
                Verdict::Foreign(key.flow())
            })
    }

    /// Takes in an ICMP or ICMPv6 message. Only an error that quotes a segment in flight counts.
    pub fn handle_icmp(&mut self, now: Instant, icmp: Icmp) {
        let believed = Report::parse(icmp).and_then(|report| {
            let index = self.find(self.hasher.hash(&report.key), &report.key)?;
            let connection = &mut self.connections[index as usize];
            connection
                .on_icmp(&mut self.shared, now, &report)
                .then_some(index)
        });
        match believed {
            Some(index) => {
                self.shared.counters.icmp_accepted += 1;
                self.settle(now, index);
            }
            None => self.shared.counters.icmp_ignored += 1,
        }
    }
}
