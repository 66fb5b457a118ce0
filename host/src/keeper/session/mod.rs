//! One process's dealings with the keeper.

mod sockets;

use std::borrow::Cow;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;
use warmwire_ring::descriptor::Descriptor;
use warmwire_ring::{DatagramRule, DeviceRule, Interface, PortRange, Rule};
use warmwire_stack::{Flow, Snapshot};

use super::Ledger;
use super::line::{self, Message, Patience};
use super::protocol::{Deadline, Hold, Need, PortRequest, Privileges, Refusal, Request, Welcome};
use super::silence::{Action, Item, Outlet, Silencer};
use crate::forward::Forwarder;
use crate::handoff::{self, Placement, RestoreError, Step};
use crate::icmp;
use crate::network::netlink::Subscription;
use crate::network::{Filtering, Rejection, Ruleset, Tracked, conntrack};
use crate::takeover::Mode;

/// A message holds 253 descriptors, and one may be a device's.
const MOST_SOCKETS: usize = 250;

/// A process's line to the keeper. All that it made ends with it. A forked child must leak it.
///
/// A call fails with [`ErrorKind::BrokenPipe`] if the keeper is gone, and with
/// [`ErrorKind::TimedOut`] after ten seconds without an answer; from then on all fail at once.
/// A keeper that timed out counts as dead. If it wakes, it ends the session as after a crash.
///
/// The silencing rules outlive a killed keeper, and [`forward`](Self::forward) still works. A
/// process that has the capabilities itself can also still change rules and restore connections.
/// The reserved ports are lost.
pub struct Session {
    main: Line,
    ports: Line,
    privileges: Privileges,
    forwarder: Forwarder,
    /// A copy of the keeper's, for carrying on without it.
    silencer: Mutex<Option<Silencer<Descriptor>>>,
}

impl Session {
    pub(super) fn open(main: Descriptor, ports: Descriptor) -> io::Result<Session> {
        let message = line::receive(&main, &mut Patience::default()).map_err(unreachable)?;
        let (welcome, descriptors): (Welcome, _) = decode(message)?;
        let mut descriptors = descriptors.into_iter().map(Descriptor::keep);
        let silencer = match welcome.tables {
            Some(names) => {
                let mut next = || descriptors.next().ok_or(Errno::PROTO)?;
                Some(Silencer::new([next()?, next()?], names))
            }
            None => None,
        };
        Ok(Session {
            main: Line::new(main),
            ports: Line::new(ports),
            privileges: welcome.privileges,
            forwarder: Forwarder::new(descriptors.collect::<io::Result<_>>()?)?,
            silencer: Mutex::new(silencer),
        })
    }

    /// What the keeper may do.
    pub fn privileges(&self) -> Privileges {
        self.privileges
    }

    /// Hangs up if the keeper dies or is given up. Poll it for that alone: answers make it readable.
    pub fn descriptor(&self) -> RawFd {
        self.main.socket.as_raw_fd()
    }

    /// Takes an unpredictable, aligned block of at most `len` ephemeral ports from the kernel, for
    /// both families on one interface. A block has 4,096 ports at most.
    ///
    /// Without [`Privileges::net_admin`], the kernel ignores segments for them from then on.
    pub fn reserve_ports(&self, interface: &Interface, len: u32) -> io::Result<PortRange> {
        let request = PortRequest::Reserve {
            interface: interface.index,
            len,
        };
        Ok(self.ports.call(&request, &[])?.0)
    }

    /// Like [`reserve_ports`](Self::reserve_ports), for up to `len` ports in up to `most_blocks`
    /// blocks, whose sizes are powers of four. It leaves the lowest quarter of the range to the
    /// kernel, and where it must and can, takes ports that have only sockets in `TIME_WAIT`.
    pub fn reserve_for_pool(
        &self,
        interface: &Interface,
        len: u32,
        most_blocks: usize,
    ) -> io::Result<Vec<PortRange>> {
        let request = PortRequest::ReserveForPool {
            interface: interface.index,
            len,
            most_blocks,
        };
        Ok(self.ports.call(&request, &[])?.0)
    }

    /// Sets a pool's part of the host's quota of reserved ports that no connection uses, which is a
    /// quarter of the kernel's range. Gives what the pool may now have: `wanted` rounded up, or less.
    pub fn set_spare_ports(&self, pool: u8, wanted: u32, need: Need) -> io::Result<u32> {
        let request = PortRequest::SetSpare { pool, wanted, need };
        Ok(self.ports.call(&request, &[])?.0)
    }

