//! IPsec policies, as `ip xfrm policy` lists them.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::netlink::XFRM;

use super::{Filtering, Reading, Verdicts};
use crate::network::netlink::{Channel, Message, Request, Subscription, Value};

// From linux/xfrm.h.
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_EXPIRE: u16 = 0x18;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRMA_TMPL: u16 = 5;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_IN: u8 = 0;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_BLOCK: u8 = 1;
const XFRM_USERPOLICY_BLOCK: u8 = 1;

// The layout of `struct xfrm_userpolicy_info`.
const POLICY_LEN: usize = 168;
const FAMILY: usize = 40;
const PROTOCOL: usize = 44;
const INDEX: usize = 156;
const DIRECTION: usize = 160;
const ACTION: usize = 161;

pub struct Ipsec {
    /// `None` without the privilege to subscribe, or without IPsec.
    sockets: Option<(Channel, Subscription)>,
    pub last_read: Reading,
}

impl Ipsec {
    pub fn open(parent: Option<&Ipsec>) -> Result<Ipsec> {
        let mut ipsec = Ipsec {
            sockets: None,
            last_read: Reading::default(),
        };
        match Subscription::open(Some(XFRM), &[XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE]) {
            Ok(notifications) => {
                ipsec.sockets = Some((Channel::open(Some(XFRM))?, notifications));
                ipsec.read();
            }
            Err(Errno::PROTONOSUPPORT | Errno::PERM | Errno::ACCESS) => {
                ipsec.last_read = parent
                    .map(|parent| parent.last_read.clone())
                    .unwrap_or_default();
            }
            Err(error) => return Err(error),
        }
        Ok(ipsec)
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.sockets
            .as_ref()
            .map(|(_, notifications)| notifications.as_fd())
    }

    pub fn refresh(&mut self) {
        let Some((_, notifications)) = &mut self.sockets else {
            return;
        };
        let mut changed = self.last_read.read_again;
        // Keys expire in the same group as policies.
        let drained = notifications.drain(|message| changed |= message.kind != XFRM_MSG_EXPIRE);
        if changed || drained.is_err() {
            self.read();
        }
    }

    fn read(&mut self) {
        if let Some((kernel, _)) = &mut self.sockets {
            self.last_read.record("the IPsec policy", judge(kernel));
        }
    }
}

fn judge(kernel: &mut Channel) -> Result<Verdicts> {
    let policies = kernel.ask(Request::dump(XFRM_MSG_GETPOLICY, &[]), binding_policy)?;
    let blocks = |defaults: Message<'_>| {
        let (&[incoming, _forwarded, outgoing], _) = defaults.split()?;
        [incoming, outgoing]
            .contains(&XFRM_USERPOLICY_BLOCK)
            .then_some(())
    };
    let blocks_by_default = match kernel.ask(Request::new(XFRM_MSG_GETDEFAULT, 0, &[0; 3]), blocks)
    {
        // Before Linux 5.15 there is no such setting.
        Err(Errno::INVAL) => false,
        other => !other?.is_empty(),
    };
    Ok([libc::AF_INET, libc::AF_INET6].map(|family| {
        let policy = policies
            .iter()
            .find(|(other, _)| i32::from(*other) == family);
        match policy {
            Some((_, index)) => Some(Filtering(format!("IPsec policy {index} covers TCP"))),
            None => blocks_by_default.then(|| Filtering("IPsec blocks by default".into())),
        }
    }))
}

/// The family and index of a policy that could protect or block this host's TCP.
fn binding_policy(message: Message<'_>) -> Option<(u16, u32)> {
    let (policy, attributes) = message.split::<POLICY_LEN>()?;
    let binds = matches!(policy[DIRECTION], XFRM_POLICY_IN | XFRM_POLICY_OUT)
        && matches!(policy[PROTOCOL].into(), 0 | libc::IPPROTO_TCP)
        && (policy[ACTION] == XFRM_POLICY_BLOCK || attributes.get(XFRMA_TMPL).is_some())
        // Such a policy serves one xfrm interface, which is a tunnel.
        && attributes.get(XFRMA_IF_ID).is_none();
    binds.then_some((Value(policy).u16_at(FAMILY)?, Value(policy).u32_at(INDEX)?))
}
