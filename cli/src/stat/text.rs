//! A process, for a terminal.

use std::io::{self, Write};

use warmwire_host::stats::{Carrier, Histogram, Lane, Outcome, Totals};

use super::process::{Process, reason, state};
use super::udp;
use crate::table::{self, or_dash, printable};

const BAR_WIDTH: u64 = 40;

pub fn write(output: &mut impl Write, process: &Process, summary: bool) -> io::Result<()> {
    let (report, census) = (&process.report, process.census());
    let (name, total) = (printable(&process.name), report.sockets.len());
    writeln!(
        output,
        "Process {} ({name}): {} of {total} TCP sockets offloaded",
        process.pid, census[&None]
    )?;
    for warning in &report.warnings {
        writeln!(output, "Warning: {}", printable(warning))?;
    }
    if summary && census.len() > 1 {
        writeln!(output)?;
        let rows = census
            .iter()
            .filter_map(|(&reason, count)| Some([count.to_string(), reason?.into()]));
        table::write(output, ["SOCKETS", "NOT OFFLOADED BECAUSE"], rows)?;
    } else if !summary && total > 0 {
        writeln!(output)?;
        write_sockets(output, process)?;
    }
    udp::text::write(output, &process.udp, summary)?;
    if !report.lanes.is_empty() {
        writeln!(output)?;
        write_lanes(output, &report.lanes)?;
    }
    if !report.warm_up.is_empty() {
        let steps = report.warm_up.iter().map(|step| {
            format!(
                "{} {:.1} ms",
                printable(&step.name),
                step.microseconds as f64 / 1e3
            )
        });
        writeln!(
            output,
            "\nWarm-up: {}",
            steps.collect::<Vec<_>>().join(", ")
        )?;
    }
    write_connects(output, &report.connects)
}

pub fn write_totals(output: &mut impl Write, totals: &Totals) -> io::Result<()> {
    let words = |outcome: Outcome| outcome.code().replace('_', " ");
    let sums = Outcome::ALL.iter().map(|&it| (it, totals.sum(it)));
    let sums = sums.filter(|&(outcome, sum)| outcome != Outcome::Refused || sum > 0);
    let sums: Vec<_> = sums
        .map(|(it, sum)| format!("{sum} {}", words(it)))
        .collect();
    writeln!(
        output,
        "\nConnections of process {} ({}) and its forks: {}",
        totals.founder,
        printable(&totals.founder_name),
        sums.join(", ")
    )?;
    let explained = totals
        .list
        .iter()
        .filter(|it| it.outcome != Outcome::Offloaded);
    let mut rows = explained
        .map(|total| {
            let cause = &total.cause;
            let why = match cause.name.as_str() {
                "" => cause.text.clone(),
                name => format!("{} ({name})", cause.text),
            };
            [
                total.count.to_string(),
                words(total.outcome),
                cause.code.clone(),
                why,
            ]
        })
        .peekable();
    if rows.peek().is_some() {
        writeln!(output)?;
        table::write(output, ["TOTAL", "OUTCOME", "REASON", "MEANING"], rows)?;
    }
    Ok(())
}

fn write_sockets(output: &mut impl Write, process: &Process) -> io::Result<()> {
    let rows = process.report.sockets.iter().map(|socket| {
        let offloaded = match (reason(socket), process.lane_of(socket)) {
            (Some(reason), _) => format!("no: {reason}"),
            (None, Some(lane)) => format!("yes: lane {}, {}", lane.index, lane.interface),
            _ if socket.carrier == Carrier::SHARED_MEMORY => "yes: shared memory".into(),
            (None, None) => "yes".into(),
        };
        [
            socket.fd.to_string(),
            state(socket).into(),
            socket.receive_queue.to_string(),
            socket.send_queue.to_string(),
            or_dash(socket.local),
            or_dash(socket.remote),
            or_dash(socket.rtt_us.map(|us| format!("{us} us"))),
            or_dash(socket.retransmits),
            offloaded,
        ]
    });
    table::write(
        output,
        [
            "FD",
            "STATE",
            "RECV-Q",
            "SEND-Q",
            "LOCAL",
            "PEER",
            "RTT",
            "RETRANS",
            "OFFLOADED",
        ],
        rows,
    )
}

fn write_lanes(output: &mut impl Write, lanes: &[Lane]) -> io::Result<()> {
    let rows = lanes.iter().map(|lane| {
        let counter = |wanted: &str| {
            let found = lane
                .ring
                .iter()
                .chain(&lane.tcp)
                .find(|(name, _)| name == wanted);
            found.map_or("-".into(), |(_, count)| count.to_string())
        };
        [
            lane.index.to_string(),
            lane.interface.clone(),
            lane.backend.to_string(),
            counter("received_frames"),
            counter("sent_frames"),
            counter("receive_drops"),
            counter("send_drops"),
            counter("malformed"),
            counter("retransmits"),
            lane.spin_hits.to_string(),
            lane.sleeps.to_string(),
        ]
    });
    let heading = [
        "LANE",
        "INTERFACE",
        "BACKEND",
        "RX",
        "TX",
        "RX-DROPS",
        "TX-DROPS",
        "MALFORMED",
        "RETRANS",
        "SPIN-HITS",
        "SLEEPS",
    ];
    table::write(output, heading, rows)
}

fn write_connects(output: &mut impl Write, connects: &Histogram) -> io::Result<()> {
    let buckets: Vec<_> = connects.buckets().collect();
    let is_used = |&(_, count): &(_, u64)| count > 0;
    let (Some(first), Some(last)) = (
        buckets.iter().position(is_used),
        buckets.iter().rposition(is_used),
    ) else {
        return Ok(());
    };
    let most = buckets.iter().map(|&(_, count)| count).max().unwrap_or(1);
    let rows = buckets[first..=last].iter().map(|&(bound, count)| {
        let bar = "#".repeat(count.saturating_mul(BAR_WIDTH).div_ceil(most) as usize);
        [
            bound.map_or("longer".into(), |us| format!("up to {us} us")),
            count.to_string(),
            bar,
        ]
    });
    writeln!(output)?;
    table::write(output, ["CONNECT TIME", "COUNT", ""], rows)
}
