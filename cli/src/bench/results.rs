//! What was measured, as JSON and as tables.

use std::io::{self, Write};

use serde::Serialize;

use super::Workload;
use super::contender::Contender;
use super::probe::{CONNECTS, Outcome};
use super::sample::{Summary, figure, quantile, sorted};
use crate::table;

#[derive(Default, Serialize)]
pub struct Results {
    pub hosts: String,
    pub connect: Vec<Connect>,
    pub round_trip: Vec<RoundTrip>,
    pub throughput: Vec<Throughput>,
    pub failures: Vec<String>,
}

#[derive(Serialize)]
pub struct Connect {
    #[serde(flatten)]
    pub contender: Contender,
    /// The first connect of a process, the second, and so on.
    pub each_us: [Summary; CONNECTS],
    pub later_us: Summary,
    /// From just before `fork` until the program's own code runs.
    pub start_up_ms: Summary,
    pub resident_mib: Summary,
}

#[derive(Serialize)]
pub struct RoundTrip {
    #[serde(flatten)]
    pub contender: Contender,
    pub us: Summary,
    /// Percentiles 1 to 99.
    pub percentiles_us: Vec<f64>,
}

#[derive(Serialize)]
pub struct Throughput {
    #[serde(flatten)]
    pub contender: Contender,
    pub gbit_per_s: Summary,
}

impl Results {
    pub fn new(server: Option<&str>) -> Self {
        let hosts = match server {
            Some(server) => format!("real hosts, with the servers on {}", server.escape_debug()),
            None => "two test hosts on a veth pair".into(),
        };
        Self {
            hosts,
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, workload: Workload, contender: Contender, turns: &[Vec<Outcome>]) {
        let rounds = |pick: &dyn Fn(&Outcome) -> Vec<f64>| -> Vec<Vec<f64>> {
            turns
                .iter()
                .map(|turn| turn.iter().flat_map(pick).collect())
                .collect()
        };
        let some = |skip, take| {
            Summary::of(&rounds(&|run| {
                run.values.iter().copied().skip(skip).take(take).collect()
            }))
        };
        match workload {
            Workload::Connect => self.connect.push(Connect {
                contender,
                each_us: std::array::from_fn(|nth| some(nth, 1)),
                later_us: some(1, CONNECTS),
                start_up_ms: Summary::of(&rounds(&|run| vec![run.start_up_ms])),
                resident_mib: Summary::of(&rounds(&|run| vec![run.resident_mib])),
            }),
            Workload::RoundTrip => {
                let rounds = rounds(&|run| run.values.clone());
                let all = sorted(rounds.concat());
                self.round_trip.push(RoundTrip {
                    contender,
                    us: Summary::of(&rounds),
                    percentiles_us: (1..100)
                        .map(|n| quantile(&all, f64::from(n) / 100.0))
                        .collect(),
                });
            }
            Workload::Throughput => self.throughput.push(Throughput {
                contender,
                gbit_per_s: some(0, 1),
            }),
        }
    }

    pub fn write_tables(&self, output: &mut impl Write) -> io::Result<()> {
        writeln!(
            output,
            "Between {}. Medians; RANGE is that of the rounds.",
            self.hosts
        )?;
        if let Some(base) = self.connect.first() {
            writeln!(
                output,
                "\nsocket() + connect() in a fresh process, in microseconds"
            )?;
            let heading = [
                "",
                "1ST",
                "2ND",
                "3RD",
                "4TH",
                "1ST P99",
                "1ST RANGE",
                "1ST/KERNEL",
                "LATER/KERNEL",
                "START-UP",
            ];
            let rows = self.connect.iter().map(|row| {
                let [first, second, third, fourth] = &row.each_us;
                [
                    row.contender.name.clone(),
                    figure(first.median),
                    figure(second.median),
                    figure(third.median),
                    figure(fourth.median),
                    figure(first.p99),
                    first.spread(),
                    ratio(first, &base.each_us[0], &base.contender),
                    ratio(&row.later_us, &base.later_us, &base.contender),
                    format!(
                        "{} ms, {:.0} MiB",
                        figure(row.start_up_ms.median),
                        row.resident_mib.median
                    ),
                ]
            });
            table::write(output, heading, rows)?;
        }
        if let Some(base) = self.round_trip.first() {
            writeln!(output, "\nRound trip of 64 bytes, in microseconds")?;
            let rows = self
                .round_trip
                .iter()
                .map(|RoundTrip { contender, us, .. }| {
                    let ratio = ratio(us, &base.us, &base.contender);
                    [
                        contender.name.clone(),
                        figure(us.median),
                        figure(us.p99),
                        us.spread(),
                        ratio,
                    ]
                });
            table::write(output, ["", "MEDIAN", "P99", "RANGE", "/KERNEL"], rows)?;
        }
        if let Some(base) = self.throughput.first() {
            writeln!(output, "\nThroughput of one stream, in Gbit/s")?;
            let rows = self.throughput.iter().map(
                |Throughput {
                     contender,
                     gbit_per_s: rate,
                 }| {
                    let ratio = ratio(rate, &base.gbit_per_s, &base.contender);
                    [
                        contender.name.clone(),
                        figure(rate.median),
                        rate.spread(),
                        ratio,
                    ]
                },
            );
            table::write(output, ["", "MEDIAN", "RANGE", "/KERNEL"], rows)?;
        }
        let contenders = self.connect.iter().map(|row| &row.contender);
        let mut contenders = contenders
            .chain(self.round_trip.iter().map(|row| &row.contender))
            .chain(self.throughput.iter().map(|row| &row.contender));
        if contenders.any(|contender| contender.modelled) {
            writeln!(
                output,
                "\nModelled: from the software verbs device or the model of a card, not from a NIC."
            )?;
        }
        Ok(())
    }
}

/// The first row is no base if the kernel's turn failed.
fn ratio(ours: &Summary, base: &Summary, owner: &Contender) -> String {
    if owner.backend.is_some() || owner.spinning {
        return "-".into();
    }
    format!("{}x", figure(ours.median / base.median))
}
