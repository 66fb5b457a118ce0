//! IPsec policies, as `ip xfrm policy` lists them.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::netlink::XFRM;

use super::Filtering;
use super::ruleset::{Action, Chain, Field, Hook, Point, Rule, Side, Step, Subsystem, Test};
use crate::network::netlink::{Channel, Message, Request, Subscription, Value};

// From linux/xfrm.h.
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_EXPIRE: u16 = 0x18;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRMA_TMPL: u16 = 5;
const XFRMA_POLICY_TYPE: u16 = 16;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_IN: u8 = 0;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_BLOCK: u8 = 1;
const XFRM_USERPOLICY_BLOCK: u8 = 1;

// The layout of `struct xfrm_userpolicy_info`. Each pair is for the destination and the source.
const POLICY_LEN: usize = 168;
const ADDRESSES: [usize; 2] = [0, 16];
/// A port's mask follows it.
const PORTS: [usize; 2] = [32, 36];
const FAMILY: usize = 40;
const PREFIXES: [usize; 2] = [42, 43];
const PROTOCOL: usize = 44;
const INTERFACE: usize = 48;
const PRIORITY: usize = 152;
const INDEX: usize = 156;
const DIRECTION: usize = 160;
const ACTION: usize = 161;

pub struct Ipsec {
    /// `None` without the privilege to subscribe, or without IPsec.
    sockets: Option<(Channel, Subscription)>,
    pub is_outdated: bool,
}

impl Ipsec {
    /// Without the privilege, it takes over `parent`'s rules.
    pub fn open(parent: Option<&Subsystem>) -> Result<(Ipsec, Subsystem)> {
        let mut ipsec = Ipsec {
            sockets: None,
            is_outdated: true,
        };
        let mut rules = Subsystem::default();
        match Subscription::open(Some(XFRM), &[XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE]) {
            Ok(notifications) => {
                ipsec.sockets = Some((Channel::open(Some(XFRM))?, notifications));
                ipsec.refresh(&mut rules);
            }
            Err(Errno::PROTONOSUPPORT | Errno::PERM | Errno::ACCESS) => {
                rules = parent.cloned().unwrap_or_default();
            }
            Err(error) => return Err(error),
        }
        Ok((ipsec, rules))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.sockets
            .as_ref()
            .map(|(_, notifications)| notifications.as_fd())
    }

    /// Takes in the notifications.
    pub fn drain(&mut self) {
        if let Some((_, notifications)) = &mut self.sockets {
            // Keys expire in the same group as policies.
            let drained = notifications.drain(|it| self.is_outdated |= it.kind != XFRM_MSG_EXPIRE);
            self.is_outdated |= drained.is_err();
        }
    }

    /// Returns whether the rules changed.
    pub fn refresh(&mut self, rules: &mut Subsystem) -> bool {
        self.drain();
        let Some((kernel, _)) = self.sockets.as_mut().filter(|_| self.is_outdated) else {
            return false;
        };
        let reading = read(kernel);
        self.is_outdated = reading.as_ref().is_err_and(|&error| error != Errno::PERM);
        let unreadable = |error| Filtering::unreadable("the IPsec policy", error);
        super::replace(
            rules,
            reading.unwrap_or_else(|error| Subsystem::unreadable(unreadable(error))),
        )
    }
}

struct Policy {
    direction: u8,
    priority: u32,
    index: u32,
    /// It protects or blocks what it selects.
    binds: bool,
    selector: Rule,
}

