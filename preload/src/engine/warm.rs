//! Makes the engine, once for each process.

use std::fmt::Display;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use warmwire_host::keeper::{Door, Launcher};
use warmwire_host::network::{Network, RouteQuery};
use warmwire_host::platform::{self, TooOld};
use warmwire_host::rules::{Rules, RulesError};
use warmwire_host::seccomp;
use warmwire_host::settings::Prewarm;
use warmwire_ring::{Backend, OpenError};

use super::interfaces::{is_chosen, may_open_rings};
use super::process::Lineage;
use super::{Engine, Open, Process, statistics};
use crate::descriptors::{Description, Reason, totals};
use crate::lane::{self, Host, Topic};
use crate::readiness::Sources;
use crate::sys::settings::{self, settings};
use crate::sys::sync::Mutex;
use crate::sys::{self, cancel, heap, kernel, log, objects, signals, thread};
use crate::transport::Event;

/// Our descriptors count against the hard limit. Below this they would be most of the program's.
const LEAST_OPEN_FILES: u64 = 128;
/// In MiB. With less, our rings and reserve would take much of what the program may map.
const LEAST_ADDRESS_SPACE: usize = 256;

/// Why the process runs on the kernel. Each displays as cause and cure.
#[derive(Debug, thiserror::Error)]
pub(super) enum Obstacle {
    #[error(transparent)]
    TooOld(#[from] TooOld),
    #[error("the process lacks CAP_NET_RAW; run as root, or grant CAP_NET_RAW and CAP_NET_ADMIN")]
    Unprivileged,
    #[error(
        "without CAP_NET_ADMIN, offloaded connections would not survive fork or exec; grant it, or set WARMWIRE_BACKEND to offload all the same"
    )]
    NoHandOff,
    #[error(
        "no suitable Ethernet interface has an address; check `ip address` and WARMWIRE_INTERFACES"
    )]
    NoInterface,
    #[error("a system-call filter forbids {0}; in a systemd unit, add SystemCallFilter={0}")]
    Filtered(&'static str),
    #[error(
        "netlink sockets are refused; in a systemd unit, add RestrictAddressFamilies=AF_NETLINK AF_PACKET"
    )]
    NoNetlink,
    #[error(
        "the program can use io_uring without libc or liburing.so; if it never does so on a socket, set WARMWIRE_TRUST_IO_URING=1"
    )]
    BuiltInIoUring,
    #[error("the hard limit on open files is {0}; raise it to {LEAST_OPEN_FILES} or more")]
    FewDescriptors(u64),
    #[error(
        "under {LEAST_ADDRESS_SPACE} MiB of memory may still be mapped; check `ulimit -v` and `ulimit -d`"
    )]
    LittleMemory,
    #[error("{0}: {1}; check the limits on open files, processes and memory")]
    System(&'static str, io::Error),
    #[error(transparent)]
    Ring(#[from] OpenError),
    #[error(transparent)]
    RuleFile(#[from] RulesError),
    #[error("cannot steer ports to {0}: {1}")]
    Rules(String, io::Error),
    #[error(
        "there are more than {} lanes; name fewer in WARMWIRE_INTERFACES or WARMWIRE_LANES",
        Sources::MOST
    )]
    TooManyLanes,
}

/// Why a process warms.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    NoneYet,
    /// Even with no interface to open, since its listeners must be offloaded once there is one.
    Socket,
}

/// Offload without hand-off breaks some programs, so the user must ask for it.
fn check_hand_off(is_possible: bool) -> Result<(), Obstacle> {
    let is_asked_for = settings().backend.is_some() || settings().require;
    (is_possible || is_asked_for)
        .then_some(())
        .ok_or(Obstacle::NoHandOff)
}

pub(super) fn during<T>(
    step: &'static str,
    result: Result<T, impl Into<io::Error>>,
) -> Result<T, Obstacle> {
    result.map_err(|error| Obstacle::System(step, error.into()))
}

