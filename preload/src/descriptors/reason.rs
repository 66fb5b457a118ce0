//! Why a socket is the kernel's.
//!
//! A reason may name the option or rule behind it: `Reason::SocketOption.naming("TCP_MD5SIG")`.
//! `==` compares kinds, and so ignores the name. A pattern does not: match on [`Reason::kind`].

use std::fmt;

use super::reason_names::Name;
use crate::sys::settings::settings;

macro_rules! reasons {
    ($($name:ident => $text:literal,)*) => {
        /// Displays as the cause, and the cure where there is one.
        #[derive(Clone, Copy, Debug)]
        pub enum Reason {
            $(#[doc = $text] $name,)*
            /// One of the others, with the option or rule behind it.
            Named(Name),
        }

        impl Reason {
            /// Every kind.
            pub const ALL: &[Reason] = &[$(Reason::$name,)*];
            const IDENTIFIERS: &[&str] = &[$(stringify!($name),)*];
            const TEXTS: &[&str] = &[$($text,)*];

            /// Where its kind is in [`ALL`](Self::ALL).
            #[inline]
            fn kind_index(self) -> usize {
                enum Kind {
                    $($name,)*
                }
                match self {
                    $(Reason::$name => Kind::$name as usize,)*
                    Reason::Named(name) => name.kind.into(),
                }
            }
        }
    };
}

// Operators alert on each identifier's [code](Reason::code), so none may be renamed.
reasons! {
    NoOffload => "the process runs without offload; see the log",
    Local => "the peer is this host",
    PlainPeer => "the peer is this host, but has not offered shared memory; preload it too",
    PeerLeft => "the peer has left shared memory",
    Stalled => "its peer stopped reading, and the kernel has larger buffers than shared memory",
    Corrupt => "the peer damaged the memory that it shared",
    NoRoute => "no plain unicast route leads to the peer",
    Interface => "its interface is not offloaded",
    Firewall => "the firewall may drop, translate or alter it; WARMWIRE_BYPASS_FIREWALL=1 overrides",
    FirewallHandshake => "the firewall must see its handshake; it is offloaded once it is busy",
    Rule => "the rule file says so; `warmwire config` shows it",
    OwnPort => "its source port is shared, or could not be steered at bind",
    Brief => "it receives through the kernel until it proves to last",
    SharedPort => "a socket that this process does not steer shares its port",
    NoGroup => "it is bound to no group or port that its memberships could reach",
    NoPorts => "no reserved port is free for this destination",
    Limit => "a limit of the library was reached",
    Unseen => "the library did not see it or its listener being made",
    Memory => "the process has run out of memory; check `ulimit -v`",
    Steering => "its steering rule was refused",
    Overlap => "another listener has the same port on a wider or narrower address",
    NoNetAdmin => "listening on this backend needs CAP_NET_ADMIN",
    KernelAccepted => "the kernel accepted it: it arrived during `listen`, or while its slice of clients was moving",
    UnknownHolder => "a process that may lack the library holds its listener, so the kernel accepts",
    Balanced => "its listener's workers serve one client at a time, so the kernel picks an idle one",
    Overflow => "a busy or closing worker passed it to a sibling",
    SocketOption => "it uses a socket option that the library does not implement",
    Call => "it met a call or flag that the library does not implement",
    Urgent => "the program expects urgent data",
    Linger => "its close must wait for the peer (SO_LINGER)",
    Stdio => "it reached standard input, output or error, or stdio",
    Replaced => "dup2 put it in place of another open file, which stdio may still be using",
    Epoll => "it joined an epoll set in a way that the library cannot follow",
    Fork => "it is shared with a forked process",
    Clone => "it is shared with a process that the library cannot follow",
    Exec => "it survives an exec",
    FailedExec => "the process tried to exec",
    Passed => "it was passed to another process",
    Lent => "it was passed from one process to another",
    Exit => "the process is ending",
    Sandbox => "the process changed its namespaces or entered a sandbox",
    IoUring => "the program uses io_uring",
    RingFailed => "its ring failed",
    Rerouted => "its route or address moved to another interface",
    Asymmetric => "its peer's frames arrive on another interface than its own leave by",
    Unanswered => "its SYN got no answer, which may be arriving on another interface",
    ListenerLeft => "its listener was closed or shared, and too many connections remained",
    KeeperDied => "the keeper died",
    UnknownSibling => "a listener that is not offloaded with it shares its address (SO_REUSEPORT), so the kernel accepts",
}

impl Reason {
    /// One more than the greatest [`index`](Self::index).
    pub const INDICES: usize = Self::ALL.len() + Name::MOST;

    /// The same kind, with the option or rule behind it. A long name is cut short, and once the
    /// process has met [`Name::MOST`] names, new ones are left out. A known name takes no lock.
    pub fn naming(self, name: impl fmt::Display) -> Reason {
        Name::intern(self.kind_index() as u8, &name).map_or(self.kind(), Reason::Named)
    }

    /// The same without a name, for a `match`.
    #[inline]
    pub fn kind(self) -> Reason {
        Self::ALL[self.kind_index()]
    }

    /// The option or rule. It may be outside text.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Reason::Named(name) => Some(name.text()),
            _ => None,
        }
    }

    /// What its kind means.
    pub fn text(self) -> &'static str {
        Self::TEXTS[self.kind_index()]
    }

    /// Its kind's label in the statistics, such as `socket_option`.
    pub fn code(self) -> String {
        let mut code = String::new();
        for letter in Self::IDENTIFIERS[self.kind_index()].chars() {
            if letter.is_ascii_uppercase() && !code.is_empty() {
                code.push('_');
            }
            code.push(letter.to_ascii_lowercase());
        }
        code
    }

    /// A small number that tells both kind and name.
    #[inline]
    pub fn index(self) -> usize {
        match self {
            Reason::Named(name) => Self::ALL.len() + name.index(),
            _ => self.kind_index(),
        }
    }

    #[inline]
    pub fn from_index(index: usize) -> Option<Reason> {
        match index.checked_sub(Self::ALL.len()) {
            None => Some(Self::ALL[index]),
            Some(index) => Name::from_index(index).map(Reason::Named),
        }
    }

    /// Logs that the kernel carries something.
    pub fn log(self, what: fmt::Arguments) {
        if settings().require && self != Reason::Exit {
            tracing::warn!("{what} goes to the kernel: {self}");
        } else {
            tracing::debug!("{what} goes to the kernel: {self}");
        }
    }
}

