//! A `tracing` subscriber that writes each event as one line, with one system call.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::OnceLock;

use rustix::fs::{FileType, Mode, OFlags, Stat};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use warmwire_host::platform::check_file_size;
use warmwire_host::settings::Settings;
use warmwire_ring::descriptor::Descriptor;

use super::kernel;
use super::sync::Mutex;

const KEPT_WARNINGS: usize = 8;

static WARNINGS: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
static FILE: OnceLock<Descriptor> = OnceLock::new();

/// Standard error as it was at start. A daemon may later put a socket or a data file there.
static STANDARD_ERROR: OnceLock<Option<(u64, u64)>> = OnceLock::new();

pub fn start(settings: &Settings) {
    if tracing::subscriber::set_global_default(Lines(settings.log)).is_err() {
        return;
    }
    STANDARD_ERROR.get_or_init(|| kernel::identity(2));
    std::panic::set_hook(Box::new(|panic| tracing::error!("internal error: {panic}")));
    let Some(path) = &settings.log_file else {
        return;
    };
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = rustix::fs::open(path, flags | OFlags::NONBLOCK, Mode::RUSR | Mode::WUSR);
    match file.map_err(Into::into).and_then(Descriptor::keep) {
        Ok(file) => drop(FILE.set(file)),
        Err(error) => {
            tracing::warn!("cannot open WARMWIRE_LOG_FILE {path:?}: {error}; logging here")
        }
    }
}

/// The log file, which a forked child keeps.
pub fn descriptor() -> Option<RawFd> {
    FILE.get().map(AsRawFd::as_raw_fd)
}

/// Writes one line, whatever the level.
pub fn write(message: fmt::Arguments) {
    let mut line = format!("warmwire[{}]: ", kernel::process_id());
    for character in message.to_string().chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line.push('\n');
    let target = match FILE.get() {
        Some(file) => file.as_fd(),
        None if STANDARD_ERROR.get() == Some(&kernel::identity(2)) => kernel::borrow(2),
        None => return,
    };
    // A pipe without a reader would kill the program, and a full one would stall it.
    let mut state = [libc::pollfd {
        events: libc::POLLOUT,
        ..kernel::readable(target.as_raw_fd())
    }];
    let _ = kernel::poll(&mut state, Some(std::time::Duration::ZERO));
    let is_file = |status: &Stat| FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
    let file = rustix::fs::fstat(target).ok().filter(is_file);
    let end = file.map_or(0, |status| status.st_size as u64 + line.len() as u64);
    if state[0].revents == libc::POLLOUT && check_file_size(end).is_ok() {
        let _ = rustix::io::write(target, line.as_bytes());
    }
}

/// The latest warnings, for an operator who cannot see the program's standard error.
pub fn latest_warnings() -> Vec<String> {
    WARNINGS.lock().iter().cloned().collect()
}

fn remember(warning: &str) {
    let mut latest = WARNINGS.lock();
    latest.retain(|earlier| earlier != warning);
    if latest.len() == KEPT_WARNINGS {
        latest.pop_front();
    }
    latest.push_back(warning.into());
}

struct Lines(LevelFilter);

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        if *event.metadata().level() <= LevelFilter::WARN {
            remember(&text);
        }
        write(format_args!("{text}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
