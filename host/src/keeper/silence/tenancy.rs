//! How the sessions of unrelated keepers come to share a table, and notice each other's deaths.
//!
//! A table belongs to a netlink socket: nobody else can change it, `nft flush ruleset` spares it, and it
//! ends with the socket's last holder. Every tenant holds that socket, and passes it to a newcomer who
//! shows the secret that is stored with the table. Reading that takes `CAP_NET_ADMIN`.
//!
//! Each tenant also owns an empty table, its marker, which the kernel deletes when the session's
//! process and keeper have both gone. The others then evict what it has left.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use warmwire_ring::Diversion;

use super::batch::{Batch, Family};
use super::item::Action;
use super::objects::{ListedTable, Reader};
use super::ruleset::{self, Holder};
use super::table::Locked;
use super::{Names, Silencer};
use crate::keeper::line::{self, Message, Wait};

/// The number is that of the layout, and of all in this file. Libraries that differ in it share nothing.
pub const SHARED_PREFIX: &str = "warmwire_shared2_";
/// A table whose tenants do not answer is passed over for the next.
const MOST_TABLES: u16 = 16;
/// Each table has its own share of the EtherTypes for diversions.
const TYPES_PER_TABLE: usize = 512;
/// Enough for every table, and for others making or deleting one meanwhile.
const ATTEMPTS: u16 = 4 * MOST_TABLES;
/// How long a newcomer waits for any tenant's answer.
const ANSWER: Duration = Duration::from_millis(500);
/// How often one of the tenants looks for dead ones, while there are several.
const SWEEP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000_000,
};
const NEVER: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};
/// What is stored with a table: the address of its door, then the secret.
type Token = [u8; 16];

/// Ends a table's name. `nft list ruleset` prints it where it reads as blank space, so a saved ruleset
/// names another table, and loads while ours is there. That copy is owned by `nft`, and ends with it.
const UNLOADABLE: char = ' ';

pub fn marker_name(tenant: &str) -> String {
    format!("warmwire_{tenant}{UNLOADABLE}")
}

/// The EtherTypes that a table may give out.
pub fn ether_types(table: &str) -> impl Iterator<Item = u16> {
    let number = table[SHARED_PREFIX.len()..]
        .trim_end()
        .parse()
        .unwrap_or(MOST_TABLES);
    // From the top, since libraries with the first layout may run too, and count from the bottom.
    (Diversion::TYPES
        .rev()
        .skip(usize::from(number) * TYPES_PER_TABLE))
    .take(TYPES_PER_TABLE)
}

/// The keeper's part in looking after a shared table. All tenants have the same two descriptors, and
/// whichever reads one first does the work.
pub struct Duties {
    /// Receives the requests of newcomers.
    door: OwnedFd,
    timer: OwnedFd,
    secret: Token,
}

/// Makes a session a tenant of the first table that will have it.
pub fn join(pid: i32) -> Result<(Silencer<OwnedFd>, Duties)> {
    let (marker, mut reader) = (netfilter_socket()?, Reader::open()?);
    let random: String = token()?[..4].iter().map(|it| format!("{it:02x}")).collect();
    let tenant = format!("p{pid}x{random}");
    let marker_name = marker_name(&tenant);
    let mut batch = Batch::new(Family::Inet, &marker_name);
    batch.add_table(&[]);
    batch.commit(&marker)?;

    let holder = Holder {
        tenant: &tenant,
        action: Action::Silence,
    };
    let (mut passed_over, mut failure) = (Vec::new(), Errno::BUSY);
    for _ in 0..ATTEMPTS {
        let tables = match reader.tables() {
            Err(Errno::INTR) => continue,
            tables => tables?,
        };
        let is_open = |it: &&ListedTable| {
            it.name.starts_with(SHARED_PREFIX) && !passed_over.contains(&it.name)
        };
        let (table, attempt) = match tables.iter().find(is_open) {
            Some(listed) => (listed.name.clone(), enter(listed, &mut reader, holder)),
            None => {
                let mut names =
                    (0..MOST_TABLES).map(|number| format!("{SHARED_PREFIX}{number}{UNLOADABLE}"));
                let name = names
                    .find(|name| !passed_over.contains(name))
                    .ok_or(failure)?;
                // Any other failure would be the same under every name.
                match found(&name, holder) {
                    Err(error) if error != Errno::AGAIN => return Err(error),
                    attempt => (name, attempt),
                }
            }
        };
        match attempt {
            Ok((socket, duties)) => {
                let mut silencer = Silencer::new([marker, socket], Names { table, tenant });
                silencer.reader = Some(reader);
                // What a dead session has left may be in this one's way.
                duties.sweep(&mut silencer);
                return Ok((silencer, duties));
            }
            Err(Errno::AGAIN) => {}
            Err(error) => {
                passed_over.push(table);
                failure = error;
            }
        }
    }
    Err(failure)
}

/// Makes the table. Fails with `EAGAIN` if another session was quicker.
fn found(name: &str, holder: Holder<'_>) -> Result<(OwnedFd, Duties)> {
    let (socket, address, secret) = (netfilter_socket()?, token()?, token()?);
    let door = datagram_socket()?;
    net::bind(&door, &door_address(&address)?)?;
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
    let mut batch = Batch::new(Family::Inet, name);
    batch.add_table(&[address, secret].concat());
    ruleset::add_common(&mut batch);
    holder.enrol(&mut batch);
    // Nobody else can have the socket before this session attends to the door.
    match batch.commit(&socket) {
        Ok(()) => Ok((
            socket,
            Duties {
                door,
                timer,
                secret,
            },
        )),
        Err(Errno::EXIST | Errno::PERM) => Err(Errno::AGAIN),
        Err(error) => Err(error),
    }
}

