//! The settings, as people type them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use warmwire_host::settings::{
    ALL, Execution, Origin, Prewarm, Profile, Reading, RuleFile, Settings, Spin, manual,
};
use warmwire_ring::Backend;

fn read(variables: &[(&str, &str)]) -> Reading {
    Reading::new(variables, Execution::Ordinary)
}

fn only_complaint(reading: &Reading) -> String {
    assert_eq!(reading.complaints.len(), 1, "{:?}", reading.complaints);
    reading.complaints[0].to_string()
}

#[test]
fn untidy_values_work_like_clean_ones() {
    let reading = read(&[
        ("WARMWIRE_PROFILE", " Throughput\r"),
        ("WARMWIRE_BACKEND", "\"XDP\""),
        ("WARMWIRE_INTERFACES", "eth0, Eth1 eth0,"),
        ("WARMWIRE_PREWARM", "OFF"),
        ("WARMWIRE_PEERS", "::ffff:198.51.100.2; [2001:DB8::2]"),
        ("WARMWIRE_SPIN_US", "' 25 us'"),
        ("WARMWIRE_LANES", "16"),
        ("WARMWIRE_SERVICE_CPU", "1023"),
        ("WARMWIRE_RULES", "None"),
        ("WARMWIRE_LOG", "Debug"),
        ("WARMWIRE_LOG_FILE", " /tmp/My Log "),
        ("WARMWIRE_REQUIRE", "Yes"),
        ("WARMWIRE_BYPASS_FIREWALL", "true"),
        ("WARMWIRE_VERBS_LIBRARY", "libsoftverbs.so"),
        ("PATH", "/bin"),
    ]);
    assert_eq!(reading.complaints, []);
    let expected = Settings {
        profile: Profile::Throughput,
        backend: Some(Backend::Xdp),
        interfaces: Some(vec!["eth0".into(), "Eth1".into()]),
        prewarm: Prewarm::Off,
        peers: vec![
            "198.51.100.2".parse().unwrap(),
            "2001:db8::2".parse().unwrap(),
        ],
        spin: Spin::For(Duration::from_micros(25)),
        lanes: 16,
        service_cpu: Some(1023),
        rules: RuleFile::None,
        application_id: None,
        offloaded_sockets: true,
        log: LevelFilter::DEBUG,
        log_file: Some("/tmp/My Log".into()),
        require: true,
        bypass_firewall: true,
        verbs_library: Some("libsoftverbs.so".into()),
    };
    assert_eq!(reading.settings, expected);
}

#[test]
fn an_empty_value_is_the_same_as_none() {
    let reading = read(&Vec::from_iter(
        ALL.iter().map(|setting| (setting.name, " ")),
    ));
    assert_eq!(reading.complaints, []);
    assert_eq!(reading.settings, Settings::default());
    assert_eq!(reading.settings.log, LevelFilter::WARN);
}

#[test]
fn a_variable_beats_the_profile_in_either_order() {
    let spin = |reading: &Reading| {
        let (_, origin) = reading
            .origins()
            .find(|(s, _)| s.name == "WARMWIRE_SPIN_US")
            .unwrap();
        (reading.settings.spin, origin)
    };
    let (profile, variable) = (("WARMWIRE_PROFILE", "latency"), ("WARMWIRE_SPIN_US", "0"));
    assert_eq!(
        spin(&read(&[profile])),
        (Spin::Forever, Origin::Profile(Profile::Latency))
    );
    for variables in [[profile, variable], [variable, profile]] {
        assert_eq!(
            spin(&read(&variables)),
            (Spin::For(Duration::ZERO), Origin::Environment)
        );
    }
}

#[test]
fn every_documented_word_and_every_default_is_accepted() {
    for setting in ALL {
        let default = setting.show(&Settings::default());
        for word in setting
            .values
            .split('`')
            .skip(1)
            .step_by(2)
            .chain([default.as_str()])
        {
            assert_eq!(read(&[(setting.name, word)]).show(setting), word);
        }
    }
}

#[test]
fn a_bad_value_is_named_with_the_valid_ones_and_the_default_is_used() {
    for (name, text) in [
        ("WARMWIRE_PROFILE", "fast"),
        ("WARMWIRE_BACKEND", "dpdk"),
        ("WARMWIRE_INTERFACES", "eth0,sixteen-letters-"),
        ("WARMWIRE_INTERFACES", ","),
        ("WARMWIRE_PEERS", "198.51.100.2,198.51.100.3:80"),
        ("WARMWIRE_SPIN_US", "10000001"),
        ("WARMWIRE_SPIN_US", "99999999999999999999999"),
        ("WARMWIRE_SPIN_US", "5ms"),
        ("WARMWIRE_SERVICE_CPU", "1024"),
        ("WARMWIRE_LANES", "0"),
        ("WARMWIRE_LANES", "17"),
        ("WARMWIRE_REQUIRE", "2"),
    ] {
        let reading = read(&[(name, text)]);
        assert_eq!(reading.settings, Settings::default());
        let values = ALL
            .iter()
            .find(|setting| setting.name == name)
            .unwrap()
            .values;
        let complaint = only_complaint(&reading);
        assert!(
            [name, text, values]
                .iter()
                .all(|part| complaint.contains(part)),
            "{complaint}"
        );
    }
    let reading = read(&[("WARMWIRE_SPIN_US", "x"), ("WARMWIRE_PROFILE", "latency")]);
    assert!(only_complaint(&reading).ends_with("using `forever`"));
}

