//! The pieces of a classic socket filter that TCP and UDP share.

use std::collections::BTreeMap;
use std::net::IpAddr;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_LDX, BPF_MEM, BPF_MSH, BPF_RET, BPF_ST, BPF_W, sock_filter,
};

use crate::frame;
use crate::steering::Pattern;

pub const IP: u32 = frame::ETHERNET_HEADER as u32;
/// Scratch words: the source and destination addresses from 0 on, then both ports in this one.
const PORTS: u32 = 8;
/// Keeps every jump within its eight bits.
const PORTS_PER_BLOCK: usize = 200;
pub const ACCEPT: sock_filter = statement(BPF_RET, u32::MAX);
pub const REJECT: sock_filter = statement(BPF_RET, 0);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    /// Runs `section`, which must give a verdict, if the accumulator holds this family's EtherType.
    pub fn branch(self, section: Vec<sock_filter>) -> Vec<sock_filter> {
        let ether_type = match self {
            Self::V4 => frame::IPV4,
            Self::V6 => frame::IPV6,
        };
        only_if(ether_type.into(), section)
    }

    pub fn load_protocol(self) -> sock_filter {
        match self {
            Self::V4 => load(BPF_B, IP + 9),
            Self::V6 => load(BPF_B, IP + 6),
        }
    }

    /// Saves the addresses and ports for [`compare`], and rejects a fragment.
    pub fn parse(self) -> Vec<sock_filter> {
        let mut code = Vec::new();
        match self {
            Self::V4 => {
                code.extend([
                    load(BPF_H, IP + 6),
                    jump(BPF_JSET, frame::IPV4_FRAGMENT_BITS.into(), 0, 1),
                    REJECT,
                ]);
                code.extend(save_addresses(IP + 12, 2));
                code.push(statement(BPF_LDX | BPF_B | BPF_MSH, IP));
                code.push(statement(BPF_LD | BPF_W | BPF_IND, IP));
            }
            Self::V6 => {
                code.extend(save_addresses(IP + 8, 8));
                code.push(load(BPF_W, IP + frame::IPV6_HEADER as u32));
            }
        }
        code.push(statement(BPF_ST, PORTS));
        code
    }
}

/// Skips `section`, however long, unless the accumulator holds `value`.
pub fn only_if(value: u32, section: Vec<sock_filter>) -> Vec<sock_filter> {
    let skip = statement(BPF_JMP | BPF_JA, section.len() as u32);
    [vec![jump(BPF_JEQ, value, 1, 0), skip], section].concat()
}

/// Loads something that the kernel knows about the frame.
pub const fn ancillary(field: i32) -> sock_filter {
    load(BPF_W, (libc::SKF_AD_OFF + field) as u32)
}

fn save_addresses(offset: u32, words: u32) -> impl Iterator<Item = sock_filter> {
    (0..words).flat_map(move |word| [load(BPF_W, offset + 4 * word), statement(BPF_ST, word)])
}

/// Runs `then` for a frame that matches one of the patterns, and otherwise falls through.
pub fn compare(patterns: &[&Pattern], then: sock_filter) -> Vec<sock_filter> {
    let both = |source: u16, destination: u16| u32::from(source) << 16 | u32::from(destination);
    let mut groups = BTreeMap::<_, Vec<u32>>::new();
    for Pattern {
        local,
        remote,
        local_port,
        remote_port,
        ..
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

pub fn words(address: IpAddr) -> Vec<u32> {
    match address {
        IpAddr::V4(address) => vec![address.to_bits()],
        IpAddr::V6(address) => [96, 64, 32, 0]
            .map(|shift| (address.to_bits() >> shift) as u32)
            .to_vec(),
    }
}

pub fn require(load: sock_filter, value: u32) -> [sock_filter; 3] {
    [load, jump(BPF_JEQ, value, 1, 0), REJECT]
}

/// A load beyond the frame's end rejects it.
pub const fn load(size: u32, offset: u32) -> sock_filter {
    statement(BPF_LD | size | BPF_ABS, offset)
}

pub const fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

pub const fn jump(condition: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: (BPF_JMP | condition) as u16,
        jt,
        jf,
        k,
    }
}
