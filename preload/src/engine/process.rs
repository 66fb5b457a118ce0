//! The one owner of a process's state.
//!
//! A forked child makes a new [`Process`], so it starts with nothing of its parent's but what
//! [`Lineage`] and the descriptor table pass on. No other state needs to know about forks.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};

use rustix::mm::{Advice, madvise};
use warmwire_host::keeper::Door;
use warmwire_host::rules::Rules;

use super::ancestors::Ancestors;
use super::children::Children;
use super::exec::Suspension;
use super::late_warming::LateWarming;
use super::same_host::SameHost;
use super::{Engine, Open};
use crate::descriptors::{Placeholders, Table};
use crate::lane::{Host, Lane};
use crate::local::Local;
use crate::readiness::{EpollSets, Sources};
use crate::sys::sync::Mutex;
use crate::sys::{kernel, thread};
use crate::tcp::Tcp;
use crate::transport::{Event, Transport, Usage};
use crate::udp::Udp;

pub struct Process {
    /// Each is told its index here.
    pub transports: [&'static dyn Transport; 3],
    /// The first of them, whose fast paths are worth calling directly.
    pub tcp: &'static Tcp,
    /// The second, which needs no engine.
    pub local: &'static Local,
    /// The third, whose fast paths carry addresses.
    pub udp: &'static Udp,
    pub table: Table<Open>,
    pub placeholders: &'static Placeholders,
    pub sets: EpollSets,
    pub sources: Sources,
    pub(super) children: Children,
    pub(super) ancestors: Ancestors,
    pub(super) late_warming: LateWarming,
    pub(super) same_host: SameHost,
    pub(super) suspension: Mutex<Suspension>,
    /// Held while the process warms.
    pub(super) lineage: Mutex<Lineage>,
    pub(super) engine: OnceLock<&'static Engine>,
    /// This process and its descendants will never offload a new socket.
    pub(super) is_forbidden: AtomicBool,
    id: i32,
}

/// What a process that has warmed passes on to its descendants.
#[derive(Clone, Copy, Default)]
pub(super) struct Lineage {
    /// The way to the keeper.
    pub door: Option<&'static Door>,
    /// Read once, since a forked worker may no longer be able to.
    pub rules: Option<&'static Rules>,
    /// The nearest ancestor's, whose view of the firewall a child starts from.
    pub host: Option<&'static Host>,
    /// No interface had an address before `main`, so warming was put off.
    pub awaits_address: bool,
}

/// The kernel zeroes this page in any child. So one that no fork handler has seen, such as one of a
/// bare `clone`, has no [`Process`], and never touches its parent's rings.
#[repr(C, align(4096))]
struct Current(AtomicPtr<Process>);

static CURRENT: Current = Current(AtomicPtr::new(ptr::null_mut()));
/// Set once this process or an ancestor has made a [`Process`].
static HAS_BEEN_MADE: AtomicBool = AtomicBool::new(false);

/// False once the library has stepped aside for good. Hooks then make no system call of their own.
#[inline]
pub fn is_active() -> bool {
    Process::current().is_some() || !HAS_BEEN_MADE.load(Acquire)
}

/// Whether the process has, or has had, lanes.
#[inline]
pub fn has_warmed() -> bool {
    Process::current().is_some_and(|process| process.engine().is_some())
}

impl Process {
    /// TCP's index among the transports.
    pub const TCP: u8 = 0;

    pub(super) fn new(lineage: Lineage, ancestors: Ancestors, is_forbidden: bool) -> &'static Self {
        let placeholders = &*Box::leak(Box::default());
        let tcp = &*Box::leak(Box::new(Tcp::new(Self::TCP, placeholders)));
        let local = &*Box::leak(Box::new(Local::new(1)));
        let udp = &*Box::leak(Box::new(Udp::new(2, placeholders)));
        let process = &*Box::leak(Box::new(Self {
            transports: [tcp, local, udp],
            tcp,
            local,
            udp,
            table: Table::new(),
            placeholders,
            sets: EpollSets::default(),
            sources: Sources::new(),
            children: Children::default(),
            ancestors,
            late_warming: LateWarming::default(),
            same_host: SameHost::default(),
            suspension: Mutex::default(),
            lineage: Mutex::new(lineage),
            engine: OnceLock::new(),
            is_forbidden: AtomicBool::new(is_forbidden),
            id: kernel::process_id(),
        }));
        local.join(&process.sources);
        process
    }

    #[inline(always)]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: only leaked values are stored.
        unsafe { CURRENT.0.load(Acquire).as_ref() }
    }

    /// The current one, made now if this is the first need.
    pub fn get() -> Option<&'static Self> {
        Self::current().or_else(|| {
            static MAKING: Mutex<()> = Mutex::new(());
            let _alone = MAKING.lock();
            if !HAS_BEEN_MADE.load(Acquire) && !thread::is_vfork_child() {
                let page = ptr::from_ref(&CURRENT).cast_mut().cast();
                // SAFETY: the static fills a page of its own, and zeroes are its initial value.
                let wiped = unsafe { madvise(page, size_of::<Current>(), Advice::LinuxWipeOnFork) };
                let process = Self::new(Lineage::default(), Ancestors::default(), false);
                Self::set_current(Some(process));
                HAS_BEEN_MADE.store(true, Release);
                if let Err(error) = wiped {
                    process.local.policy.switch_off();
                    super::refuse(
                        process,
                        &format_args!("cannot guard against forks: {error}"),
                    );
                }
            }
            Self::current()
        })
    }

    pub(super) fn set_current(process: Option<&'static Self>) {
        let process = process.map_or(ptr::null(), ptr::from_ref);
        CURRENT.0.store(process.cast_mut(), Release);
    }

    /// False in a child that shares our memory but not our descriptors, as after `vfork`.
    pub(super) fn is_self(&self) -> bool {
        self.id == kernel::process_id()
    }

    /// Its engine, if it has one, even if that takes no new sockets.
    #[inline]
    pub fn engine(&self) -> Option<&'static Engine> {
        self.engine.get().copied()
    }

    /// For a thread that waits, and has nothing to do.
    pub fn use_idle_time(&self, is_spinning: bool) {
        self.placeholders.top_up();
        if let Some(engine) = self.engine().filter(|_| is_spinning) {
            engine.warm_caches();
        }
    }

    #[inline]
    pub fn is_forbidden(&self) -> bool {
        self.is_forbidden.load(Relaxed)
    }

    pub(super) fn tell(&self, event: Event) {
        (self.transports.iter()).for_each(|transport| transport.handle(event));
    }

    /// Whether any transport's use of a lane passes `test`.
    pub(super) fn any_usage(&self, lane: &Lane, test: impl Fn(Usage) -> bool) -> bool {
        (self.transports.iter()).any(|transport| test(transport.usage(lane)))
    }

    /// Runs `action`, which moves our own descriptor `fd` to another number.
    pub fn while_moving(&self, fd: i32, action: &mut dyn FnMut()) {
        fn nest(transports: &[&dyn Transport], fd: i32, action: &mut dyn FnMut()) {
            match transports {
                [] => action(),
                [first, rest @ ..] => first.while_moving(fd, &mut || nest(rest, fd, action)),
            }
        }
        nest(&self.transports, fd, action);
    }
}
