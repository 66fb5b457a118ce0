//! `warmwire bench verify` passes what works, and names each fault that a test puts in its way.

use std::net::IpAddr;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use warmwire_harness::{
    Backend, Host, PATIENCE, Pair, Routed, SERVER_V4, SERVER_V6, TimeLimit, library, run,
    time_limit,
};

use crate::scene::warmwire;

const STREAM_CHECKS: [&str; 5] = [
    "frame-sizes",
    "large-sizes",
    "mixed-sizes",
    "checksums",
    "offloaded",
];

struct Verify {
    command: Command,
    directory: TempDir,
    /// The command that runs `warmwire` on a real host, if any.
    wrapper: String,
    _limit: TimeLimit,
}

struct Report {
    json: Value,
    stderr: String,
}

impl Verify {
    /// On the command's own test hosts.
    fn new(words: &[&str]) -> Self {
        let mut command = warmwire(&["bench", "verify", "--messages", "400"]);
        let directory = tempfile::tempdir().unwrap();
        command.args(words).current_dir(&directory);
        Self {
            command,
            directory,
            wrapper: String::new(),
            _limit: time_limit(PATIENCE * 2),
        }
    }

    /// Has it take these for real hosts, which it reaches through a stand-in for ssh.
    fn between(mut self, client: &Host, server: &Host, address: impl Into<IpAddr>) -> Self {
        let ssh = self.directory.path().join("ssh");
        std::fs::write(ssh, "exec nsenter --net=\"$1\" sh -c \"$2\"").unwrap();
        self.command
            .args([
                "--shell",
                "sh ssh",
                "--address",
                &address.into().to_string(),
            ])
            .args([
                "--client",
                &client.netns_path(),
                "--server",
                &server.netns_path(),
            ])
            .args([
                "--remote-command",
                &format!("{} '{}'", self.wrapper, library("warmwire").display()),
            ]);
        self
    }

    /// Through a router that applies an nftables rule, to frames no longer than the MTU.
    fn through(backend: &str, rule: &str) -> Report {
        let net = Routed::new();
        net.disable_segmentation();
        // The client's frames then carry finished checksums, which the server checks.
        net.client.sh("ethtool -K eth0 tx off");
        net.router.sh(&format!(
            "nft 'add table inet fault
                  add chain inet fault forward {{ type filter hook forward priority 0; }}
                  add rule inet fault forward {rule}'"
        ));
        let verify = Self::new(&["--backend", backend]);
        verify
            .between(&net.client, &net.server, Routed::SERVER_V4)
            .with_software_device()
            .report()
    }

    fn with_software_device(self) -> Self {
        self.env(
            "WARMWIRE_VERBS_LIBRARY",
            library("libsoftverbs.so").to_str().unwrap(),
        )
    }

    fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    fn report(mut self) -> Report {
        let done = run(self.command.arg("--json"));
        let json: Value = serde_json::from_str(&done.stdout).unwrap_or_else(|_| panic!("{done:?}"));
        assert_eq!(
            done.status.code(),
            Some(i32::from(json["passed"] != true)),
            "{done:?}"
        );
        Report {
            json,
            stderr: done.stderr,
        }
    }
}

impl Report {
    /// `check` is the backend, the host and the check's name.
    #[track_caller]
    fn expect(&self, check: &str, verdict: &str, detail: &str) {
        let mut rows = self.json["checks"].as_array().unwrap().iter();
        let row = rows.find(|row| {
            check
                .split(' ')
                .eq(["backend", "on", "check"].map(|key| row[key].as_str().unwrap()))
        });
        let row = row.unwrap_or_else(|| panic!("no {check} in {:#}", self.json));
        assert!(
            row["verdict"] == verdict && row["detail"].as_str().unwrap().contains(detail),
            "{row}\n{}",
            self.stderr
        );
    }

    #[track_caller]
    fn expect_overall(&self, passed: bool) {
        assert_eq!(
            self.json["passed"], passed,
            "{:#}\n{}",
            self.json, self.stderr
        );
    }
}

