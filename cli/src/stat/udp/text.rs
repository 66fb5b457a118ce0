//! UDP, for a terminal.

use std::io::{self, Write};
use std::net::IpAddr;

use warmwire_host::stats::{Carrier, Sources, UdpCounters};

use super::{Census, Udp, lane, reason};
use crate::table::{self, or_dash};

/// Writes nothing for a process that has not used UDP.
pub fn write(output: &mut impl Write, udp: &Udp, summary: bool) -> io::Result<()> {
    if !udp.sockets.is_empty() {
        let (sockets, groups) = (udp.socket_census(), udp.group_census());
        let (total, joined) = (udp.sockets.len(), udp.groups().count());
        write!(output, "\n{} of {total} UDP sockets", sockets[&None])?;
        if joined > 0 {
            write!(output, " and {} of {joined} groups", groups[&None])?;
        }
        writeln!(output, " offloaded")?;
        if summary {
            write_census(output, "SOCKETS", &sockets)?;
            write_census(output, "GROUPS", &groups)?;
        } else {
            write_sockets(output, udp)?;
            if joined > 0 {
                write_groups(output, udp)?;
            }
        }
    }
    if udp
        .lanes
        .iter()
        .any(|(_, it)| *it != UdpCounters::default())
    {
        write_lanes(output, udp)?;
    }
    Ok(())
}

fn write_census(output: &mut impl Write, counted: &str, census: &Census) -> io::Result<()> {
    if census.len() == 1 {
        return Ok(());
    }
    let rows = (census.iter()).filter_map(|(&why, count)| Some([count.to_string(), why?.into()]));
    writeln!(output)?;
    table::write(output, [counted, "NOT OFFLOADED BECAUSE"], rows)
}

fn write_sockets(output: &mut impl Write, udp: &Udp) -> io::Result<()> {
    let rows = udp.sockets.iter().map(|socket| {
        [
            socket.fd.to_string(),
            socket.receive_queue.to_string(),
            or_dash(socket.local),
            or_dash(socket.remote),
            or_dash(socket.received.map(|it| it.ring)),
            or_dash(socket.received.map(|it| it.kernel)),
            or_dash(socket.sent.map(|it| it.ring)),
            or_dash(socket.sent.map(|it| it.kernel)),
            socket.drops.to_string(),
            offloaded(&socket.carrier),
        ]
    });
    let heading = [
        "FD",
        "RECV-Q",
        "LOCAL",
        "PEER",
        "RX-RING",
        "RX-KERNEL",
        "TX-RING",
        "TX-KERNEL",
        "DROPS",
        "OFFLOADED",
    ];
    writeln!(output)?;
    table::write(output, heading, rows)
}

fn write_groups(output: &mut impl Write, udp: &Udp) -> io::Result<()> {
    let rows = udp.groups().map(|(fd, membership)| {
        [
            fd.to_string(),
            membership.group.to_string(),
            membership.interface.clone(),
            sources(&membership.sources),
            offloaded(&membership.carrier),
        ]
    });
    writeln!(output)?;
    table::write(
        output,
        ["FD", "GROUP", "INTERFACE", "SOURCES", "OFFLOADED"],
        rows,
    )
}

fn write_lanes(output: &mut impl Write, udp: &Udp) -> io::Result<()> {
    let rows = udp.lanes.iter().map(|(index, counters)| {
        [
            u64::from(*index),
            counters.received,
            counters.sent,
            counters.bad_length,
            counters.bad_checksum,
            counters.buffer_full,
            counters.no_socket,
        ]
        .map(|number| number.to_string())
    });
    let heading = [
        "LANE",
        "UDP-RX",
        "UDP-TX",
        "BAD-LENGTH",
        "BAD-CHECKSUM",
        "BUFFER-FULL",
        "NO-SOCKET",
    ];
    writeln!(output)?;
    table::write(output, heading, rows)
}

fn offloaded(carrier: &Carrier) -> String {
    match (reason(carrier), lane(carrier)) {
        (Some(reason), _) => format!("no: {reason}"),
        (None, Some(lane)) => format!("yes: lane {lane}"),
        (None, None) => "yes".into(),
    }
}

fn sources(filter: &Sources) -> String {
    let list = |sources: &[IpAddr]| {
        let names: Vec<_> = sources.iter().map(IpAddr::to_string).collect();
        names.join(", ")
    };
    match filter {
        Sources::Exclude(none) if none.is_empty() => "any".into(),
        Sources::Exclude(sources) => format!("all but {}", list(sources)),
        Sources::Include(sources) => list(sources),
    }
}

#[cfg(test)]
mod tests {
    use warmwire_host::stats::{ByPath, Membership, UdpReport, UdpSocket};

    use super::*;

    /// One socket with two descriptors, and a group on an interface with a hostile name.
    fn shown(summary: bool) -> String {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let mut socket = UdpSocket::new(3, Carrier::Lanes);
        socket.local = "0.0.0.0:7000".parse().ok();
        socket.received = Some(ByPath { ring: 5, kernel: 1 });
        socket.drops = 2;
        let only = Sources::Include(vec![ip("198.51.100.2")]);
        let (any, kernel) = (Sources::Exclude(Vec::new()), Carrier::Kernel("why".into()));
        socket.groups = vec![
            Membership::new(ip("233.252.0.1"), "eth0".into(), only, Carrier::Lane(0)),
            Membership::new(ip("233.252.0.2"), "\x1b[2J".into(), any, kernel),
        ];
        let mut report = UdpReport::default();
        report.sockets = vec![socket.clone(), socket];
        report.sockets[1].fd = 4;
        let descriptors = [3, 4].map(|fd| (fd, "socket:[9]".to_owned()));
        let mut output = Vec::new();
        write(
            &mut output,
            &Udp::complete(report, 0, &descriptors, ""),
            summary,
        )
        .unwrap();
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn groups_are_listed_once_for_a_socket_and_names_are_escaped() {
        let expected = r"
2 of 2 UDP sockets and 1 of 2 groups offloaded

FD  RECV-Q  LOCAL         PEER  RX-RING  RX-KERNEL  TX-RING  TX-KERNEL  DROPS  OFFLOADED
3   0       0.0.0.0:7000  -     5        1          -        -          2      yes
4   0       0.0.0.0:7000  -     5        1          -        -          2      yes

FD  GROUP        INTERFACE  SOURCES       OFFLOADED
3   233.252.0.1  eth0       198.51.100.2  yes: lane 0
3   233.252.0.2  \u{1b}[2J  any           no: why
";
        assert_eq!(shown(false), expected);
    }

    #[test]
    fn a_summary_counts_the_reasons() {
        assert!(shown(true).ends_with("offloaded\n\nGROUPS  NOT OFFLOADED BECAUSE\n1       why\n"));
    }
}
