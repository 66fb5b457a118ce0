//! Serving one session, from its welcome to cleaning up after it.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketType};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::Serialize;
use warmwire_ring::{DatagramRule, DeviceRule};
use warmwire_stack::Snapshot;

use super::ports::Reservations;
use super::rights::{self, Rights, Shown};
use super::sockets::{Sockets, large_ring, packet_socket};
use super::{farewell, firewall, worker};
use crate::forward::raw;
use crate::handoff::{self, Placement, RestoreError};
use crate::keeper::line::{self, Message, Wait};
use crate::keeper::protocol::{Deadline, PortRequest, Privileges, Refusal, Request, Welcome};
use crate::keeper::silence::{self, Action, Duties, Item, Silencer};
use crate::{icmp, sockopt, takeover};

const MAX_LEDGERS: usize = 512;
/// How long a process that has left is given to end. One that has called `exec` lives on.
const PARTING: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

/// Waits for as long as the client lives. Its line alone would not tell: a child may have a copy.
struct Lifetime(Option<OwnedFd>);

impl Wait for Lifetime {
    fn wait(&mut self, socket: BorrowedFd<'_>, events: PollFlags) -> rustix::io::Result<()> {
        let process = self.0.as_ref().map_or(socket, AsFd::as_fd);
        let ended = if self.0.is_some() {
            PollFlags::IN
        } else {
            PollFlags::empty()
        };
        let mut watched = [PollFd::new(&socket, events), PollFd::new(&process, ended)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if watched[0].revents().is_empty() {
            Err(Errno::PIPE)
        } else {
            Ok(())
        }
    }
}

struct Client {
    line: OwnedFd,
    lifetime: Lifetime,
    rights: Arc<Mutex<Rights>>,
    silencer: Option<Silencer<OwnedFd>>,
    duties: Option<Duties>,
    /// The addresses that were found to be this host's.
    local: HashSet<IpAddr>,
    ledgers: Vec<OwnedFd>,
    sockets: Sockets,
    may_vanish: bool,
    firewall: firewall::Proxy,
}

#[derive(PartialEq, Eq)]
enum Next {
    Continue,
    Leave,
}

pub fn serve([line, ports_line]: [OwnedFd; 2], privileges: Privileges) {
    let is_line = |fd| {
        net::sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX)
            && net::sockopt::socket_type(fd) == Ok(SocketType::STREAM)
    };
    if !is_line(&line) || !is_line(&ports_line) {
        return;
    }
    // The first field of `struct ucred`: zero for a process in a namespace that we cannot see.
    let pid = sockopt::get(&line, libc::SOL_SOCKET, libc::SO_PEERCRED).unwrap_or(0);
    let process = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let rights = Arc::new(Mutex::new(Rights::default()));
    let (keep_ports, ports_kept) = mpsc::channel::<()>();
    let (Ok(ports_switch), shared) = (
        rustix::io::fcntl_dupfd_cloexec(&ports_line, 0),
        Arc::clone(&rights),
    ) else {
        return;
    };
    let Some(ports_thread) = worker::spawn([ports_line], move |[line]| {
        let _reservations = serve_ports(&line, &shared, privileges);
        // Until the rules are gone, whoever got one of the ports would be silenced.
        let _ = ports_kept.recv();
    }) else {
        return;
    };

    let mut client = Client {
        line,
        lifetime: Lifetime(process),
        rights,
        silencer: None,
        duties: None,
        local: HashSet::new(),
        ledgers: Vec::new(),
        sockets: Sockets::default(),
        may_vanish: false,
        firewall: firewall::Proxy::default(),
    };
    let mut next = client.welcome(pid, privileges);
    while next == Ok(Next::Continue) {
        client.attend_to_table();
        next = line::receive(&client.line, &mut client.lifetime)
            .and_then(|message| client.handle(message));
    }

    client.clear_rules();
    let _ = net::shutdown(&client.line, Shutdown::Both);
    let _ = net::shutdown(ports_switch, Shutdown::Both);
    drop(keep_ports);
    // Listening reservations silence the kernel too. The others need not delay the news.
    let ports_thread = if privileges.net_admin {
        Some(ports_thread)
    } else {
        ports_thread.join().ok().and(None)
    };
    if next != Ok(Next::Leave) && !client.may_vanish {
        let flows = farewell::bereaved(&client.ledgers, &lock(&client.rights));
        firewall::forget(&flows);
        farewell::tell(&flows, client.lifetime.0.as_ref());
    } else if let Some(process) = &client.lifetime.0 {
        let _ = poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&PARTING));
    }
    let _ = ports_thread.map(|thread| thread.join());
}

