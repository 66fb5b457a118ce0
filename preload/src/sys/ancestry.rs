//! Whether a server started this process after it dropped root.
//!
//! Such a server keeps its environment and descriptors from its own children, so the only evidence is
//! what `/proc` shows to everybody.

use std::fs;

use rustix::thread::CapabilitySet;

/// The name of the library's threads, by which a process shows that it offloads.
pub const THREAD_NAME: &str = "warmwire";

/// The flag in `/proc/PID/stat` of a process that has not called `exec` since it was forked.
const PF_FORKNOEXEC: u64 = 0x40;
/// Process ids may be reused while we look, and so lead round in a circle.
const MOST_ANCESTORS: usize = 64;

/// Whether an ancestor without `CAP_NET_RAW` offloads, or is a forked worker of one that does.
/// A shell or `runuser` that merely launches a program as another user still has the capability.
pub fn has_unprivileged_server() -> bool {
    let mut ancestor = Ancestor::read("self").and_then(|own| Ancestor::read(&own.parent));
    let mut is_forked_from_it = false;
    for _ in 0..MOST_ANCESTORS {
        let Some(it) = ancestor else {
            break;
        };
        let has_dropped = it.is_unprivileged || is_forked_from_it;
        if has_dropped && it.has_service_thread() {
            return true;
        }
        is_forked_from_it = has_dropped && it.is_fork;
        ancestor = Ancestor::read(&it.parent);
    }
    false
}

struct Ancestor {
    id: String,
    parent: String,
    is_fork: bool,
    is_unprivileged: bool,
}

impl Ancestor {
    fn read(id: &str) -> Option<Self> {
        let read = |file| fs::read(format!("/proc/{id}/{file}")).ok();
        let (stat, status) = (read("stat")?, read("status")?);
        let (stat, status) = (
            String::from_utf8_lossy(&stat),
            String::from_utf8_lossy(&status),
        );
        // The name, in parentheses, may hold anything.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let capabilities = status.lines().find_map(|it| it.strip_prefix("CapEff:"))?;
        let capabilities = u64::from_str_radix(capabilities.trim(), 16).ok()?;
        Some(Self {
            id: id.into(),
            parent: fields.get(1)?.to_string(),
            is_fork: fields.get(6)?.parse::<u64>().ok()? & PF_FORKNOEXEC != 0,
            is_unprivileged: capabilities & CapabilitySet::NET_RAW.bits() == 0,
        })
    }

    fn has_service_thread(&self) -> bool {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id));
        // The first thread of the `warmwire` command has the same name.
        let others =
            (threads.into_iter().flatten().flatten()).filter(|it| it.file_name() != *self.id);
        others
            .filter_map(|thread| fs::read(thread.path().join("comm")).ok())
            .any(|name| name.trim_ascii_end() == THREAD_NAME.as_bytes())
    }
}