    /// Gives a reserved block, or a part of one, back to the kernel. Remove its rules first.
    pub fn free_ports(&self, interface: &Interface, block: PortRange) {
        let interface = interface.index;
        let request = PortRequest::Free { interface, block };
        let _ = self.ports.call::<PortRange>(&request, &[]);
    }

    /// Proves that a socket's address and port are ours. The keeper does not keep the socket open.
    /// A connected socket proves only its own flow.
    pub fn hold(&self, socket: BorrowedFd<'_>) -> io::Result<Hold> {
        Ok(self.main.call(&Request::Hold, &[socket])?.0)
    }

    /// Gives a right up. Rules stay, but the port's connections can no longer be exempted, restored
    /// by the keeper, or ended after a crash.
    pub fn release(&self, hold: Hold) {
        let _ = self.main.call::<()>(&Request::Release(hold), &[]);
    }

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

    /// [`handoff::restore`], in the keeper if this process lacks the capabilities.
    pub fn restore(
        &self,
        socket: BorrowedFd<'_>,
        snapshot: &Snapshot,
        placement: &Placement,
    ) -> Result<(), RestoreError> {
        self.restore_with_ids(socket, snapshot, placement, None)
    }

    /// The same for a connection whose transmit timestamps may have ids, which then go on as they were.
    pub fn restore_with_ids(
        &self,
        socket: BorrowedFd<'_>,
        snapshot: &Snapshot,
        placement: &Placement,
        ids: Option<handoff::StampIds>,
    ) -> Result<(), RestoreError> {
        let raw = self.forwarder.socket(snapshot.flow.local.is_ipv6());
        match handoff::restore_with(socket, snapshot, placement, raw, ids) {
            Err(
                RestoreError::NotPermitted
                | RestoreError::Kernel {
                    step: Step::Bind,
                    errno: libc::EACCES,
                },
            ) if self.privileges.net_admin => {}
            outcome => return outcome,
        }
        // Once we give up, the connection moves on. The other half is the keeper's time to finish.
        let deadline = Deadline::after(line::PATIENCE / 2);
        let request =
            Request::Restore(Box::new(Cow::Borrowed(snapshot)), *placement, ids, deadline);
        self.main
            .call(&request, &[socket])
            .map_or(Err(RestoreError::NoKeeper), |(outcome, _)| outcome)
    }

    /// Switches a socket's repair mode, in the keeper if this process lacks the capabilities.
    pub(crate) fn switch_repair(&self, socket: BorrowedFd<'_>, mode: Mode) -> Result<(), Errno> {
        match mode.apply(socket) {
            Err(Errno::PERM | Errno::ACCESS) if self.privileges.net_admin => {
                let outcome = self.main.call::<()>(&Request::Repair(mode), &[socket]);
                (outcome.map(drop)).map_err(|it| Errno::from_io_error(&it).unwrap_or(Errno::PERM))
            }
            outcome => outcome,
        }
    }

    /// Says whether the session may end without [`leave`](Self::leave), as in an `exec` that might
    /// yet fail. The keeper then resets no peer.
    pub fn may_vanish(&self, may: bool) {
        let _ = self.main.call::<()>(&Request::MayVanish(may), &[]);
    }

    /// Gives a packet that arrived on `interface` to this host's TCP, without asking the keeper.
    ///
    /// Fails with [`ErrorKind::InvalidData`] unless it is valid TCP from another host to this one.
    /// Padding is cut off, and a checksum that was left for the hardware is finished.
    pub fn forward(&self, interface: u32, ip_packet: &[u8]) -> io::Result<()> {
        self.forwarder.forward(interface, ip_packet)
    }

    /// Gives this host an IP packet as it is, routed as if to `via`: one of its own addresses, or an
    /// IPv6 group that it has joined on `interface`. The caller vouches for the packet.
    pub fn inject(&self, interface: u32, via: IpAddr, ip_packet: &[u8]) -> io::Result<()> {
        self.forwarder.inject(interface, via, ip_packet)
    }

