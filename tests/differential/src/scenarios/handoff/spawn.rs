//! A process that starts another program.

use std::ffi::CString;

use super::stage::{Stage, pointers};
use crate::probe::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(by_fork_and_exec).once().uses_kernel(),
    scenario!(by_vfork_and_exec).once().uses_kernel(),
    scenario!(by_posix_spawn).once().uses_kernel(),
    scenario!(by_posix_spawnp).once().uses_kernel(),
    scenario!(by_system).once().uses_kernel(),
    scenario!(by_popen).once().uses_kernel(),
    scenario!(cat_serves_after_file_actions).uses_kernel(),
    scenario!(cat_serves_after_vfork).uses_kernel(),
    scenario!(the_last_close_after_vfork_ends_the_connection).uses_kernel(),
    scenario!(close_on_exec_demotes_nothing).once(),
];

const NO_VARIABLES: &[usize] = &[NULL];

fn by_fork_and_exec(_: Net) {
    let stage = Stage::new();
    let command = stage.command(false);
    let words = pointers(&command);
    see!(Child::fork(|| see!(call!(execv(words[0], words.as_ptr())))).wait());
}

/// Runs a program, with `stdio` as its input and output unless that is negative.
#[inline(never)]
pub fn vfork_and_exec(words: *const *const c_char, stdio: c_int) -> Child {
    let variables = NO_VARIABLES.as_ptr().cast();
    // SAFETY: the child only calls C and never returns, and the parent reads nothing that it wrote.
    unsafe {
        let id = vfork();
        if id == 0 {
            if stdio >= 0 {
                dup2(stdio, 0);
                dup2(stdio, 1);
                close_range(3, u32::MAX, 0);
            }
            execve(*words, words, variables);
            _exit(127);
        }
        Child(id)
    }
}

fn by_vfork_and_exec(_: Net) {
    let stage = Stage::new();
    see!(vfork_and_exec(pointers(&stage.command(false)).as_ptr(), -1).wait());
}

pub fn spawn(words: &[CString], actions: *const posix_spawn_file_actions_t) -> Child {
    let (words, mut id) = (pointers(words), 0);
    let outcome = call!(posix_spawn(
        &raw mut id,
        words[0],
        actions,
        NULL,
        words.as_ptr(),
        NO_VARIABLES.as_ptr()
    ));
    assert_eq!(outcome.count(), Some(0));
    Child(id)
}

fn by_posix_spawn(_: Net) {
    let stage = Stage::new();
    see!(spawn(&stage.command(false), std::ptr::null()).wait());
}

fn by_posix_spawnp(_: Net) {
    let stage = Stage::brief();
    let command = stage.command(false);
    let (words, mut id) = (pointers(&command), 0);
    let outcome = call!(posix_spawnp(
        &raw mut id,
        words[0],
        NULL,
        NULL,
        words.as_ptr(),
        NO_VARIABLES.as_ptr()
    ));
    assert_eq!(outcome.count(), Some(0));
    see!(Child(id).wait());
}

fn shell_command(stage: &Stage) -> CString {
    let quote = |word: CString| format!("'{}' ", word.to_string_lossy().replace('\'', r"'\''"));
    let words: String = stage.command(false).into_iter().map(quote).collect();
    CString::new(words).expect("no NUL")
}

fn by_system(_: Net) {
    let stage = Stage::brief();
    see!(call!(system(shell_command(&stage).as_ptr())));
}

fn by_popen(_: Net) {
    let stage = Stage::brief();
    let stream = call!(popen(shell_command(&stage).as_ptr(), c"w".as_ptr())).must();
    see!(call!(pclose(stream)));
}

fn cat_serves(net: Net, start: impl FnOnce(&[CString], c_int) -> Child) {
    let (ours, peer) = net.connection();
    ours.fcntl(F_SETFD, FD_CLOEXEC).must();
    peer.deliver(b"early", &ours);
    let cat = start(&[c"/bin/cat".into()], ours.fd);
    see!(
        peer.read(9),
        ours.write(b"parent"),
        peer.read(9),
        ours.close()
    );
    see!(
        peer.write(b"late"),
        peer.shutdown(SHUT_WR),
        peer.recv(9, MSG_WAITALL),
        cat.wait()
    );
}

fn cat_serves_after_file_actions(net: Net) {
    cat_serves(net, |words, fd| {
        let mut actions = posix_spawn_file_actions_t::zeroed();
        let actions = &raw mut actions;
        call!(posix_spawn_file_actions_init(actions));
        call!(posix_spawn_file_actions_adddup2(actions, fd, 0));
        call!(posix_spawn_file_actions_adddup2(actions, fd, 1));
        let cat = spawn(words, actions);
        call!(posix_spawn_file_actions_destroy(actions));
        cat
    });
}

fn cat_serves_after_vfork(net: Net) {
    cat_serves(net, |words, fd| {
        vfork_and_exec(pointers(words).as_ptr(), fd)
    });
}

fn close_on_exec_demotes_nothing(_: Net) {
    let stage = Stage::brief();
    stage
        .ours()
        .for_each(|ours| _ = ours.fcntl(F_SETFD, FD_CLOEXEC));
    let command = [c"/bin/true".into()];
    let words = pointers(&command);
    see!(
        spawn(&command, std::ptr::null()).wait(),
        call!(system(c"true".as_ptr()))
    );
    see!(vfork_and_exec(words.as_ptr(), -1).wait());
    see!(Child::fork(|| see!(call!(execv(words[0], words.as_ptr())))).wait());
    stage.finish();
    stage.ours().for_each(Socket::assert_offloaded);
}

fn the_last_close_after_vfork_ends_the_connection(net: Net) {
    // The second gets the first one's placeholder, of which the library keeps a copy.
    drop(net.connection());
    let (ours, peer) = net.connection();
    let command = [c"/bin/true".into()];
    see!(vfork_and_exec(pointers(&command).as_ptr(), ours.fd).wait());
    see!(ours.close(), peer.read(9));
}
