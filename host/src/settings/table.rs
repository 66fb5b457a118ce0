//! The declaration of every setting.

use std::ffi::OsStr;
use std::path::PathBuf;

use super::value::{self, BACKENDS, LEVELS, PREWARM, PROFILES, SWITCH, word, word_for};
use super::{Configuration, RuleFile, Settings, Spin};

/// One variable. Its default is what it shows for [`Settings::default`].
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The variable's full name.
    pub name: &'static str,
    /// Its type and range, in words that can follow "expected".
    pub values: &'static str,
    /// What it does.
    pub help: &'static str,
    /// It would lend the process's privilege to the caller, so secure execution ignores it.
    pub needs_trust: bool,
    parse: fn(&mut Configuration, &OsStr) -> Option<()>,
    print: fn(&Configuration) -> String,
}

impl Setting {
    /// Like [`show_in`](Self::show_in), with defaults for what `settings` lacks.
    pub fn show(&self, settings: &Settings) -> String {
        self.show_in(&settings.clone().into())
    }

    /// This setting's value in `configuration`. It is outside text: escape it for a terminal.
    pub fn show_in(&self, configuration: &Configuration) -> String {
        (self.print)(configuration)
    }

    /// Returns false, and changes nothing, if `text` is not valid.
    pub(super) fn set(&self, configuration: &mut Configuration, text: &OsStr) -> bool {
        (self.parse)(configuration, text).is_some()
    }
}

/// The first fourteen of [`ALL`]. Its length is part of its type, so it cannot grow.
pub static TABLE: [Setting; 14] = *ALL.first_chunk().unwrap();

