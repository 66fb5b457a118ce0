//! Who may be at the other end, and what it may do.

use std::io::Read;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use warmwire_e2e::{PORT, can_change_user};
use warmwire_harness::{
    Backend, PATIENCE, Process, SERVER_V4, SERVER_V6, library, preload_unprivileged, run,
    time_limit, wait_until,
};

use super::{OneHost, TALK, stat};
use crate::{PEER, resume};

const SWITCHER: &str = env!("CARGO_BIN_EXE_switcher");

#[test]
fn every_address_of_the_host_is_shared_with_or_without_rings_and_in_silence() {
    for has_rings in [false, true] {
        let mut host = OneHost::new();
        let peer = |host: &OneHost| match has_rings {
            true => host.stage.server.preloaded(Backend::Packet, PEER),
            false => host.preloaded(PEER),
        };
        let script = "ip address add fe80::9/64 dev eth0 nodad; ip -o link show eth0 | cut -d: -f1";
        let link_local = format!("[fe80::9%{}]:{PORT}", host.stage.server.sh(script).trim());
        let link_local: SocketAddr = link_local.parse().unwrap();
        let server = host.serve(peer(&host));
        let loopback = ["127.0.0.1", "::1", "::ffff:127.0.0.9"].map(|ip| ip.parse().unwrap());
        let own = [SERVER_V4.into(), SERVER_V6.into()];
        let plain = (loopback.into_iter().chain(own)).map(|ip| SocketAddr::new(ip, PORT));
        for address in plain.chain([link_local]) {
            host.stage.address = address;
            let mut client = host.call(peer(&host), &[TALK, "stream 1000000"]);
            host.assert_shared(&mut client, 0, true);
            assert_eq!(client.wait().success().stderr, "");
        }
        assert_eq!(server.stderr(), "");
    }
}

#[test]
fn the_warning_about_privileges_waits_for_a_peer_on_another_host() {
    let host = OneHost::new();
    let _listener = (host.stage.client).enter(|| std::net::TcpListener::bind(("0.0.0.0", PORT)));
    let _server = host.serve(host.preloaded(PEER));
    let far = format!("connect {}:{PORT}", warmwire_harness::CLIENT_V4);
    let mut client = host.call(host.preloaded(PEER), &[&far]);
    assert_eq!(client.stderr(), "");
    resume(&mut client);
    client.wait_for_output("lacks CAP_NET_RAW");
}

#[test]
fn the_ends_may_be_different_users() {
    if !can_change_user() {
        return;
    }
    let mut host = OneHost::new();
    let program = host.stage.path("peer");
    std::fs::copy(PEER, &program).unwrap();
    let server = host.as_nobody(&program);
    let _server = host.serve(server);
    host.assert_shared(&mut host.call(host.preloaded(PEER), &[TALK]), 0, true);
}

#[test]
fn a_process_that_may_start_no_thread_shares_memory_too() {
    if !can_change_user() {
        return;
    }
    let host = OneHost::new();
    let _server = host.serve(host.preloaded(PEER));
    let mut peer = host.preloaded(PEER);
    peer.args(["forbid-threads setrlimit", "drop-root"]);
    let mut client = host.call(peer, &[TALK]);
    host.assert_shared(&mut client, 0, true);
    let threads = std::fs::read_dir(format!("/proc/{}/task", client.id()));
    assert_eq!(threads.unwrap().count(), 1);
}

#[test]
fn a_connection_returns_to_shared_memory_after_a_fork_whichever_process_keeps_it() {
    let host = OneHost::new();
    let _server = host.serve(host.preloaded(PEER));
    let steps = ["repeat 1 fork say child, wait", TALK, TALK];
    let mut client = host.call(host.preloaded(PEER), &steps);
    (0..2).for_each(|nth| _ = host.segments_of_step(&mut client, nth));
    host.assert_shared(&mut client, 2, true);
    drop(client);

    let child = format!("fork pause, {TALK}, say step 0, pause, {TALK}, say step 1, pause");
    let mut peer = host.preloaded(PEER);
    peer.args([&format!("connect {}", host.stage.address), TALK, &child]);
    let mut client = Process::spawn(peer.args(["close", "say closed", "wait"]));
    client.wait_for_output("closed");
    host.segments_of_step(&mut client, 0);
    host.assert_shared(&mut client, 1, true);
}

