//! The rules that keep our frames from the kernel, or bring them to a ring.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use warmwire_ring::{DatagramRule, DeviceRule, Rule};
use warmwire_stack::Flow;

use super::Session;
use super::caller::lock;
use crate::keeper::protocol::{Refusal, Request};
use crate::keeper::silence::{Action, Item, Outlet};

/// A message holds 253 descriptors, and one may be a device's.
const MOST_SOCKETS: usize = 250;

impl Session {
    /// Shows the keeper that the host has these addresses, as [`silence`](Self::silence) does too.
    /// Their flows can then be silenced even while the host has lost them.
    pub fn show_addresses(&self, interface: u32, addresses: &[IpAddr]) {
        let request = Request::Addresses(addresses.into(), interface);
        let _ = self.main.call::<()>(&request, &[]);
    }

    /// Keeps the segments that match from the kernel's TCP: all rules or none. A rule that is added
    /// twice must be removed twice. [`Rule::Flow`] applies on every interface,
    /// and to what is [forwarded](Self::forward).
    pub fn silence(&self, interface: u32, rules: &[Rule]) -> io::Result<()> {
        self.add(
            Action::Silence,
            &Item::from_rules(interface, rules),
            interface,
        )
    }

    /// Has the keeper [install](DeviceRule::install) a verbs ring's rule, for a process that has
    /// dropped `CAP_NET_RAW`. It does so for the same ports and addresses as it would silence.
    pub fn install(&self, device: BorrowedFd<'_>, rule: &DeviceRule) -> io::Result<u32> {
        Ok(self.main.call(&Request::DeviceRule(*rule), &[device])?.0)
    }

    /// Undoes [`silence`](Self::silence), ignoring unknown rules.
    pub fn unsilence(&self, interface: u32, rules: &[Rule]) -> io::Result<()> {
        self.remove(Action::Silence, &Item::from_rules(interface, rules))
    }

    /// Lets these flows through this session's [`Rule::Ports`] rules. Counted like rules.
    pub fn exempt(&self, flows: &[Flow]) -> io::Result<()> {
        self.add(Action::Silence, &exemptions(flows), 0)
    }

    /// Undoes [`exempt`](Self::exempt), ignoring unknown flows.
    pub fn unexempt(&self, flows: &[Flow]) -> io::Result<()> {
        self.remove(Action::Silence, &exemptions(flows))
    }

    /// Those of `flows` that a process of this host has a [`Rule::Flow`] for.
    pub fn carried(&self, flows: &[Flow]) -> io::Result<Vec<Flow>> {
        Ok(self.main.call(&Request::Carried(flows.into()), &[])?.0)
    }

    /// Deletes the rules of sessions that have died, as every living keeper does. Needs `CAP_NET_ADMIN`.
    pub fn evict_the_dead(&self) {
        if let Some(silencer) = &mut *lock(&self.silencer) {
            let _ = silencer.evict_the_dead();
        }
    }

    /// Asks how a new `packet` ring is to get its frames: from this outlet, or with `None` by binding
    /// to the interface, as the first few sessions do.
    pub fn open_outlet(&self, interface: u32) -> io::Result<Option<Outlet>> {
        let mut silencer = lock(&self.silencer);
        let silencer = silencer.as_mut().ok_or(Refusal::CannotSilence)?;
        let (outlet, _): (Option<Outlet>, _) =
            self.main.call(&Request::OpenOutlet(interface), &[])?;
        Ok(outlet.inspect(|&outlet| silencer.note_outlet(outlet)))
    }

    /// Ends an outlet with all of its rules.
    pub fn close_outlet(&self, outlet: Outlet) {
        if let Some(silencer) = &mut *lock(&self.silencer) {
            match self.main.call::<()>(&Request::CloseOutlet(outlet), &[]) {
                Ok(_) => silencer.note_closed(outlet),
                Err(_) => _ = silencer.close_outlet(outlet),
            }
        }
    }

    /// Like [`silence`](Self::silence), but sends the frames to the outlet's ring.
    pub fn divert(&self, outlet: Outlet, rules: &[Rule]) -> io::Result<()> {
        self.add(
            Action::Divert(outlet),
            &Item::from_rules(outlet.interface(), rules),
            0,
        )
    }

    /// Undoes [`divert`](Self::divert), ignoring unknown rules.
    pub fn undivert(&self, outlet: Outlet, rules: &[Rule]) -> io::Result<()> {
        self.remove(
            Action::Divert(outlet),
            &Item::from_rules(outlet.interface(), rules),
        )
    }

    /// Like [`exempt`](Self::exempt), for the outlet's rules.
    pub fn exclude(&self, outlet: Outlet, flows: &[Flow]) -> io::Result<()> {
        self.add(Action::Divert(outlet), &exemptions(flows), 0)
    }

