//! The service thread and the keeper do not show.

use std::fs;

use crate::probe::child::drop_privileges;
use crate::probe::prelude::*;
use crate::probe::signal::{Handler, caught};
use crate::probe::transcript::{END, line};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(there_is_no_child_to_wait_for).alone(),
    scenario!(a_user_namespace_can_be_made)
        .alone()
        .uses_kernel(),
    scenario!(a_socket_belongs_to_whoever_makes_it).alone(),
    scenario!(no_thread_keeps_dropped_privileges).alone(),
    scenario!(changing_user_as_setpriv_does).alone(),
    scenario!(no_thread_escapes_seccomp).alone().uses_kernel(),
    scenario!(the_process_ends_with_its_last_thread)
        .alone()
        .uses_kernel(),
];

/// Waits, away from our socket, for bytes that only a timer sends.
fn timers_run((ours, peer): &(Socket, Socket)) -> impl std::fmt::Debug + use<> {
    ours.set(SOL_TCP, TCP_CORK, 1).must();
    (ours.write(b"corked"), peer.read(9))
}

/// Whether every thread has this one's values in these rows of its status.
fn threads_agree_on(rows: &[&str]) -> bool {
    let pick = |status: String| -> Vec<_> {
        let wanted = |line: &&str| rows.iter().any(|row| line.starts_with(row));
        status.lines().filter(wanted).map(str::to_owned).collect()
    };
    let ours = pick(fs::read_to_string("/proc/thread-self/status").expect("our status"));
    let threads = fs::read_dir("/proc/self/task")
        .expect("our threads")
        .flatten();
    let statuses = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
    statuses.map(pick).all(|theirs| theirs == ours)
}

fn there_is_no_child_to_wait_for(net: Net) {
    let _handler = Handler::counting(SIGCHLD, 0);
    see!(
        timers_run(&net.connection()),
        call!(waitpid(-1, NULL, WNOHANG)),
        caught()
    );
}

fn a_user_namespace_can_be_made(net: Net) {
    let pair = net.connection();
    see!(
        timers_run(&pair),
        call!(unshare(CLONE_NEWUSER)),
        timers_run(&pair)
    );
}

fn a_socket_belongs_to_whoever_makes_it(net: Net) {
    let owner = || net.socket().status().map(|status| status.st_uid);
    see!(owner(), call!(seteuid(65534)), owner());
    see!(call!(seteuid(0)), owner());
    let change = |user: c_long| {
        // SAFETY: takes no pointer.
        unsafe { syscall(SYS_setresuid, -1_i64, user, -1_i64) }
    };
    see!(change(65534), owner());
}

fn no_thread_keeps_dropped_privileges(net: Net) {
    const CAP_NET_RAW: c_ulong = 13;
    let pair = net.connection();
    // SAFETY: takes no pointer.
    see!(unsafe { prctl(PR_CAPBSET_DROP, CAP_NET_RAW, 0, 0, 0) });
    drop_privileges();
    see!(threads_agree_on(&["Uid", "Gid", "Cap"]), timers_run(&pair));
    see!(threads_agree_on(&["Uid", "Gid", "Cap"]));
}

/// glibc aborts when a change of ids succeeds on one thread and fails on another.
fn changing_user_as_setpriv_does(net: Net) {
    let pair = net.connection();
    let (header, mut sets) = ([0x2008_0522_u32, 0], [0_u32; 6]);
    // SAFETY: takes no pointer.
    see!(unsafe { prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0) });
    see!(call!(setresuid(65534, 65534, 65534)));
    syscall!(SYS_capget, header.as_ptr(), sets.as_mut_ptr()).must();
    (sets[0], sets[3]) = (sets[1], sets[4]);
    see!(syscall!(SYS_capset, header.as_ptr(), sets.as_ptr()));
    see!(
        call!(setresgid(65534, 65534, 65534)),
        call!(setgroups(0, NULL))
    );
    see!(
        threads_agree_on(&["Uid", "Gid", "Groups", "Cap"]),
        timers_run(&pair)
    );
}

fn no_thread_escapes_seccomp(net: Net) {
    let pair = net.connection();
    let mut allow = sock_filter {
        code: (BPF_RET | BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: SECCOMP_RET_ALLOW,
    };
    let program = sock_fprog {
        len: 1,
        filter: &raw mut allow,
    };
    // SAFETY: takes no pointer.
    see!(unsafe { prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) });
    see!(threads_agree_on(&["NoNewPrivs"]));
    see!(syscall!(
        SYS_seccomp,
        SECCOMP_SET_MODE_FILTER,
        0,
        &raw const program
    ));
    see!(threads_agree_on(&["Seccomp"]));
    // SAFETY: the program outlives the call.
    see!(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program) });
    see!(threads_agree_on(&["Seccomp"]), timers_run(&pair));
}

fn the_process_ends_with_its_last_thread(net: Net) {
    let pair = net.connection();
    see!(timers_run(&pair));
    std::thread::spawn(move || {
        let ended =
            || fs::read_to_string("/proc/self/stat").is_ok_and(|stat| stat.contains(") Z "));
        until("the main thread ends", ended);
        see!(timers_run(&pair));
        line(END);
    });
    exit_thread();
}
