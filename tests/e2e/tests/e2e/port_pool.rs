//! The ports that the library reserves, as the rest of the host sees them.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::thread;

use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, setrlimit};
use socket2::{Domain, Socket, Type};
use warmwire_e2e::{Stage, traffic};
use warmwire_harness::{Backend, PATIENCE, Process, run, skip, time_limit, wait_until};

use crate::{listener, peer, resume};

/// A small range, so that a few processes and connections are many.
const RANGE: RangeInclusive<u16> = 40_960..=45_055;
const PORTS: usize = 4096;

fn stage_with_small_range() -> Stage {
    let stage = Stage::client_on(Backend::Packet);
    let range = format!("{} {}", RANGE.start(), RANGE.end());
    stage.client.sysctl("net/ipv4/ip_local_port_range", &range);
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    stage
}

/// How many ports a keeper holds, by its descriptors. Each thread has a table of its own.
fn reserved(stage: &Stage) -> usize {
    let is_keeper = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|it| it == "warmwire-keeper\n")
    };
    let list = |path: String| std::fs::read_dir(path).into_iter().flatten().flatten();
    let keepers = stage.client.processes().into_iter().filter(is_keeper);
    let threads = keepers.flat_map(|pid| list(format!("/proc/{pid}/task")));
    let descriptors = threads.flat_map(|thread| list(format!("{}/fd", thread.path().display())));
    let is_tcp = |descriptor: &std::fs::DirEntry| {
        let mut name = [0; 16];
        rustix::fs::getxattr(descriptor.path(), "system.sockprotoname", &mut name[..]).is_ok()
            && name.starts_with(b"TCP")
    };
    descriptors.filter(is_tcp).count()
}

/// A step that opens `count` connections from the pool, however slowly that grows.
fn open_from_pool(stage: &Stage, count: usize) -> String {
    format!("repeat {count} connect-offloaded {}", stage.address)
}

fn start(stage: &Stage, steps: &[&str]) -> Process {
    Process::spawn(&mut peer(&stage.client, steps))
}

#[test]
fn unrelated_idle_processes_share_a_quarter_of_the_range() {
    let _limit = time_limit(PATIENCE * 2);
    let stage = stage_with_small_range();
    let _server = listener(&stage, &["serve"]);
    let connect = format!("connect {}", stage.address);
    let mut crowd: Vec<_> = (0..24)
        .map(|_| start(&stage, &["say idle", "pause", &connect, "talk 10", "close"]))
        .collect();
    crowd.iter_mut().for_each(|it| it.wait_for_output("idle"));
    let held = reserved(&stage);
    assert!((24 * 16..=PORTS / 4).contains(&held), "{held} are reserved");
    for mut process in crowd {
        resume(&mut process);
        process.wait().success();
    }
    stage.client.assert_began_offloaded();
    wait_until("the ports are free", || reserved(&stage) == 0);
}

#[test]
fn a_burst_leaves_the_kernel_a_quarter_and_its_ports_come_back() {
    let _limit = time_limit(PATIENCE * 2);
    let stage = stage_with_small_range();
    let server = stage.listen();
    // One connection in fifty outlives the burst, so some are left in every block.
    let (open, close) = (open_from_pool(&stage, 2000), "keep-one-in 50");
    let steps = [
        &open,
        "say open",
        "pause",
        close,
        "say closed",
        "pause",
        "talk-on-all 3",
    ];
    let mut client = start(&stage, &steps);
    let accepted = thread::scope(|scope| {
        let accepting = scope.spawn(|| accept_until_closed(&server));
        client.wait_for_output("open");
        let held = reserved(&stage);
        assert!(
            (2000..=2000 + PORTS / 4).contains(&held),
            "{held} are reserved"
        );
        assert_eq!(
            free_ports(&stage, *RANGE.start()..=RANGE.start() + 1023),
            1024
        );
        server_stops_accepting(&server);
        accepting.join().unwrap()
    });
    resume(&mut client);
    client.wait_for_output("closed");
    wait_until("the surplus is back", || reserved(&stage) <= 40 + 512);

    let opens = stage.client.tcp_counters();
    resume(&mut client);
    thread::scope(|scope| {
        for stream in accepted.iter().filter(|it| is_open(it)) {
            scope.spawn(move || traffic::echo(stream));
        }
        let output = client.wait().success().stdout;
        assert!(output.contains("40 of 40 are offloaded"), "{output}");
    });
    assert_eq!((stage.client.tcp_counters() - opens).active_opens, 0);
}

#[test]
fn connections_that_pin_more_than_the_quota_go_to_the_kernel() {
    let _limit = time_limit(PATIENCE * 2);
    let stage = stage_with_small_range();
    let server = stage.listen();
    let (open, close) = (open_from_pool(&stage, 2400), "keep-one-in 12");
    let mut client = start(
        &stage,
        &[&open, close, "say closed", "pause", "talk-on-all 1"],
    );
    let accepted = thread::scope(|scope| {
        let accepting = scope.spawn(|| accept_until_closed(&server));
        client.wait_for_output("closed");
        server_stops_accepting(&server);
        accepting.join().unwrap()
    });
    assert!(reserved(&stage) > 200 + PORTS / 4);
    wait_until("it is within the quota", || {
        reserved(&stage) <= 200 + PORTS / 4
    });
    resume(&mut client);
    thread::scope(|scope| {
        for stream in accepted.iter().filter(|it| is_open(it)) {
            scope.spawn(move || traffic::echo(stream));
        }
        let output = client.wait().success().stdout;
        assert!(output.contains(" of 200 are offloaded"), "{output}");
    });
}

