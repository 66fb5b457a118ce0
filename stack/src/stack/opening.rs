//! Passive open: from a SYN to a half-open connection, or to a cookie and back.

use super::Stack;
use crate::connection::{Owner, advertised_mss, agree, initial_window, receive_scale, route};
use crate::secret::Origin;
use crate::wire::{Flags, Header, Offer, OptionBytes, Reply, Segment, Timestamp};
use crate::{Instant, ListenerId, Path, Verdict, cookie};

/// What a listener makes of a segment.
enum Request {
    Syn,
    /// The SYN is answered without keeping state.
    Overflow,
    /// A cookie has come back, with what its SYN offered.
    Cookie(Offer),
    Dropped,
}

impl Stack {
    fn classify(&mut self, now: Instant, segment: &Segment) -> Option<(u32, Request)> {
        let id = self.listener_for(&segment.key)?;
        let listener = &self.listeners[id as usize];
        let controls = segment.flags & (Flags::SYN | Flags::ACK | Flags::RST);
        let crowded =
            listener.half_open > listener.backlog || self.half_open >= self.shared.limits.half_open;
        let request = if segment.is_opening() && !listener.stopped {
            if crowded {
                Request::Overflow
            } else {
                Request::Syn
            }
        } else if controls == Flags::ACK && now < listener.cookies_until {
            Request::Cookie(cookie::open(&self.secret, now, segment)?)
        } else {
            return None;
        };
        let no_cookies = matches!(request, Request::Overflow) && !self.shared.defaults.syn_cookies;
        if listener.is_full() || self.is_full() || no_cookies {
            self.shared.counters.listen_drops += 1;
            return Some((id, Request::Dropped));
        }
        Some((id, request))
    }

    pub(super) fn offer_to_listener(
        &mut self,
        now: Instant,
        segment: &Segment,
        frame: &[u8],
    ) -> Option<Verdict> {
        Some(match self.classify(now, segment)? {
            (_, Request::Dropped) => Verdict::Taken,
            (id, _) => Verdict::Opening {
                listener: ListenerId(id),
                flow: segment.key.flow(),
                source_mac: *frame.get(6..)?.first_chunk()?,
            },
        })
    }

    /// Goes on with the frame that has just had [`Verdict::Opening`], now that its path is known.
    pub fn handle_opening(&mut self, now: Instant, frame: &[u8], path: Path) {
        let Ok(segment) = Segment::parse(frame, true) else {
            return;
        };
        let (key, hash) = (segment.key, self.hasher.hash(&segment.key));
        if !segment.has_possible_ends() || self.find(hash, &key).is_some() {
            return;
        }
        let Some((id, request)) = self.classify(now, &segment) else {
            return;
        };
        let origin = match request {
            Request::Dropped => return,
            Request::Syn => self.claim_flow(now, hash, &key),
            Request::Overflow => {
                self.end_time_wait(hash, &key);
                return self.send_cookie(now, id, &segment, &path);
            }
            Request::Cookie(_) => {
                self.end_time_wait(hash, &key);
                let sequence = segment.ack - 1;
                Origin {
                    sequence,
                    ..self.secret.origin(now, &key)
                }
            }
        };
        let options = self.listeners[id as usize].options;
        let index = self.create(now, (key, origin), Owner::HalfOpen(id), path, &options);
        self.insert_hash(hash, index);
        let connection = &mut self.connections[index as usize];
        let Request::Cookie(offer) = request else {
            return connection.answer(&mut self.shared, now, &segment);
        };
        self.shared.counters.cookies_accepted += 1;
        connection.accept_offer(&self.shared, &offer, segment.seq - 1, &segment);
        self.on_unpredicted(now, index, &segment);
    }

    fn send_cookie(&mut self, now: Instant, id: u32, syn: &Segment, path: &Path) {
        let (listener, defaults) = (&mut self.listeners[id as usize], &self.shared.defaults);
        listener.cookies_until = cookie::expiry(now);
        let (key, options) = (syn.key, &listener.options);
        let offered = agree(defaults, &syn.offer());
        let agreed = if offered.timestamps {
            offered
        } else {
            Offer::default()
        };
        let offset = self.secret.origin(now, &key).timestamp_offset;
        let header = Header {
            seq: cookie::sequence(&self.secret, now, syn, offered.mss.unwrap_or(536)),
            ack: syn.seq + 1,
            flags: Flags::SYN
                | Flags::ACK
                | if agreed.ecn {
                    Flags::ECE
                } else {
                    Flags::empty()
                },
            window: initial_window(defaults, options),
            timestamp: syn
                .timestamp
                .filter(|_| agreed.timestamps)
                .map(|theirs| Timestamp {
                    value: cookie::timestamp(now.ticks().wrapping_add(offset), &agreed),
                    echo: theirs.value,
                }),
            ..Header::default()
        };
        let ours = OptionBytes::offer(&Offer {
            mss: Some(advertised_mss(&key, path, options)),
            window_scale: agreed
                .window_scale
                .map(|_| receive_scale(defaults, options)),
            ..agreed
        });
        let reply = Reply::new(
            key,
            route(path, options.hop_limit, options.traffic_class),
            header,
        );
        self.shared.counters.cookies_sent += 1;
        self.shared.answer(reply.map(|reply| Reply {
            options: ours,
            ..reply
        }));
    }
}