fn serve_ports(line: &OwnedFd, rights: &Mutex<Rights>, privileges: Privileges) -> Reservations {
    let mut reservations = Reservations::new(!privileges.net_admin);
    while let Ok(message) = line::receive(line, &mut Lifetime(None)) {
        let reserved = |block, interface| lock(rights).add_reserved(block, interface);
        let sent = match postcard::from_bytes(&message.bytes) {
            Ok(PortRequest::Reserve { interface, len }) => {
                let block = reservations.reserve(interface, len);
                reply(line, block.inspect(|&block| reserved(block, interface)))
            }
            Ok(PortRequest::ReserveForPool {
                interface,
                len,
                most_blocks,
            }) => {
                let blocks = reservations.reserve_for_pool(interface, len, most_blocks);
                (blocks.iter().flatten()).for_each(|&block| reserved(block, interface));
                reply(line, blocks)
            }
            Ok(PortRequest::Free { interface, block }) => {
                lock(rights).remove_reserved(block, interface);
                reservations.free(interface, block);
                reply(line, Ok(block))
            }
            Ok(PortRequest::SetSpare { pool, wanted, need }) => {
                reply(line, Ok(reservations.set_spare(pool, wanted, need)))
            }
            Err(_) => reply::<()>(line, Err(Refusal::Malformed)),
        };
        if sent.is_err() {
            break;
        }
    }
    reservations
}

fn reply<T: Serialize>(line: &OwnedFd, answer: Result<T, Refusal>) -> rustix::io::Result<()> {
    line::send(line, &answer, &[], &mut Lifetime(None))
}

impl Client {
    fn welcome(&mut self, pid: i32, privileges: Privileges) -> rustix::io::Result<Next> {
        let (mut sockets, mut tables) = (Vec::new(), None);
        if let Some(Ok((silencer, duties))) = privileges.net_admin.then(|| silence::join(pid)) {
            let (owners, names) = self.silencer.insert(silencer).parts();
            // The copies keep the rules if we are killed. Using them takes CAP_NET_ADMIN.
            for socket in owners {
                sockets.push(rustix::io::fcntl_dupfd_cloexec(socket, 0)?);
            }
            (tables, self.duties) = (Some(names.clone()), Some(duties));
        }
        sockets.extend([false, true].into_iter().map_while(|v6| raw::open(v6).ok()));
        self.answer_with(Ok((Welcome { privileges, tables }, sockets)))
    }

    /// Does the session's share of the work on the shared table, until the client needs us or ends.
    fn attend_to_table(&mut self) {
        let (Some(duties), Some(silencer)) = (&self.duties, &mut self.silencer) else {
            return;
        };
        let line = self.line.as_fd();
        let process = self.lifetime.0.as_ref().map_or(line, AsFd::as_fd);
        let [door, timer] = duties.descriptors();
        loop {
            let mut watched =
                [line, process, door, timer].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let outcome = rustix::io::retry_on_intr(|| poll(&mut watched, None));
            let [line, process, door, timer] = watched.map(|it| !it.revents().is_empty());
            if door || timer {
                duties.attend(silencer);
            }
            if line || process || outcome.is_err() {
                return;
            }
        }
    }