#[test]
fn a_complaint_is_one_short_line_whatever_the_bytes() {
    let bytes = [b"\x1b[2J\n\xff".as_slice(), &[b'x'; 100_000]].concat();
    let name = [b"WARMWIRE_".as_slice(), &bytes].concat();
    for name in [b"WARMWIRE_LOG".as_slice(), &name] {
        let variable = (OsStr::from_bytes(name), OsStr::from_bytes(&bytes));
        let complaint = only_complaint(&Reading::new(&[variable], Execution::Ordinary));
        assert!(
            complaint.len() < 250 && !complaint.contains(char::is_control),
            "{complaint}"
        );
    }
}

#[test]
fn a_misspelt_variable_gets_a_suggestion() {
    for (typed, meant) in [
        ("WARMWIRE_PORFILE", "WARMWIRE_PROFILE"),
        ("WARMWIRE_INTERFACE", "WARMWIRE_INTERFACES"),
        ("WARMWIRE_LOGFILE", "WARMWIRE_LOG_FILE"),
        ("WARMWIRE_LOG_LEVEL", "WARMWIRE_LOG"),
        ("WARMWIRE_SPIN", "WARMWIRE_SPIN_US"),
        ("warmwire_backend", "WARMWIRE_BACKEND"),
    ] {
        let complaint = only_complaint(&read(&[(typed, "1")]));
        assert_eq!(
            complaint,
            format!("{typed} is not a setting; did you mean {meant}?")
        );
    }
    assert!(!only_complaint(&read(&[("WARMWIRE_COLOUR", "1")])).contains("did you mean"));
}

#[test]
fn secure_execution_ignores_what_would_lend_privilege() {
    for name in [
        "WARMWIRE_LOG_FILE",
        "WARMWIRE_RULES",
        "VMA_LOG_FILE",
        "XLIO_CONFIG_FILE",
        "VMA_APPLICATION_ID",
        "EF_LOG_FILE",
        "WARMWIRE_VERBS_LIBRARY",
        "WARMWIRE_BYPASS_FIREWALL",
    ] {
        let reading = Reading::new(&[(name, "1"), ("WARMWIRE_REQUIRE", "1")], Execution::Secure);
        assert_eq!(
            reading.settings,
            Settings {
                require: true,
                ..Settings::default()
            }
        );
        assert!(only_complaint(&reading).starts_with(&format!("{name} is ignored")));
    }
}

#[test]
fn libvmas_and_onloads_variables_stand_for_ours() {
    let log_file = format!("/tmp/vma.{}.%d", std::process::id());
    for (theirs, ours) in [
        (
            ("VMA_SPEC", "Ultra-Latency"),
            ("WARMWIRE_PROFILE", "latency"),
        ),
        (("VMA_SPEC", "624"), ("WARMWIRE_PROFILE", "efficient")),
        (("XLIO_SPEC", "nginx"), ("WARMWIRE_PROFILE", "throughput")),
        (("XLIO_SPEC", "2"), ("WARMWIRE_PROFILE", "latency")),
        (("VMA_RX_POLL", "-1"), ("WARMWIRE_SPIN_US", "forever")),
        (
            ("XLIO_SELECT_POLL", "100000000"),
            ("WARMWIRE_SPIN_US", "10000000"),
        ),
        (
            ("VMA_INTERNAL_THREAD_AFFINITY", "0x0C0"),
            ("WARMWIRE_SERVICE_CPU", "6"),
        ),
        (
            ("VMA_INTERNAL_THREAD_AFFINITY", "3-5,9"),
            ("WARMWIRE_SERVICE_CPU", "3"),
        ),
        (
            ("VMA_CONFIG_FILE", "/etc/a.conf"),
            ("WARMWIRE_RULES", "/etc/a.conf"),
        ),
        (("VMA_TRACELEVEL", "3"), ("WARMWIRE_LOG", "info")),
        (
            ("VMA_LOG_FILE", "/tmp/vma.%d.%d"),
            ("WARMWIRE_LOG_FILE", &log_file),
        ),
        (("VMA_EXCEPTION_HANDLING", "-2"), ("WARMWIRE_REQUIRE", "1")),
        (("XLIO_TCP_NODELAY", "1"), ("WARMWIRE_TCP_NODELAY", "1")),
        (("EF_POLL_USEC", "100000"), ("WARMWIRE_SPIN_US", "100000")),
        (("EF_POLL_USEC", "-1"), ("WARMWIRE_SPIN_US", "forever")),
        (
            ("EF_SPIN_USEC", "2000000000"),
            ("WARMWIRE_SPIN_US", "10000000"),
        ),
        (("EF_FORCE_TCP_NODELAY", "1"), ("WARMWIRE_TCP_NODELAY", "1")),
        (
            ("EF_INTERFACE_WHITELIST", "eth0 eth1"),
            ("WARMWIRE_INTERFACES", "eth0,eth1"),
        ),
        (
            ("EF_PERIODIC_TIMER_CPU", "3"),
            ("WARMWIRE_SERVICE_CPU", "3"),
        ),
        (
            ("EF_PERIODIC_TIMER_CPU", "-1"),
            ("WARMWIRE_SERVICE_CPU", "any"),
        ),
        (
            ("EF_LOG_FILE", "/tmp/log"),
            ("WARMWIRE_LOG_FILE", "/tmp/log"),
        ),
        (("EF_NO_FAIL", "0"), ("WARMWIRE_REQUIRE", "1")),
    ] {
        let reading = read(&[theirs]);
        assert_eq!(reading.complaints, []);
        assert_eq!(reading.settings, read(&[ours]).settings, "{theirs:?}");
        let (setting, origin) = reading
            .origins()
            .find(|(setting, _)| setting.name == ours.0)
            .unwrap();
        assert_eq!(reading.show(setting), ours.1);
        assert_eq!(origin, Origin::Translated(theirs.0.into()));
    }
}

