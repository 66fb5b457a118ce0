//! Messages of every size must cross the backend intact, with valid checksums, and not by the kernel.

use std::net::SocketAddr;

use anyhow::{Context, bail, ensure};
use warmwire_ring::Backend;

use super::report::Verdict;
use super::session::Session;
use super::testbed::{Side, Subject, Testbed};
use crate::bench::probe::agent::{
    Evidence, Fault, KernelCounters, Lane, Request, RingInfo, Series, Transfer,
};

pub const CHECKS: [&str; 5] = [
    "frame-sizes",
    "large-sizes",
    "mixed-sizes",
    "checksums",
    "offloaded",
];

/// What a test host's kernel may send meanwhile, to close the connections of earlier checks.
const STRAY_SEGMENTS: u64 = 16;
/// Between two kernels on one machine, these need never compute or check an offloaded checksum.
const VIRTUAL_DRIVERS: [&str; 4] = ["veth", "bridge", "macvlan", "virtio_net"];
/// Ethernet, IPv6, and TCP with options.
const LONGEST_HEADERS: u64 = 14 + 40 + 60;

/// The verdicts of [`CHECKS`]. `ring` is that of the first host in `subject`.
pub fn check(
    testbed: &Testbed<'_>,
    backend: Backend,
    subject: Subject,
    ring: &RingInfo,
) -> [Verdict; 5] {
    let skipped = |cause: &str| Verdict::Skipped(cause.into());
    let mut verdicts = CHECKS.map(|_| skipped("an earlier check failed"));
    let mut pair = match Pair::start(testbed, backend, subject) {
        Ok(pair) => pair,
        Err(error) => {
            verdicts[0] = error.into();
            return verdicts;
        }
    };
    let [sizes @ .., checksums, offloaded] = &mut verdicts;
    let messages = testbed
        .arguments
        .messages
        .div_ceil(Series::MIXED_CONNECTIONS);
    let all = [
        Series::FrameSizes,
        Series::LargeSizes,
        Series::Mixed { messages },
    ];
    for (series, verdict) in all.into_iter().zip(sizes) {
        let sent = match pair.exchange(series) {
            Ok(sent) => sent,
            Err(error) => {
                *verdict = error.into();
                return verdicts;
            }
        };
        if let Err(error) = pair.prove_offload() {
            *offloaded = error.into();
            *verdict = skipped("the backend did not carry all of it");
            return verdicts;
        }
        *verdict = pair.check_repairs().map(|()| sent).into();
        if let Verdict::Failed(_) = verdict {
            return verdicts;
        }
    }
    *checksums = pair.judge_checksums(ring);
    *offloaded = pair.prove_offload().into();
    verdicts
}

/// A client and a server, indexed by [`Side`].
struct Pair<'a> {
    testbed: &'a Testbed<'a>,
    backend: Backend,
    subject: Subject,
    address: SocketAddr,
    sessions: [Session; 2],
    before: [KernelCounters; 2],
    latest: [Evidence; 2],
}

impl<'a> Pair<'a> {
    fn start(testbed: &'a Testbed<'a>, backend: Backend, subject: Subject) -> anyhow::Result<Self> {
        let start = |side| match subject.sides().contains(&side) {
            true => testbed.start(side, testbed.environment(side, backend)?, true),
            false => testbed.start_plain(side),
        };
        testbed.await_links(backend)?;
        let (mut client, mut server) = (start(Side::Client)?, start(Side::Server)?);
        testbed.await_link(Side::Client, &mut client)?;
        testbed.await_link(Side::Server, &mut server)?;
        let address = (
            testbed.description(Side::Server).address,
            testbed.stream_port(subject),
        )
            .into();
        server.ask::<()>(&Request::Listen(address))?;
        let latest: [Evidence; 2] = [
            client.ask(&Request::Inspect)?,
            server.ask(&Request::Inspect)?,
        ];
        Ok(Self {
            testbed,
            backend,
            subject,
            address,
            sessions: [client, server],
            before: latest.each_ref().map(|evidence| evidence.kernel),
            latest,
        })
    }

    /// Runs a series on new connections, and says what was sent.
    fn exchange(&mut self, series: Series) -> anyhow::Result<String> {
        let (timeout, to) = (self.testbed.timeout(), self.address);
        let [client, server] = &mut self.sessions;
        let mut mss = 0;
        // One at a time, so that both ends number the connections alike.
        for _ in 0..series.connections() {
            mss = client.ask(&Request::Connect { to, timeout })?;
            server.ask::<()>(&Request::Accept)?;
        }
        let streams = 0..2 * series.connections();
        let sizes: Vec<_> = streams
            .flat_map(|stream| series.sizes(mss, stream))
            .collect();
        // Ends a series that crawls, as when each message needs a retransmission timeout.
        let limit = timeout * (12 + sizes.len() as u32 / 50_000);
        for (session, is_client) in [(&mut *client, true), (&mut *server, false)] {
            session.allowance = limit + timeout;
            session.send(&Request::Transfer(Transfer {
                series,
                mss,
                is_client,
                timeout,
                limit,
            }))?;
        }
        let at_server = server.answer().inspect_err(|_| client.abandon())?;
        if let Some(fault) = first_fault(at_server, client.answer()?) {
            bail!(fault);
        }

        let [old_frames, old_bytes] = self.sent_by_ring();
        for (session, latest) in self.sessions.iter_mut().zip(&mut self.latest) {
            *latest = session.ask(&Request::Inspect)?;
        }
        let (least, most) = (
            sizes.iter().min().unwrap_or(&0),
            sizes.iter().max().unwrap_or(&0),
        );
        let mut sent = format!(
            "{} messages each way, of {least} to {most} bytes",
            sizes.len() / 2
        );
        if let Series::LargeSizes = series {
            // Only segmentation offload makes the average frame longer than a full segment.
            let [frames, bytes] = self.sent_by_ring();
            let longest = mss as u64 + LONGEST_HEADERS;
            let segmented =
                bytes.saturating_sub(old_bytes) > frames.saturating_sub(old_frames) * longest;
            sent += if segmented {
                ", with segmentation offload"
            } else {
                ", without segmentation offload"
            };
        }
        Ok(sent)
    }