/// Every setting. The profile is first because it resets all the others.
pub const ALL: &[Setting] = &[
    Setting {
        name: "WARMWIRE_PROFILE",
        values: "`default`, `latency`, `throughput` or `efficient`",
        help: "The defaults for the other settings.",
        needs_trust: false,
        parse: |all, text| word(PROFILES, text).map(|profile| *all = profile.settings().into()),
        print: |all| all.profile.to_string(),
    },
    Setting {
        name: "WARMWIRE_BACKEND",
        values: "`auto`, `verbs`, `xdp` or `packet`",
        help: "How frames reach the interface. `auto` takes `verbs` where a card has it, and else \
               `packet`. `xdp` may restart the link, so it is used only when named.",
        needs_trust: false,
        parse: |all, text| word(BACKENDS, text).map(|backend| all.backend = backend),
        print: |all| word_for(BACKENDS, &all.backend).into(),
    },
    Setting {
        name: "WARMWIRE_INTERFACES",
        values: "`all`, or a list of interface names of up to 15 bytes each",
        help: "The interfaces to offload. `all` is every suitable Ethernet interface with more than a link-local IPv6 address.",
        needs_trust: false,
        parse: |all, text| value::interfaces(text).map(|names| all.interfaces = names),
        print: |all| {
            all.interfaces
                .as_ref()
                .map_or("all".into(), |names| names.join(","))
        },
    },
    Setting {
        name: "WARMWIRE_PREWARM",
        values: "`auto`, `always` or `off`",
        help: "When rings are opened: before `main` if the program can open sockets (`auto`), \
               before `main` in any program (`always`), or on demand (`off`).",
        needs_trust: false,
        parse: |all, text| word(PREWARM, text).map(|prewarm| all.prewarm = prewarm),
        print: |all| word_for(PREWARM, &all.prewarm).into(),
    },
    Setting {
        name: "WARMWIRE_PEERS",
        values: "`none`, or a list of IPv4 and IPv6 addresses without ports",
        help: "Peers whose MAC addresses are resolved at start. Gateways always are.",
        needs_trust: false,
        parse: |all, text| value::addresses(text).map(|peers| all.peers = peers),
        print: |all| match all.peers.as_slice() {
            [] => "none".into(),
            peers => peers
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(","),
        },
    },
    Setting {
        name: "WARMWIRE_SPIN_US",
        values: "0 to 10000000 microseconds, or `forever`",
        help: "How long a waiting call polls the ring before it sleeps.",
        needs_trust: false,
        parse: |all, text| value::spin(text).map(|spin| all.spin = spin),
        print: |all| match all.spin {
            Spin::For(budget) => budget.as_micros().to_string(),
            Spin::Forever => "forever".into(),
        },
    },
    Setting {
        name: "WARMWIRE_LANES",
        values: "1 to 16",
        help: "Lanes for each interface. A lane is a ring with a TCP stack of its own: give each busy \
               thread one.",
        needs_trust: false,
        parse: |all, text| value::lanes(text).map(|lanes| all.lanes = lanes),
        print: |all| all.lanes.to_string(),
    },
    Setting {
        name: "WARMWIRE_SERVICE_CPU",
        values: "`any`, or a CPU number from 0 to 1023",
        help: "The CPU for the service thread, which runs TCP timers while the program makes no socket call.",
        needs_trust: false,
        parse: |all, text| value::cpu(text).map(|cpu| all.service_cpu = cpu),
        print: |all| all.service_cpu.map_or("any".into(), |cpu| cpu.to_string()),
    },
    Setting {
        name: "WARMWIRE_RULES",
        values: "`auto`, `none`, or a path",
        help: "A file of rules, in the format of `libvma.conf`, that keep chosen sockets on the \
               kernel. `auto` takes `/etc/libvma.conf` or `/etc/libxlio.conf` if there is one.",
        needs_trust: true,
        parse: |all, text| {
            all.rules = value::rule_file(text);
            Some(())
        },
        print: |all| match &all.rules {
            RuleFile::Auto => "auto".into(),
            RuleFile::None => "none".into(),
            RuleFile::Named(path) => path.display().to_string(),
        },
    },
    Setting {
        name: "WARMWIRE_LOG",
        values: "`off`, `error`, `warn`, `info`, `debug` or `trace`",
        help: "The least severe messages that are logged.",
        needs_trust: false,
        parse: |all, text| word(LEVELS, text).map(|level| all.log = level),
        print: |all| word_for(LEVELS, &all.log).into(),
    },
    Setting {
        name: "WARMWIRE_LOG_FILE",
        values: "`stderr`, or a path",
        help: "Where the log goes.",
        needs_trust: true,
        parse: |all, text| {
            all.log_file = (!text.eq_ignore_ascii_case("stderr")).then(|| text.into());
            Some(())
        },
        print: |all| path_or(&all.log_file, "stderr"),
    },
    Setting {
        name: "WARMWIRE_REQUIRE",
        values: "`0`, `1` or `all`",
        help: "With `1`, fail at start rather than run without offload, and log each socket that goes \
               to the kernel. With `all`, a `connect` or `listen` that would stay on the kernel also \
               fails, with `EPERM`.",
        needs_trust: false,
        parse: |all, text| {
            let is_all = text.eq_ignore_ascii_case("all");
            (all.require, all.require_all) = (is_all || word(SWITCH, text)?, is_all);
            Some(())
        },
        print: |all| match all.require_all {
            true => "all".into(),
            false => word_for(SWITCH, &all.require).into(),
        },
    },
    Setting {
        name: "WARMWIRE_BYPASS_FIREWALL",
        values: "`0` or `1`",
        help: "Offload even the connections that the firewall may drop, translate or alter. \
               They then skip its rules, NAT and IPsec.",
        needs_trust: true,
        parse: |all, text| word(SWITCH, text).map(|on| all.bypass_firewall = on),
        print: |all| word_for(SWITCH, &all.bypass_firewall).into(),
    },
    Setting {
        name: "WARMWIRE_VERBS_LIBRARY",
        values: "a path, or the name of a shared library",
        help: "The library that provides the verbs.",
        needs_trust: true,
        parse: |all, text| {
            all.verbs_library = Some(text.into());
            Some(())
        },
        print: |all| path_or(&all.verbs_library, "libibverbs.so.1"),
    },
    Setting {
        name: "WARMWIRE_TCP_NODELAY",
        values: "`0` or `1`",
        help: "Start each TCP socket with `TCP_NODELAY` set, which switches Nagle's algorithm off.",
        needs_trust: false,
        parse: |all, text| word(SWITCH, text).map(|on| all.tcp_nodelay = on),
        print: |all| word_for(SWITCH, &all.tcp_nodelay).into(),
    },
    Setting {
        name: "WARMWIRE_TRUST_IO_URING",
        values: "`0` or `1`",
        help: "Offload although the library cannot see the program's io_uring requests. Those must \
               then never name a TCP or UDP socket, or an epoll set.",
        needs_trust: true,
        parse: |all, text| word(SWITCH, text).map(|on| all.trust_io_uring = on),
        print: |all| word_for(SWITCH, &all.trust_io_uring).into(),
    },
    Setting {
        name: "WARMWIRE_SAME_HOST",
        values: "`0` or `1`",
        help: "Move busy connections between two preloaded programs on this host to shared memory.",
        needs_trust: false,
        parse: |all, text| word(SWITCH, text).map(|on| all.avoids_shared_memory = !on),
        print: |all| word_for(SWITCH, &all.same_host()).into(),
    },
    Setting {
        name: "WARMWIRE_UDP",
        values: "`0` or `1`",
        help: "Offload UDP and multicast. With `0`, no UDP socket is touched.",
        needs_trust: false,
        parse: |all, text| word(SWITCH, text).map(|on| all.avoids_udp = !on),
        print: |all| word_for(SWITCH, &all.udp()).into(),
    },
];

fn path_or(path: &Option<PathBuf>, default: &str) -> String {
    path.as_ref()
        .map_or(default.into(), |path| path.display().to_string())
}
