//! Redis under the user, capabilities and system-call filter of Debian's unit, with and without the
//! manual's additions. The filter comes from systemd's own lists, but systemd itself does not run.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use nix::errno::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use syscalls::Sysno;
use warmwire_e2e::servers::redis_client;
use warmwire_e2e::{NOBODY, PORT, Stage, can_change_user};
use warmwire_harness::{Backend, PATIENCE, Process, run, time_limit};

/// What Debian's unit says, as far as we imitate it.
const DEBIAN: &str = "
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
SystemCallFilter=@system-service
SystemCallFilter=~ @privileged @resources
";

fn manuals_example() -> &'static str {
    let page = include_str!("../../../../docs/installing.md");
    let (_, example) = page.split_once("# systemctl edit redis-server").unwrap();
    example.split_once("```").unwrap().0
}

fn assignments<'a>(unit: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    (unit.lines()).filter_map(move |line| line.strip_prefix(name)?.strip_prefix('='))
}

fn words<'a>(unit: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    assignments(unit, name).flat_map(str::split_whitespace)
}

/// The calls that a name or a group stands for on this architecture.
fn calls(name: &str) -> Vec<Sysno> {
    if !name.starts_with('@') {
        return name.parse().into_iter().collect();
    }
    let list = run(Command::new("systemd-analyze").args(["syscall-filter", name])).success();
    let members = list.stdout.lines().skip(1).map(str::trim);
    members.flat_map(calls).collect()
}

/// Refuses other address families, and kills the process for any other call.
fn filter(unit: &str) -> Vec<sock_filter> {
    let mut allowed = BTreeSet::new();
    for list in assignments(unit, "SystemCallFilter") {
        for call in list.split_whitespace().flat_map(calls) {
            match list.starts_with('~') {
                true => allowed.remove(&call),
                false => allowed.insert(call),
            };
        }
    }
    assert!(allowed.contains(&Sysno::read) && !allowed.contains(&Sysno::capset));
    let families = words(unit, "RestrictAddressFamilies").map(|name| match name {
        "AF_UNIX" => libc::AF_UNIX,
        "AF_INET" => libc::AF_INET,
        "AF_INET6" => libc::AF_INET6,
        "AF_NETLINK" => libc::AF_NETLINK,
        "AF_PACKET" => libc::AF_PACKET,
        "AF_XDP" => libc::AF_XDP,
        _ => panic!("{name}"),
    });
    let step = |code: u32, k: u32, jf: usize| sock_filter {
        code: code as u16,
        jt: 0,
        jf: jf as u8,
        k,
    };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let skip_unless = |value: i32, steps| step(BPF_JMP | BPF_JEQ, value as u32, steps);
    let answer = |action| step(BPF_RET, action, 0);
    let allow = |value| [skip_unless(value, 1), answer(libc::SECCOMP_RET_ALLOW)];
    let mut for_socket = vec![load(16)];
    for_socket.extend(families.flat_map(allow));
    for_socket.push(answer(libc::SECCOMP_RET_ERRNO | libc::EAFNOSUPPORT as u32));
    let mut filter = vec![load(0), skip_unless(Sysno::socket.id(), for_socket.len())];
    filter.extend(for_socket);
    filter.extend(allowed.iter().flat_map(|call| allow(call.id())));
    filter.push(answer(libc::SECCOMP_RET_KILL_PROCESS));
    filter
}

/// What systemd does between `fork` and `exec`. Without a user, the process stays root.
fn confine(user: Option<u32>, granted: CapabilitySet, filter: &[sock_filter]) -> io::Result<()> {
    if let Some(user) = user {
        thread::set_keep_capabilities(true)?;
        nix::unistd::setgid(user.into())?;
        nix::unistd::setuid(user.into())?;
        let sets = CapabilitySets {
            effective: granted,
            permitted: granted,
            inheritable: granted,
        };
        thread::set_capabilities(None, sets)?;
        for capability in granted {
            thread::configure_capability_in_ambient_set(capability, true)?;
        }
    }
    thread::set_no_new_privs(true)?;
    let program = sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut(),
    };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel only reads the program.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &program) })?;
    Ok(())
}

