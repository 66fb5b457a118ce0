//! How a keeper comes and goes, and what is left when it or its program is killed.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use warmwire_harness::{Pair, Process, is_real_root, wait_until};
use warmwire_host::handoff::RestoreError;
use warmwire_host::keeper::{Door, Launcher};
use warmwire_ring::PortRange;

use crate::handoff::{assert_goes_on, freeze, placement, restored, thaw};
use crate::program::{PORT, ROLE};
use crate::rig::*;

fn start(net: &Pair, how: &str) -> Process {
    let mut program = Process::spawn(
        net.client
            .command(std::env::current_exe().unwrap())
            .arg(ROLE),
    );
    writeln!(program.stdin(), "{how}").unwrap();
    program.wait_for_output("Privileges { net_admin: true, net_raw: true }");
    program
}

fn tell(program: &mut Process, command: &str) {
    writeln!(program.stdin(), "{command}").unwrap();
    program.wait_for_output(&format!("done: {command}"));
}

/// The peer's end of a connection that the program has taken from its kernel.
fn connect(net: &Pair, program: &mut Process, family: usize, verb: &str) -> TcpStream {
    let peer = net
        .server
        .enter(|| TcpStream::connect((FAMILIES[family].0, PORT)))
        .unwrap();
    tell(program, &format!("{verb} {}", peer.local_addr().unwrap()));
    peer
}

fn assert_nothing_is_left(net: &Pair) {
    wait_until("the keeper has left", || net.client.processes().is_empty());
    assert_eq!(tables(&net.client), "");
    wait_until("the ports are free", || {
        net.client.sh("ss -Htna").is_empty()
    });
}

fn assert_undisturbed(mut peer: &TcpStream) {
    peer.set_nonblocking(true).unwrap();
    assert_fails(peer.read(&mut [0]), ErrorKind::WouldBlock);
}

fn crash(how: &str) {
    on_client(|net| {
        let mut program = start(net, how);
        let recorded = [0, 1].map(|family| connect(net, &mut program, family, "record"));
        let erased = connect(net, &mut program, 0, "erase");
        tell(&mut program, "silence");
        let killed = std::time::Instant::now();
        signal(-(program.id() as i32), libc::SIGKILL);
        for mut peer in recorded {
            assert_fails(peer.read(&mut [0]), ErrorKind::ConnectionReset);
        }
        println!("the peers knew after {:?}", killed.elapsed());
        program.wait();
        assert_nothing_is_left(net);
        assert_undisturbed(&erased);
    });
}

#[test]
fn killing_the_process_group_resets_the_recorded_peers_and_leaves_nothing() {
    crash("start");
}

#[test]
fn an_ordinary_users_capabilities_reach_the_keeper() {
    if is_real_root() {
        crash("start as nobody");
    } else {
        warmwire_harness::skip("this user namespace has only one user");
    }
}

#[test]
fn a_child_with_copies_of_its_descriptors_does_not_hide_the_programs_death() {
    on_client(|net| {
        let mut program = start(net, "start");
        let mut peer = connect(net, &mut program, 0, "record");
        tell(&mut program, "silence");
        tell(&mut program, "fork");
        program.signal(libc::SIGKILL);
        assert_fails(peer.read(&mut [0]), ErrorKind::ConnectionReset);
        assert_eq!(tables(&net.client), "");
        // The child has the door.
        keeper_of(&net.client);
    });
}

#[test]
fn leaving_resets_nobody() {
    on_client(|net| {
        let mut program = start(net, "start");
        let peer = connect(net, &mut program, 0, "record");
        tell(&mut program, "silence");
        tell(&mut program, "leave");
        assert_eq!(tables(&net.client), "");
        program.wait().success();
        assert_nothing_is_left(net);
        assert_undisturbed(&peer);
    });
}

#[test]
fn the_keeper_has_nothing_of_the_program_and_sleeps() {
    on_client(|net| {
        let mut program = start(net, "start");
        let keeper = keeper_of(&net.client);
        let link = |path: String| fs::read_link(path).unwrap().to_str().unwrap().to_owned();
        assert_eq!(link(format!("/proc/{keeper}/cwd")), "/");
        let open = || fs::read_dir(format!("/proc/{keeper}/fd")).unwrap().count();
        wait_until("only the door and the standard streams are open", || {
            open() == 4
        });
        (0..3).for_each(|fd| assert_eq!(link(format!("/proc/{keeper}/fd/{fd}")), "/dev/null"));
        assert_eq!(fs::read(format!("/proc/{keeper}/environ")).unwrap(), b"");
        assert!(status(keeper, "NSsid").starts_with(&keeper.to_string()));
        assert_eq!(status(keeper, "CapPrm"), "0000000000003400");
        assert!(heap_of(keeper) < 1024);

        let switches = || {
            let threads = fs::read_dir(format!("/proc/{keeper}/task")).unwrap();
            let ids = threads.map(|thread| {
                thread
                    .unwrap()
                    .file_name()
                    .to_str()
                    .unwrap()
                    .parse()
                    .unwrap()
            });
            ids.map(|id| (status(id, "State"), status(id, "voluntary_ctxt_switches")))
                .collect::<Vec<_>>()
        };
        wait_until("no thread wakes for half a second", || {
            let before = switches();
            std::thread::sleep(std::time::Duration::from_millis(500));
            before.iter().all(|(state, _)| state.starts_with('S')) && switches() == before
        });

        // A service manager signals every process of the service.
        for number in [libc::SIGTERM, libc::SIGHUP, libc::SIGINT, libc::SIGTSTP] {
            signal(keeper as i32, number);
        }
        tell(&mut program, "silence");
        assert_eq!(keeper_of(&net.client), keeper);
    });
}