#[test]
fn each_backend_passes_on_test_hosts() {
    let report = Verify::new(&[]).report();
    report.expect_overall(true);
    let mut backends = vec![("verbs", "with seg"), ("packet", "with seg")];
    if Backend::Xdp.available() {
        backends.push(("xdp", "without seg"));
        report.expect("xdp client ring", "passed", "copy mode");
        report.expect("xdp client checksums", "passed", "");
    }
    for (backend, segmentation) in backends {
        for host in ["client", "server"] {
            report.expect(
                &format!("{backend} {host} rule-block"),
                "passed",
                "the 16 inside",
            );
            report.expect(
                &format!("{backend} {host} rule-mask"),
                "passed",
                "the 1 inside",
            );
            report.expect(
                &format!("{backend} {host} rule-flow"),
                "passed",
                "the 1 inside",
            );
        }
        for host in ["client", "server", "both"] {
            report.expect(
                &format!("{backend} {host} frame-sizes"),
                "passed",
                "of 1 to 1448 bytes",
            );
            report.expect(
                &format!("{backend} {host} large-sizes"),
                "passed",
                segmentation,
            );
            report.expect(
                &format!("{backend} {host} mixed-sizes"),
                "passed",
                "400 messages",
            );
            report.expect(&format!("{backend} {host} offloaded"), "passed", "opened 0");
        }
    }
    report.expect("verbs client checksums", "skipped", "veth");
    report.expect("packet client checksums", "skipped", "veth");
    assert_eq!(report.json["rings"][0]["modelled"], true);
    assert_eq!(report.json["server"]["driver"], "veth");
}

#[test]
fn verbs_passes_on_the_real_mlx5_provider() {
    let net = Pair::new();
    let mut verify = Verify::new(&["--backend", "verbs"]);
    verify.wrapper = format!(
        "'{}' --card connectx-4-lx",
        library("with-connectx").display()
    );
    let report = verify.between(&net.client, &net.server, SERVER_V4).report();
    report.expect_overall(true);
    report.expect("verbs client ring", "passed", "libmlx5.so");
    report.expect("verbs server rule-mask", "passed", "");
    report.expect("verbs both large-sizes", "passed", "with seg");
    assert_eq!(report.json["rings"][0]["modelled"], true);
}

#[test]
fn real_hosts_get_no_xdp_program_unasked() {
    let net = Pair::new();
    for host in [&net.client, &net.server] {
        host.sh("ip link set eth0 mtu 4000");
    }
    net.client.sh("ethtool -K eth0 tx off");
    let verify = Verify::new(&[]).between(&net.client, &net.server, SERVER_V6);
    let text = run(&mut { verify.command }).success().stdout;
    let rows: Vec<_> = text
        .lines()
        .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    for start in [
        "xdp client all skipped attaching an XDP program restarts the link",
        "xdp server all skipped attaching",
        "xdp both all skipped attaching",
        "verbs client all skipped verbs backend on eth0: ",
        "packet server rule-mask passed",
        "packet both frame-sizes passed 3928 messages each way",
        "packet client checksums passed",
        "Passed: 21 passed, 0 failed, 48 skipped.",
    ] {
        assert!(
            rows.iter().any(|row| row.starts_with(start)),
            "no {start:?} in\n{text}"
        );
    }
}

#[test]
fn xdp_on_real_hosts_comes_with_a_warning_and_leaves_other_interfaces_alone() {
    if !Backend::Xdp.available() {
        return;
    }
    let (net, other) = (Pair::new(), Host::new());
    net.client.link("eth1", &other, "eth0", "");
    net.client.sh("ip address add 203.0.113.1/24 dev eth1");
    let verify = Verify::new(&["--backend", "xdp"]).env("WARMWIRE_LOG", "info");
    let report = verify.between(&net.client, &net.server, SERVER_V4).report();
    report.expect_overall(true);
    let log = &report.stderr;
    assert!(
        log.contains("the client's eth0 and the server's eth0 may go down"),
        "{log}"
    );
    assert!(
        log.matches("eth0").count() > 2 && !log.contains("eth1"),
        "{log}"
    );
}

#[test]
fn a_backend_that_could_not_run_is_no_success() {
    let report = Verify::new(&["--backend", "verbs,packet"])
        .env("SOFTVERBS_INTERFACES", "none")
        .report();
    report.expect("verbs client ring", "skipped", "verbs backend on eth0");
    report.expect("packet both offloaded", "passed", "");
    report.expect_overall(false);
    assert!(
        report.json["summary"]
            .as_str()
            .unwrap()
            .ends_with("but verbs could not be checked")
    );
}