impl Process {
    /// The engine for new sockets, made now if this is the first need. The caller holds no lock.
    #[inline]
    pub fn warm(&'static self) -> Option<&'static Engine> {
        if self.engine().is_none() && !self.is_forbidden() {
            cancel::shielded(|| self.warm_now(Need::Socket));
        }
        self.engine().filter(|engine| engine.host.is_open())
    }

    /// Warms before `main`. On a host without an address, that waits for the first socket.
    pub fn prewarm(&'static self) {
        self.warm_now(match settings().prewarm {
            Prewarm::Always => Need::Socket,
            _ => Need::NoneYet,
        });
    }

    /// Keeps this process and its descendants from offloading any new socket. True for the one
    /// caller that is to withdraw the rest.
    pub(super) fn forbid(&self) -> bool {
        let _not_warming = self.lineage.lock();
        self.is_forbidden.store(true, Relaxed);
        (self.engine()).is_some_and(|engine| engine.host.set_open(false))
    }

    #[cold]
    fn warm_now(&'static self, need: Need) {
        let mut lineage = self.lineage.lock();
        if self.engine().is_some() || self.is_forbidden() {
            return;
        }
        settings::start_log();
        totals::start();
        let prepared = self.prepare_same_host(&mut lineage).map_err(Obstacle::from);
        match prepared.and_then(|()| self.make_engine(&mut lineage, need)) {
            Ok(engine) => {
                lineage.host = Some(engine.host);
                engine.host.set_open(true);
                self.engine.get_or_init(|| engine);
                signals::guard_defaults();
                self.local.alarm.signal();
            }
            Err(obstacle @ (Obstacle::Unprivileged | Obstacle::NoHandOff))
                if self.local.policy.is_on() && !settings().require =>
            {
                self.is_forbidden.store(true, Relaxed);
                self.local
                    .withhold(format!("staying on the kernel: {obstacle}"));
                statistics::publish_refusal(&obstacle);
            }
            Err(Obstacle::NoInterface) if !settings().require => lineage.awaits_address = true,
            Err(obstacle) => refuse(self, &obstacle),
        }
    }

    fn make_engine(
        &'static self,
        lineage: &mut Lineage,
        need: Need,
    ) -> Result<&'static Engine, Obstacle> {
        platform::check()?;
        if lineage.door.is_none() && !may_open_rings() {
            return Err(Obstacle::Unprivileged);
        }
        if lineage.door.is_none() {
            check_hand_off(kernel::has_capability(CapabilitySet::NET_ADMIN))?;
        }
        if sys::io_uring::is_built_in() {
            return Err(Obstacle::BuiltInIoUring);
        }
        if let Some(limit @ ..LEAST_OPEN_FILES) = getrlimit(Resource::Nofile).maximum {
            return Err(Obstacle::FewDescriptors(limit));
        }
        if !heap::has_address_space(LEAST_ADDRESS_SPACE << 20) {
            return Err(Obstacle::LittleMemory);
        }
        let needs_bpf = settings().backend == Some(Backend::Xdp) && lineage.door.is_none();
        if needs_bpf && seccomp::is_fatal(libc::SYS_bpf) {
            return Err(Obstacle::Filtered("bpf"));
        }
        during("cannot set memory aside", heap::map_reserve())?;
        let rules = leak_once(&mut lineage.rules, || {
            Ok(Rules::load(settings(), Some(&objects::program_name()))?)
        })?;
        let began = sys::now();
        let network = match lineage.host {
            Some(parent) => Network::open_after(&parent.network.lock()),
            None => Network::open(),
        };
        let network = network.map_err(|error| match error.raw_os_error() {
            Some(libc::EAFNOSUPPORT) => Obstacle::NoNetlink,
            _ => Obstacle::System("cannot read the routes", error),
        })?;
        if !network.links().any(is_chosen) && (need == Need::NoneYet || settings().require) {
            return Err(Obstacle::NoInterface);
        }
        let door = leak_once(&mut lineage.door, || {
            during("cannot start the keeper", launch_keeper())
        })?;
        let keeper = during("cannot reach the keeper", door.enter())?;
        let icmp = during("cannot listen for ICMP errors", keeper.icmp())?;
        check_hand_off(keeper.privileges().net_admin)?;
        let host = during(
            "cannot prepare the service thread",
            Host::new(keeper, network, rules),
        )?;
        let engine = &*Box::leak(Box::new(Engine {
            process: self,
            host: Box::leak(Box::new(host)),
            lanes: [const { OnceLock::new() }; Sources::MOST],
            refused: Mutex::default(),
            opening: Mutex::default(),
            icmp: Mutex::new(icmp),
            service: Default::default(),
            statistics: Default::default(),
            is_child: lineage.host.is_some(),
        }));
        engine.statistics.note_step("routes and keeper", began);
        engine.start().inspect_err(|_| {
            (engine.lanes()).for_each(|lane| engine.remove_lane(lane, Reason::NoOffload));
            engine.host.keeper.leave();
        })?;
        Ok(engine)
    }
}

fn leak_once<T>(
    slot: &mut Option<&'static T>,
    make: impl FnOnce() -> Result<T, Obstacle>,
) -> Result<&'static T, Obstacle> {
    match *slot {
        Some(value) => Ok(value),
        None => Ok(*slot.insert(Box::leak(Box::new(make()?)))),
    }
}