/// Makes a chain for each direction, in which the first policy that selects a packet decides.
fn read(kernel: &mut Channel) -> Result<Subsystem> {
    let mut policies = kernel.ask(Request::dump(XFRM_MSG_GETPOLICY, &[]), parse)?;
    policies.sort_by_key(|policy| (policy.priority, !policy.binds));
    let parse_defaults = |message: Message<'_>| message.split::<3>().map(|it| *it.0);
    let defaults = match kernel.ask(
        Request::new(XFRM_MSG_GETDEFAULT, 0, &[0; 3]),
        parse_defaults,
    ) {
        // Before Linux 5.15 there is no such setting.
        Err(Errno::INVAL) => None,
        other => other?.pop(),
    };
    let [incoming, _forwarded, outgoing] = defaults.unwrap_or_default();
    let mut all = Subsystem::default();
    let mut add_chain = |name, rules| {
        all.chains.push(Chain { name, rules });
        all.chains.len() as u32 - 1
    };
    for (direction, point, default) in [
        (XFRM_POLICY_IN, Point::Prerouting, incoming),
        (XFRM_POLICY_OUT, Point::Output, outgoing),
    ] {
        let (mut rules, blocks) = (Vec::new(), default == XFRM_USERPOLICY_BLOCK);
        for policy in policies.iter().filter(|it| it.direction == direction) {
            let action = match policy.binds {
                true => Action::Jump(add_chain(
                    format!("IPsec policy {}", policy.index),
                    vec![vec![Step::Act(Action::Encrypt)]],
                )),
                false => Action::Accept,
            };
            rules.push([&policy.selector[..], &[Step::Act(action)]].concat());
        }
        if blocks || !rules.is_empty() {
            all.hooks.push(Hook {
                point,
                priority: i32::MIN,
                ipv6: None,
                devices: Vec::new(),
                is_nat: false,
                chain: add_chain("IPsec's default policy".into(), rules),
                policy: if blocks {
                    Action::Encrypt
                } else {
                    Action::Accept
                },
            });
        }
    }
    Ok(all)
}

/// `None` for a policy that cannot select this host's TCP or UDP.
fn parse(message: Message<'_>) -> Option<Policy> {
    let (bytes, attributes) = message.split::<POLICY_LEN>()?;
    // One with an id serves an xfrm interface, which is a tunnel.
    if !matches!(
        bytes[PROTOCOL].into(),
        0 | libc::IPPROTO_TCP | libc::IPPROTO_UDP
    ) || !matches!(bytes[DIRECTION], XFRM_POLICY_IN | XFRM_POLICY_OUT)
        || attributes.get(XFRMA_IF_ID).is_some()
    {
        return None;
    }
    let policy = Value(bytes);
    let (family, len) = match policy.u16_at(FAMILY)?.into() {
        libc::AF_INET6 => (libc::NFPROTO_IPV6, 16),
        _ => (libc::NFPROTO_IPV4, 4),
    };
    let mut tests = vec![Test::equal(Field::Family, &[family as u8])];
    if bytes[PROTOCOL] != 0 {
        tests.push(Test::equal(Field::Protocol, &[bytes[PROTOCOL]]));
    }
    let mut select = |field, mask: &[u8], at: usize| {
        let value: Vec<u8> = (bytes[at..].iter().zip(mask)).map(|(a, b)| a & b).collect();
        tests.push(Test::masked(field, mask, &value));
    };
    for (nth, side) in [Side::Destination, Side::Source].into_iter().enumerate() {
        let prefix = super::prefix_mask(len, bytes[PREFIXES[nth]]);
        select(Field::Address(side), &prefix, ADDRESSES[nth]);
        select(Field::port(side), &bytes[PORTS[nth] + 2..][..2], PORTS[nth]);
    }
    if let Some(mark) = attributes.get(XFRMA_MARK) {
        let (value, mask) = (mark.bytes_at::<4>(0)?, mark.bytes_at::<4>(4)?);
        tests.push(Test::masked(Field::Mark, &mask, &value));
    }
    if policy.u32_at(INTERFACE)? != 0 {
        tests.push(Test::Maybe);
    }
    let binds = bytes[ACTION] == XFRM_POLICY_BLOCK || attributes.get(XFRMA_TMPL).is_some();
    // A sub-policy applies before the main ones, and does not take their place.
    let is_main = (attributes.get(XFRMA_POLICY_TYPE)).is_none_or(|it| it.0.first() == Some(&0));
    (binds || is_main).then_some(Policy {
        direction: bytes[DIRECTION],
        priority: if is_main { policy.u32_at(PRIORITY)? } else { 0 },
        index: policy.u32_at(INDEX)?,
        binds,
        selector: tests.into_iter().map(Step::Test).collect(),
    })
}