#[test]
fn a_card_that_refuses_masks_fails_that_check_alone() {
    let report = Verify::new(&["--backend", "verbs"])
        .env("SOFTVERBS_MASKS", "exact")
        .report();
    report.expect("verbs server rule-mask", "failed", "takes no port masks");
    report.expect("verbs server rule-block", "passed", "");
    report.expect("verbs server rule-flow", "passed", "");
    report.expect("verbs both offloaded", "passed", "");
    report.expect_overall(false);
}

#[test]
fn streams_that_stayed_on_the_kernel_pass_nothing() {
    let verify = Verify::new(&["--backend", "packet"]).env("WARMWIRE_RULES", "rules");
    std::fs::write(
        verify.directory.path().join("rules"),
        "use os tcp_client *:*",
    )
    .unwrap();
    let report = verify.report();
    report.expect(
        "packet client offloaded",
        "failed",
        "the client's kernel has 1 of 1 connections",
    );
    for check in &STREAM_CHECKS[..4] {
        report.expect(&format!("packet client {check}"), "skipped", "");
    }
    report.expect("packet server offloaded", "passed", "");
    report.expect_overall(false);
}

#[test]
fn a_stream_that_is_handed_off_midway_fails_the_proof() {
    let report = Verify::new(&["--backend", "verbs"])
        .env("SOFTVERBS_FAULT", "device_fatal:500")
        .report();
    report.expect("verbs server frame-sizes", "skipped", "did not carry all");
    report.expect(
        "verbs server offloaded",
        "failed",
        "the server's kernel has 1 of 1",
    );
    report.expect_overall(false);
}

#[test]
fn a_queue_error_shows_although_the_ring_recovers() {
    let report = Verify::new(&["--backend", "verbs"])
        .env("SOFTVERBS_FAULT", "qp_error:500")
        .report();
    report.expect(
        "verbs client frame-sizes",
        "failed",
        "the client's card reported errors",
    );
    report.expect_overall(false);
}

/// On veth nobody checks the server's offloaded checksums, so the changed byte reaches the program,
/// as when a card sends the wrong bytes under a valid checksum.
#[test]
fn a_wrong_byte_is_named_with_its_message() {
    // 52 bytes of IP and TCP headers, of which TCP has 32.
    let report = Verify::through(
        "packet",
        "ip saddr 203.0.113.2 ip length 752 @th,336,8 set 0",
    );
    for host in ["client", "server", "both"] {
        let wanted = "message 700 to the client, of 700 bytes: the byte at offset 10 is 0x00";
        report.expect(&format!("packet {host} frame-sizes"), "failed", wanted);
        report.expect(
            &format!("packet {host} large-sizes"),
            "skipped",
            "an earlier check failed",
        );
    }
    report.expect_overall(false);
}

#[test]
fn bad_checksums_show_although_tcp_repairs_them() {
    // Every second frame of this length, so each retransmission gets through.
    let rule = "ip saddr 198.51.100.1 ip length 752 numgen inc mod 2 0 @th,336,32 set 0";
    let report = Verify::through("verbs", rule);
    report.expect("verbs client frame-sizes", "passed", "");
    report.expect(
        "verbs client checksums",
        "failed",
        "the server's kernel found",
    );
    report.expect("verbs both checksums", "failed", "the server's ring got");
    report.expect_overall(false);
}

#[test]
fn lost_long_frames_show_whether_or_not_the_sender_gets_around_them() {
    let report = Verify::through("packet", "ip saddr 198.51.100.1 ip length 1500 drop");
    let stall =
        "message 1448 to the server, of 1448 bytes: 0 bytes arrived, and then nothing for 10 s";
    report.expect("packet server frame-sizes", "failed", stall);
    report.expect(
        "packet client frame-sizes",
        "failed",
        "so it sent shorter ones",
    );
    report.expect_overall(false);
}

#[test]
fn bad_input_is_named() {
    let net = Pair::new();
    let between = |address: [u8; 4]| Verify::new(&[]).between(&net.client, &net.server, address);
    for (mut verify, wanted) in [
        (
            Verify::new(&["--port", "65530"]),
            "--port 65530 is too high",
        ),
        (
            between([203, 0, 113, 9]),
            "the client: cannot reach 203.0.113.9: there is no route",
        ),
        (
            between([198, 51, 100, 9]),
            "the server: cannot reach 198.51.100.1 from 198.51.100.9",
        ),
    ] {
        let done = run(&mut verify.command);
        assert!(
            done.status.code() == Some(1) && done.stderr.contains(wanted),
            "{done:?}"
        );
    }
}
