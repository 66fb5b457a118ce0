//! The example runs. It checks by itself that each tick got its order, and who carried them.

use std::process::Command;

use warmwire_harness::{Backend, run};

#[test]
fn each_contender_gets_its_latencies() {
    if !Backend::Packet.carries_udp() {
        return;
    }
    let mut example = Command::new(env!("CARGO_BIN_EXE_tick-to-trade"));
    let report = run(example.args(["--orders", "50"])).success().stdout;
    let rows: Vec<_> = report.lines().skip(3).map(|row| row.split_at(18)).collect();
    let names: Vec<_> = rows.iter().map(|(name, _)| name.trim()).collect();
    assert_eq!(
        names,
        ["kernel", "kernel, spinning", "warmwire"],
        "{report}"
    );
    for (_, figures) in rows {
        let figures: Vec<f64> = figures.split_whitespace().flat_map(str::parse).collect();
        assert!(
            figures.len() == 3 && figures[0] > 0.0 && figures.is_sorted(),
            "{report}"
        );
    }
}