#[test]
fn a_stopped_writer_delays_a_fork_only_briefly_and_its_bytes_come_when_it_goes_on() {
    let host = OneHost::new();
    let mut server = host.serve(host.preloaded(PEER));
    let steps = ["send 1000", "repeat 1 fork say child, wait", "receive 1000"];
    let mut client = host.call(host.preloaded(PEER), &steps);
    host.segments_of_step(&mut client, 0);
    wait_until("the echo is in the ring", || {
        let socket = &stat(&client)["sockets"][0];
        socket["receive_queue"] == 1000 && socket["shared_memory"] == true
    });
    server.signal(libc::SIGSTOP);
    wait_until("every thread has stopped", || {
        let states = format!("grep -h State /proc/{}/task/*/status", server.id());
        (host.stage.server.sh(&states).lines()).all(|line| line.contains("stopped"))
    });
    host.segments_of_step(&mut client, 1);
    client.wait_for_output("does not answer");
    server.signal(libc::SIGCONT);
    wait_until("the kernel has the echo", || {
        stat(&client)["sockets"][0]["receive_queue"] == 1000
    });
    server.signal(libc::SIGKILL);
    host.segments_of_step(&mut client, 2);
}

#[test]
fn a_library_with_another_format_is_never_met() {
    let host = OneHost::new();
    let _server = host.serve(host.preloaded(PEER));
    for (version, is_shared) in [(1, true), (0, false)] {
        let (original, library) = (
            library("libwarmwire.so"),
            host.stage.path(&format!("{version}.so")),
        );
        host.stage.server.sh(&format!(
            "LC_ALL=C sed s,warmwire/1/,warmwire/{version}/,g '{}' >'{library}'",
            original.display()
        ));
        let mut peer = host.preloaded(PEER);
        peer.env("LD_PRELOAD", library);
        host.assert_shared(&mut host.call(peer, &[TALK]), 0, is_shared);
    }
}

/// `SWITCHER_ROUNDS` and `SWITCHER_SEED` choose the run.
#[test]
fn no_byte_is_lost_in_random_switches_and_kills() {
    /// More than there are cores, so that ends are also preempted and sleep.
    const JOBS: u64 = 4;
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().expect(name));
    let (seed, rounds): (u64, u64) = (setting("SWITCHER_SEED", 0), setting("SWITCHER_ROUNDS", 100));
    let OneHost { stage, _limit } = OneHost::new();
    drop(_limit);
    let _limit = time_limit(PATIENCE * 2 + Duration::from_millis(100 * rounds));
    let start = |job| {
        let mut command = stage.server.command(SWITCHER);
        let terms = [seed * JOBS + job, rounds.div_ceil(JOBS)].map(|it| it.to_string());
        Process::spawn(preload_unprivileged(&mut command).args(terms))
    };
    let (mut moves, mut kills) = (0, 0);
    for mut job in (0..JOBS).map(start).collect::<Vec<_>>() {
        // The harness's own waits are too short for a long run.
        while job.is_running() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let output = job.wait().success();
        assert_eq!(output.stderr, "");
        let totals: Vec<u64> = output
            .stdout
            .split_whitespace()
            .flat_map(str::parse)
            .collect();
        (moves, kills) = (moves + totals[0], kills + totals[1]);
    }
    println!("{rounds} rounds: ends moved {moves} times, and {kills} were killed there");
    assert!(moves >= rounds && kills >= rounds / 20);
}

#[test]
fn a_peer_that_scribbles_gets_its_connection_reset() {
    let host = OneHost::new();
    let output = run(host.preloaded(SWITCHER).args(["scribble", "6"])).success();
    assert_eq!(output.stderr.matches("damaged the memory").count(), 6);
}