    fn handle(&mut self, message: Message) -> rustix::io::Result<Next> {
        let Message {
            bytes,
            mut descriptors,
            lost_descriptors,
        } = message;
        let request = postcard::from_bytes(&bytes);
        drop(bytes);
        // A socket is closed before the answer, so that the client's own `close` is the last.
        match (request, descriptors.pop()) {
            _ if lost_descriptors => self.answer::<()>(Err(Refusal::NoDescriptors)),
            (Ok(Request::PacketSocket), None) => {
                self.answer_with(packet_socket().map(|socket| ((), vec![socket])))
            }
            (Ok(Request::LargeRing), None) => {
                let outcome = large_ring();
                self.answer_with(outcome.map(|socket| ((), vec![socket])))
            }
            (Ok(Request::Bury), Some(socket)) => {
                let outcome = self.sockets.bury(socket);
                self.answer(outcome)
            }
            (Ok(Request::IcmpSockets), None) => self.answer_with(
                icmp::open_sockets()
                    .map(|sockets| ((), sockets))
                    .map_err(Refusal::from),
            ),
            (Ok(Request::Hold), Some(socket)) => {
                let hold = lock(&self.rights).hold(socket.as_fd());
                drop(socket);
                self.answer(hold)
            }
            (Ok(Request::Release(hold)), None) => {
                lock(&self.rights).release(hold);
                self.answer(Ok(()))
            }
            (Ok(Request::Add(action, items, interface)), last) => {
                descriptors.extend(last);
                let outcome = self.add(action, &items, interface, &Shown::of(descriptors));
                self.answer(outcome)
            }
            (Ok(Request::Remove(action, items)), None) => {
                let outcome = self
                    .silencer
                    .as_mut()
                    .map_or(Ok(()), |silencer| silencer.remove(action, &items));
                self.answer(outcome)
            }
            (Ok(Request::OpenOutlet(interface)), None) => {
                let outcome = self
                    .silencer()
                    .and_then(|it| Ok(it.open_outlet(interface)?));
                self.answer(outcome)
            }
            (Ok(Request::CloseOutlet(outlet)), None) => {
                let outcome = self.silencer().and_then(|it| Ok(it.close_outlet(outlet)?));
                self.answer(outcome)
            }
            (Ok(Request::Carried(flows)), None) => {
                let outcome = self.silencer().and_then(|it| Ok(it.carried(&flows)?));
                self.answer(outcome)
            }
            (Ok(Request::Restore(snapshot, placement, ids, deadline)), Some(socket)) => {
                let outcome = self.restore(socket, &snapshot, &placement, ids, deadline);
                self.answer(Ok(outcome))
            }
            (Ok(Request::Ledger), Some(file)) => {
                let outcome = self.add_ledger(file);
                self.answer(outcome)
            }
            (Ok(Request::Outlive), Some(socket)) => {
                let outcome = self.sockets.outlive(socket);
                self.answer(outcome)
            }
            (Ok(Request::LetGo), Some(socket)) => {
                self.sockets.let_go(&socket);
                drop(socket);
                self.answer(Ok(()))
            }
            (Ok(Request::Addresses(addresses, interface)), None) => {
                let is_local =
                    |address: &&IpAddr| rights::check_local(**address, interface).is_ok();
                self.local.extend(addresses.iter().filter(is_local));
                self.answer(Ok(()))
            }
            (Ok(Request::DeviceRule(rule)), Some(device)) => {
                let outcome = self.install(device, &rule);
                self.answer(outcome)
            }
            (Ok(Request::DatagramDeviceRule(rule)), Some(device)) => {
                let outcome = self.install_datagrams(device, &rule, &Shown::of(descriptors));
                self.answer(outcome)
            }
            (Ok(Request::Repair(mode)), Some(socket)) => {
                let outcome = self.switch_repair(socket, mode);
                self.answer(outcome)
            }
            (Ok(Request::MayVanish(may)), None) => {
                self.may_vanish = may;
                self.answer(Ok(()))
            }
            (Ok(Request::Firewall), None) => {
                let verdicts = self.firewall.refreshed().map(|it| it.verdicts());
                self.answer(verdicts)
            }
            (Ok(Request::Rules(known)), None) => {
                let rules = self.firewall.rules_since(known);
                self.answer(rules)
            }
            (Ok(Request::FirewallNews), None) => {
                let socket = self.firewall.news();
                self.answer_with(socket.map(|socket| ((), vec![socket])))
            }
            (Ok(Request::Track(flow, order)), None) => {
                let is_own = lock(&self.rights).covers_flow(&flow);
                let outcome = self.firewall.track(&flow, order, is_own);
                self.answer(outcome)
            }
            (Ok(Request::Leave), None) => {
                self.clear_rules();
                let _ = self.answer(Ok(()));
                Ok(Next::Leave)
            }
            _ => self.answer::<()>(Err(Refusal::Malformed)),
        }
    }

    fn add(
        &mut self,
        action: Action,
        items: &[Item],
        interface: u32,
        shown: &Shown,
    ) -> Result<(), Refusal> {
        self.check_ownership(items, shown)?;
        let silencer = self.silencer()?;
        if interface != 0 {
            silencer.prepare(interface, items)?;
        }
        silencer.add(action, items)
    }

    fn silencer(&mut self) -> Result<&mut Silencer<OwnedFd>, Refusal> {
        self.silencer.as_mut().ok_or(Refusal::CannotSilence)
    }

    fn install(&mut self, device: OwnedFd, rule: &DeviceRule) -> Result<u32, Refusal> {
        self.check_ownership(
            &Item::from_rules(rule.interface, &[rule.rule]),
            &Shown::default(),
        )?;
        rule.install(device.as_fd()).map_err(refused_by_device)
    }

