//! `warmwire bench verify`: does each backend carry every byte intact, and steer the right frames?

mod report;
mod rules;
mod session;
mod streams;
mod testbed;

use std::io::Write;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use warmwire_ring::Backend;

use super::probe::agent::{Request, RingInfo};
use super::running::progress;
use super::{Libraries, RealHosts};
use report::{Report, Verdict};
use session::Session;
use testbed::{Side, Subject, Testbed};

/// `xdp` is last, so that a link which it restarts cannot disturb the others.
const BACKENDS: [Backend; 3] = [Backend::Verbs, Backend::Packet, Backend::Xdp];
const XDP_RISK: &str = "attaching an XDP program restarts the link on many drivers";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warmwire bench verify
  sudo warmwire bench verify --server root@far --address 198.51.100.2
  sudo warmwire bench verify --server root@far --address 198.51.100.2 --backend xdp --json

Without --server it makes two test hosts in network namespaces. On real hosts it tries xdp only if
--backend names it, because attaching an XDP program restarts the link on many drivers.
The exit status is 1 if a check failed, if nothing could be checked, or if a backend that --backend
names could not be.")]
pub struct Arguments {
    /// The backends to check [default: all three, but on real hosts not xdp]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = backend_parser())]
    backend: Vec<Backend>,
    /// How many messages of random sizes to send each way
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
    messages: u32,
    /// A check fails when nothing has arrived for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = value_parser!(u64).range(1..=3600))]
    timeout: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    libraries: Libraries,
    #[command(flatten, next_help_heading = "Real hosts")]
    real: RealHosts,
}

fn backend_parser() -> impl TypedValueParser<Value = Backend> {
    PossibleValuesParser::new(["verbs", "xdp", "packet"])
        .try_map(|name| serde_json::from_value(name.into()))
}

pub fn run(arguments: &Arguments, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    let testbed = Testbed::new(arguments)?;
    let mut report = Report::new(&testbed);
    for backend in BACKENDS {
        if arguments.backend.is_empty() || arguments.backend.contains(&backend) {
            check_backend(&testbed, backend, &mut report);
        }
    }
    progress("");
    report.conclude(&arguments.backend);
    if arguments.json {
        writeln!(output, "{:#}", serde_json::to_value(&report)?)?;
    } else {
        report.write(output)?;
    }
    Ok(crate::status(report.passed))
}

fn check_backend(testbed: &Testbed<'_>, backend: Backend, report: &mut Report<'_>) {
    let is_risky = testbed.may_restart_link(backend);
    let is_allowed = !is_risky || testbed.arguments.backend.contains(&backend);
    if is_risky && is_allowed {
        let [client, server] = Side::BOTH.map(|side| &testbed.description(side).interface);
        crate::report(format_args!(
            "{XDP_RISK}: the client's {client} and the server's {server} may go down several times"
        ));
    }
    let rings = Side::BOTH.map(|side| {
        progress(&format!("{backend}: rules on the {side}"));
        let opened = if is_allowed {
            open_ring(testbed, backend, side)
        } else {
            Err(Verdict::Skipped(format!(
                "{XDP_RISK}; to try it all the same, give --backend xdp"
            )))
        };
        let mut record = |check, verdict| report.add(backend, side.into(), check, verdict);
        match opened {
            Ok((mut session, ring)) => {
                record("ring", Verdict::Passed(report::describe_ring(&ring)));
                for (check, verdict) in rules::check(testbed, side, &mut session, &ring) {
                    record(check, verdict);
                }
                report.add_ring(backend, side, ring.clone());
                Ok(ring)
            }
            Err(verdict) => {
                let cause = match &verdict {
                    Verdict::Skipped(cause) => cause.clone(),
                    _ => "no ring could be opened".into(),
                };
                record("ring", verdict);
                for check in rules::CHECKS {
                    record(check, Verdict::Skipped(cause.clone()));
                }
                Err(cause)
            }
        }
    });
    for subject in [Subject::Client, Subject::Server, Subject::Both] {
        progress(&format!("{backend}: streams, offloading {subject}"));
        let needed = subject
            .sides()
            .iter()
            .map(|&side| rings[side as usize].as_ref());
        let verdicts = match needed.collect::<Result<Vec<_>, _>>() {
            Ok(rings) => streams::check(testbed, backend, subject, rings[0]),
            Err(cause) => streams::CHECKS.map(|_| Verdict::Skipped(cause.clone())),
        };
        for (check, verdict) in streams::CHECKS.into_iter().zip(verdicts) {
            report.add(backend, subject, check, verdict);
        }
    }
}

/// A backend that declines the interface is skipped. One that crashes or hangs has failed.
fn open_ring(
    testbed: &Testbed<'_>,
    backend: Backend,
    side: Side,
) -> Result<(Session, RingInfo), Verdict> {
    let host = testbed.description(side);
    if let Some(objection) = &host.unsuitable {
        return Err(Verdict::Skipped(format!("{}: {objection}", host.interface)));
    }
    let environment = testbed.environment(side, backend);
    let environment = environment.map_err(|error| Verdict::Skipped(format!("{error:#}")))?;
    testbed.await_links(backend)?;
    let mut session = testbed.start(side, environment, false)?;
    let interface = host.interface.clone();
    session.send(&Request::OpenRing { interface, backend })?;
    let ring = session.outcome()?.map_err(Verdict::Skipped)?;
    Ok((session, ring))
}
