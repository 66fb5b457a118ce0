//! `warmwire doctor`: what would keep a program of this user, started now, from being offloaded.

mod card;
mod driver;
mod finding;
mod host;
mod interface;
mod verbs;

use std::io::{self, Write};
use std::process::ExitCode;

use anstream::{AutoStream, ColorChoice};
use anyhow::Context;
use serde_json::json;
use warmwire_host::network::Network;
use warmwire_host::settings::Reading;

use finding::{Finding, Level, Section};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo warmwire doctor
  sudo WARMWIRE_BACKEND=xdp warmwire doctor --json
  sudo warmwire doctor --verbs eth0

Run it as the user, and with the variables, that the program will have. It restarts no link and
takes no traffic. The exit status is 1 if it found a problem.")]
pub struct Arguments {
    /// Only exercise this interface's RDMA card: time a ring, a rule and a masked rule
    #[arg(long, value_name = "INTERFACE")]
    verbs: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, output: &mut impl Write) -> anyhow::Result<ExitCode> {
    let reading = Reading::from_env();
    let network = Network::open().context("cannot read the host's network")?;
    let sections = match &arguments.verbs {
        Some(name) => {
            let link = network.links().find(|link| link.interface.name == *name);
            let link = link
                .with_context(|| format!("there is no interface {name:?}; `ip link` lists them"))?;
            vec![verbs::exercise(link, &reading.settings)]
        }
        None => examine(&reading, &network),
    };
    let findings = sections.iter().flat_map(|section| &section.findings);
    let healthy = findings
        .clone()
        .all(|finding| finding.level != Level::Problem);
    if arguments.json {
        writeln!(
            output,
            "{:#}",
            json!({ "healthy": healthy, "sections": sections })
        )?;
    } else {
        let colour = AutoStream::choice(&io::stdout()) != ColorChoice::Never;
        for (nth, section) in sections.iter().enumerate() {
            write!(output, "{}", if nth > 0 { "\n" } else { "" })?;
            section.write(output, colour)?;
        }
    }
    Ok(crate::status(healthy))
}

fn examine(reading: &Reading, network: &Network) -> Vec<Section> {
    let settings = &reading.settings;
    let links = network
        .links()
        .filter(|link| interface::is_worth_showing(link, settings));
    let interfaces: Vec<_> = links
        .map(|link| interface::examine(link, network, settings))
        .collect();
    let backends: Vec<_> = interfaces
        .iter()
        .filter_map(|section| section.backend)
        .collect();
    let mut host = host::examine(reading, network, &backends);
    if backends.is_empty() {
        let text = "no interface can be offloaded, so programs run on the kernel";
        host.findings
            .push(Finding::new(Level::Problem, "interfaces", text));
    }
    [host].into_iter().chain(interfaces).collect()
}
