//! Programs that use up their descriptors, or want the library's numbers.

use warmwire_e2e::{Stage, traffic, usage};
use warmwire_harness::{Backend, on_each_backend, run, wait_until};

use crate::{caller, listener, resume};

on_each_backend!(
    a_closed_connection_is_delivered_after_an_exit_at_the_limit,
    sleepers_follow_descriptors_that_dup2_displaces,
);

fn a_closed_connection_is_delivered_after_an_exit_at_the_limit(backend: Backend) {
    for limit in ["exhaust-descriptors soft", "exhaust-descriptors hard"] {
        let stage = Stage::client_on(backend);
        let server = stage.listen();
        rustix::net::sockopt::set_socket_recv_buffer_size(&server, 2048).unwrap();
        run(&mut caller(&stage, &["send 10000", "close", limit])).success();
        let bytes = traffic::read_all(&traffic::accept(&server)).unwrap();
        traffic::assert_pattern(&bytes, 10000);
        stage.client.assert_began_offloaded();
    }
}

fn sleepers_follow_descriptors_that_dup2_displaces(backend: Backend) {
    let stage = Stage::server_on(backend);
    let mut server = listener(&stage, &["accept", "echo-while-crowding"]);
    let stream = stage.connect();
    traffic::talk(&stream, 5).unwrap();
    wait_until("every thread sleeps", || usage::is_asleep(server.id()));
    resume(&mut server);
    server.wait_for_output("crowded");
    traffic::talk(&stream, 50).unwrap();
    stage.assert_carried();
}

#[test]
fn placeholders_are_topped_up_while_the_thread_that_used_them_waits() {
    let stage = Stage::server_on(Backend::Packet);
    let server = listener(&stage, &["repeat 7 accept", "echo"]);
    let before = usage::descriptors(server.id());
    let streams: Vec<_> = (0..7).map(|_| stage.connect()).collect();
    // One of the first eight is left.
    wait_until("there are 24 again", || {
        traffic::talk(&streams[6], 1).unwrap();
        usage::descriptors(server.id()) >= before + 7 + 23
    });
    stage.assert_carried();
}