    /// Starts listening for ICMP errors about TCP, and about the size of datagrams.
    pub fn icmp(&self) -> io::Result<icmp::Listener> {
        icmp::Listener::new(match icmp::open_sockets() {
            Err(Errno::PERM) => self.main.call::<()>(&Request::IcmpSockets, &[])?.1,
            sockets => sockets?,
        })
    }

    /// What the firewall would do to IPv4 and to IPv6, as the keeper reads it now.
    pub fn firewall(&self) -> io::Result<[Option<Filtering>; 2]> {
        Ok(self.main.call(&Request::Firewall, &[])?.0)
    }

    /// The firewall's rules and their version, unless that is `known`.
    pub(crate) fn rules_since(&self, known: Option<u64>) -> io::Result<Option<(u64, Ruleset)>> {
        Ok(self.main.call(&Request::Rules(known), &[])?.0)
    }

    /// A socket that tells when the nftables ruleset changes.
    pub(crate) fn firewall_news(&self) -> io::Result<Subscription> {
        let ((), mut sockets) = self.main.call(&Request::FirewallNews, &[])?;
        Ok(Descriptor::keep(sockets.pop().ok_or(Errno::PROTO)?)?.into())
    }

    pub(crate) fn track(
        &self,
        flow: &Flow,
        order: conntrack::Order,
    ) -> io::Result<Option<Tracked>> {
        Ok(self.main.call(&Request::Track(*flow, order), &[])?.0)
    }

    /// Answers an IP packet of `flow`, which arrived on `interface`, as a rule that rejects it would.
    pub fn reject(
        &self,
        flow: &Flow,
        interface: u32,
        ip_packet: &[u8],
        rejection: Rejection,
    ) -> io::Result<()> {
        let raw = self
            .forwarder
            .socket(flow.local.is_ipv6())
            .ok_or(Errno::PERM)?;
        Ok(crate::reject::send(
            raw,
            (flow, interface),
            ip_packet,
            rejection,
        )?)
    }

    /// A new list of connections whose peers are reset if the session ends without
    /// [`leave`](Self::leave).
    pub fn ledger(&self) -> Ledger {
        Ledger::new(|file| self.main.call::<()>(&Request::Ledger, &[file]).map(drop))
    }

    /// Ends the session in good order. The rules are gone on return, and the ports soon after.
    pub fn leave(&self) {
        let mut silencer = lock(&self.silencer);
        let outcome = self.main.call::<()>(&Request::Leave, &[]);
        if let (Some(mut silencer), Err(_)) = (silencer.take(), outcome) {
            // If we may not, the rules go after the sockets have closed.
            silencer.clear();
        }
    }
}

struct Line {
    socket: Descriptor,
    /// Held during a call. After a failure, answers would no longer match their requests.
    failure: Mutex<Option<Errno>>,
}

impl Line {
    fn new(socket: Descriptor) -> Line {
        Line {
            socket,
            failure: Mutex::new(None),
        }
    }

    fn call<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut failure = lock(&self.failure);
        if let Some(error) = *failure {
            return Err(unreachable(error));
        }
        let patience = &mut Patience::default();
        let answer = match line::send(&self.socket, request, descriptors, patience) {
            // Nothing was sent.
            Err(error @ (Errno::BADF | Errno::TOOMANYREFS | Errno::MSGSIZE)) => {
                return Err(error.into());
            }
            sent => sent.and_then(|()| line::receive(&self.socket, patience)),
        };
        *failure = answer.as_ref().err().copied();
        if failure.is_some() {
            // Whoever watches the line must learn that it is of no more use.
            let _ = net::shutdown(&self.socket, Shutdown::Both);
        }
        decode(answer.map_err(unreachable)?)
    }
}

fn decode<T: DeserializeOwned>(message: Message) -> io::Result<(T, Vec<OwnedFd>)> {
    if message.lost_descriptors {
        return Err(Errno::MFILE.into());
    }
    let answer: Result<T, Refusal> =
        postcard::from_bytes(&message.bytes).map_err(|_| Errno::PROTO)?;
    Ok((answer?, message.descriptors))
}

pub(super) fn unreachable(error: Errno) -> io::Error {
    match error {
        Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN => {
            io::Error::new(ErrorKind::BrokenPipe, "the keeper is gone")
        }
        Errno::TIMEDOUT => io::Error::new(ErrorKind::TimedOut, "the keeper does not answer"),
        _ => error.into(),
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
