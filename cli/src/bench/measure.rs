//! The contenders take turns.

use anyhow::{Context, ensure};
use clap::ValueEnum;

use super::contender::{self, Contender};
use super::hosts::{self, Hosts};
use super::probe::{Job, Order, Outcome, Role, Task};
use super::results::Results;
use super::running::{Running, progress};
use super::{Arguments, Workload};

pub fn all(arguments: &Arguments) -> anyhow::Result<Results> {
    if arguments.real.server.is_none() {
        crate::library::choose(arguments.libraries.library.as_deref())?;
        hosts::gain_privilege()?;
    }
    let mut results = Results::new(arguments.real.server.as_deref());
    for &workload in Workload::value_variants() {
        if arguments.workloads.is_empty() || arguments.workloads.contains(&workload) {
            compete(arguments, workload, &mut results)?;
        }
    }
    progress("");
    Ok(results)
}

fn compete(arguments: &Arguments, workload: Workload, results: &mut Results) -> anyhow::Result<()> {
    let title = workload.to_possible_value().expect("none is hidden");
    let title = title.get_name();
    let mut field = Vec::new();
    for contender in contender::line_up(arguments, workload)? {
        field.push((contender, Hosts::new(&arguments.real)?, Vec::new()));
    }
    for round in 1..=arguments.rounds {
        field.retain_mut(|(contender, hosts, turns)| {
            let name = &contender.name;
            progress(&format!(
                "{title}, round {round} of {}: {name}",
                arguments.rounds
            ));
            turn(arguments, workload, contender, hosts)
                .map(|outcomes| turns.push(outcomes))
                .map_err(|error| results.failures.push(format!("{title}, {name}: {error:#}")))
                .is_ok()
        });
    }
    for (contender, _, turns) in field {
        results.add(workload, contender, &turns);
    }
    Ok(())
}

fn turn(
    arguments: &Arguments,
    workload: Workload,
    contender: &Contender,
    hosts: &Hosts,
) -> anyhow::Result<Vec<Outcome>> {
    let (serve, drive, runs) = match workload {
        // One more, since the first process finds the neighbour table and the caches empty.
        Workload::Connect => (Role::Accept, Role::Connect, arguments.processes + 1),
        Workload::RoundTrip => (Role::Echo, Role::Ping, 1),
        Workload::Throughput => (Role::Sink, Role::Stream, 1),
    };
    let task = |role| Task {
        role,
        addresses: hosts.addresses,
        milliseconds: arguments.milliseconds,
        spinning: contender.spinning,
        offloaded: contender.backend.is_some(),
    };
    let job = Job {
        task: task(serve),
        preload: contender.server(),
        runs: 1,
    };
    let mut server = Running::start(&hosts.server, &Order::Measure(job))?;
    server
        .next::<Outcome>()
        .context("the server did not start")?;
    let job = Job {
        task: task(drive),
        preload: contender.client(),
        runs,
    };
    let mut client = Running::start(&hosts.client, &Order::Measure(job))?;
    let outcomes = (0..runs)
        .map(|_| client.next())
        .collect::<anyhow::Result<Vec<_>>>();
    let mut outcomes = outcomes.context("the client failed")?;
    ensure!(server.finish()?, "the server failed");
    Ok(outcomes.split_off(usize::from(workload == Workload::Connect)))
}
