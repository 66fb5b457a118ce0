//! A program that a signal ends while its peer has yet to read. The differential suite tries every
//! signal in a forked child; here the program is the one that started the keeper.

use std::os::unix::process::ExitStatusExt;

use rustix::net::sockopt::set_socket_recv_buffer_size;
use warmwire_e2e::{Stage, traffic};
use warmwire_harness::{Backend, Process, on_each_backend};

use crate::PEER;

on_each_backend!(
    a_terminated_program_delivers_what_it_wrote,
    an_aborted_program_delivers_what_it_wrote,
);

const LEN: usize = 10_000;

/// The client writes to two connections, closes one, takes `last_step`, and meets `end`.
fn delivers(backend: Backend, last_step: &str, signal: i32, end: impl FnOnce(&mut Process)) {
    let stage = Stage::client_on(backend);
    let server = stage.listen();
    set_socket_recv_buffer_size(&server, 2048).unwrap();
    let send = format!("repeat 2 connect {}, send {LEN}", stage.address);
    let mut client = stage.wrapped(&stage.client, &["prlimit", "--core=0"], PEER);
    let mut client = Process::spawn(client.args([&send, "close", "say sent", last_step]));
    client.wait_for_output("sent");
    end(&mut client);
    assert_eq!(client.wait().status.signal(), Some(signal));
    for _ in 0..2 {
        traffic::assert_pattern(&traffic::read_all(&traffic::accept(&server)).unwrap(), LEN);
    }
    stage.client.assert_began_offloaded();
    stage.client.assert_nothing_is_left();
}

fn a_terminated_program_delivers_what_it_wrote(backend: Backend) {
    delivers(backend, "hang", libc::SIGTERM, |client| {
        client.signal(libc::SIGTERM)
    });
}

fn an_aborted_program_delivers_what_it_wrote(backend: Backend) {
    delivers(backend, "abort", libc::SIGABRT, |_| {});
}
