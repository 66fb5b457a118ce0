//! Processes, in Prometheus's text format. Sockets are counted, so that the series stay few.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

use warmwire_host::stats::{Outcome, Totals};

use super::process::{Process, families};
use super::udp::{Census, Udp};
use crate::table::printable;

/// The samples of a metric must stand together, under its type.
#[derive(Default)]
struct Metrics(BTreeMap<String, (&'static str, &'static str, Vec<String>)>);

pub fn write(output: &mut impl Write, processes: &[Process]) -> io::Result<()> {
    let mut metrics = Metrics::default();
    processes
        .iter()
        .for_each(|process| metrics.add_process(process));
    for (totals, _) in families(processes) {
        metrics.add_totals(totals);
    }
    for (name, (kind, help, samples)) in metrics.0 {
        writeln!(output, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        samples
            .iter()
            .try_for_each(|sample| writeln!(output, "{name}{sample}"))?;
    }
    Ok(())
}

impl Metrics {
    fn add_process(&mut self, process: &Process) {
        let own = format!("pid=\"{}\",process={}", process.pid, quote(&process.name));
        let report = &process.report;
        self.add_census("sockets", "Open TCP sockets.", &own, process.census());
        self.add_udp(&process.udp, &own);
        let warm_up = report.warm_up.iter().map(|step| seconds(step.microseconds));
        self.metric("warm_up_seconds", "gauge", "Time spent warming up.")
            .push(sample("", &own, warm_up.fold(0.0, |sum, step| sum + step)));
        for lane in &report.lanes {
            let labels = format!(
                "{own},lane=\"{}\",interface={},backend=\"{}\"",
                lane.index,
                quote(&lane.interface),
                lane.backend
            );
            let mut count = |name: &str, help, value: u64| {
                self.metric(&format!("{name}_total"), "counter", help)
                    .push(sample("", &labels, value));
            };
            count(
                "spin_hits",
                "Waits that ended while they spun.",
                lane.spin_hits,
            );
            count("sleeps", "Times that a wait went to sleep.", lane.sleeps);
            for (name, value) in &lane.ring {
                count(
                    &format!("ring_{name}"),
                    "A counter of the lane's ring.",
                    *value,
                );
            }
            for (name, value) in &lane.tcp {
                count(
                    &format!("tcp_{name}"),
                    "A counter of the lane's TCP stack.",
                    *value,
                );
            }
            let udp = process.udp.counters_of(lane.index);
            for (name, value) in udp.into_iter().flat_map(|it| it.named()) {
                count(
                    &format!("udp_{name}"),
                    "A count of the lane's datagrams.",
                    value,
                );
            }
        }
        let samples = self.metric(
            "connect_seconds",
            "histogram",
            "Time from the SYN to the end of the handshake.",
        );
        let mut total = 0u64;
        for (bound, count) in report.connects.buckets() {
            total = total.saturating_add(count);
            let bound = bound.map_or("+Inf".into(), |us| seconds(us).to_string());
            samples.push(sample("_bucket", &format!("{own},le=\"{bound}\""), total));
        }
        samples.push(sample("_sum", &own, seconds(report.connects.sum_us())));
        samples.push(sample("_count", &own, total));
    }

    fn add_udp(&mut self, udp: &Udp, own: &str) {
        self.add_census("udp_sockets", "Open UDP sockets.", own, udp.socket_census());
        self.add_census(
            "udp_groups",
            "Multicast memberships.",
            own,
            udp.group_census(),
        );
        // A gauge, since a socket takes its drops with it when it closes.
        let drops = (udp.distinct_sockets().map(|it| it.drops)).fold(0, u64::saturating_add);
        let help =
            "Datagrams that the open UDP sockets have dropped, in the library or the kernel.";
        self.metric("udp_socket_drops", "gauge", help)
            .push(sample("", own, drops));
    }

    fn add_census(&mut self, name: &str, help: &'static str, own: &str, census: Census) {
        for (reason, count) in census {
            let labels = format!(
                "{own},offloaded=\"{}\",reason={}",
                reason.is_none(),
                quote(reason.unwrap_or_default())
            );
            self.metric(name, "gauge", help)
                .push(sample("", &labels, count));
        }
    }

    /// Each outcome has a sum from the start, since a counter that first appears at 1 shows no increase.
    fn add_totals(&mut self, totals: &Totals) {
        let own = format!(
            "family=\"{}\",founder=\"{}\",process={}",
            totals.identity,
            totals.founder,
            quote(&totals.founder_name)
        );
        let labels = |outcome: Outcome| format!("{own},outcome=\"{}\"", outcome.code());
        let help = "Connections of a process and its forks, by what became of them.";
        let sums = (Outcome::ALL.iter()).map(|&it| sample("", &labels(it), totals.sum(it)));
        self.metric("connections_total", "counter", help)
            .extend(sums);
        for total in totals
            .list
            .iter()
            .filter(|it| it.outcome != Outcome::Offloaded)
        {
            let (code, name) = (quote(&total.cause.code), quote(&total.cause.name));
            let labels = format!("{},reason={code},name={name}", labels(total.outcome));
            let help = "Connections of a process and its forks, by why the kernel had them.";
            self.metric("connections_by_reason_total", "counter", help)
                .push(sample("", &labels, total.count));
        }
    }

    fn metric(&mut self, name: &str, kind: &'static str, help: &'static str) -> &mut Vec<String> {
        // Counters are named by the observed process.
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        &mut self
            .0
            .entry(format!("warmwire_{name}"))
            .or_insert((kind, help, Vec::new()))
            .2
    }
}

fn sample(suffix: &str, labels: &str, value: impl Display) -> String {
    format!("{suffix}{{{labels}}} {value}")
}

fn quote(text: &str) -> String {
    format!(
        "\"{}\"",
        printable(text).replace('\\', "\\\\").replace('"', "\\\"")
    )
}

fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}