/// The meeting place of the host's one connection, without the leading zero byte.
fn meeting_place(host: &OneHost) -> String {
    let row = host
        .stage
        .server
        .sh(&format!("ss -Htn state established dport = {PORT}"));
    let client = row.split_whitespace().nth(2).expect("a connection");
    format!("warmwire/1/127.0.0.1:{PORT}-{client}")
}

#[test]
fn a_third_process_that_calls_gets_nothing() {
    let host = OneHost::new();
    let _server = host.serve(host.plain(PEER));
    let mut peer = host.preloaded(PEER);
    peer.args([
        &format!("connect {}", host.stage.address),
        "talk 40",
        "say talked",
        "pause",
    ]);
    let mut client = Process::spawn(peer.args(["talk 40", "say again", "pause"]));
    client.wait_for_output("talked");
    let name = |name: &str| SockAddr::unix(format!("\0{name}")).unwrap();
    let place = name(&meeting_place(&host));
    let mut impostor = host
        .stage
        .server
        .enter(|| Socket::new(Domain::UNIX, Type::STREAM, None))
        .unwrap();
    impostor.bind(&name("warmwire/1/8000000000000002")).unwrap();
    impostor.connect(&place).unwrap();
    impostor.set_read_timeout(Some(PATIENCE)).unwrap();
    resume(&mut client);
    client.wait_for_output("again");
    assert_eq!(impostor.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_third_process_that_takes_the_meeting_place_cannot_supply_the_memory() {
    use rustix::fs::{self, MemfdFlags, SealFlags};
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
    use std::os::fd::AsFd;

    let host = OneHost::new();
    let _server = host.serve(host.preloaded(PEER));
    let mut peer = host.preloaded(PEER);
    peer.args([
        &format!("connect {}", host.stage.address),
        "say connected",
        "pause",
        "talk 40",
    ]);
    let mut client =
        Process::spawn(peer.args(["say talked", "pause", TALK, "say step 0", "pause"]));
    client.wait_for_output("connected");
    let place = net::SocketAddr::from_abstract_name(meeting_place(&host)).unwrap();
    let listener = host
        .stage
        .server
        .enter(|| UnixListener::bind_addr(&place))
        .unwrap();
    resume(&mut client);
    client.wait_for_output("talked");

    let memory = fs::memfd_create("false", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&memory, 1 << 20).unwrap();
    fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW).unwrap();
    let callers = [(); 2].map(|()| listener.accept().unwrap().0);
    for caller in &callers {
        let (mut space, files) = ([std::mem::MaybeUninit::uninit(); 64], [memory.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        sendmsg(
            caller,
            &[std::io::IoSlice::new(&[0])],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
    }
    host.assert_shared(&mut client, 0, false);
    assert_eq!(
        fs::fstat(&memory).unwrap().st_blocks,
        0,
        "the memory was used"
    );
}

#[test]
fn an_idle_pair_never_wakes_and_keeps_one_page_for_each_direction() {
    let host = OneHost::new();
    let server = host.serve(host.preloaded(PEER));
    let mut client = host.call(host.preloaded(PEER), &["stream 3000000"]);
    host.segments_of_step(&mut client, 0);
    let resident = || {
        let maps = std::fs::read_to_string(format!("/proc/{}/smaps", client.id())).unwrap();
        let (_, ring) = maps.split_once("warmwire-local")?;
        ring.split_once("Rss:")?
            .1
            .split_whitespace()
            .next()?
            .parse::<u32>()
            .ok()
    };
    // On a loaded machine a ring may have stalled, and the connection be on the kernel for now.
    wait_until("the rings are trimmed", || {
        resident().is_none_or(|kib| kib <= 8)
    });
    let switches = || {
        let threads = format!(
            "/proc/{}/task/*/status /proc/{}/task/*/status",
            client.id(),
            server.id()
        );
        host.stage
            .server
            .sh(&format!("grep ctxt_switches {threads}"))
    };
    wait_until("no thread wakes for a second", || {
        let before = switches();
        std::thread::sleep(Duration::from_millis(1100));
        switches() == before
    });
}
