//! The rule file, as people save it.

use std::net::SocketAddr;
use std::path::Path;

use warmwire_host::rules::{Application, BadLine, MAX_FILE_SIZE, Rules, RulesError};
use warmwire_host::settings::{RuleFile, Settings};

const SAMPLE: &str = "\
# Règles
log min-level 9 destination syslog
application-id redis-* *
use vma tcp_client 198.51.100.7:6379:*:*   # the one exception
use os tcp_client 198.51.100.0/24:6000-7000
use os tcp_client *:*:203.0.113.9:*
use os tcp_client [2001:db8::]/32:22
use os udp_connect *:53:*:*
application-id * blue
use os tcp_server 198.51.100.1:80
";

fn parse(contents: impl AsRef<[u8]>, program: &str, id: Option<&str>) -> Result<Rules, BadLine> {
    Rules::parse(
        contents.as_ref(),
        Application {
            program: Some(program),
            id,
        },
    )
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn load(path: impl AsRef<Path>) -> Result<Rules, RulesError> {
    let rules = RuleFile::Named(path.as_ref().into());
    Rules::load(
        &Settings {
            rules,
            ..Settings::default()
        },
        None,
    )
}

#[test]
fn the_first_match_wins_and_no_match_means_offload() {
    let rules = parse(SAMPLE, "redis-cli", None).unwrap();
    for (remote, local, line) in [
        ("198.51.100.7:6379", "198.51.100.1:0", None),
        ("198.51.100.8:6379", "198.51.100.1:0", Some(5)),
        ("[::ffff:198.51.100.8]:7000", "198.51.100.1:0", Some(5)),
        ("198.51.100.8:7001", "198.51.100.1:0", None),
        ("203.0.113.2:53", "203.0.113.8:0", None),
        ("203.0.113.2:53", "203.0.113.9:0", Some(6)),
        ("[2001:db8:1::2]:22", "[2001:db8::1]:0", Some(7)),
    ] {
        let rule = rules.forbid_client(address(remote), address(local));
        assert_eq!(rule.map(|rule| rule.line), line, "{remote} from {local}");
    }
}

#[test]
fn a_group_applies_to_its_program_and_id() {
    let count = |program, id| parse(SAMPLE, program, id).unwrap().list().len();
    assert_eq!(count("nginx", None), 0);
    assert_eq!(count("nginx", Some("blue")), 1);
    assert_eq!(count("redis-server", Some("green")), 4);
    assert_eq!(count("redis-server", Some("blue")), 4);
}

#[test]
fn only_the_first_group_for_a_program_counts_even_if_it_is_declared_twice() {
    let rule = "use os tcp_server *:80";
    for (text, lines) in [
        (
            "application-id [m-o]ginx *|R|application-id * *|R",
            &[2][..],
        ),
        ("application-id [!n]* *|R|application-id * *|R", &[4]),
        ("application-id nginx *|application-id * *|R", &[]),
        (
            "application-id n* *|R|application-id * *|R|application-id n* *|R",
            &[2, 6],
        ),
        ("R|application-id nginx *|R|application-id * *|R", &[1, 5]),
        ("use os udp_connect *:53:*:*|application-id nginx *|R", &[]),
        ("log min-level 1|application-id nginx *|R", &[3]),
    ] {
        let rules = parse(text.replace('|', "\n").replace('R', rule), "nginx", None).unwrap();
        let found: Vec<_> = rules.list().iter().map(|rule| rule.line).collect();
        assert_eq!(found, lines, "{text}");
    }
}

#[test]
fn a_group_that_can_never_apply_is_pointed_out() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let notice = |text: &str| {
        std::fs::write(&file, text).unwrap();
        load(&file).unwrap().notice()
    };
    let hidden = notice("application-id * *\n\napplication-id nginx *\n").unwrap();
    assert!(hidden.contains(":3: this group never applies"), "{hidden}");
    let goes_on = "application-id nginx *\napplication-id * *\napplication-id nginx *\n";
    assert_eq!(notice(goes_on), None);
}

