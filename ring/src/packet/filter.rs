//! Steering by a classic socket filter, compiled afresh from the rules at each change.
//!
//! The program copies the addresses and ports to scratch memory once, because the kernel expands
//! each load from the frame into many instructions. Rules that differ only in their ports share
//! the address comparisons and cost one instruction each. It tries the flows, then the blocks of
//! ports, and the excluded flows only for a frame that a block takes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_LDX, BPF_MEM, BPF_MSH, BPF_RET, BPF_ST, BPF_W, sock_filter,
};
use rustix::io::Errno;

use super::covers::Covers;
use super::sieve::Sieve;
use super::socket::Socket;
use crate::steering::{Pattern, Table};
use crate::{Backend, SteerError, frame, syscall};

const IP: u32 = frame::ETHERNET_HEADER as u32;
/// Scratch words: the source and destination addresses from 0 on, then both ports in this one.
const PORTS: u32 = 8;
/// Keeps every jump within its eight bits.
const PORTS_PER_BLOCK: usize = 200;
const ACCEPT: sock_filter = statement(BPF_RET, u32::MAX);
const REJECT: sock_filter = statement(BPF_RET, 0);
/// A jump to the excluded flows, until its distance is known.
const TO_EXCLUDED: sock_filter = statement(BPF_JMP | BPF_JA, u32::MAX);
/// Exclusions may lengthen the filter up to this, which leaves room for rules.
const LONGEST_WITH_EXCLUSIONS: usize = libc::BPF_MAXINSNS as usize / 2;

pub struct Filter {
    socket: Arc<Socket>,
    covers: Covers,
    excluded: BTreeSet<Pattern>,
    sieve: Arc<Sieve>,
}

impl Filter {
    /// Starts with no rules.
    pub fn new(socket: Arc<Socket>, sieve: Arc<Sieve>) -> Result<Self, Errno> {
        let filter = Self {
            socket,
            covers: Covers::default(),
            excluded: BTreeSet::new(),
            sieve,
        };
        filter.attach(&[REJECT])?;
        Ok(filter)
    }

    /// Brings the socket's program up to date, or leaves it as it is.
    fn update(&self) -> Result<(), SteerError> {
        let backend = Backend::Packet;
        let program = compile(&self.covers, &self.excluded);
        if program.len() > libc::BPF_MAXINSNS as usize {
            return Err(SteerError::Full { backend, held: 0 });
        }
        self.attach(&program).map_err(|error| SteerError::Refused {
            backend,
            source: error.into(),
            cure: "raise the sysctl net.core.optmem_max",
        })
    }

    /// The same, for a program that has become shorter.
    fn shrink(&self) {
        let program = compile(&self.covers, &self.excluded);
        // Old and new program count against `optmem_max` together. If they do not both fit, it is
        // better to lose frames for a moment than to go on taking someone else's.
        if self.attach(&program) == Err(Errno::NOMEM) {
            let _ = self.attach(&[REJECT]).and_then(|()| self.attach(&program));
        }
    }

    /// Replaces the socket's program atomically.
    fn attach(&self, program: &[sock_filter]) -> Result<(), Errno> {
        let program = libc::sock_fprog {
            len: program.len() as u16,
            filter: program.as_ptr().cast_mut(),
        };
        syscall::set_option(
            self.socket.descriptor(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            &program,
        )
    }
}

impl Table for Filter {
    fn install(&mut self, patterns: &[Pattern]) -> Result<(), SteerError> {
        let (held, mut has_changed) = (self.covers.rules(), false);
        self.sieve.add(patterns);
        for &pattern in patterns {
            let added = self.covers.add(pattern);
            if added.is_wide {
                self.sieve.switch_on();
            }
            // A wide cover may be a block of ports, from which the flow would be excluded.
            has_changed |= added.is_new | (added.is_wide && self.excluded.remove(&pattern));
        }
        if has_changed && let Err(error) = self.update() {
            self.uninstall(patterns);
            return Err(match error {
                SteerError::Full { backend, .. } => SteerError::Full { backend, held },
                other => other,
            });
        }
        Ok(())
    }

