//! Runs the parsers and the reassembly on any bytes. The fuzz target compiles this file too.

use std::time::Duration;

use super::reassembly::Reassembly;
use super::wire::{self, Packet, Shape};

/// `data` is frames, each behind one byte that gives its length. Gives how many datagrams they made.
pub fn run(mut data: &[u8]) -> usize {
    let (mut reassembly, mut count) = (Reassembly::default(), 0);
    while let Some((&len, rest)) = data.split_first() {
        let frame;
        (frame, data) = rest.split_at(rest.len().min(len.into()));
        let Ok(packet) = Packet::parse(frame) else {
            continue;
        };
        let whole = match packet.shape {
            Shape::Fragment(part) => {
                reassembly.add(Duration::ZERO, packet.envelope, part, packet.body)
            }
            _ => Some((packet.envelope, packet.body.to_vec())),
        };
        // A ring may vouch for the checksum, which also lets the fuzzer past it.
        if let Some((envelope, body)) = whole
            && let Ok((header, payload)) = wire::open(envelope, &body, len % 2 == 0)
        {
            let frame = wire::rebuild(&header, payload);
            let again = Packet::parse(&frame).expect("a rebuilt frame parses");
            let again = wire::open(again.envelope, again.body, false);
            assert_eq!(again, Ok((header, payload)));
            count += 1;
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::udp::address::Ip;
    use crate::udp::wire::{Envelope, Header};

    #[test]
    fn damaged_frames_are_refused_or_read_back_the_same() {
        let (mut random, mut count) = (fastrand::Rng::with_seed(1), 0);
        for round in 0..20_000 {
            let ip = [Ip::v4([198, 51, 100, 1]), Ip::v6([0x20; 16])][round % 2];
            let header = Header {
                envelope: Envelope {
                    source: ip,
                    destination: ip,
                    hops: 1,
                    class: 0,
                },
                source_port: 1,
                destination_port: 2,
            };
            let mut data = wire::rebuild(&header, &vec![0; random.usize(..64)]);
            for _ in 0..random.usize(..4) {
                let at = random.usize(..data.len());
                data[at] = random.choice([0, 17, 44, 60, at as u8]).unwrap();
            }
            data.insert(0, data.len() as u8);
            count += run(&data);
        }
        assert!((5_000..20_000).contains(&count), "{count}");
    }
}
