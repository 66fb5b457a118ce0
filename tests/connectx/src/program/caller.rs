//! What the kernel knows about the thread that makes a call.

use std::fs::{self, File};
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

/// A thread, by its id.
#[derive(Clone, Copy)]
pub struct Caller(pub u32);

impl Caller {
    /// Whether this very thread has the capability in effect, and in the model's user namespace.
    pub fn is_capable(self, capability: CapabilitySet) -> bool {
        let effective = self.field("status", "CapEff:");
        let effective = effective.and_then(|text| u64::from_str_radix(&text, 16).ok());
        effective.is_some_and(|bits| bits & capability.bits() != 0)
            && fs::read_link(self.path("ns/user")).ok() == fs::read_link("/proc/self/ns/user").ok()
    }

    pub fn process(self) -> Option<u32> {
        self.field("status", "Tgid:")?.parse().ok()
    }

    /// The bytes that the thread's process may pin, or `None` for any number.
    pub fn locked_memory_limit(self) -> Option<u64> {
        let limit = self.field("limits", "Max locked memory")?.parse().ok();
        limit.filter(|_| !self.is_capable(CapabilitySet::IPC_LOCK))
    }

    pub fn network_namespace(self) -> std::io::Result<File> {
        File::open(self.path("ns/net"))
    }

    /// The device and inode numbers of one of the thread's open files.
    pub fn identify(self, fd: RawFd) -> Result<(u64, u64)> {
        let status = fs::metadata(self.path(&format!("fd/{fd}"))).or(Err(Errno::BADF))?;
        Ok((status.dev(), status.ino()))
    }

    /// The name under which it was opened.
    pub fn name_of(self, fd: RawFd) -> Result<PathBuf> {
        fs::read_link(self.path(&format!("fd/{fd}"))).or(Err(Errno::BADF))
    }

    fn path(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0)
    }

    /// The first word after `label`.
    fn field(self, file: &str, label: &str) -> Option<String> {
        let text = fs::read_to_string(self.path(file)).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(String::from)
    }
}
