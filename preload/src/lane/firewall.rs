//! Whether new sockets must stay behind the host's firewall.

use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::CapabilitySet;
use warmwire_host::network::{Filtering, Flow, Network};

use super::Host;
use crate::descriptors::Reason;
use crate::sys::kernel;
use crate::sys::settings::settings;

/// What one review found.
#[derive(Default)]
pub struct Review {
    /// A family has become filtered, or has ceased to be.
    pub has_changed: bool,
    /// Why a family has become filtered.
    pub cause: Option<Filtering>,
}

impl Host {
    pub fn is_filtered(&self, ipv6: bool) -> bool {
        self.filtered[usize::from(ipv6)].load(Relaxed)
    }

    /// Whether a connection that the kernel carries may move onto a ring.
    #[allow(dead_code)]
    pub fn may_take_over(&self, flow: &Flow, _interface: u32) -> Result<(), Reason> {
        match self.is_filtered(flow.local.is_ipv6()) {
            true => Err(Reason::Firewall),
            false => Ok(()),
        }
    }

    /// Notes which families are filtered. The network stays locked until then, so that whoever
    /// finds it current can trust the flags.
    pub fn review_firewall(&self, network: &Network) -> Review {
        let mut review = Review::default();
        if settings().bypass_firewall {
            return review;
        }
        let verdicts = self
            .ask_keeper()
            .unwrap_or_else(|| [false, true].map(|ipv6| network.filtered(ipv6).cloned()));
        for (flag, verdict) in self.filtered.iter().zip(verdicts) {
            if flag.swap(verdict.is_some(), Relaxed) != verdict.is_some() {
                review.has_changed = true;
                review.cause = review.cause.or(verdict);
            }
        }
        review
    }

    /// The keeper reads the firewall for a process that has dropped the privilege.
    fn ask_keeper(&self) -> Option<[Option<Filtering>; 2]> {
        let may_read = kernel::has_capability(CapabilitySet::NET_ADMIN);
        (self.privileges.net_admin && !may_read).then(|| self.keeper.firewall().ok())?
    }

    /// Says in one line what a process tree that never had `CAP_NET_ADMIN` must do without.
    pub fn warn_of_missing_net_admin(&self) {
        let is_blind = !settings().bypass_firewall && !self.network.lock().has_read_firewall();
        let firewall = match is_blind {
            true => "the firewall cannot be read, so offloaded traffic may skip it, and ",
            false => "",
        };
        tracing::warn!(
            "without CAP_NET_ADMIN, {firewall}offloaded connections cannot be handed to the kernel, so they do not survive fork or exec; grant it if that matters"
        );
    }
}
