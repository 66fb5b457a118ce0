//! The service thread, which does the lanes' work while the program is away.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};
use warmwire_host::seccomp;

use super::confinement::PrivilegeChange;
use super::warm::Obstacle;
use super::{Engine, spawn};
use crate::descriptors::Reason;
use crate::lane::{IdlePoller, NewsWatch, TICK, Topic};
use crate::readiness::KernelFds;
use crate::sys::helper::Helper;
use crate::sys::settings::settings;
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, heap, kernel, thread};
use crate::transport::Event;

const SWEEP: Duration = Duration::from_secs(1);
/// Linux's shortest time before it doubts a neighbour.
const CONFIRM_NEIGHBOURS: Duration = Duration::from_secs(15);
/// How often transports get a tick while they ask for them.
const TRANSPORT_TICK: Duration = Duration::from_millis(5);
/// How often it checks for the program's last thread, once the main one has gone.
const LAST_THREAD_CHECK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Service {
    should_stop: AtomicBool,
    is_running: AtomicBool,
    /// The main thread has called `pthread_exit`, so the process ends with its last thread.
    pub has_lost_main_thread: AtomicBool,
    pub requests: Mutex<Vec<Arc<spawn::Request>>>,
    thread: Mutex<Option<Helper>>,
    /// Set only by a holder of `thread`.
    repetition: Mutex<Option<Arc<Repetition>>>,
}

/// A change that one of the program's threads has made, and waits for ours to make.
struct Repetition {
    change: PrivilegeChange,
    has_succeeded: AtomicBool,
    done: Barrier,
}

impl Service {
    pub fn is_running(&self) -> bool {
        self.is_running.load(Acquire)
    }

    /// Starts the thread, which takes on the caller's privileges.
    pub fn start(&'static self, engine: &'static Engine) -> io::Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_some() {
            return Ok(());
        }
        self.should_stop.store(false, SeqCst);
        let started = Arc::new(Barrier::new(2));
        let theirs = Arc::clone(&started);
        *thread = Some(Helper::spawn(move || self.run(engine, &theirs))?);
        // Its first steps would otherwise compete with the program's first connect.
        started.wait();
        self.is_running.store(true, Release);
        Ok(())
    }

    /// Returns once the kernel no longer counts the thread. The caller holds no lock.
    pub fn stop(&self, engine: &Engine) -> bool {
        let mut thread = self.thread.lock();
        let Some(handle) = thread.take() else {
            return false;
        };
        self.is_running.store(false, Release);
        self.should_stop.store(true, SeqCst);
        engine.host.service.wake_now();
        handle.join();
        true
    }

    /// Has the thread, if there is one, make `change`. False if the kernel refused it that. The
    /// caller holds no lock.
    pub fn repeat(&self, engine: &Engine, change: PrivilegeChange) -> bool {
        let thread = self.thread.lock();
        if thread.is_none() {
            return true;
        }
        let repetition = Arc::new(Repetition {
            change,
            has_succeeded: AtomicBool::new(false),
            done: Barrier::new(2),
        });
        *self.repetition.lock() = Some(Arc::clone(&repetition));
        engine.host.service.wake_now();
        repetition.done.wait();
        repetition.has_succeeded.load(Acquire)
    }

    fn run(&self, engine: &'static Engine, started: &Barrier) {
        if let Some(cpu) = settings().service_cpu {
            let mut cpus = CpuSet::new();
            cpus.set(cpu);
            if seccomp::is_fatal(libc::SYS_sched_setaffinity) {
                let obstacle = Obstacle::Filtered("sched_setaffinity");
                tracing::warn!("WARMWIRE_SERVICE_CPU is ignored: {obstacle}");
            } else if let Err(error) = sched_setaffinity(None, &cpus) {
                tracing::warn!("WARMWIRE_SERVICE_CPU: cannot run on CPU {cpu}: {error}");
            }
        }
        let mut worker = Worker::new(engine);
        let mut turn = |longest| {
            if catch_unwind(AssertUnwindSafe(|| worker.turn(longest))).is_err() {
                thread::current().idle(|| kernel::sleep(Duration::from_secs(1)));
            }
        };
        engine.host.service.wake_now();
        turn(TICK);
        started.wait();
        while !self.should_stop.load(SeqCst) {
            let repetition = self.repetition.lock().take();
            if let Some(repetition) = repetition {
                (repetition.has_succeeded).store(repetition.change.apply(), Release);
                repetition.done.wait();
            } else if !self.has_lost_main_thread.load(Relaxed) {
                turn(Duration::MAX);
            } else if is_last_thread() {
                // glibc now calls `exit` on this thread, whose handlers are the program's.
                self.is_running.store(false, Release);
                return std::mem::forget(self.thread.lock().take());
            } else {
                turn(LAST_THREAD_CHECK);
            }
        }
    }
}