/// Starts Redis with these additions to its unit, and proves that `carrier` serves its clients.
fn serves(user: Option<u32>, additions: &str, carrier: Backend) -> (Stage, Process) {
    let stage = Stage::server_on(Backend::Packet);
    let unit = format!("{DEBIAN}{additions}");
    let mut redis = stage.wrapped(&stage.server, &["env"], "env");
    redis.args(["-u", "WARMWIRE_BACKEND"]);
    redis.args(words(&unit, "Environment").filter(|it| !it.starts_with("LD_PRELOAD=")));
    redis.args(["redis-server", "--port", &PORT.to_string()]);
    redis.args(["--protected-mode", "no", "--save", ""]);
    let names = words(&unit, "AmbientCapabilities");
    let granted = names.map(|name| CapabilitySet::from_name(&name["CAP_".len()..]).expect(name));
    let (granted, filter) = (granted.collect(), filter(&unit));
    // SAFETY: it makes only system calls.
    unsafe { redis.pre_exec(move || confine(user, granted, &filter)) };
    let mut redis = stage.serve(&mut redis);
    redis.wait_for_output("Ready to accept connections");
    let mut ping = redis_client(&stage, "redis-cli");
    let answers = run(ping.args(["-r", "100", "ping"])).success().stdout;
    assert_eq!(answers, "PONG\n".repeat(100));
    carrier.assert_carried(stage.server.tcp_counters());
    (stage, redis)
}

#[test]
fn the_manuals_example_is_offloaded_and_its_keeper_has_no_spare_capability() {
    let _limit = time_limit(PATIENCE);
    if !can_change_user() {
        return;
    }
    let additions = format!("{}AmbientCapabilities=CAP_IPC_LOCK", manuals_example());
    let (stage, mut redis) = serves(Some(NOBODY), &additions, Backend::Packet);
    assert_eq!(redis.stderr(), "");
    let others = stage.server.processes().into_iter();
    let [keeper] = others.filter(|&it| it != redis.id()).collect::<Vec<_>>()[..] else {
        panic!("not one keeper");
    };
    let status = std::fs::read_to_string(format!("/proc/{keeper}/status")).unwrap();
    assert!(status.contains("CapPrm:\t0000000000003000"), "{status}");
    // Its exit hands this connection off.
    let _client = stage.connect();
    redis.signal(libc::SIGTERM);
    redis.wait().success();
}

#[test]
fn what_the_filter_forbids_is_named_and_kills_nobody() {
    let _limit = time_limit(PATIENCE);
    if !can_change_user() {
        return;
    }
    let example = manuals_example().replace("WARMWIRE_REQUIRE=1", "");
    let granted = "AmbientCapabilities=CAP_NET_RAW CAP_NET_ADMIN";
    let with = |setting: &str| format!("{example}Environment={setting}");
    for (additions, carrier, word) in [
        (String::new(), Backend::Kernel, "CAP_NET_RAW"),
        (granted.into(), Backend::Kernel, "RestrictAddressFamilies"),
        (
            with("WARMWIRE_BACKEND=xdp"),
            Backend::Kernel,
            "SystemCallFilter=bpf",
        ),
        (
            with("WARMWIRE_SERVICE_CPU=0"),
            Backend::Packet,
            "SystemCallFilter=sched_setaffinity",
        ),
    ] {
        let stderr = serves(Some(NOBODY), &additions, carrier).1.stderr();
        assert!(
            stderr.contains(word) && stderr.lines().count() == 1,
            "{stderr}"
        );
    }
}

#[test]
fn root_is_offloaded_although_its_keeper_may_not_drop_capabilities() {
    let _limit = time_limit(PATIENCE);
    serves(None, manuals_example(), Backend::Packet);
}

#[test]
fn the_manuals_additions_for_xdp_are_enough() {
    let _limit = time_limit(PATIENCE);
    if Backend::Xdp.available() {
        let additions = "Environment=WARMWIRE_BACKEND=xdp
AmbientCapabilities=CAP_BPF CAP_PERFMON CAP_IPC_LOCK
RestrictAddressFamilies=AF_XDP
SystemCallFilter=bpf";
        let additions = format!("{}{additions}", manuals_example());
        serves(Some(NOBODY), &additions, Backend::Xdp);
    }
}