fn accept_until_closed(server: &TcpListener) -> Vec<TcpStream> {
    server.incoming().map_while(Result::ok).collect()
}

fn server_stops_accepting(server: &TcpListener) {
    let mut waiting = [rustix::event::PollFd::new(
        server,
        rustix::event::PollFlags::IN,
    )];
    wait_until("all are accepted", || {
        rustix::event::poll(&mut waiting, Some(&Default::default())) == Ok(0)
    });
    rustix::net::shutdown(server, rustix::net::Shutdown::Read).unwrap();
}

fn is_open(stream: &TcpStream) -> bool {
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    matches!(
        rustix::net::recv(stream, &mut [0], flags),
        Ok((1, _)) | Err(rustix::io::Errno::AGAIN)
    )
}

fn free_ports(stage: &Stage, ports: RangeInclusive<u16>) -> usize {
    let is_free = |&port: &u16| TcpListener::bind(("0.0.0.0", port)).is_ok();
    stage.client.enter(|| ports.filter(is_free).count())
}

#[test]
fn connect_does_not_wait_for_a_keeper_that_is_stopped() {
    let _limit = time_limit(PATIENCE);
    let stage = Stage::client_on(Backend::Packet);
    let _server = stage.listen();
    let connects = format!("repeat 400 connect {}", stage.address);
    let mut client = start(
        &stage,
        &["say warm", "pause", &connects, "say done", "pause"],
    );
    client.wait_for_output("warm");
    let mut others = stage.client.processes().into_iter();
    let keeper = others.find(|&pid| pid != client.id()).unwrap();
    let keeper = Pid::from_raw(keeper as i32).unwrap();
    kill_process(keeper, Signal::STOP).unwrap();
    resume(&mut client);
    client.wait_for_output("done");
    // One that had waited would have given the keeper up, and said so.
    assert_eq!(client.stderr(), "");
    assert_eq!(stage.client.tcp_counters().active_opens, 400 - 256);
    kill_process(keeper, Signal::CONT).unwrap();
    resume(&mut client);
    assert_eq!(client.wait().success().stderr, "");
}

/// Leaves the client host a socket in TIME_WAIT on each of `ports`.
fn leave_time_wait(stage: &Stage, server: &TcpListener, ports: impl Iterator<Item = u16> + Send) {
    stage.client.enter(|| {
        for port in ports {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket
                .bind(&SocketAddr::from(([0; 4], port)).into())
                .unwrap();
            socket.connect(&stage.address.into()).unwrap();
            let accepted = traffic::accept(server);
            drop(socket);
            assert_eq!(traffic::read_all(&accepted).unwrap(), b"");
        }
    });
    wait_until("all have ended", || {
        (stage.client.sh("ss -Htn state fin-wait-1 state fin-wait-2")).is_empty()
    });
}

fn lists_bound_sockets() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split('.').take(2).flat_map(str::parse).collect();
    if version[..] < [6, 8][..] {
        skip("this kernel does not list sockets that are only bound (Linux 6.8)");
    }
    version[..] >= [6, 8][..]
}

#[test]
fn ports_in_time_wait_serve_the_pool_and_its_hand_offs() {
    let _limit = time_limit(PATIENCE * 2);
    if !lists_bound_sockets() {
        return;
    }
    // Without timestamps, the kernel does not let a new connection replace TIME_WAIT.
    for timestamps in ["1", "0"] {
        let stage = stage_with_small_range();
        stage.server.sysctl("net/ipv4/tcp_timestamps", timestamps);
        let server = stage.listen();
        leave_time_wait(&stage, &server, RANGE.filter(|port| port % 512 != 511));
        let before = stage.client.tcp_counters();
        let connects = format!("repeat 100 connect {}, send 1000", stage.address);
        let exits = run(&mut peer(&stage.client, &[&connects])).success();
        assert_eq!(exits.stderr, "");
        assert_eq!((stage.client.tcp_counters() - before).active_opens, 0);
        for _ in 0..100 {
            traffic::assert_pattern(&traffic::read_all(&traffic::accept(&server)).unwrap(), 1000);
        }
    }
}

#[test]
fn the_pool_goes_around_ports_that_other_programs_have() {
    let _limit = time_limit(PATIENCE);
    let stage = stage_with_small_range();
    let server = stage.listen();
    let bind = |port| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let own = SocketAddr::new(warmwire_harness::CLIENT_V4.into(), port);
        socket.bind(&own.into()).unwrap();
        // Every other one is only bound.
        if port % 4 == 0 {
            socket.connect(&stage.address.into()).unwrap();
        }
        socket
    };
    let _others: Vec<_> = stage.client.enter(|| RANGE.step_by(2).map(bind).collect());
    let _accepted: Vec<_> = (0..PORTS / 4).map(|_| traffic::accept(&server)).collect();
    let before = stage.client.tcp_counters();
    let connects = format!("repeat 100 connect {}", stage.address);
    run(&mut peer(&stage.client, &[&connects])).success();
    assert_eq!((stage.client.tcp_counters() - before).active_opens, 0);
    for _ in 0..100 {
        assert_eq!(traffic::accept(&server).peer_addr().unwrap().port() % 2, 1);
    }
}