#[test]
fn the_keeper_stays_while_anybody_has_the_door_or_a_session() {
    on_client(|net| {
        let door = Door::launch(&launcher()).unwrap();
        door.enter().unwrap().leave();
        let session = door.enter().unwrap();
        drop(door);
        session.packet_socket().unwrap();
        drop(session);
        assert_nothing_is_left(net);
    });
}

#[test]
fn a_keeper_that_cannot_start_is_an_error() {
    on_client(|_| {
        let launch = |program: &std::ffi::CStr| {
            Door::launch(&Launcher {
                program: program.into(),
                arguments: Vec::new(),
            })
        };
        assert_fails(launch(c"/nonexistent"), ErrorKind::NotFound);
        assert_fails(launch(c"/bin/true").unwrap().enter(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_stopped_keeper_holds_up_one_call_counts_as_dead_and_restores_nothing_late() {
    with_session(|net, session| {
        let (snapshot, _peer) = freeze(session, Link::new(net, session, FAMILIES[0].0));
        let keeper = keeper_of(&net.client);
        signal(keeper as i32, libc::SIGSTOP);
        wait_until("it has stopped", || {
            status(keeper, "State").starts_with('T')
        });
        let ours = socket(false);
        let outcome = unprivileged(|| session.restore(ours.as_fd(), &snapshot, &placement()));
        assert_eq!(outcome, Err(RestoreError::NoKeeper));
        // SAFETY: the session keeps it open.
        let line = unsafe { BorrowedFd::borrow_raw(session.descriptor()) };
        let mut watched = [PollFd::new(&line, PollFlags::empty())];
        assert_eq!(poll(&mut watched, Some(&Default::default())), Ok(1));
        session.exempt(&[snapshot.flow]).unwrap();

        signal(keeper as i32, libc::SIGCONT);
        wait_until("it has ended the session", || {
            tables(&net.client).is_empty()
        });
        assert_eq!(ours.local_addr().unwrap().port(), 0);
        // The late answer must not be taken for that of another question.
        assert_fails(session.packet_socket(), ErrorKind::TimedOut);
    });
}

#[test]
fn rules_outlive_a_killed_keeper_and_a_privileged_program_carries_on() {
    with_session(|net, session| {
        let family = FAMILIES[0];
        let (snapshot, peer) = freeze(session, Link::new(net, session, family.0));
        let (index, block) = (eth0().index, session.reserve_ports(&eth0(), 2).unwrap());
        session
            .silence(index, &[ports_rule(family.0, block)])
            .unwrap();

        signal(keeper_of(&net.client) as i32, libc::SIGKILL);
        // SAFETY: the session keeps it open.
        let line = unsafe { BorrowedFd::borrow_raw(session.descriptor()) };
        poll(&mut [PollFd::new(&line, PollFlags::empty())], None).unwrap();
        let probe = flow(family, block.first, 7000);
        assert_answer(net, probe, Answer::Nothing);
        assert_fails(session.reserve_ports(&eth0(), 1), ErrorKind::BrokenPipe);

        unprivileged(|| {
            assert_fails(session.exempt(&[probe]), ErrorKind::BrokenPipe);
            let outcome = session.restore(socket(false).as_fd(), &snapshot, &placement());
            assert_eq!(outcome, Err(RestoreError::NoKeeper));
        });

        session.exempt(&[probe]).unwrap();
        assert_answer(net, probe, Answer::Refuses);
        session
            .silence(index, &[ports_rule(family.0, PortRange::single(81))])
            .unwrap();
        assert_answer(net, flow(family, 81, 7000), Answer::Nothing);
        let ours = restored(session, &snapshot);
        thaw(session, snapshot.flow);
        assert_goes_on((&ours, &[]), (&peer, &[]));
        session.leave();
        assert_eq!(tables(&net.client), "");
    });
}