/// The keeper is this library, run by the dynamic loader.
fn launch_keeper() -> io::Result<Door> {
    let missing = |what| io::Error::other(format!("cannot find {what} among the loaded objects"));
    Door::launch(&Launcher {
        program: objects::loader_path().ok_or_else(|| missing("the dynamic loader"))?,
        arguments: vec![objects::own_path().ok_or_else(|| missing("the library"))?],
    })
}

impl Engine {
    fn start(&'static self) -> Result<(), Obstacle> {
        let host = self.host;
        self.process.tell(Event::Started(host));
        let review = host.first_firewall_review();
        if let Some(filtering) = review.cause {
            give_up(&format_args!(
                "{filtering}; WARMWIRE_BYPASS_FIREWALL=1 offloads all the same"
            ));
        }
        self.resolve_peers();
        let mut obstacles = self.open_new_interfaces();
        if self.lanes().next().is_none() && !self.waits_for_firewall() {
            obstacles.pop().map_or(Ok(()), Err)?;
            if !self.is_child {
                let warning = format!("staying on the kernel for now: {}", Obstacle::NoInterface);
                self.process.local.withhold(warning);
            }
        }
        obstacles.iter().for_each(|obstacle| give_up(obstacle));
        if settings().backend == Some(Backend::Xdp) {
            // A link that restarted has forgotten its neighbours.
            host.refresh_network();
            self.resolve_peers();
        }
        if !host.privileges.net_admin && !self.is_child {
            host.warn_of_missing_net_admin();
        }
        let network = host.network.lock();
        (network.slow_to_close()).for_each(|socket| host.keeper.outlive(socket));
        (network.descriptors().into_iter()).for_each(|fd| host.service.watch(fd, Topic::Network));
        drop(network);
        for fd in self.icmp.lock().descriptors() {
            host.service.watch(fd, Topic::Icmp);
        }
        // The next hops have answered while the rings were opened.
        host.refresh_network();
        if heap::is_short() {
            return during("cannot allocate buffers", Err(rustix::io::Errno::NOMEM));
        }
        during("cannot start the service thread", self.service.start(self))?;
        self.statistics.open(host);
        let began = sys::now();
        self.process.placeholders.start();
        self.warm_first_connection();
        self.statistics.note_step("rehearsal", began);
        Ok(())
    }

    /// Takes the first connection's page faults and cache misses, in our code and in the drivers'.
    fn warm_first_connection(&self) {
        self.lanes()
            .for_each(|lane| _ = lane::request_a_frame(lane));
        objects::prefault_own_pages();
        objects::read_own_code();
        thread::current().waker.prepare();
        // The service thread and the keeper may share our core, and are about to sleep.
        rustix::thread::sched_yield();
        for transport in self.process.transports {
            if let Ok(socket) = transport.open(libc::AF_INET, rustix::net::SocketFlags::CLOEXEC) {
                let open = Open::Socket(socket);
                let fd = open.file().fd_to_poll();
                self.process.table.install(&open);
                drop(open);
                if self.process.table.close(fd, |_| ()).is_none() {
                    let _ = kernel::close(fd);
                }
            }
        }
        self.lanes().for_each(lane::send_frame_to_self);
        self.warm_caches();
    }

    fn resolve_peers(&self) {
        let mut network = self.host.network.lock();
        let chosen: Vec<u32> = network
            .links()
            .filter(|link| is_chosen(link))
            .map(|link| link.interface.index)
            .collect();
        for &interface in &chosen {
            // A host with thousands of routes may have as many gateways.
            for gateway in network.gateways(interface).into_iter().take(32) {
                network.resolve(interface, gateway);
            }
        }
        for &peer in &settings().peers {
            match network.route(&RouteQuery::to(peer)) {
                Ok(route) => network.resolve(route.interface, route.next_hop),
                Err(why) => tracing::warn!("WARMWIRE_PEERS: cannot resolve {peer}: {why}"),
            }
        }
    }
}

/// Keeps the process on the kernel for good, and says why.
pub fn refuse(process: &Process, cause: &dyn Display) {
    settings::start_log();
    process.is_forbidden.store(true, Relaxed);
    give_up(cause);
    statistics::publish_refusal(cause);
}

/// Says that traffic stays on the kernel, and ends the process if the user asked for that.
fn give_up(cause: &dyn Display) {
    if settings().require {
        log::write(format_args!(
            "cannot offload, and WARMWIRE_REQUIRE is set: {cause}"
        ));
        kernel::exit(1);
    }
    tracing::warn!("staying on the kernel: {cause}");
}
