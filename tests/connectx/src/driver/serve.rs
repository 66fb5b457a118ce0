//! The model's loop. Commands, frames and closes wake it; doorbells do not, so it also naps and looks.

use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::{self, CpuSet};

use super::Driver;
use crate::program::{Call, Notification};

const SHORT_NAP: Duration = Duration::from_micros(20);
const LONG_NAP: Duration = Duration::from_micros(500);
/// How long after the last doorbell or frame the naps stay short.
const ALERT: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
enum Source {
    Stop,
    Closes,
    Link(usize),
    Port(usize),
    Listener,
}

impl Driver<'_> {
    /// Returns once `stop` hangs up.
    pub fn serve(mut self, stop: OwnedFd) -> anyhow::Result<()> {
        // veth keeps frames in order only if they are sent from one processor.
        let mut here = CpuSet::new();
        here.set(thread::sched_getcpu());
        thread::sched_setaffinity(None, &here)?;
        thread::set_current_timer_slack(NonZeroU64::new(1000))?;
        // Commands that are done, and whose callers still wait for the firmware.
        let mut delayed: Vec<(Instant, Notification)> = Vec::new();
        let mut last_busy = Instant::now();
        loop {
            let has_ports = self.devices.iter().any(|it| it.arrivals().is_some());
            let nap = match last_busy.elapsed() {
                idle if idle < ALERT => Some(SHORT_NAP),
                _ => (has_ports || !delayed.is_empty()).then_some(LONG_NAP),
            };
            for (source, events) in self.wait(&stop, nap)? {
                match source {
                    Source::Stop => {
                        self.follow_closes();
                        return Ok(());
                    }
                    Source::Closes => self.follow_closes(),
                    Source::Link(index) => {
                        self.devices[index].follow_link()?;
                        if self.devices[index].is_removed {
                            self.files.remove(index)?;
                        }
                    }
                    Source::Port(index) if events.contains(PollFlags::ERR) => {
                        self.devices[index].clear_port_error();
                    }
                    Source::Listener if events.contains(PollFlags::IN) => {
                        delayed.extend(self.take_call()?);
                        last_busy = Instant::now();
                    }
                    Source::Port(_) | Source::Listener => {}
                }
            }
            for device in &mut self.devices {
                if device.work(self.options, self.journal) {
                    last_busy = Instant::now();
                }
            }
            for (_, call) in delayed.extract_if(.., |(due, _)| *due <= Instant::now()) {
                self.listener.answer(call, Ok(()));
            }
        }
    }

    /// Gives a call that is to be answered later, with the time for that.
    fn take_call(&mut self) -> anyhow::Result<Option<(Instant, Notification)>> {
        let Some(notification) = self.listener.receive() else {
            return Ok(None);
        };
        let began = Instant::now();
        let outcome = match notification.call {
            Call::RdmaNetlink => {
                self.discover(notification.caller)?;
                // libibverbs then reads sysfs, and never sees the machine's own devices.
                Err(Errno::PROTONOSUPPORT)
            }
            Call::Verbs { fd, header } => match self.command(notification, fd, header) {
                Ok(charge) if !charge.is_zero() => return Ok(Some((began + charge, notification))),
                outcome => outcome.map(drop),
            },
        };
        self.listener.answer(notification, outcome);
        Ok(None)
    }

    fn wait(
        &self,
        stop: &OwnedFd,
        nap: Option<Duration>,
    ) -> anyhow::Result<Vec<(Source, PollFlags)>> {
        let mut all = vec![
            (Source::Stop, stop.as_fd()),
            (Source::Closes, self.closes.as_fd()),
        ];
        for (index, device) in self.devices.iter().enumerate() {
            all.extend(device.link_changes().map(|fd| (Source::Link(index), fd)));
            all.extend(device.arrivals().map(|fd| (Source::Port(index), fd)));
        }
        // Last, so that a command meets the state that its caller has brought about.
        all.push((Source::Listener, self.listener.as_fd()));
        let mut watched: Vec<_> = (all.iter())
            .map(|&(_, fd)| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let nap = nap.map(TryInto::try_into).transpose()?;
        rustix::io::retry_on_intr(|| poll(&mut watched, nap.as_ref()))?;
        let outcomes = all.iter().zip(&watched);
        Ok(outcomes
            .map(|(&(source, _), fd)| (source, fd.revents()))
            .filter(|(_, events)| !events.is_empty())
            .collect())
    }
}
