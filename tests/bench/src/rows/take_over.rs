//! Connections that reach a lane by way of the kernel.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use warmwire_harness::{Backend, Host, library, run};

use super::scale::start_echo;
use crate::figure::Figure;
use crate::figure::Target::{AtLeast, AtMost};
use crate::plan::{Core, PORT, Plan, SERVER, assert_carried, number_after, numbers, pair};

/// PostgreSQL refuses to run as root.
const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
const CAPABILITIES: &str = "--inh-caps=+net_raw,+net_admin --ambient-caps=+net_raw,+net_admin";

pub fn delay_and_pause(plan: &Plan) -> Vec<Figure> {
    let [[warm, pause, cold, cold_pause]] = plan.alternate([plan.backend()], |backend| {
        let net = pair(backend);
        let _server = start_echo(plan, &net, backend);
        let probe = |words| numbers(&mut plan.probe(&net.client, backend, Core::Both, words));
        let ([warm, pause], [cold, cold_pause]) =
            (probe("take-over 21"), probe("take-over 21 --in-child"));
        [warm, pause, cold, cold_pause]
    });
    let cases = [("", warm, pause), (", in a forked child", cold, cold_pause)];
    let figures = cases.map(|(case, delay, pause)| {
        let name = |what| plan.name(&format!("take-over{case}: {what}"));
        [
            Figure::new(name("until it is done"), "ms", &delay).target(AtMost(50.0)),
            Figure::new(name("longest round trip"), "ms", &pause).target(AtMost(0.5)),
        ]
    });
    figures.into_iter().flatten().collect()
}

pub fn pgbench(plan: &Plan) -> Vec<Figure> {
    let directory = tempfile::tempdir().expect("a temporary directory");
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).expect("our directory");
    let root = directory.path().display();
    let programs = Host::new().sh(&format!(
        "cd {root}; programs=$(ls -dv /usr/lib/postgresql/*/bin | tail -1); install -d -o 65534 data
         {AS_NOBODY} $programs/initdb --no-sync --no-locale -A trust -U test data >/dev/null
         echo 'host all all 198.51.100.0/24 trust' >>data/pg_hba.conf; echo 'select 1' >script
         cp '{}' .; echo $programs",
        library("libwarmwire.so").display()
    ));
    let programs = Path::new(programs.trim());
    let [[kernel], [ours]] = plan.alternate(plan.duel(), |backend| {
        let net = pair(backend);
        let mut postgres = as_service(plan, &net.server, backend, directory.path());
        postgres.arg(programs.join("postgres"));
        postgres.args([
            "-D",
            "data",
            "-h",
            SERVER,
            "-p",
            &PORT.to_string(),
            "-k",
            "",
        ]);
        let mut postgres = net.server.serve(&mut postgres, PORT);
        postgres.wait_for_output("ready to accept connections");
        let mut pgbench =
            plan.command(&net.client, backend, Core::Client, programs.join("pgbench"));
        pgbench.args([
            "-n",
            "-c2",
            &format!("-T{}", plan.seconds()),
            "-f",
            &format!("{root}/script"),
        ]);
        let output =
            run(pgbench.arg(format!("postgresql://test@{SERVER}:{PORT}/postgres"))).success();
        assert_carried(backend, &net.client, 3);
        let (sent, all) = (
            net.server.tcp_counters().out_segs,
            number_after(&output.stdout, "processed:"),
        );
        assert!(
            (20.0 * sent as f64 <= all) == (backend != Backend::Kernel),
            "{sent} of {all} by the kernel"
        );
        postgres.signal(libc::SIGINT);
        postgres.wait().success();
        [number_after(&output.stdout, "tps =") / 1e3]
    });
    vec![
        Figure::new(plan.name("pgbench select 1, two clients"), "k/s", &ours)
            .beside("kernel", &kernel)
            .target(AtLeast(1.5)),
    ]
}

/// Awaits a program, which will run as `nobody` with the copy of the library in `directory`.
fn as_service(plan: &Plan, host: &Host, backend: Backend, directory: &Path) -> Command {
    let mut words = AS_NOBODY.split(' ').chain(CAPABILITIES.split(' '));
    let mut command = plan.command(
        host,
        backend,
        Core::Server,
        words.next().unwrap_or_default(),
    );
    command
        .env_remove("LD_PRELOAD")
        .current_dir(directory)
        .args(words)
        .arg("env");
    if backend != Backend::Kernel {
        command.arg(format!("LD_PRELOAD={}/libwarmwire.so", directory.display()));
    }
    command
}
