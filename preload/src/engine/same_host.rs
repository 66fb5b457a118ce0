//! The process's side of the `local` transport: its rule file, and the thread that serves it.
//!
//! That thread starts with the first connection that meets its peer, and sleeps unless a peer leaves, a
//! ring needs trimming, the firewall changes, or `warmwire stat` asks. The transport works without
//! it, but then serves a peer that leaves only during the program's own calls.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::*};
use std::time::Duration;

use warmwire_host::platform;
use warmwire_host::rules::{Rules, RulesError};
use warmwire_host::stats::{Publisher, Report};

use super::process::Lineage;
use super::{Process, spawn, statistics};
use crate::descriptors::totals;
use crate::local::{Capture, TICK};
use crate::readiness::KernelFds;
use crate::sys::helper::Helper;
use crate::sys::settings::{self, settings};
use crate::sys::sync::{Arc, Mutex};
use crate::sys::{self, Instant, kernel, log, objects, thread};

/// How often it looks whether a capture's command has been killed.
const CAPTURE_CHECK: Duration = Duration::from_secs(1);

/// The id of a process whose main thread has ended. That may happen before it has a [`Process`].
static WITHOUT_MAIN_THREAD: AtomicI32 = AtomicI32::new(0);

#[derive(Default)]
pub(super) struct SameHost {
    thread: Mutex<Option<Helper>>,
    should_stop: AtomicBool,
    pub requests: Mutex<Vec<Arc<spawn::Request>>>,
}

/// The process, if a connection of its own has ever met its peer.
#[inline]
pub fn user() -> Option<&'static Process> {
    Process::current().filter(|process| process.local.is_used() && process.is_self())
}

impl Process {
    /// Whether new connections within this host are followed. The caller holds no lock.
    #[inline]
    pub fn follows_same_host(&self) -> bool {
        let policy = &self.local.policy;
        if policy.is_on() && !policy.has_rules() {
            settings::start_log();
            totals::start();
            let _ = self.prepare_same_host(&mut self.lineage.lock());
        }
        policy.is_on()
    }

    /// Reads the rule file while the process still can.
    pub(super) fn prepare_same_host(&self, lineage: &mut Lineage) -> Result<(), RulesError> {
        let policy = &self.local.policy;
        if platform::check().is_err() {
            policy.switch_off();
        }
        if policy.is_on() && lineage.rules.is_none() {
            let rules = Rules::load(settings(), Some(&objects::program_name()));
            lineage.rules = Some(Box::leak(Box::new(
                rules.inspect_err(|_| policy.switch_off())?,
            )));
        }
        (lineage.rules.into_iter()).for_each(|rules| policy.obey(rules));
        Ok(())
    }

    /// Comes after a call that may have moved a connection to shared memory.
    #[inline(always)]
    pub fn serve_same_host(&'static self) {
        if self.local.take_thread_request() {
            self.start_same_host_thread();
        }
    }

    /// The new thread has the caller's privileges.
    #[cold]
    pub fn start_same_host_thread(&'static self) {
        let own = &self.same_host;
        let mut thread = own.thread.lock();
        if thread.is_some() || WITHOUT_MAIN_THREAD.load(SeqCst) == kernel::process_id() {
            return;
        }
        own.should_stop.store(false, SeqCst);
        let started = Arc::new(Barrier::new(2));
        let theirs = Arc::clone(&started);
        let spawn = |_| Helper::spawn(move || Worker::new(self).run(&theirs)).ok();
        *thread = self.local.alarm.descriptor().and_then(spawn);
        if thread.is_some() {
            // It opens descriptors, whose numbers the program may want once this call is over.
            started.wait();
        }
        self.local.has_thread.store(thread.is_some(), Release);
    }