    fn install_datagrams(
        &mut self,
        device: OwnedFd,
        rule: &DeviceRule<DatagramRule>,
        shown: &Shown,
    ) -> Result<u32, Refusal> {
        self.check_ownership(
            &Item::from_datagram_rules(rule.interface, &[rule.rule]),
            shown,
        )?;
        (rule.install_datagrams(device.as_fd())).map_err(refused_by_device)
    }

    /// Fails unless the items are for the session's own ports, on this host's addresses.
    fn check_ownership(&mut self, items: &[Item], shown: &Shown) -> Result<(), Refusal> {
        for item in items {
            lock(&self.rights).check(item, shown)?;
            let placed = match *item {
                Item::Ports {
                    address, interface, ..
                } => Some((address, interface)),
                Item::Datagrams {
                    interface,
                    rule: DatagramRule::Port { local } | DatagramRule::Flow { local, .. },
                } => Some((local.ip(), interface)),
                _ => None,
            };
            if let Some((address, interface)) = placed
                && !self.local.contains(&address)
            {
                rights::check_local(address, interface)?;
                self.local.insert(address);
            }
            // A flow names no interface, and no router passes link-local packets on.
            if let Item::Flow(flow) = item
                && let address = flow.local.ip()
                && !self.local.contains(&address)
                && !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
            {
                rights::check_local(address, 0)?;
                self.local.insert(address);
            }
        }
        Ok(())
    }

    fn restore(
        &self,
        socket: OwnedFd,
        snapshot: &Snapshot,
        placement: &Placement,
        ids: Option<handoff::StampIds>,
        deadline: Deadline,
    ) -> Result<(), RestoreError> {
        if !rights::is_in_our_network(socket.as_fd()) {
            return Err(RestoreError::WrongSocket);
        }
        if !lock(&self.rights).covers_flow(&snapshot.flow) {
            return Err(RestoreError::NotHeld);
        }
        if deadline.has_passed() {
            return Err(RestoreError::NoKeeper);
        }
        handoff::restore_with(socket.as_fd(), snapshot, placement, None, ids)
    }

    fn switch_repair(&self, socket: OwnedFd, mode: takeover::Mode) -> Result<(), Refusal> {
        let rights = lock(&self.rights);
        match mode {
            takeover::Mode::Enter => rights.check_socket(socket.as_fd())?,
            takeover::Mode::Leave { name, .. } => rights.check_name(socket.as_fd(), name.0)?,
        }
        Ok(mode.apply(socket.as_fd())?)
    }

    fn add_ledger(&mut self, file: OwnedFd) -> Result<(), Refusal> {
        // Only memory has seals. Reading any other file might never end.
        rustix::fs::fcntl_get_seals(&file)?;
        // A ledger that was dropped is empty.
        self.ledgers
            .retain(|file| rustix::fs::fstat(file).is_ok_and(|status| status.st_size > 0));
        if self.ledgers.len() >= MAX_LEDGERS {
            return Err(Refusal::TooMany);
        }
        self.ledgers.push(file);
        Ok(())
    }

    fn clear_rules(&mut self) {
        // The sockets stay open for now, since closing one waits for RCU.
        if let (Some(_), Some(silencer)) = (self.duties.take(), &mut self.silencer) {
            silencer.clear();
        }
    }

    fn answer<T: Serialize>(&mut self, outcome: Result<T, Refusal>) -> rustix::io::Result<Next> {
        self.answer_with(outcome.map(|value| (value, Vec::new())))
    }

    fn answer_with<T: Serialize>(
        &mut self,
        outcome: Result<(T, Vec<OwnedFd>), Refusal>,
    ) -> rustix::io::Result<Next> {
        let (answer, sockets) = match outcome {
            Ok((value, sockets)) => (Ok(value), sockets),
            Err(refusal) => (Err(refusal), Vec::new()),
        };
        let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
        match line::send(&self.line, &answer, &sockets, &mut self.lifetime) {
            // Too many descriptors are in flight for this user. That must not end the session.
            Err(Errno::TOOMANYREFS) => line::send(
                &self.line,
                &Err::<(), _>(Refusal::NoDescriptors),
                &[],
                &mut self.lifetime,
            )?,
            sent => sent?,
        }
        Ok(Next::Continue)
    }
}

fn refused_by_device(error: std::io::Error) -> Refusal {
    Refusal::Kernel(error.raw_os_error().unwrap_or(libc::ENOTTY))
}

fn lock(rights: &Mutex<Rights>) -> MutexGuard<'_, Rights> {
    rights.lock().unwrap_or_else(PoisonError::into_inner)
}
