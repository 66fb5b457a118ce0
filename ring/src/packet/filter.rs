//! Steering by a classic socket filter, compiled afresh from the rules at each change.
//!
//! The program copies the addresses and ports to scratch memory once, because the kernel expands
//! each load from the frame into many instructions. Rules that differ only in their ports share
//! the address comparisons and cost one instruction each. It tries the flows, then the blocks of
//! ports, and the excluded flows only for a frame that a block takes.
//!
//! The [part for UDP](super::datagrams) comes last, where the frames go that TCP's part rules out.

use std::collections::BTreeSet;
use std::sync::Arc;

use libc::{BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, sock_filter};
use rustix::io::Errno;

use super::covers::Covers;
use super::datagrams::{Datagrams, Detail};
use super::inbox::Intake;
use super::instructions::{ACCEPT, Family, REJECT, ancillary, compare, jump, load, statement};
use super::sieve::Sieve;
use crate::steering::{Pattern, Table, Transport};
use crate::{Backend, SteerError, frame};

/// A jump to the part for UDP, until its distance is known.
const TO_DATAGRAMS: sock_filter = statement(BPF_JMP | BPF_JA, u32::MAX - 1);
/// A jump to the excluded flows, until its distance is known.
const TO_EXCLUDED: sock_filter = statement(BPF_JMP | BPF_JA, u32::MAX);
/// Exclusions may lengthen the filter up to this, which leaves room for rules.
const LONGEST_WITH_EXCLUSIONS: usize = libc::BPF_MAXINSNS as usize / 2;

pub struct Filter {
    intake: Arc<Intake>,
    covers: Covers,
    datagrams: Datagrams,
    excluded: BTreeSet<Pattern>,
    sieve: Arc<Sieve>,
}

impl Filter {
    /// Starts with no rules.
    pub fn new(intake: Arc<Intake>, sieve: Arc<Sieve>) -> Result<Self, Errno> {
        let filter = Self {
            intake,
            covers: Covers::default(),
            datagrams: Datagrams::default(),
            excluded: BTreeSet::new(),
            sieve,
        };
        filter.intake.attach(&[REJECT])?;
        Ok(filter)
    }

    /// Brings the socket's program up to date, or leaves it as it is. Where room is short, UDP
    /// leaves its choice of frames to the sieve.
    fn update(&self) -> Result<(), Errno> {
        let attempt = |detail| {
            let program = compile(&self.covers, &self.excluded, self.datagrams.compile(detail));
            if program.len() > libc::BPF_MAXINSNS as usize {
                return Err(Errno::TOOBIG);
            }
            if detail == Detail::None {
                self.sieve.switch_on(Transport::Udp);
            }
            self.intake.attach(&program)
        };
        match attempt(Detail::Full) {
            Err(_) if self.datagrams.rules() > 0 => attempt(Detail::None),
            outcome => outcome,
        }
    }

    /// The same, for a program that has become shorter.
    fn shrink(&self) {
        // Old and new program count against `optmem_max` together. If they do not both fit, it is
        // better to lose frames for a moment than to go on taking someone else's.
        if self.update() == Err(Errno::NOMEM) {
            let _ = self.intake.attach(&[REJECT]).and_then(|()| self.update());
        }
    }
}

impl Table for Filter {
    fn install(&mut self, patterns: &[Pattern]) -> Result<(), SteerError> {
        let (held, mut has_changed) = (self.covers.rules() + self.datagrams.rules(), false);
        self.sieve.add(patterns);
        for &pattern in patterns {
            let added = match pattern.transport {
                Transport::Tcp => self.covers.add(pattern),
                Transport::Udp => self.datagrams.add(pattern),
            };
            if added.is_wide && !pattern.is_group() {
                self.sieve.switch_on(pattern.transport);
            }
            // A wide cover may be a block of ports, from which the flow would be excluded.
            has_changed |= added.is_new | (added.is_wide && self.excluded.remove(&pattern));
        }
        if has_changed && let Err(errno) = self.update() {
            self.uninstall(patterns);
            let backend = Backend::Packet;
            return Err(match errno {
                Errno::TOOBIG => SteerError::Full { backend, held },
                _ => SteerError::Refused {
                    backend,
                    source: errno.into(),
                    cure: "raise the sysctl net.core.optmem_max",
                },
            });
        }
        Ok(())
    }

    fn uninstall(&mut self, patterns: &[Pattern]) {
        let unused = patterns.iter().filter(|it| match it.transport {
            Transport::Tcp => self.covers.remove(it),
            Transport::Udp => self.datagrams.remove(it),
        });
        if unused.count() > 0 {
            self.shrink();
        }
        self.sieve.remove(patterns);
    }