/// What the thread keeps from one turn to the next.
struct Worker {
    engine: &'static Engine,
    pollers: Vec<IdlePoller>,
    news: NewsWatch,
    next_sweep: Instant,
    next_confirmation: Instant,
    next_tick: Instant,
}

impl Worker {
    fn new(engine: &'static Engine) -> Self {
        let now = sys::now();
        Self {
            engine,
            pollers: Vec::new(),
            news: NewsWatch::start(engine.host),
            next_sweep: now + SWEEP,
            next_confirmation: now + CONFIRM_NEIGHBOURS,
            next_tick: now,
        }
    }

    fn turn(&mut self, longest: Duration) {
        let (engine, thread) = (self.engine, thread::current());
        thread.allow_pause();
        let mut timeout = self.do_periodic_work().min(longest);
        let mut fds = KernelFds::new();
        fds.push(kernel::readable(engine.host.service.descriptor()));
        let new_lanes = engine.all_lanes().skip(self.pollers.len());
        self.pollers.extend(new_lanes.map(IdlePoller::new));
        for poller in &mut self.pollers {
            if poller.lane.take_work_request() {
                engine.process.tell(Event::Work(poller.lane));
            }
            if poller.lane.grow() {
                timeout = timeout.min(TICK);
            }
            timeout = timeout.min(poller.before_sleep(&mut fds));
        }
        if heap::is_short() {
            // The kernel's buffers do not count against the process's limits.
            engine.process.tell(Event::Evacuate(Reason::Memory));
        }
        let _ = thread.sleep(&mut fds, Some(timeout));
        thread.waker.take_wake();
        (self.pollers.iter()).for_each(|poller| poller.after_sleep(&fds));
        if fds[0].revents != 0 {
            (engine.host.service.take()).for_each(|topic| self.handle(topic));
        }
    }

    /// Gives the time until the next sweep.
    fn do_periodic_work(&mut self) -> Duration {
        let (engine, now) = (self.engine, sys::now());
        let is_due = |time: &mut Instant, period| {
            now >= *time && std::mem::replace(time, now + period) <= now
        };
        if engine.lanes().any(|lane| lane.needs_ticks.load(Relaxed))
            && is_due(&mut self.next_tick, TRANSPORT_TICK)
        {
            engine.process.tell(Event::Tick);
        }
        if is_due(&mut self.next_sweep, SWEEP) {
            self.sweep();
        }
        if is_due(&mut self.next_confirmation, CONFIRM_NEIGHBOURS) {
            engine.process.tell(Event::ConfirmNeighbours);
        }
        self.next_sweep.saturating_duration_since(now)
    }

    fn handle(&self, topic: Topic) {
        let (engine, process) = (self.engine, self.engine.process);
        match topic {
            Topic::Timer => {
                self.serve_vfork_children();
                engine.follow_network(false);
            }
            Topic::Network => {
                engine.host.refresh_network();
                self.news.renew();
                engine.follow_network(false);
            }
            Topic::Icmp => (engine.icmp.lock()).drain_all(
                |message| process.tell(Event::Icmp(message)),
                |destination| process.tell(Event::PathMtu { destination }),
            ),
            Topic::RingFault => self.sweep(),
            Topic::KeeperGone => engine.on_keeper_death(),
            Topic::Transport => process.tell(Event::Signalled),
            Topic::Heartbeat => process.tell(Event::Heartbeat),
            Topic::Datagrams => process.tell(Event::Datagrams),
            Topic::Children => process.children.serve(process),
            Topic::Statistics => engine.statistics.answer(engine),
        }
    }

    fn sweep(&self) {
        let engine = self.engine;
        for lane in engine.lanes() {
            if let Err(failure) = lane.maintain() {
                engine.on_ring_failure(lane, &failure);
            }
        }
        if !engine.host.has_keeper() && engine.host.can_hand_off() {
            engine.host.keeper.evict_the_dead();
        }
        engine.process.tell(Event::Sweep);
        engine.statistics.sweep(engine);
        // A child that has replaced its copy of our timer cannot wake us.
        self.serve_vfork_children();
    }

    fn serve_vfork_children(&self) {
        let requests = std::mem::take(&mut *self.engine.service.requests.lock());
        (requests.iter()).for_each(|request| request.serve(self.engine.process));
    }
}

/// Whether only the main thread's remains and the caller are left.
fn is_last_thread() -> bool {
    // The directory has two links of its own, and one for each thread.
    rustix::fs::stat("/proc/self/task").is_ok_and(|status| status.st_nlink <= 4)
}
