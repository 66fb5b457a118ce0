//! Threads and peers that keep busy while a scenario does something else.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::child::Companion;
use super::prelude::*;

/// How often a race is tried.
pub fn rounds() -> usize {
    super::setting("ROUNDS").unwrap_or(100)
}

/// How many turns the busy threads have finished.
#[derive(Default)]
pub struct Progress(AtomicUsize);

impl Progress {
    #[track_caller]
    pub fn wait_for_more(&self, turns: usize) {
        let goal = self.0.load(SeqCst) + turns;
        until("the busy threads go on", || self.0.load(SeqCst) >= goal);
    }
}

/// Repeats `turn` on some threads while `work` runs. Each turn gets a number of its own, and their
/// count is returned.
pub fn beside(threads: usize, turn: impl Fn(usize) + Sync, work: impl FnOnce(&Progress)) -> usize {
    let (begun, progress) = (AtomicUsize::new(0), Progress::default());
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    turn(begun.fetch_add(1, SeqCst));
                    progress.0.fetch_add(1, SeqCst);
                }
            });
        }
        work(&progress);
        is_over.store(true, SeqCst);
    });
    begun.into_inner()
}

/// An echo server on the peer's host. It is another process, so that its descriptors take no
/// numbers here and no child inherits them.
pub struct EchoPeer {
    pub address: SocketAddr,
    _process: Companion,
}

impl EchoPeer {
    pub fn start(net: Net) -> Self {
        let listener = net.peer_listener();
        let serve = || {
            loop {
                let peer = Socket::from(unseen!(SYS_accept4, listener.fd, NULL, NULL, 0));
                thread::spawn(move || {
                    peer.echo();
                    // That leaves no port in TIME_WAIT, however long the race runs.
                    peer.reset();
                });
            }
        };
        Self {
            address: listener.local(),
            _process: Companion::fork(serve),
        }
    }
}

impl Socket {
    /// Sends back what arrives, until the stream ends.
    pub fn echo(&self) {
        let reads = std::iter::repeat_with(|| self.read(4096).bytes);
        for bytes in reads.take_while(|bytes| !bytes.is_empty()) {
            self.send(&bytes, MSG_NOSIGNAL);
        }
    }

    /// Has messages that bear `identity` echoed, one at a time.
    #[track_caller]
    pub fn talk(&self, identity: usize, messages: usize) {
        for nth in 0..messages {
            let message = format!("stream {identity}, message {nth}");
            let sent = self.send(message.as_bytes(), MSG_NOSIGNAL);
            assert!(
                sent.count() == Some(message.len()),
                "{message}: send gave {sent:?}"
            );
            let answer = self.recv(message.len(), MSG_WAITALL);
            assert!(
                answer.bytes == message.as_bytes(),
                "{message}: recv gave {answer:?}"
            );
        }
    }
}
