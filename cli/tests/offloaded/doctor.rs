//! `warmwire doctor`, in test hosts.

use std::process::Command;

use serde_json::Value;
use warmwire_harness::{Backend, Host, Pair, connectx, library, run};

/// The one that has the library beside it.
fn doctor(host: &Host, before: &[&str]) -> Command {
    let mut command = host.command("env");
    command.args(before).arg(library("warmwire")).arg("doctor");
    command
}

fn diagnose(command: &mut Command, status: i32) -> Value {
    let done = run(command.arg("--json"));
    assert_eq!(done.status.code(), Some(status), "{done:?}");
    serde_json::from_str(&done.stdout).unwrap()
}

#[track_caller]
fn finding<'a>(section: &'a Value, check: &str) -> &'a Value {
    let mut findings = section["findings"].as_array().unwrap().iter();
    findings
        .find(|finding| finding["check"] == check)
        .unwrap_or_else(|| panic!("no {check} in {section:#}"))
}

#[test]
fn it_names_the_backend_and_why_not_a_better_one() {
    let net = Pair::new();
    let report = diagnose(&mut doctor(&net.client, &[]), 0);
    let eth0 = &report["sections"][1];
    assert_eq!(
        (&eth0["interface"], &eth0["backend"]),
        (&"eth0".into(), &"packet".into())
    );
    let passed_over = finding(eth0, "backend");
    assert!(
        passed_over["text"]
            .as_str()
            .unwrap()
            .starts_with("not verbs")
            && passed_over["cure"].is_string()
    );
    assert!(
        finding(eth0, "driver")["text"]
            .as_str()
            .unwrap()
            .starts_with("veth")
    );
}

#[test]
fn xdp_is_judged_without_attaching_or_binding() {
    if !Backend::Xdp.available() {
        return;
    }
    let net = Pair::new();
    for (setting, backend) in [("auto", "packet"), ("xdp", "xdp")] {
        let setting = format!("WARMWIRE_BACKEND={setting}");
        let mut traced = doctor(&net.client, &[&setting, "strace", "-e", "trace=bpf,bind"]);
        let done = run(traced.arg("--json")).success();
        let report: Value = serde_json::from_str(&done.stdout).unwrap();
        assert_eq!(report["sections"][1]["backend"], backend);
        let calls = done.stderr;
        assert_eq!(calls.contains("BPF_PROG_LOAD"), backend == "xdp", "{calls}");
        assert!(
            !calls.contains("BPF_LINK_CREATE") && !calls.contains("AF_XDP"),
            "{calls}"
        );
    }
}

#[test]
fn each_obstacle_is_a_problem_with_a_cure() {
    let net = Pair::new();
    let expect_problem = |before: &[&str], check| {
        let report = diagnose(&mut doctor(&net.client, before), 1);
        let found = finding(&report["sections"][0], check);
        assert!(
            found["level"] == "problem" && found["cure"].is_string(),
            "{found}"
        );
    };
    expect_problem(&["setpriv", "--bounding-set", "-all"], "capabilities");
    expect_problem(&["setarch", "--uname-2.6"], "system");
    expect_problem(&["WARMWIRE_RULES=/absent"], "rules");
    net.client.sh("nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; policy drop; }'");
    expect_problem(&[], "firewall");
    diagnose(&mut doctor(&net.client, &["WARMWIRE_BYPASS_FIREWALL=1"]), 0);
    net.client
        .sh("nft add rule inet wall in ct state established accept");
    diagnose(&mut doctor(&net.client, &[]), 0);
}

#[test]
fn a_hostile_interface_name_is_escaped_and_a_pipe_gets_no_colour() {
    let net = Pair::new();
    run(net
        .client
        .command("ip")
        .args(["link", "add", "a\x1b[2J;b", "type", "veth"]))
    .success();
    let text = run(&mut doctor(&net.client, &[])).success().stdout;
    assert!(
        !text.contains('\x1b') && text.contains("dev 'a\\u{1b}[2J;b' up"),
        "{text}"
    );
}

#[test]
fn a_card_is_exercised_and_a_refused_rule_is_a_problem() {
    let net = Pair::new();
    let device = format!(
        "WARMWIRE_VERBS_LIBRARY={}",
        library("libsoftverbs.so").display()
    );
    for (failures, status, level) in [
        ("SOFTVERBS_MASKS=partial", 0, "ok"),
        ("SOFTVERBS_FAIL=create_flow:3+:ENOMEM", 1, "problem"),
    ] {
        let report = diagnose(
            doctor(&net.client, &[&device, failures]).args(["--verbs", "eth0"]),
            status,
        );
        assert_eq!(finding(&report["sections"][0], "ring")["level"], "ok");
        assert_eq!(
            finding(&report["sections"][0], "masked rule")["level"],
            level
        );
    }
    diagnose(doctor(&net.client, &[]).args(["--verbs", "eth0"]), 1);
}

#[test]
fn times_above_the_model_of_a_card_are_labelled_so() {
    connectx::rerun(&[], || {
        let net = Backend::Verbs.pair();
        let report = diagnose(doctor(&net.client, &[]).args(["--verbs", "eth0"]), 0);
        let label = finding(&report["sections"][0], "library")["text"].to_string();
        assert!(label.contains("times are modelled"), "{label}");
    });
}