    fn uninstall(&mut self, patterns: &[Pattern]) {
        let unused = patterns.iter().filter(|it| self.covers.remove(it));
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
            let program = compile(&self.covers, &self.excluded);
            if program.len() > LONGEST_WITH_EXCLUSIONS || self.attach(&program).is_err() {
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

fn compile(covers: &Covers, excluded: &BTreeSet<Pattern>) -> Vec<sock_filter> {
    let ancillary = |field: i32| load(BPF_W, (libc::SKF_AD_OFF + field) as u32);
    let mut program = Vec::new();
    program.extend(require(
        ancillary(libc::SKF_AD_PKTTYPE),
        libc::PACKET_HOST.into(),
    ));
    program.extend(require(ancillary(libc::SKF_AD_VLAN_TAG_PRESENT), 0));
    program.push(load(BPF_H, frame::ETHER_TYPE_OFFSET as u32));
    for (ether_type, mut section) in [(frame::IPV4, parse_ipv4()), (frame::IPV6, parse_ipv6())] {
        let is_of_family = |it: &&Pattern| it.local.is_ipv4() == (ether_type == frame::IPV4);
        let (flows, blocks): (Vec<_>, Vec<_>) =
            (covers.iter().filter(is_of_family)).partition(|it| it.remote.is_some());
        if !flows.is_empty() || !blocks.is_empty() {
            let excluded: Vec<_> = excluded.iter().filter(is_of_family).collect();
            section.extend(decide(&flows, &blocks, &excluded));
            program.push(jump(BPF_JEQ, ether_type.into(), 1, 0));
            program.push(statement(BPF_JMP | BPF_JA, section.len() as u32));
            program.extend(section);
        }
    }
    program.push(REJECT);
    program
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
    for (distance, instruction) in code.iter_mut().rev().enumerate() {
        if (instruction.code, instruction.k) == (TO_EXCLUDED.code, TO_EXCLUDED.k) {
            instruction.k = distance as u32;
        }
    }
    code.extend(compare(excluded, REJECT));
    code.push(ACCEPT);
    code
}

fn parse_ipv4() -> Vec<sock_filter> {
    let mut code = require(load(BPF_B, IP + 9), frame::TCP.into()).to_vec();
    code.extend([
        load(BPF_H, IP + 6),
        jump(BPF_JSET, frame::IPV4_FRAGMENT_BITS.into(), 0, 1),
        REJECT,
    ]);
    code.extend(save_addresses(IP + 12, 2));
    code.push(statement(BPF_LDX | BPF_B | BPF_MSH, IP));
    code.extend([
        statement(BPF_LD | BPF_W | BPF_IND, IP),
        statement(BPF_ST, PORTS),
    ]);
    code
}

fn parse_ipv6() -> Vec<sock_filter> {
    let mut code = require(load(BPF_B, IP + 6), frame::TCP.into()).to_vec();
    code.extend(save_addresses(IP + 8, 8));
    code.extend([
        load(BPF_W, IP + frame::IPV6_HEADER as u32),
        statement(BPF_ST, PORTS),
    ]);
    code
}

fn save_addresses(offset: u32, words: u32) -> impl Iterator<Item = sock_filter> {
    (0..words).flat_map(move |word| [load(BPF_W, offset + 4 * word), statement(BPF_ST, word)])
}

/// Runs `then` for a frame that matches one of the patterns, and otherwise falls through.
fn compare(patterns: &[&Pattern], then: sock_filter) -> Vec<sock_filter> {
    let both = |source: u16, destination: u16| u32::from(source) << 16 | u32::from(destination);
    let mut groups = BTreeMap::<_, Vec<u32>>::new();
    for Pattern {
        local,
        remote,
        local_port,
        remote_port,
    } in patterns
    {
        groups
            .entry((*remote, *local, both(remote_port.mask, local_port.mask)))
            .or_default()
            .push(both(remote_port.value, local_port.value));
    }
    let mut code = Vec::new();
    for ((remote, local, mask), ports) in groups {
        let local = words(local);
        let source = (0..).zip(remote.map(words).unwrap_or_default());
        let addresses: Vec<_> = source.chain((local.len() as u32..).zip(local)).collect();
        for ports in ports.chunks(PORTS_PER_BLOCK) {
            code.extend(block(&addresses, mask, ports, then));
        }
    }
    code
}

/// Runs `then` if every (scratch word, value) pair agrees and the masked ports are among `ports`.
fn block(
    addresses: &[(u32, u32)],
    mask: u32,
    ports: &[u32],
    then: sock_filter,
) -> Vec<sock_filter> {
    let recall = |word| statement(BPF_LD | BPF_MEM, word);
    let len = 2 * addresses.len() + 2 + ports.len() + 1;
    let mut code = Vec::with_capacity(len);
    for &(word, value) in addresses {
        code.push(recall(word));
        code.push(jump(BPF_JEQ, value, 0, (len - code.len() - 1) as u8));
    }
    code.extend([recall(PORTS), statement(BPF_ALU | BPF_AND, mask)]);
    for &value in ports {
        let to_match = (len - code.len() - 2) as u8;
        code.push(jump(BPF_JEQ, value, to_match, u8::from(to_match == 0)));
    }
    code.push(then);
    code
}

fn words(address: IpAddr) -> Vec<u32> {
    match address {
        IpAddr::V4(address) => vec![address.to_bits()],
        IpAddr::V6(address) => [96, 64, 32, 0]
            .map(|shift| (address.to_bits() >> shift) as u32)
            .to_vec(),
    }
}

fn require(load: sock_filter, value: u32) -> [sock_filter; 3] {
    [load, jump(BPF_JEQ, value, 1, 0), REJECT]
}

/// A load beyond the frame's end rejects it.
const fn load(size: u32, offset: u32) -> sock_filter {
    statement(BPF_LD | size | BPF_ABS, offset)
}

const fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

const fn jump(condition: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: (BPF_JMP | condition) as u16,
        jt,
        jf,
        k,
    }
}
