//! `warmwire bench` measures what it says. The figures themselves are not judged.

use serde_json::Value;
use warmwire_harness::{Backend, PATIENCE, connectx, library, run, time_limit};

use crate::scene::{Scene, warmwire};

const BRIEFLY: [&str; 7] = [
    "bench",
    "--rounds",
    "1",
    "--processes",
    "2",
    "--milliseconds",
    "20",
];

fn names(rows: &Value) -> Vec<&str> {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row["name"].as_str().unwrap())
        .collect()
}

#[test]
fn test_hosts_give_every_contender_a_row_and_a_plot() {
    let plot = tempfile::NamedTempFile::new().unwrap();
    let mut bench = warmwire(&BRIEFLY);
    bench
        .args(["--backend", "packet,verbs", "--json", "--svg"])
        .arg(plot.path());
    let report: Value = serde_json::from_str(&run(&mut bench).success().stdout).unwrap();
    let cold = "warmwire verbs, PREWARM=off (modelled)";
    let expected = [
        "kernel",
        "warmwire packet",
        "warmwire packet, PREWARM=off",
        "warmwire verbs (modelled)",
        cold,
    ];
    assert_eq!(names(&report["connect"]), expected);
    assert_eq!(
        (
            names(&report["round_trip"]).len(),
            names(&report["throughput"]).len()
        ),
        (4, 3)
    );
    // The software device sleeps 26 ms for a ring and its first rule, which a cold connect must show.
    assert!(report["connect"][4]["each_us"][0]["median"].as_f64() > Some(26_000.0));
    assert!(std::fs::read_to_string(plot).unwrap().contains(cold));
}

#[test]
fn connects_are_timed_above_the_model_of_a_card_and_labelled_so() {
    let _limit = time_limit(PATIENCE * 2);
    connectx::rerun(&[], || {
        let mut bench = warmwire(&BRIEFLY);
        bench.args(["connect", "--backend", "verbs", "--json"]);
        let report: Value = serde_json::from_str(&run(&mut bench).success().stdout).unwrap();
        let cold = "warmwire verbs, PREWARM=off (modelled)";
        let expected = ["kernel", "warmwire verbs (modelled)", cold];
        assert_eq!(names(&report["connect"]), expected);
        // The model takes 60 ms for a queue pair and three flow tables.
        assert!(report["connect"][2]["each_us"][0]["median"].as_f64() > Some(60_000.0));
    });
}

#[test]
fn named_hosts_are_reached_through_a_shell() {
    let scene = Scene::new(Backend::Packet);
    std::fs::write(scene.path("ssh"), "exec nsenter --net=\"$1\" sh -c \"$2\"").unwrap();
    let mut bench = warmwire(&BRIEFLY);
    bench
        .args(["connect", "--shell", "sh ssh", "--address", "2001:db8::2"])
        .current_dir(&scene.directory);
    bench.args([
        "--client",
        &scene.net.client.netns_path(),
        "--server",
        &scene.net.server.netns_path(),
    ]);
    bench.args([
        "--remote-command",
        &format!("'{}'", library("warmwire").display()),
    ]);
    let table = run(&mut bench).success().stdout;
    assert!(
        table.contains("real hosts") && table.contains("warmwire, PREWARM=off"),
        "{table}"
    );
    // Only the kernel's own turn: three processes of four connects.
    assert_eq!(scene.net.client.tcp_counters().active_opens, 12);
}

#[test]
fn a_turn_that_the_kernel_carried_gives_no_figure() {
    let mut bench = warmwire(&BRIEFLY);
    let done = run(bench
        .args(["round-trip", "--json"])
        .env("WARMWIRE_INTERFACES", "absent0"));
    let report: Value = serde_json::from_str(&done.stdout).unwrap();
    assert_eq!(names(&report["round_trip"]), ["kernel", "kernel, spinning"]);
    assert!(
        done.status.code() == Some(1) && done.stderr.contains("not offloaded"),
        "{done:?}"
    );
}