    fn prove_offload(&self) -> anyhow::Result<String> {
        let mut proofs = Vec::new();
        for &side in self.subject.sides() {
            let Evidence {
                kernel,
                connections,
                on_kernel,
                reason,
                lane,
            } = &self.latest[side as usize];
            let reason = reason
                .as_deref()
                .unwrap_or("`warmwire doctor` there may say why");
            ensure!(
                *on_kernel == 0,
                "the {side}'s kernel has {on_kernel} of {connections} connections: {reason}"
            );
            let Lane { backend, .. } = lane
                .as_ref()
                .with_context(|| format!("the {side}'s library reports no ring"))?;
            ensure!(
                *backend == self.backend,
                "the {side} used {backend} instead"
            );
            let before = self.before[side as usize];
            let opens = kernel.opens.saturating_sub(before.opens);
            let segments = kernel.segments_sent.saturating_sub(before.segments_sent);
            let counted =
                format!("its kernel opened {opens} connections and sent {segments} segments");
            // A real host's counters include ssh and every other program.
            ensure!(
                self.testbed.is_real() || (opens == 0 && segments <= STRAY_SEGMENTS),
                "the {side} had no other traffic, yet {counted}"
            );
            let [frames, again] =
                ["ring.sent_frames", "tcp.retransmits"].map(|name| self.counter(side, name));
            proofs.push(format!(
                "the {side}'s ring sent {frames} frames ({again} retransmits), {counted}"
            ));
        }
        Ok(proofs.join("; "))
    }

    /// The library restarts queues that failed, and sends shorter frames if long ones are lost. The
    /// stream then arrives intact, so only the counters show these faults.
    fn check_repairs(&self) -> anyhow::Result<()> {
        for &side in self.subject.sides() {
            let restarts = self.counter(side, "ring.recoveries");
            ensure!(
                restarts == 0,
                "the {side}'s card reported errors, and its queues were restarted {restarts} times"
            );
            ensure!(
                self.counter(side, "tcp.mtu_reductions") == 0,
                "the {side}'s long frames did not arrive, so it sent shorter ones; check the MTU of the path"
            );
        }
        Ok(())
    }

    /// TCP repairs a frame with a bad checksum by sending it again, so only the counters show it.
    fn judge_checksums(&self, ring: &RingInfo) -> Verdict {
        for &side in self.subject.sides() {
            if let bad @ 1.. = self.counter(side, "tcp.malformed") {
                return Verdict::Failed(format!(
                    "the {side}'s ring got {bad} frames with a bad checksum or header"
                ));
            }
        }
        let &[side] = self.subject.sides() else {
            return Verdict::Skipped(
                "neither end is a kernel, which would be an independent judge".into(),
            );
        };
        let peer = side.other();
        let now = self.latest[peer as usize].kernel.checksum_errors;
        let host = self.testbed.description(side);
        let driver = host.driver.as_deref().unwrap_or_default();
        // With `tx` off, the sending kernel finishes the checksums itself.
        let left_unfinished = ring.checksum_offload
            && VIRTUAL_DRIVERS.contains(&driver)
            && host.offloads.iter().any(|name| name == "tx");
        match now.saturating_sub(self.before[peer as usize].checksum_errors) {
            0 if left_unfinished => Verdict::Skipped(format!(
                "{driver} may deliver offloaded checksums unfinished and unchecked"
            )),
            0 => Verdict::Passed(format!("the {peer}'s kernel found no bad checksum")),
            bad => Verdict::Failed(format!("the {peer}'s kernel found {bad} bad checksums")),
        }
    }

    /// The frames and bytes that the first offloaded host has sent.
    fn sent_by_ring(&self) -> [u64; 2] {
        ["ring.sent_frames", "ring.sent_bytes"]
            .map(|name| self.counter(self.subject.sides()[0], name))
    }

    fn counter(&self, side: Side, name: &str) -> u64 {
        let lane = self.latest[side as usize].lane.as_ref();
        lane.and_then(|lane| lane.counters.get(name).copied())
            .unwrap_or(0)
    }
}

/// A fault at one end soon stops the other too, so this picks the cause: a wrong byte, or else the
/// earliest missing message. The client sends first, so a tie is the server's.
fn first_fault(at_server: Option<Fault>, at_client: Option<Fault>) -> Option<String> {
    let faults = [(Side::Server, at_server), (Side::Client, at_client)].into_iter();
    let (
        side,
        Fault {
            index, size, cause, ..
        },
    ) = faults
        .filter_map(|(side, fault)| Some((side, fault?)))
        .min_by_key(|(_, fault)| (!fault.corrupt, fault.index))?;
    Some(format!(
        "message {} to the {side}, of {size} bytes: {cause}",
        index + 1
    ))
}