    fn exclude(&mut self, flows: &[Pattern]) -> bool {
        let is_new =
            |flow: &&Pattern| !self.covers.is_widely_covered(flow) && self.excluded.insert(**flow);
        let new: Vec<&Pattern> = flows.iter().filter(is_new).collect();
        if !new.is_empty() {
            let program = compile(&self.covers, &self.excluded, Vec::new());
            if program.len() > LONGEST_WITH_EXCLUSIONS || self.update().is_err() {
                for flow in new {
                    self.excluded.remove(flow);
                }
                return false;
            }
        }
        self.sieve.exclude(flows);
        true
    }

    fn include(&mut self, flows: &[Pattern]) {
        self.sieve.include(flows);
        if flows.iter().filter(|it| self.excluded.remove(it)).count() > 0 {
            self.shrink();
        }
    }
}

/// `datagrams` is the part for UDP, or empty. TCP's part is as long either way.
fn compile(
    covers: &Covers,
    excluded: &BTreeSet<Pattern>,
    datagrams: Vec<sock_filter>,
) -> Vec<sock_filter> {
    let other = if datagrams.is_empty() {
        REJECT
    } else {
        TO_DATAGRAMS
    };
    let expect = |load, value: u8| [load, jump(BPF_JEQ, value.into(), 1, 0), other];
    let mut program = expect(ancillary(libc::SKF_AD_PKTTYPE), libc::PACKET_HOST).to_vec();
    program.extend(expect(ancillary(libc::SKF_AD_VLAN_TAG_PRESENT), 0));
    program.push(load(BPF_H, frame::ETHER_TYPE_OFFSET as u32));
    for family in Family::BOTH {
        let is_of_family = |it: &&Pattern| Family::of(it.local) == family;
        let (flows, blocks): (Vec<_>, Vec<_>) =
            (covers.iter().filter(is_of_family)).partition(|it| it.remote.is_some());
        if !flows.is_empty() || !blocks.is_empty() {
            let excluded: Vec<_> = excluded.iter().filter(is_of_family).collect();
            let mut section = expect(family.load_protocol(), frame::TCP).to_vec();
            section.extend(family.parse());
            section.extend(decide(&flows, &blocks, &excluded));
            program.extend(family.branch(section));
        }
    }
    aim_at_end(&mut program, TO_DATAGRAMS);
    program.extend(datagrams);
    program.push(REJECT);
    program
}

/// Makes each `placeholder` jump to what will follow `code`.
fn aim_at_end(code: &mut [sock_filter], placeholder: sock_filter) {
    for (distance, instruction) in code.iter_mut().rev().enumerate() {
        if (instruction.code, instruction.k) == (placeholder.code, placeholder.k) {
            instruction.k = distance as u32;
        }
    }
}

/// Gives the verdict on a frame that has been parsed.
fn decide(flows: &[&Pattern], blocks: &[&Pattern], excluded: &[&Pattern]) -> Vec<sock_filter> {
    let mut code = compare(flows, ACCEPT);
    if excluded.is_empty() || blocks.is_empty() {
        code.extend(compare(blocks, ACCEPT));
        code.push(REJECT);
        return code;
    }
    code.extend(compare(blocks, TO_EXCLUDED));
    code.push(REJECT);
    aim_at_end(&mut code, TO_EXCLUDED);
    code.extend(compare(excluded, REJECT));
    code.push(ACCEPT);
    code
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DatagramRule, Rule};

    #[test]
    fn rules_for_udp_change_nothing_on_the_way_of_a_tcp_frame() {
        let (mut covers, mut datagrams) = (Covers::default(), Datagrams::default());
        for local in ["198.51.100.9:80", "[2001:db8::9]:80"].map(|it| it.parse().unwrap()) {
            covers.add(
                (&Rule::Flow {
                    local,
                    remote: local,
                })
                    .try_into()
                    .unwrap(),
            );
            datagrams.add((&DatagramRule::Port { local }).try_into().unwrap());
        }
        let [alone, both] = [Vec::new(), datagrams.compile(Detail::Full)]
            .map(|udp| compile(&covers, &BTreeSet::new(), udp));
        let (fields, end) = (
            |it: &sock_filter| (it.code, it.jt, it.jf, it.k),
            alone.len() - 1,
        );
        let changed = (0..end).filter(|&at| fields(&alone[at]) != fields(&both[at]));
        // The exits for other stations, for VLANs, and in each family for other protocols.
        let exits: Vec<_> = changed
            .map(|at| (fields(&alone[at]), at + 1 + both[at].k as usize))
            .collect();
        assert_eq!(exits, [(fields(&REJECT), end); 4]);
    }
}
