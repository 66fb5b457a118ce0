//! Why a TCP socket is the kernel's.

use std::fmt;

use crate::sys::settings::settings;

macro_rules! reasons {
    ($($name:ident => $text:literal,)*) => {
        /// Displays as the cause, and the cure where there is one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $text] $name,)*
        }

        impl Reason {
            pub const ALL: &[Reason] = &[$(Reason::$name,)*];

            pub fn text(self) -> &'static str {
                match self {
                    $(Reason::$name => $text,)*
                }
            }
        }
    };
}

reasons! {
    NoOffload => "the process runs without offload; see the log",
    Local => "the peer is this host",
    NoRoute => "no plain unicast route leads to the peer",
    Interface => "its interface is not offloaded",
    Firewall => "the host filters or translates traffic; WARMWIRE_BYPASS_FIREWALL=1 overrides",
    Rule => "the rule file says so; `warmwire config` shows it",
    OwnPort => "it connects from a port of its own; bind to port 0 instead",
    NoPorts => "no reserved port is free for this destination",
    Limit => "a limit of the library was reached",
    Memory => "the process has run out of memory; check `ulimit -v`",
    Steering => "its steering rule was refused",
    Overlap => "another listener has the same port on a wider or narrower address",
    NoNetAdmin => "listening on this backend needs CAP_NET_ADMIN",
    KernelAccepted => "the kernel accepted it: it came by another interface, or between workers",
    Overflow => "a busy or closing worker passed it to a sibling",
    SocketOption => "it uses a socket option that the library does not implement",
    Call => "it met a call or flag that the library does not implement",
    Urgent => "the program expects urgent data",
    Linger => "its close must wait for the peer (SO_LINGER)",
    Stdio => "it reached standard input, output or error, or stdio",
    Replaced => "dup2 put it in place of another open file, which stdio may still be using",
    Epoll => "it joined an epoll set in a way that the library cannot follow",
    Fork => "it is shared with a forked process",
    Exec => "it survives an exec",
    Passed => "it was passed to another process",
    Exit => "the process is ending",
    Sandbox => "the process changed its namespaces or entered a sandbox",
    IoUring => "the program uses io_uring",
    RingFailed => "its ring failed",
    Rerouted => "its route or address moved to another interface",
    Unanswered => "its SYN got no answer, which may be arriving on another interface",
    ListenerLeft => "its listener was closed or shared, and too many connections remained",
    KeeperDied => "the keeper died",
}

impl Reason {
    /// Logs that the kernel carries something.
    pub fn log(self, what: fmt::Arguments) {
        if settings().require && self != Reason::Exit {
            tracing::warn!("{what} goes to the kernel: {self}");
        } else {
            tracing::debug!("{what} goes to the kernel: {self}");
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}