#[test]
fn a_latency_spec_switches_nagle_off_unless_a_variable_says_otherwise() {
    let nodelay = |variables: &[(&str, &str)]| read(variables).configuration().tcp_nodelay;
    for spec in ["Latency", "ultra-latency", "15", "nvme_bf3"] {
        let reading = read(&[("VMA_SPEC", spec)]);
        let mut origins = reading.origins();
        let (_, origin) = origins
            .find(|(it, _)| it.name.ends_with("NODELAY"))
            .unwrap();
        assert!(reading.configuration().tcp_nodelay, "{spec}");
        assert_eq!(origin, Origin::Translated("VMA_SPEC".into()));
        assert!(!nodelay(&[("VMA_SPEC", spec), ("VMA_TCP_NODELAY", "0")]));
        assert!(!nodelay(&[
            ("VMA_SPEC", spec),
            ("WARMWIRE_TCP_NODELAY", "0")
        ]));
    }
    assert!(!nodelay(&[("VMA_SPEC", "multi_ring_latency")]));
    assert!(!nodelay(&[("WARMWIRE_PROFILE", "latency")]));
}

#[test]
fn onloads_switches_and_precedence_hold() {
    let offloads = |variable| read(&[variable]).settings.offloaded_sockets;
    assert!(offloads(("EF_TCP", "1")) && offloads(("EF_DONT_ACCELERATE", "0")));
    assert!(!offloads(("EF_TCP", "0")) && !offloads(("EF_DONT_ACCELERATE", "1")));
    assert!(!offloads(("EF_DONT_ACCELERATE", "l")));
    let both = read(&[("EF_POLL_USEC", "7"), ("EF_SPIN_USEC", "9")]);
    assert_eq!(both.settings.spin, Spin::For(Duration::from_micros(9)));
    let unloaded = read(&[("EF_LOAD_ENV", "0"), ("EF_TCP", "0"), ("EF_PIO", "1")]);
    assert_eq!(
        (unloaded.settings, unloaded.complaints),
        (Settings::default(), vec![])
    );
}

#[test]
fn ours_win_and_one_line_lists_those_without_a_meaning() {
    let reading = read(&[
        ("XLIO_TSO", "on"),
        ("VMA_SPEC", "latency"),
        ("WARMWIRE_PROFILE", "efficient"),
        ("VMA_RX_BUFS", "1024"),
        ("EF_TCP_FASTSTART_INIT", "0"),
        ("EF_SPEC", "latency"),
    ]);
    assert_eq!(reading.settings, Profile::Efficient.settings());
    assert!(
        only_complaint(&reading)
            .ends_with("ignored: EF_SPEC, EF_TCP_FASTSTART_INIT, VMA_RX_BUFS, XLIO_TSO")
    );
    assert!(!reading.complaints[0].is_mistake());
}

#[test]
fn a_bad_value_of_libvmas_is_reported_under_its_own_name() {
    for (name, text) in [
        ("VMA_SPEC", "fast"),
        ("XLIO_RX_POLL", "-2"),
        ("EF_POLL_USEC", "100ms"),
        ("EF_FORCE_TCP_NODELAY", "2"),
        ("VMA_INTERNAL_THREAD_AFFINITY", "0x0"),
        ("VMA_INTERNAL_THREAD_AFFINITY", "4096"),
    ] {
        let reading = read(&[(name, text)]);
        assert_eq!(reading.settings, Settings::default());
        assert!(only_complaint(&reading).starts_with(&format!("{name}=\"{text}\" is not valid")));
    }
    assert!(
        !read(&[("VMA_OFFLOADED_SOCKETS", "O")])
            .settings
            .offloaded_sockets
    );
}

#[test]
fn the_manual_matches_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, manual()).unwrap();
    }
    let page = std::fs::read_to_string(path).unwrap();
    assert!(
        page == manual(),
        "docs/settings.md is stale: run this test with UPDATE_DOCS=1"
    );
}
