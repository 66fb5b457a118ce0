//! What the model tells its user.

use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;

pub struct Journal {
    log: Option<File>,
    has_rejected: AtomicBool,
}

impl Journal {
    pub fn open(path: Option<&Path>) -> anyhow::Result<Self> {
        let open = |path| {
            let file = File::options().create(true).append(true).open(path);
            file.with_context(|| format!("cannot open the log {path:?}"))
        };
        Ok(Self {
            log: path.map(open).transpose()?,
            has_rejected: AtomicBool::new(false),
        })
    }

    /// Adds a line to the log, if there is one.
    pub fn note(&self, line: Arguments<'_>) {
        if let Some(mut log) = self.log.as_ref() {
            let _ = log.write_all(format!("{line}\n").as_bytes());
        }
    }

    /// Reports a fault on stderr, and makes the run fail. The error completion alone could go
    /// unnoticed: a ring restarts its queues, and TCP sends the bytes again.
    pub fn reject(&self, line: Arguments<'_>) {
        self.has_rejected.store(true, Relaxed);
        self.note(format_args!("rejected {line}"));
        let line = format!("with-connectx: rejected {line}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    pub fn has_rejected(&self) -> bool {
        self.has_rejected.load(Relaxed)
    }
}
