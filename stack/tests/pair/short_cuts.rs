//! The direct calls, against the general ones that they stand for.

use std::io::{IoSliceMut, Read};

use warmwire_stack::*;

use crate::link::*;

/// One end's part in a conversation, by the general calls or with every short cut that applies.
struct Run {
    link: Link,
    ends: [ConnectionId; 2],
    is_direct: bool,
    /// How often each short cut was taken.
    taken: [usize; 4],
    frames: Vec<Vec<u8>>,
    read: [Vec<u8>; 2],
}

impl Run {
    fn new(case: u64, is_direct: bool) -> Self {
        let mut link = Link::with(|config| {
            config.defaults.timestamps = case & 1 == 0;
            config.offloads.checksum = case & 2 == 0;
            config.offloads.segmentation = Some(65_535);
        });
        let ends = link.open(flow(1000, case & 4 == 0));
        Self {
            link,
            ends,
            is_direct,
            taken: [0; 4],
            frames: Vec::new(),
            read: Default::default(),
        }
    }

    fn write(&mut self, side: usize, bytes: &[u8]) -> (usize, Option<Vec<u8>>) {
        let (stack, id, now) = (&mut self.link.stacks[side], self.ends[side], self.link.now);
        if self.is_direct {
            let mut frame = vec![0; 65_536];
            if let Some(layout) = stack.send_frame(now, id, bytes, &mut frame) {
                self.taken[0] += 1;
                return (bytes.len(), Some(frame[..layout.len].to_vec()));
            }
            let source = |room: &mut [IoSliceMut]| (&bytes[..]).read_vectored(room);
            if let Some(count) = stack.send_from(id, bytes.len(), source) {
                self.taken[1] += 1;
                return (count.unwrap(), None);
            }
        }
        (self.link.send(side, id, bytes).unwrap_or(0), None)
    }

    /// Takes in a frame, and reads all that there is.
    fn deliver(&mut self, side: usize, frame: Vec<u8>, mut is_verified: bool) {
        let (stack, id, now) = (&mut self.link.stacks[side], self.ends[side], self.link.now);
        let mut buffer = [0; 1000];
        let fetch = |skip, room: &mut [IoSliceMut]| (&frame[skip..]).read_vectored(room).is_ok();
        if self.is_direct
            && let Some(len) = stack.read_frame(now, id, (&frame, &mut is_verified), &mut buffer)
        {
            self.taken[2] += 1;
            self.read[side].extend(&buffer[..len]);
        } else if self.is_direct
            && frame.len() > 1500
            && stack.handle_head(now, (&frame[..128], frame.len() - 128), fetch)
        {
            self.taken[3] += 1;
        } else {
            stack.handle_frame(now, &frame, is_verified);
        }
        self.read[side].extend(self.link.receive(side, id).unwrap_or_default());
        self.frames.push(frame);
    }

    /// Gives what each side wrote.
    fn converse(&mut self, seed: u64) -> [Vec<u8>; 2] {
        let (mut random, mut written) = (fastrand::Rng::with_seed(seed), [vec![], vec![]]);
        let mut buffer = vec![0; 65_536];
        for turn in 0..1200 {
            let (side, mut first) = (random.usize(..2), None);
            if turn < 1000 {
                let mut bytes = vec![0; random.usize(1..[100, 1400, 20_000][turn % 3])];
                random.fill(&mut bytes);
                let count;
                (count, first) = self.write(side, &bytes);
                written[side].extend(&bytes[..count]);
            }
            while let Some(frame) = first.take().or_else(|| {
                let layout = self.link.stacks[side].poll_transmit(self.link.now, &mut buffer)?;
                Some(buffer[..layout.len].to_vec())
            }) {
                if turn >= 1000 || random.u32(..100) > 0 {
                    self.deliver(1 - side, frame, seed & 2 == 0);
                }
            }
            self.link.now += millis(if turn < 1000 { 1 } else { 100 });
            (self.link.stacks.iter_mut()).for_each(|stack| stack.handle_timers(self.link.now));
        }
        written
    }
}

#[test]
fn the_short_cuts_deliver_the_same_bytes_in_the_same_frames() {
    let mut taken = [0; 4];
    for case in 0..16 {
        let [general, direct] = [false, true].map(|is_direct| {
            let mut run = Run::new(case, is_direct);
            let [to_server, to_client] = run.converse(case);
            assert!(run.read == [to_client, to_server], "case {case}");
            run
        });
        let differing = (general.frames.iter().zip(&direct.frames)).position(|(a, b)| a != b);
        assert_eq!(differing, None, "case {case}");
        assert_eq!(general.frames.len(), direct.frames.len(), "case {case}");
        (0..4).for_each(|index| taken[index] += direct.taken[index]);
    }
    assert!(taken.iter().all(|&count| count > 100), "{taken:?}");
}

#[test]
fn a_source_or_fetch_that_fails_leaves_nothing_behind() {
    let mut run = Run::new(0, true);
    let [client, server] = run.ends;
    let ([sender, receiver], now) = (&mut run.link.stacks, run.link.now);
    assert_eq!(sender.send_from(client, 5000, |_| Err(())), Some(Err(())));
    assert_eq!(sender.buffer_memory(), 0);

    let source = |room: &mut [IoSliceMut]| (&[7; 5000][..]).read_vectored(room);
    assert_eq!(
        sender.send_from(client, 9000, source).unwrap().unwrap(),
        5000
    );
    let mut frame = vec![0; 65_536];
    let len = sender.poll_transmit(now, &mut frame).unwrap().len;
    assert!(!receiver.handle_head(now, (&frame[..128], len - 128), |_, _| false));
    assert_eq!(receiver.buffer_memory(), 0);
    assert_eq!(receiver.queued(server).unread, 0);
    run.link.run(millis(5000));
    assert_eq!(run.link.receive(SERVER, server), Ok(vec![7; 5000]));
}