    /// True if there was one. The caller holds no lock.
    pub fn stop_same_host_thread(&self) -> bool {
        let mut slot = self.same_host.thread.lock();
        let Some(helper) = slot.take() else {
            return false;
        };
        self.local.has_thread.store(false, Release);
        self.same_host.should_stop.store(true, SeqCst);
        self.local.alarm.signal();
        helper.join();
        true
    }
}

/// The process must end with the program's last thread.
pub fn before_thread_exit() {
    if kernel::thread_id() == kernel::process_id() {
        WITHOUT_MAIN_THREAD.store(kernel::process_id(), SeqCst);
        Process::current().map(Process::stop_same_host_thread);
    }
}

struct Worker {
    process: &'static Process,
    /// `None` where an engine answers `warmwire stat`.
    publisher: Option<Publisher>,
    capture: Option<Capture>,
    next_tick: Instant,
}

impl Worker {
    fn new(process: &'static Process) -> Self {
        let publisher = (process.engine().is_none()).then(|| Publisher::new().ok());
        Self {
            process,
            publisher: publisher.flatten(),
            capture: None,
            next_tick: sys::now() + TICK,
        }
    }

    fn run(mut self, started: &Barrier) {
        thread::current().waker.prepare();
        started.wait();
        while !self.process.same_host.should_stop.load(SeqCst) {
            self.turn();
        }
        self.withdraw();
        self.serve_vfork_children();
    }

    fn turn(&mut self) {
        let (local, thread) = (self.process.local, thread::current());
        if self.process.engine().is_some() {
            self.withdraw();
        }
        let doorbell = self.publisher.as_ref().map(Publisher::doorbell);
        let own = [local.alarm.descriptor(), local.departures(), doorbell];
        let all = own.map(|fd| fd.unwrap_or(-1)).into_iter();
        let mut fds: KernelFds = (all.chain(local.policy.firewall_descriptors()))
            .map(kernel::readable)
            .collect();
        let tick =
            (local.needs_ticks()).then(|| self.next_tick.saturating_duration_since(sys::now()));
        let _ = thread.sleep(
            &mut fds,
            tick.or(self.capture.as_ref().map(|_| CAPTURE_CHECK)),
        );
        thread.waker.take_wake();

        if fds[0].revents != 0 {
            local.alarm.clear();
            self.serve_vfork_children();
        }
        if fds[1].revents != 0 {
            local.serve_departures();
        }
        if fds[2].revents != 0 || self.capture.is_some() {
            self.answer(fds[2].revents != 0);
        }
        if fds[3..].iter().any(|fd| fd.revents != 0) && local.policy.refresh_firewall() {
            local.review_firewall();
        }
        if local.needs_ticks() && sys::now() >= self.next_tick {
            local.tick();
            self.next_tick = sys::now() + TICK;
        }
    }

    fn serve_vfork_children(&self) {
        let requests = std::mem::take(&mut *self.process.same_host.requests.lock());
        (requests.iter()).for_each(|request| request.serve(self.process));
    }

    /// Starts or ends a capture, and publishes a report if the command has asked for one.
    fn answer(&mut self, was_asked: bool) {
        let (process, Some(publisher)) = (self.process, &mut self.publisher) else {
            return;
        };
        publisher.was_rung();
        if publisher.is_captured() != self.capture.is_some() {
            let writer = self
                .capture
                .take()
                .is_none()
                .then(|| publisher.capture_writer().ok());
            self.capture = writer.flatten().map(|writer| Arc::new(Mutex::new(writer)));
            process.local.set_capture(self.capture.clone());
            publisher.free_capture_queue();
        }
        if was_asked {
            let _ = publisher.publish_with_udp(|| {
                let report = Report {
                    warnings: log::latest_warnings(),
                    sockets: statistics::describe_sockets(process),
                    ..Report::default()
                };
                (report, statistics::describe_udp_sockets(process))
            });
        }
    }

    fn withdraw(&mut self) {
        if self.capture.take().is_some() {
            self.process.local.set_capture(None);
        }
        self.publisher = None;
    }
}