#[test]
fn xlios_json_is_refused_as_json() {
    for text in [
        "{\"acceleration_control\":{}}",
        "\u{feff}\r\n{\r\n  \"core\": {}\r\n}",
    ] {
        let bad = parse(text, "nginx", None).unwrap_err();
        assert!(bad.cause.contains("JSON") && bad.cause.contains("XLIO"));
    }
}

#[test]
fn a_wildcard_listener_matches_through_the_hosts_addresses() {
    let rules = parse(SAMPLE, "nginx", Some("blue")).unwrap();
    let own = [address("198.51.100.1:0").ip()];
    assert!(rules.forbid_server(address("[::]:80"), &own).is_some());
    assert!(rules.forbid_server(address("0.0.0.0:81"), &own).is_none());
    assert!(rules.forbid_server(address("0.0.0.0:80"), &[]).is_none());
    assert!(
        rules
            .forbid_server(address("203.0.113.2:80"), &own)
            .is_none()
    );
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{SAMPLE}")
            .encode_utf16()
            .flat_map(unit)
            .collect()
    };
    let variants: [Vec<u8>; 9] = [
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")).into(),
        SAMPLE.replace('\n', "\r").into(),
        SAMPLE.replace(' ', " \t\u{a0}").into(),
        SAMPLE.trim_end().into(),
        SAMPLE
            .replace("use os tcp", "USE Os TCP")
            .replace("application", "Application")
            .into(),
        SAMPLE
            .replace("/24:6000-7000", " / 24 : 6000 - 7000")
            .into(),
        SAMPLE.chars().map(|latin1| latin1 as u8).collect(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    let read = |contents: &[u8]| parse(contents, "redis-cli", Some("blue")).unwrap();
    for variant in variants {
        assert_eq!(read(&variant), read(SAMPLE.as_bytes()), "{variant:?}");
    }
}

#[test]
fn a_bad_line_is_named_even_in_another_programs_group() {
    for (line, cause) in [
        ("uses os tcp_server *:80", "\"uses\""),
        ("use kernel tcp_server *:80", "transport"),
        ("use os tcp *:80", "role"),
        ("use os tcp_server", "ADDRESS:PORT"),
        ("use os tcp_server *:65536", "\"65536\""),
        ("use os tcp_server *:90-80", "rising"),
        ("use os tcp_server *:80 81", "\"81\""),
        ("use os tcp_server *:080", "\"080\""),
        ("use os tcp_server *:80:*:81", "one `ADDRESS:PORT`"),
        ("use os tcp_server 198.51.100.256:80", "address"),
        ("use os tcp_server 198.51.100.0/33:80", "prefix"),
        ("use os tcp_client 2001:db8::1:80", "brackets"),
        ("application-id /usr/sbin/nginx *", "base name"),
        ("application-id nginx", "PROGRAM ID"),
        ("log min-level 1 use os tcp_server *:80", "destination"),
        ("\x1b[2J", "\\u{1b}[2J"),
    ] {
        let bad = parse(format!("{SAMPLE}{line}"), "curl", None).unwrap_err();
        assert!(
            bad.line == 11 && bad.cause.contains(cause),
            "{line}: {bad:?}"
        );
    }
}

#[test]
fn a_file_that_cannot_be_used_offloads_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rules");
    let refusal = || load(&path).unwrap_err().to_string();
    assert!(refusal().contains("No such file"));
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RUSR).unwrap();
    assert!(refusal().contains("regular file"));
    std::fs::remove_file(&path).unwrap();

    std::fs::write(&path, "#".repeat(MAX_FILE_SIZE)).unwrap();
    assert_eq!(load(&path).unwrap().file(), Some(path.as_path()));
    std::fs::write(&path, "#".repeat(MAX_FILE_SIZE + 1)).unwrap();
    assert!(refusal().contains("1 MiB"));
    std::fs::write(&path, "\nuse").unwrap();
    assert!(refusal().starts_with(&format!("{}:2: expected", path.display())));
    assert!(refusal().ends_with("nothing is offloaded"));
}
