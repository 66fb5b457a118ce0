//! What the kernel and the library each say about who carried this process's connections.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use warmwire_host::stats::{Carrier, ObserveError, Observer, Report, descriptors};
use warmwire_ring::Backend;

use crate::bench::probe::kernel_carries;

const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub kernel: KernelCounters,
    pub connections: usize,
    /// How many of the connections the kernel has.
    pub on_kernel: usize,
    /// The library's reason for a connection that is on the kernel.
    pub reason: Option<String>,
    /// The lane of the first connection that is offloaded.
    pub lane: Option<Lane>,
}

/// From `/proc/net/snmp`, so they count every program of the network namespace.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KernelCounters {
    pub opens: u64,
    pub segments_sent: u64,
    pub checksum_errors: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Lane {
    pub backend: Backend,
    /// The counters of its ring and of its stack, with names such as `ring.sent_frames` and `tcp.malformed`.
    pub counters: BTreeMap<String, u64>,
}

pub fn inspect(connections: &[TcpStream]) -> anyhow::Result<Evidence> {
    let report = own_report().context("cannot read the library's statistics")?;
    let sockets = report.sockets.iter();
    let mut carriers = sockets
        .filter(|socket| {
            connections
                .iter()
                .any(|stream| stream.as_raw_fd() == socket.fd)
        })
        .map(|socket| &socket.carrier);
    let reason = carriers.clone().find_map(|carrier| match carrier {
        Carrier::Kernel(reason) => Some(reason.to_string()),
        _ => None,
    });
    let lane = carriers.find_map(|carrier| {
        let mut lanes = report.lanes.iter();
        lanes.find(|lane| *carrier == Carrier::Lane(lane.index))
    });
    Ok(Evidence {
        kernel: kernel_counters().context("cannot read /proc/net/snmp")?,
        connections: connections.len(),
        on_kernel: connections
            .iter()
            .filter(|stream| kernel_carries(stream))
            .count(),
        reason: reason.or(report.warnings.last().cloned()),
        lane: lane.map(|lane| Lane {
            backend: lane.backend,
            counters: [("ring", &lane.ring), ("tcp", &lane.tcp)]
                .into_iter()
                .flat_map(|(owner, counters)| {
                    counters
                        .iter()
                        .map(move |(name, value)| (format!("{owner}.{name}"), *value))
                })
                .collect(),
        }),
    })
}

/// Empty if the library is not loaded.
fn own_report() -> Result<Report, ObserveError> {
    let pid = std::process::id();
    match Observer::open(pid, &descriptors(pid)?) {
        Err(ObserveError::NoSegment) => Ok(Report::default()),
        observer => observer?.report(REPORT_TIMEOUT),
    }
}

fn kernel_counters() -> anyhow::Result<KernelCounters> {
    let snmp = std::fs::read_to_string("/proc/net/snmp")?;
    let mut rows = snmp.lines().filter(|row| row.starts_with("Tcp:"));
    let (names, values) = rows.next().zip(rows.next()).context("it has no TCP rows")?;
    let columns: BTreeMap<_, _> = names.split(' ').zip(values.split(' ')).collect();
    let counter = |name| {
        let value = columns
            .get(name)
            .and_then(|value| value.parse::<u64>().ok());
        value.with_context(|| format!("it has no {name}"))
    };
    Ok(KernelCounters {
        opens: counter("ActiveOpens")? + counter("PassiveOpens")?,
        segments_sent: counter("OutSegs")?,
        checksum_errors: counter("InCsumErrors")?,
    })
}
