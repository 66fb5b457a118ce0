//! The companion process: what it does after a crash, and how little it shows otherwise.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use warmwire_e2e::{End, Stage, can_change_user, traffic, usage};
use warmwire_harness::{Backend, Process, on_each_backend, run, wait_until};

use crate::{PEER, caller, listener, resume};

on_each_backend!(
    the_peers_of_a_killed_client_learn_of_it,
    the_peers_of_a_killed_server_learn_of_it,
    an_orderly_exit_leaves_nothing,
    the_program_outlives_its_keeper,
    a_server_keeps_its_waiting_clients_when_the_keeper_dies,
    a_server_that_dropped_root_outlives_its_keeper,
    the_keeper_is_not_a_child_and_holds_no_pipe,
    the_keeper_is_small_and_idle,
    a_program_that_dropped_root_still_hands_off,
);

/// Everything in the host but the program itself.
fn companions(end: &End, program: &Process) -> Vec<u32> {
    let mut processes = end.processes();
    processes.retain(|&process| process != program.id());
    assert_eq!(processes.len(), usize::from(end.offloads()));
    processes
}

/// The stream ends although we send nothing that could provoke a reset.
fn assert_ends(mut stream: &TcpStream) {
    match stream.read(&mut [0]) {
        Ok(len) => assert_eq!(len, 0),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

/// Returns once the server has acknowledged them all, and so has finished every handshake.
fn send_a_byte_on_each(stage: &Stage, streams: &[TcpStream]) {
    for mut stream in streams {
        stream.write_all(b".").unwrap();
    }
    wait_until("every byte is acknowledged", || {
        let sockets = stage.client.sh("ss -Htn");
        let mut unacknowledged = sockets.lines().map(|row| row.split_whitespace().nth(2));
        unacknowledged.all(|bytes| bytes == Some("0"))
    });
}

fn kill_keeper(end: &End, program: &mut Process) {
    for keeper in companions(end, program) {
        kill_process(Pid::from_raw(keeper as i32).unwrap(), Signal::KILL).unwrap();
        program.wait_for_output("the keeper died");
    }
}

fn the_peers_of_a_killed_client_learn_of_it(backend: Backend) {
    for stage in [
        Stage::client_on(backend),
        Stage::client_on(backend).over_ipv6(),
    ] {
        let server = stage.listen();
        let more = format!("repeat 9 connect {}", stage.address);
        let mut client = Process::spawn(&mut caller(&stage, &[&more, "say connected", "hang"]));
        let streams: Vec<_> = (0..10).map(|_| traffic::accept(&server)).collect();
        client.wait_for_output("connected");
        stage.assert_carried();
        client.signal(libc::SIGKILL);
        streams.iter().for_each(assert_ends);
        stage.client.assert_nothing_is_left();
    }
}

fn the_peers_of_a_killed_server_learn_of_it(backend: Backend) {
    let stage = Stage::server_on(backend);
    let mut server = listener(&stage, &["repeat 5 accept", "say accepted", "hang"]);
    // Half are accepted, and half still wait.
    let streams: Vec<_> = (0..10).map(|_| stage.connect()).collect();
    server.wait_for_output("accepted");
    send_a_byte_on_each(&stage, &streams);
    stage.assert_carried();
    server.signal(libc::SIGKILL);
    streams.iter().for_each(assert_ends);
    stage.server.assert_nothing_is_left();
    let refused = stage.client.enter(|| TcpStream::connect(stage.address));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

fn an_orderly_exit_leaves_nothing(backend: Backend) {
    let stage = Stage::new(backend, backend);
    let server = listener(&stage, &["accept", "echo"]);
    run(&mut caller(&stage, &["talk 100"])).success();
    server.wait().success();
    stage.assert_carried();
    stage.client.assert_nothing_is_left();
    stage.server.assert_nothing_is_left();
}

fn the_program_outlives_its_keeper(backend: Backend) {
    let stage = Stage::new(backend, backend);
    let mut server = listener(&stage, &["serve"]);
    let connect = format!("connect {}", stage.address);
    let steps = [
        "talk 50",
        "say talked",
        "pause",
        "talk 50",
        &connect,
        "talk 50",
    ];
    let mut client = Process::spawn(&mut caller(&stage, &steps));
    client.wait_for_output("talked");
    stage.assert_carried();
    kill_keeper(&stage.client, &mut client);
    kill_keeper(&stage.server, &mut server);
    resume(&mut client);
    client.wait().success();
    let counters = stage.client.tcp_counters();
    assert!(
        counters.out_segs >= 100,
        "the kernel took over: {counters:?}"
    );
    stage.client.assert_nothing_is_left();
}

fn a_server_keeps_its_waiting_clients_when_the_keeper_dies(backend: Backend) {
    let stage = Stage::server_on(backend);
    let mut server = listener(&stage, &["pause", "serve"]);
    let waiting: Vec<_> = (0..5).map(|_| stage.connect()).collect();
    send_a_byte_on_each(&stage, &waiting);
    stage.assert_carried();
    kill_keeper(&stage.server, &mut server);
    resume(&mut server);
    for mut stream in &waiting {
        stream.read_exact(&mut [0]).unwrap();
        traffic::talk(stream, 10).unwrap();
    }
    stage.server.assert_began_offloaded();
    let counters = stage.server.tcp_counters();
    assert!(
        counters.out_segs >= 50,
        "the kernel took over: {counters:?}"
    );
}

fn a_server_that_dropped_root_outlives_its_keeper(backend: Backend) {
    if !can_change_user() {
        return;
    }
    let stage = Stage::server_on(backend);
    let mut server = listener(&stage, &["drop-root", "serve"]);
    let old = stage.connect();
    traffic::talk(&old, 50).unwrap();
    stage.assert_carried();
    kill_keeper(&stage.server, &mut server);
    traffic::talk(&old, 50).unwrap();
    // Without privileges there is no hand-off, so the connection stays where it is.
    stage.assert_carried();
    traffic::talk(&stage.connect(), 50).unwrap();
}

fn the_keeper_is_not_a_child_and_holds_no_pipe(backend: Backend) {
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    let output = run(&mut caller(&stage, &["talk 50", "fork say child", "wait"])).success();
    assert_eq!(output.stdout, "child\n[0]\n");
    stage.assert_carried();

    let mut client = Process::spawn(&mut caller(&stage, &["say connected", "hang"]));
    client.wait_for_output("connected");
    let open = |process: u32| {
        let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap();
        let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        targets.collect::<Vec<_>>()
    };
    let standard = &open(client.id())[..3];
    wait_until("the first keeper has left", || {
        stage.client.processes().len() <= 2
    });
    for keeper in companions(&stage.client, &client) {
        assert!(!open(keeper).iter().any(|file| standard.contains(file)));
    }
}

fn the_keeper_is_small_and_idle(backend: Backend) {
    let stage = Stage::client_on(backend);
    let _server = stage.listen();
    let mut client = Process::spawn(stage.client.program(PEER).args([
        &format!("repeat 100 connect {}", stage.address),
        "say connected",
        "hang",
    ]));
    client.wait_for_output("connected");
    stage.assert_carried();
    for keeper in companions(&stage.client, &client) {
        assert!(usage::memory_kib(keeper) < 5 << 10);
        wait_until("the keeper uses no CPU for half a second", || {
            let before = usage::cpu_time(keeper);
            thread::sleep(Duration::from_millis(500));
            usage::cpu_time(keeper) == before
        });
    }
}

fn a_program_that_dropped_root_still_hands_off(backend: Backend) {
    if !can_change_user() {
        return;
    }
    let stage = Stage::client_on(backend);
    let _server = listener(&stage, &["serve"]);
    let own = format!("fork connect {}, talk 50", stage.address);
    let steps = [
        "drop-root",
        "talk 50",
        "fork stream 1000000",
        "wait",
        "talk 50",
        &own,
        "wait",
    ];
    let output = run(&mut caller(&stage, &steps)).success();
    assert_eq!(output.stdout, "[0]\n[0]\n");
    stage.client.assert_began_offloaded();
}
