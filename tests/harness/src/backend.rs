//! What carries a program's TCP, and how a command is made to use it.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;

use crate::{Pair, Routed, TcpCounters};

/// What carries a program's TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// No library: the control, and the usual peer.
    Kernel,
    /// `packet`.
    Packet,
    /// `verbs`, on the software device, or on the model of a ConnectX where [that is present](crate::connectx).
    Verbs,
    /// `xdp` on a link with one queue.
    Xdp,
    /// `xdp` on a link with several queues.
    XdpMultiqueue,
}

impl Backend {
    /// All but the kernel.
    pub const OFFLOADING: [Self; 4] = [Self::Packet, Self::Verbs, Self::Xdp, Self::XdpMultiqueue];

    /// Whether this backend can run here. If not, the test counts as [skipped](crate::skip).
    pub fn available(self) -> bool {
        let available = !self.is_xdp() || is_real_root();
        if !available {
            crate::skip(&format!("{self} needs real root"));
        }
        available
    }

    /// Like [`available`](Self::available), for a test in which it must carry UDP.
    pub fn carries_udp(self) -> bool {
        let is_too_old = self == Self::Packet && !is_linux_at_least(6, 2);
        if is_too_old {
            crate::skip("UDP on veth needs Linux 6.2 with packet");
        }
        !is_too_old && self.available()
    }

    /// A [`Pair`] on which this backend works.
    pub fn pair(self) -> Pair {
        Pair::with_queues(self.queues())
    }

    /// A [`Routed`] network on which this backend works.
    pub fn routed(self) -> Routed {
        Routed::with_queues(self.queues())
    }

    /// Makes `command` and its descendants load the library and use this backend.
    pub fn preload(self, command: &mut Command) -> &mut Command {
        let setting = match self {
            Self::Kernel => return command,
            Self::Packet => "packet",
            Self::Xdp | Self::XdpMultiqueue => "xdp",
            Self::Verbs if crate::connectx::is_present() => "verbs",
            Self::Verbs => {
                command.env("WARMWIRE_VERBS_LIBRARY", library("libsoftverbs.so"));
                "verbs"
            }
        };
        let path = library("libwarmwire.so");
        if path.to_string_lossy().contains(' ') {
            // The loader splits LD_PRELOAD at spaces, but not its search path.
            command
                .env("LD_LIBRARY_PATH", libraries())
                .env("LD_PRELOAD", "libwarmwire.so");
        } else {
            command.env("LD_PRELOAD", path);
        }
        command.env("WARMWIRE_BACKEND", setting)
    }

    /// Proves from a host's counters that this backend carried the traffic: see
    /// [`TcpCounters::is_offloaded`]. For the kernel, proves that the same check fails.
    #[track_caller]
    pub fn assert_carried(self, counters: TcpCounters) {
        let expected = self != Self::Kernel;
        assert!(
            counters.is_offloaded() == expected,
            "not carried by {self}: {counters:?}"
        );
    }

    /// Whether it is one of the two kinds of `xdp`.
    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpMultiqueue)
    }

    fn queues(self) -> u32 {
        if self == Self::XdpMultiqueue { 4 } else { 1 }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Kernel => "kernel",
            Self::Packet => "packet",
            Self::Verbs => "verbs",
            Self::Xdp => "xdp",
            Self::XdpMultiqueue => "xdp-multiqueue",
        })
    }
}

/// Turns each named `fn(Backend)` into a module of tests with a time limit: one for each backend,
/// and one on the plain kernel, which shows that the test itself is right. The names may follow
/// `that carries_udp:`, or another method that replaces [`Backend::available`].
#[macro_export]
macro_rules! on_each_backend {
    ($($test:ident),+ $(,)?) => {
        $crate::on_each_backend!(that available: $($test),+);
    };
    (that $can_run:ident: $($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::on_each_backend!(@ $can_run $test:
                kernel Kernel, packet Packet, verbs Verbs, xdp Xdp, xdp_multiqueue XdpMultiqueue);
        }
    )+};
    (@ $can_run:ident $test:ident: $($name:ident $backend:ident),+) => {$(
        #[test]
        fn $name() {
            let _limit = $crate::time_limit($crate::PATIENCE * 2);
            if $crate::Backend::$backend.$can_run() {
                super::$test($crate::Backend::$backend);
            }
        }
    )+};
}

/// A built file such as `libwarmwire.so`: from the directory that `WARMWIRE_TEST_LIBRARIES` names,
/// or else from `target/release`.
#[track_caller]
pub fn library(name: &str) -> PathBuf {
    let path = libraries().join(name);
    assert!(
        path.exists(),
        "{} is missing: run `cargo build --release`, or set WARMWIRE_TEST_LIBRARIES",
        path.display()
    );
    path
}

fn libraries() -> PathBuf {
    // Tests run in their package's directory, but people name paths from the workspace's.
    let workspace = PathBuf::from(env!("CARGO_MANIFEST_DIR").trim_end_matches("/tests/harness"));
    if let Some(directory) = std::env::var_os("WARMWIRE_TEST_LIBRARIES") {
        return workspace.join(directory);
    }
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    workspace.join(target).join("release")
}

/// Whether this is root of the machine, and not just of a user namespace.
pub fn is_real_root() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    rustix::process::geteuid().is_root() && map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// Whether the running kernel has this version, or a later one.
pub fn is_linux_at_least(major: u32, minor: u32) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").expect("/proc is mounted");
    let numbers = release
        .split(['.', '-'])
        .map_while(|word| word.trim().parse::<u32>().ok());
    numbers.ge([major, minor])
}
