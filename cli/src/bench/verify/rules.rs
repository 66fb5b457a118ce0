//! Each shape of steering rule must take the SYNs that it describes, and leave the rest to the kernel.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, bail};
use warmwire_ring::{PortRange, PortSlice, Rule};

use super::report::Verdict;
use super::session::Session;
use super::testbed::{Side, Testbed};
use crate::bench::probe::agent::{Arrivals, Flow, Request, RingInfo};

pub const CHECKS: [&str; 3] = ["rule-block", "rule-mask", "rule-flow"];

/// Leaves 14 bits open. That is too many for `verbs` to make up for a refused mask with a rule for
/// each port, as it does for a block.
const QUARTER_OF_THE_PORTS: PortSlice = PortSlice { value: 1, mask: 3 };

/// `subject` is the agent on `side`, and has the ring open.
pub fn check(
    testbed: &Testbed<'_>,
    side: Side,
    subject: &mut Session,
    ring: &RingInfo,
) -> impl Iterator<Item = (&'static str, Verdict)> + use<> {
    let [address, peer] = [side, side.other()].map(|side| testbed.description(side).address);
    let block = testbed.rule_ports();
    let rules = [
        // As for the local ports of outgoing connections.
        Rule::Ports {
            address,
            local: block,
            remote: PortSlice::ALL,
        },
        // As for a worker's share of a listener.
        Rule::Ports {
            address,
            local: PortRange::single(block.first + 1),
            remote: QUARTER_OF_THE_PORTS,
        },
        Rule::Flow {
            local: (address, block.first + 2).into(),
            remote: (peer, block.first + 3).into(),
        },
    ];
    let mut trial = Trial {
        testbed,
        side,
        subject,
        steals: ring.steals,
    };
    let sender = testbed.start_plain(side.other()).and_then(|mut sender| {
        testbed.await_link(side.other(), &mut sender)?;
        Ok(sender)
    });
    let verdicts = match sender {
        Err(error) => rules.map(|_| Verdict::Failed(format!("{error:#}"))),
        // A firewall or a busy port would spoil every trial, and is no fault of the backend's.
        Ok(mut sender) => match trial.run(&mut sender, None) {
            Err(error) => rules.map(|_| Verdict::Skipped(format!("even with no rule: {error:#}"))),
            Ok(_) => rules.map(|rule| trial.run(&mut sender, Some(rule)).into()),
        },
    };
    CHECKS.into_iter().zip(verdicts)
}

struct Trial<'a> {
    testbed: &'a Testbed<'a>,
    side: Side,
    subject: &'a mut Session,
    steals: bool,
}

impl Trial<'_> {
    /// Sends a SYN from each of four ports to each port of the block and its two neighbours.
    fn run(&mut self, sender: &mut Session, rule: Option<Rule>) -> anyhow::Result<String> {
        let [to, from] =
            [self.side, self.side.other()].map(|side| self.testbed.description(side).address);
        let block = self.testbed.rule_ports();
        let targets = block.first - 1..=block.first + block.len as u16;
        let ports = targets
            .clone()
            .map(|port| SocketAddr::new(to, port))
            .collect();
        let flows: Vec<_> = targets
            .flat_map(|to| block.ports().map(move |from| Flow { from, to }))
            .collect();
        let is_inside = |flow: &Flow| {
            rule.is_some_and(|rule| rule.matches((to, flow.to).into(), (from, flow.from).into()))
        };
        let (inside, outside) = flows.iter().copied().partition(is_inside);

        // Both requests leave before the rule is in place, in case it takes our own connection's frames.
        let watch = Request::Watch {
            flows: flows.len(),
            timeout: self.testbed.timeout(),
        };
        self.subject.send(&Request::Steer { ports, rule })?;
        self.subject.send(&watch)?;
        let sent = (self.subject.answer::<()>())
            .and_then(|()| sender.ask::<()>(&Request::SendSyns { from, to, flows }));
        let arrivals = self.subject.answer();
        // The SYNs that the ring took would be retransmitted into the next trial.
        sender.ask::<()>(&Request::SendSyns {
            from,
            to,
            flows: Vec::new(),
        })?;
        sent?;
        judge(&inside, &outside, &arrivals?, self.steals)
            .with_context(|| format!("SYNs from {from} to {to}"))?;
        let (inside, outside) = (inside.len(), outside.len());
        Ok(format!(
            "of {} flows, the ring got the {inside} inside the rule and the kernel the rest",
            inside + outside
        ))
    }
}

fn judge(
    inside: &BTreeSet<Flow>,
    outside: &BTreeSet<Flow>,
    arrivals: &Arrivals,
    steals: bool,
) -> anyhow::Result<()> {
    let Arrivals { ring, kernel } = arrivals;
    let faults = [
        (
            ring.difference(inside).next(),
            "is outside the rule, but reached the ring",
        ),
        (
            inside.difference(ring).next(),
            "is inside the rule, but did not reach the ring",
        ),
        (
            outside.difference(kernel).next(),
            "did not reach the kernel's listener",
        ),
        (
            inside.intersection(kernel).find(|_| steals),
            "reached the kernel as well as the ring",
        ),
    ];
    for (flow, fault) in faults {
        if let Some(Flow { from, to }) = flow {
            bail!("the one from port {from} to port {to} {fault}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Port 1 is inside the rule, and port 2 outside.
    fn fault(ring: &[u16], kernel: &[u16], steals: bool) -> Option<String> {
        let flows = |ports: &[u16]| ports.iter().map(|&to| Flow { from: 9, to }).collect();
        let arrivals = Arrivals {
            ring: flows(ring),
            kernel: flows(kernel),
        };
        let outcome = judge(&flows(&[1]), &flows(&[2]), &arrivals, steals);
        outcome.err().map(|error| error.to_string())
    }

    #[test]
    fn each_way_of_steering_wrongly_is_named() {
        assert_eq!(fault(&[1], &[2], true), None);
        assert_eq!(fault(&[1], &[1, 2], false), None);
        for (ring, kernel, wanted) in [
            (&[1, 2][..], &[][..], "port 2 is outside the rule"),
            (&[1, 22], &[2], "port 22 is outside the rule"),
            (&[], &[1, 2], "port 1 is inside the rule"),
            (&[1], &[], "port 2 did not reach the kernel"),
            (&[1], &[1, 2], "port 1 reached the kernel as well"),
        ] {
            let found = fault(ring, kernel, true).unwrap();
            assert!(found.contains(wanted), "{found}");
        }
    }
}