impl PartialEq for Reason {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.kind_index() == other.kind_index()
    }
}

impl Eq for Reason {}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "{} ({name})", self.text()),
            None => f.write_str(self.text()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_name_shows_and_survives_packing_but_does_not_change_the_kind() {
        let named = Reason::SocketOption.naming(format_args!("TCP_{}", "MD5SIG"));
        assert_eq!(named, Reason::SocketOption);
        assert!(matches!(named.kind(), Reason::SocketOption));
        assert_eq!(named.code(), "socket_option");
        let unpacked = Reason::from_index(named.index()).unwrap();
        assert!(unpacked.to_string().ends_with("implement (TCP_MD5SIG)"));
        let again = |kind: Reason| kind.naming("TCP_MD5SIG").index();
        assert_eq!(again(Reason::SocketOption), named.index());
        assert_ne!(again(Reason::Call), named.index());
    }

    #[test]
    fn the_manual_has_exactly_the_codes() {
        let manual = include_str!("../../../docs/command.md");
        let (_, rest) = manual.split_once("| Kind of cause | Codes |").unwrap();
        let (table, _) = rest.split_once("\n\n").unwrap();
        let listed: BTreeSet<_> = table
            .split('`')
            .skip(1)
            .step_by(2)
            .map(String::from)
            .collect();
        let codes: BTreeSet<_> = Reason::ALL.iter().map(|reason| reason.code()).collect();
        let odd: Vec<_> = listed.symmetric_difference(&codes).collect();
        assert!(
            odd.is_empty(),
            "docs/command.md and the reasons differ in {odd:?}"
        );
    }
}
