//! Options that act with the library's settings, and what an operator is told of an option that ends offload.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use socket2::SockRef;
use warmwire_e2e::{End, PORT, Stage, traffic, usage};
use warmwire_harness::{Backend, Process, run, wait_until};

use crate::program_source;

fn program(stage: &Stage, end: &End, role: &str) -> Command {
    let mut python = end.program("python3");
    python.arg(program_source("options.py"));
    python.args([role, &stage.ip(), &PORT.to_string()]);
    python
}

/// Answers each header and body, on two connections. It delays its acknowledgements, as a server
/// does between a request and its answer.
fn answer(mut next: impl FnMut() -> TcpStream) {
    // The program makes two series of ten rounds on the first, and one on the second.
    for rounds in [20, 10] {
        let (mut stream, mut request) = (next(), [0; 9]);
        for _ in 0..rounds {
            SockRef::from(&stream).set_tcp_quickack(false).unwrap();
            // Reading two small segments would acknowledge them, before the program has counted.
            wait_until("the whole request is here", || {
                rustix::io::ioctl_fionread(&stream).unwrap() >= request.len() as u64
            });
            stream.read_exact(&mut request).unwrap();
            stream.write_all(b"ok").unwrap();
        }
    }
}

fn assert_nagle_is_off(report: &str) {
    let expected = "new: reads 1, sends 2\n\
                    handed off: reads 1, sends 2\n\
                    switched off: reads 0, sends 1\n";
    assert!(report.ends_with(expected), "{report}");
}

#[test]
fn the_setting_switches_nagle_off_for_a_client() {
    let stage = Stage::client_on(Backend::Packet);
    let listener = stage.listen();
    let report = |variable| {
        let client = Process::spawn(program(&stage, &stage.client, "call").env(variable, "1"));
        answer(|| traffic::bounded(listener.accept().unwrap().0));
        client.wait().success().stdout
    };
    assert_nagle_is_off(&report("WARMWIRE_TCP_NODELAY"));
    assert_nagle_is_off(&report("VMA_TCP_NODELAY"));
    let without = report("NO_SUCH_SETTING");
    assert!(without.starts_with("new: reads 0, sends 1"), "{without}");
    stage.client.assert_began_offloaded();
}

#[test]
fn the_setting_switches_nagle_off_for_accepted_connections() {
    let stage = Stage::server_on(Backend::Packet);
    let mut server = program(&stage, &stage.server, "serve");
    let mut server = Process::spawn(server.env("WARMWIRE_TCP_NODELAY", "1"));
    server.wait_for_output("listening");
    answer(|| stage.connect());
    assert_nagle_is_off(&server.wait().success().stdout);
    stage.server.assert_began_offloaded();
}

/// The listener was made without the setting, as a service manager's is.
#[test]
fn the_setting_switches_nagle_off_behind_an_inherited_listener() {
    let stage = Stage::server_on(Backend::Packet);
    let mut server = Process::spawn(&mut program(&stage, &stage.server, "pass-on"));
    server.wait_for_output("listening");
    answer(|| stage.connect());
    assert_nagle_is_off(&server.wait().success().stdout);
}

#[test]
fn the_reason_names_the_option_or_flag() {
    let stage = Stage::client_on(Backend::Packet);
    let _listener = stage.listen();
    let mut client = program(&stage, &stage.client, "unsupported");
    let log = run(client.env("WARMWIRE_LOG", "debug")).success().stderr;
    for name in ["(SO_MARK)", "(TCP_SAVE_SYN)", "(MSG_ZEROCOPY)"] {
        assert!(log.contains(name), "no {name} in {log}");
    }
    assert!(!log.contains("SO_ZEROCOPY"), "{log}");
}

#[test]
fn bytes_that_come_during_a_spin_count_towards_the_low_water_mark() {
    const READER: &str = "import socket, sys
s = socket.create_connection((sys.argv[1], sys.argv[2]))
s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 100)
print('reading', flush=True)
print('got', len(s.recv(200)), flush=True)
input()";
    let stage = Stage::client_on(Backend::Packet);
    let (listener, mut python) = (stage.listen(), stage.client.program("python3"));
    python.args(["-c", READER, &stage.ip(), &PORT.to_string()]);
    let mut client = Process::spawn(python.env("WARMWIRE_SPIN_US", "300000"));
    let mut stream = traffic::accept(&listener);
    stream.set_nodelay(true).unwrap();
    client.wait_for_output("reading");
    let (id, before) = (client.id(), usage::cpu_time(client.id()));
    wait_until("it is in the call", || {
        usage::is_asleep(id) || (usage::cpu_time(id) - before).as_millis() > 20
    });
    stream.write_all(&[0; 60]).unwrap();
    wait_until("its spin is over", || usage::is_asleep(id));
    stream.write_all(&[0; 60]).unwrap();
    client.wait_for_output("got 120");
    stage.assert_carried();
}