    /// Undoes [`exclude`](Self::exclude), ignoring unknown flows.
    pub fn include(&self, outlet: Outlet, flows: &[Flow]) -> io::Result<()> {
        self.remove(Action::Divert(outlet), &exemptions(flows))
    }

    /// Keeps the datagrams that match from the kernel's UDP, on one interface: all rules or none,
    /// counted as in [`silence`](Self::silence). Fragments pass, and groups are skipped.
    ///
    /// `sockets`, 250 at most, are UDP sockets that are bound to the rules' ports. A connected one
    /// proves only its own flow. The keeper has closed its copies on return.
    ///
    /// Fails with [`ErrorKind::AddrInUse`] if another session has one of the rules.
    pub fn silence_datagrams(
        &self,
        interface: u32,
        sockets: &[BorrowedFd<'_>],
        rules: &[DatagramRule],
    ) -> io::Result<()> {
        match &silenced_datagrams(interface, rules)[..] {
            [] => Ok(()),
            items => self.add_showing(sockets, Action::Silence, items, interface),
        }
    }

    /// Undoes [`silence_datagrams`](Self::silence_datagrams), ignoring unknown rules.
    pub fn unsilence_datagrams(&self, interface: u32, rules: &[DatagramRule]) -> io::Result<()> {
        match &silenced_datagrams(interface, rules)[..] {
            [] => Ok(()),
            items => self.remove(Action::Silence, items),
        }
    }

    /// Like [`silence_datagrams`](Self::silence_datagrams), but sends the frames to the outlet's
    /// ring. It gets copies of a group's, and needs no socket for those.
    pub fn divert_datagrams(
        &self,
        outlet: Outlet,
        sockets: &[BorrowedFd<'_>],
        rules: &[DatagramRule],
    ) -> io::Result<()> {
        let items = Item::from_datagram_rules(outlet.interface(), rules);
        self.add_showing(sockets, Action::Divert(outlet), &items, 0)
    }

    /// Undoes [`divert_datagrams`](Self::divert_datagrams), ignoring unknown rules.
    pub fn undivert_datagrams(&self, outlet: Outlet, rules: &[DatagramRule]) -> io::Result<()> {
        let items = Item::from_datagram_rules(outlet.interface(), rules);
        self.remove(Action::Divert(outlet), &items)
    }

    /// Like [`install`](Self::install), for the rules that `sockets` would let it divert.
    pub fn install_datagrams(
        &self,
        device: BorrowedFd<'_>,
        sockets: &[BorrowedFd<'_>],
        rule: &DeviceRule<DatagramRule>,
    ) -> io::Result<u32> {
        let descriptors = [few_enough(sockets)?, &[device]].concat();
        let request = Request::DatagramDeviceRule(*rule);
        Ok(self.main.call(&request, &descriptors)?.0)
    }

    fn add(&self, action: Action, items: &[Item], interface: u32) -> io::Result<()> {
        self.add_showing(&[], action, items, interface)
    }

    fn add_showing(
        &self,
        sockets: &[BorrowedFd<'_>],
        action: Action,
        items: &[Item],
        interface: u32,
    ) -> io::Result<()> {
        let mut silencer = lock(&self.silencer);
        let silencer = silencer.as_mut().ok_or(Refusal::CannotSilence)?;
        match self.main.call(
            &Request::Add(action, items.into(), interface),
            few_enough(sockets)?,
        ) {
            Ok(((), _)) => silencer.note_added(action, items),
            // Only the keeper can judge the sockets.
            Err(error) if is_gone(&error) && sockets.is_empty() => {
                silencer.add(action, items).map_err(|_| error)?
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn remove(&self, action: Action, items: &[Item]) -> io::Result<()> {
        let mut silencer = lock(&self.silencer);
        let Some(silencer) = silencer.as_mut() else {
            return Ok(());
        };
        match self.main.call(&Request::Remove(action, items.into()), &[]) {
            Ok(((), _)) => silencer.note_removed(action, items),
            Err(error) if is_gone(&error) => silencer.remove(action, items).map_err(|_| error)?,
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn silenced_datagrams(interface: u32, rules: &[DatagramRule]) -> Vec<Item> {
    let mut items = Item::from_datagram_rules(interface, rules);
    items.retain(|item| item.suits(Action::Silence));
    items
}

fn few_enough<'a, 'b>(sockets: &'a [BorrowedFd<'b>]) -> io::Result<&'a [BorrowedFd<'b>]> {
    (sockets.len() <= MOST_SOCKETS)
        .then_some(sockets)
        .ok_or_else(|| {
            let cause = format!("the keeper can be shown {MOST_SOCKETS} sockets at a time");
            io::Error::new(ErrorKind::InvalidInput, cause)
        })
}

fn exemptions(flows: &[Flow]) -> Vec<Item> {
    flows.iter().copied().map(Item::Exempt).collect()
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::TimedOut)
}