/// Asks the table's tenants for its descriptors. Fails with `EAGAIN` if it has gone meanwhile.
fn enter(
    listed: &ListedTable,
    reader: &mut Reader,
    holder: Holder<'_>,
) -> Result<(OwnedFd, Duties)> {
    let (&[address, secret], []) = listed.unlisted.as_chunks() else {
        return Err(Errno::PROTO);
    };
    let is_still_there = |reader: &mut Reader| match reader.table(Family::Inet, &listed.name)? {
        Some(now) if now.unlisted == listed.unlisted => Ok(()),
        _ => Err(Errno::AGAIN),
    };
    let [socket, door, timer] = knock(&address, &secret).or_else(|error| {
        is_still_there(reader)?;
        Err(error)
    })?;
    // Anyone can take the address once every tenant's keeper has been killed.
    if net::sockopt::socket_protocol(&socket)? != Some(netlink::NETFILTER)
        || Some(port_of(&socket)?) != listed.owner
        || !crate::keeper::server::is_in_our_network(socket.as_fd())
    {
        return Err(Errno::PROTO);
    }
    let table = Locked::take(socket.as_fd(), &listed.name, reader)?;
    is_still_there(table.reader)?;
    let mut batch = table.batch(Family::Inet);
    holder.enrol(&mut batch);
    table.commit(batch)?;
    set_period(&timer, SWEEP);
    drop(table);
    Ok((
        socket,
        Duties {
            door,
            timer,
            secret,
        },
    ))
}

fn knock(address: &Token, secret: &Token) -> Result<[OwnedFd; 3]> {
    let caller = datagram_socket()?;
    net::connect(&caller, &door_address(address)?)?;
    let (ours, theirs) = net::socketpair(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    line::send_some(&caller, secret, &[theirs.as_fd()], &mut Within(ANSWER))?;
    drop(theirs);
    let answer = line::receive(&ours, &mut Within(ANSWER))?;
    answer.descriptors.try_into().or(Err(Errno::PROTO))
}

impl Duties {
    /// Call [`attend`](Self::attend) when one of these is readable.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.door.as_fd(), self.timer.as_fd()]
    }

    /// Admits one newcomer, and sweeps if that is due. It never waits for a stranger.
    pub fn attend(&self, silencer: &mut Silencer<OwnedFd>) {
        let (mut shown, mut message) = ([0; size_of::<Token>()], Message::default());
        if line::receive_some(&self.door, &mut shown, &mut message) == Ok(shown.len())
            // Without a branch for each byte, whose timing would give the secret away.
            && u128::from_ne_bytes(shown) ^ u128::from_ne_bytes(self.secret) == 0
            && let Some(reply) = message.descriptors.pop()
        {
            let shared = [
                silencer.socket.as_fd(),
                self.door.as_fd(),
                self.timer.as_fd(),
            ];
            let _ = line::send(reply, &(), &shared, &mut Within(Duration::ZERO));
        }
        if rustix::io::read(&self.timer, &mut [0; 8]).is_ok() {
            self.sweep(silencer);
        }
    }

    fn sweep(&self, silencer: &mut Silencer<OwnedFd>) {
        // A lone tenant's keeper sleeps. Under the lock, no newcomer's timer is stopped.
        if silencer.evict_the_dead() == Ok(1)
            && let Ok(table) = silencer.lock()
            && tenants(table.reader, table.name).is_ok_and(|all| all.len() == 1)
        {
            set_period(&self.timer, NEVER);
        }
    }
}

/// A marker is made before its session becomes a tenant, so one that is missing is gone for good.
pub fn is_alive(reader: &mut Reader, tenant: &str) -> Result<bool> {
    let marker = reader.table(Family::Inet, &marker_name(tenant))?;
    Ok(marker.is_some_and(|marker| marker.owner.is_some()))
}

/// The names of a table's tenants, living or dead.
pub fn tenants(reader: &mut Reader, table: &str) -> Result<Vec<String>> {
    let sets = reader.sets(Family::Inet, table)?;
    let mut tenants: Vec<String> = (sets.iter().filter_map(|set| ruleset::tenant_of(set)))
        .map(String::from)
        .collect();
    tenants.sort_unstable();
    tenants.dedup();
    Ok(tenants)
}

/// Waits once at most.
struct Within(Duration);

impl Wait for Within {
    fn wait(&mut self, socket: BorrowedFd<'_>, events: PollFlags) -> Result<()> {
        let limit = Timespec::try_from(std::mem::take(&mut self.0)).or(Err(Errno::INVAL))?;
        match poll(&mut [PollFd::new(&socket, events)], Some(&limit))? {
            1.. if limit != NEVER => Ok(()),
            _ => Err(Errno::TIMEDOUT),
        }
    }
}

fn set_period(timer: &OwnedFd, period: Timespec) {
    let times = Itimerspec {
        it_interval: period,
        it_value: period,
    };
    let _ = time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &times);
}

fn netfilter_socket() -> Result<OwnedFd> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::NETFILTER),
    )?;
    net::bind(&socket, &SocketAddrNetlink::new(0, 0))?;
    Ok(socket)
}

fn port_of(socket: &OwnedFd) -> Result<u32> {
    Ok(SocketAddrNetlink::try_from(net::getsockname(socket)?)?.pid())
}

fn datagram_socket() -> Result<OwnedFd> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )
}

/// Abstract addresses belong to the network namespace, as tables do.
fn door_address(token: &Token) -> Result<SocketAddrUnix> {
    let name = format!("warmwire-{:032x}", u128::from_be_bytes(*token));
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

fn token() -> Result<Token> {
    let mut token = Token::default();
    rustix::rand::getrandom(&mut token, rustix::rand::GetRandomFlags::empty())?;
    Ok(token)
}
