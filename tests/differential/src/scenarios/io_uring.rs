//! io_uring, which reaches sockets without a call that the library could hook.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::probe::passing::{receive_descriptor, with_rights};
use crate::probe::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(connections_made_before_the_ring)
        .alone()
        .uses_kernel(),
    scenario!(connections_made_after_the_ring)
        .alone()
        .uses_kernel(),
    scenario!(a_ring_that_leaves_sockets_alone).alone(),
    scenario!(a_request_through_a_copy_of_the_ring)
        .alone()
        .hands_off(),
    scenario!(a_registered_socket).alone().hands_off(),
    scenario!(a_socket_registered_by_an_update)
        .alone()
        .hands_off(),
    scenario!(a_socket_registered_with_tags).alone().hands_off(),
    scenario!(a_socket_registered_by_an_update_with_tags)
        .alone()
        .hands_off(),
    scenario!(a_socket_registered_by_a_request)
        .alone()
        .hands_off(),
    scenario!(a_socket_as_the_source_of_a_splice)
        .alone()
        .hands_off(),
    scenario!(a_socket_passed_by_a_request).alone().hands_off(),
    scenario!(a_socket_closed_by_a_request).alone().hands_off(),
    scenario!(a_poll_of_an_epoll_set).alone().hands_off(),
];

const POLL_ADD: u8 = 6;
const SENDMSG: u8 = 9;
const ACCEPT: u8 = 13;
const CLOSE: u8 = 19;
const FILES_UPDATE: u8 = 20;
const READ: u8 = 22;
const SEND: u8 = 26;
const RECV: u8 = 27;
const EPOLL_CTL: u8 = 29;
const SPLICE: u8 = 30;
const PROVIDE_BUFFERS: u8 = 31;

const FIXED_FILE: u64 = 1 << 8;
/// The offset of a file that has none.
const NO_OFFSET: u64 = u64::MAX;

const REGISTER_FILES: u32 = 2;
const REGISTER_FILES_UPDATE: u32 = 6;
const REGISTER_FILES2: u32 = 13;
const REGISTER_FILES_UPDATE2: u32 = 14;

/// The first word of a request.
fn on(operation: u8, fd: c_int) -> u64 {
    u64::from(operation) | u64::from(fd as u32) << 32
}

/// A ring of one entry, laid out as `linux/io_uring.h` says.
struct Ring {
    file: Socket,
    /// `struct io_uring_params`.
    parameters: [u32; 30],
    queues: usize,
    entry: usize,
}

impl Ring {
    /// Nothing where io_uring is switched off.
    fn new() -> Option<Self> {
        const ENTRIES_OFFSET: i64 = 0x1000_0000;
        let mut parameters = [0; 30];
        let outcome = syscall!(SYS_io_uring_setup, 1, parameters.as_mut_ptr());
        note("io_uring_setup", outcome.status());
        let file = Socket {
            fd: outcome.count()? as c_int,
        };
        let map = |offset| {
            call!(mmap(
                NULL,
                4096,
                PROT_READ | PROT_WRITE,
                MAP_SHARED,
                file.fd,
                offset
            ))
        };
        let [queues, entry] = [0, ENTRIES_OFFSET].map(|offset| map(offset).must() as usize);
        Some(Self {
            file,
            parameters,
            queues,
            entry,
        })
    }

    fn word(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: the kernel's offsets are aligned and inside the mapping, which is never removed.
        unsafe { AtomicU32::from_ptr((self.queues + offset as usize) as *mut u32) }
    }

    /// Runs one request and returns its result.
    fn run(&self, operation: u8, fd: c_int, offset: u64, address: usize, len: u32) -> c_int {
        self.submit([
            on(operation, fd),
            offset,
            address as u64,
            len.into(),
            0,
            0,
            0,
            0,
        ])
    }

    fn register<T>(&self, operation: u32, argument: &T, count: usize) {
        let argument = std::ptr::from_ref(argument);
        syscall!(
            SYS_io_uring_register,
            self.file.fd,
            operation,
            argument,
            count
        )
        .must();
    }

    fn submit(&self, entry: [u64; 8]) -> c_int {
        let [submission_tail, completion_head, completions] =
            [11, 20, 25].map(|at| self.parameters[at]);
        // SAFETY: the mapping holds one entry, which the kernel is not reading now.
        unsafe { (self.entry as *mut [u64; 8]).write(entry) };
        self.word(submission_tail).fetch_add(1, SeqCst);
        syscall!(SYS_io_uring_enter, self.file.fd, 1, 1, 1, NULL, 0).must();
        let slot = self.word(completion_head).fetch_add(1, SeqCst) % self.parameters[1];
        self.word(completions + slot * 16 + 8).load(SeqCst) as c_int
    }

    fn exercise(&self, net: Net, listener: &Socket, ours: &Socket, peer: &Socket) {
        let (set, mut buffer) = (Epoll::new(), [0_u8; 3]);
        let event = epoll_event {
            events: EPOLLIN as u32,
            u64: 7,
        };
        // As libuv does.
        see!(self.run(
            EPOLL_CTL,
            set.fd,
            ours.fd as u64,
            &raw const event as usize,
            EPOLL_CTL_ADD as u32
        ));
        see!(set.ready(), peer.write(b"abc"), set.wait());
        see!(
            self.run(RECV, ours.fd, 0, buffer.as_mut_ptr() as usize, 3),
            buffer
        );
        see!(
            self.run(SEND, ours.fd, 0, buffer.as_ptr() as usize, 3),
            peer.read(9)
        );
        let caller = net.dial(listener);
        let accepted = Socket {
            fd: self.run(ACCEPT, listener.fd, 0, NULL, 0),
        };
        see!(accepted.write(b"x"), caller.read(9));
    }
}

fn connections_made_before_the_ring(net: Net) {
    let (listener, (ours, peer)) = (net.listener(), net.connection());
    if let Some(ring) = Ring::new() {
        ring.exercise(net, &listener, &ours, &peer);
    }
}

fn connections_made_after_the_ring(net: Net) {
    if let Some(ring) = Ring::new() {
        let (ours, theirs) = (net.socket(), net.peer_listener());
        ours.connect(theirs.local()).must();
        ring.exercise(net, &net.listener(), &ours, &theirs.accept_as_peer());
    }
}

fn a_ring_that_leaves_sockets_alone(net: Net) {
    let Some(ring) = Ring::new() else { return };
    let ((ours, peer), (from, to)) = (net.connection(), Socket::pipe());
    let mut buffer = [0_u8; 1000];
    let address = buffer.as_mut_ptr() as usize;
    to.write(b"abcdef").must();
    see!(ring.run(READ, from.fd, NO_OFFSET, address, 3));
    ring.register(REGISTER_FILES, &from.fd, 1);
    let fixed = on(READ, 0) | FIXED_FILE;
    see!(ring.submit([fixed, NO_OFFSET, address as u64, 3, 0, 0, 0, 0]));
    // This count of buffers only looks like a descriptor.
    see!(ring.run(PROVIDE_BUFFERS, ours.fd, 0, address, 1));
    see!(ours.write(&buffer[..3]), peer.read(9));
    ours.assert_offloaded();
    net.connection();
}

/// Gives `meet` a ring and an offloaded connection with unread bytes, and that connection's peer.
fn with_unread_bytes(net: Net, meet: impl FnOnce(Ring, Socket, &Socket)) {
    let (ring, (ours, peer)) = (Ring::new(), net.connection());
    peer.deliver(b"abc", &ours);
    if let Some(ring) = ring {
        meet(ring, ours, &peer);
    }
}

fn a_request_through_a_copy_of_the_ring(net: Net) {
    with_unread_bytes(net, |mut ring, ours, _| {
        ring.file = Socket::from(call!(dup(ring.file.fd)));
        let mut buffer = [0_u8; 3];
        let address = buffer.as_mut_ptr() as usize;
        see!(ring.run(RECV, ours.fd, 0, address, 3), buffer);
    });
}

/// `register` must make the descriptor at an address the ring's first file.
fn receive_from_registered(net: Net, register: impl FnOnce(&Ring, u64)) {
    with_unread_bytes(net, |ring, ours, _| {
        register(&ring, &raw const ours.fd as u64);
        let mut buffer = [0_u8; 3];
        let (fixed, address) = (on(RECV, 0) | FIXED_FILE, buffer.as_mut_ptr() as u64);
        see!(ring.submit([fixed, 0, address, 3, 0, 0, 0, 0]), buffer);
    });
}

fn a_registered_socket(net: Net) {
    receive_from_registered(net, |ring, files| {
        syscall!(
            SYS_io_uring_register,
            ring.file.fd,
            REGISTER_FILES,
            files,
            1
        )
        .must();
    });
}

fn a_socket_registered_by_an_update(net: Net) {
    receive_from_registered(net, |ring, files| {
        ring.register(REGISTER_FILES, &-1, 1);
        ring.register(REGISTER_FILES_UPDATE, &[0, files], 1);
    });
}

fn a_socket_registered_with_tags(net: Net) {
    receive_from_registered(net, |ring, files| {
        ring.register(REGISTER_FILES2, &[1, 0, files, 0], 32);
    });
}

fn a_socket_registered_by_an_update_with_tags(net: Net) {
    receive_from_registered(net, |ring, files| {
        ring.register(REGISTER_FILES, &-1, 1);
        ring.register(REGISTER_FILES_UPDATE2, &[0, files, 0, 1], 32);
    });
}

fn a_socket_registered_by_a_request(net: Net) {
    receive_from_registered(net, |ring, files| {
        ring.register(REGISTER_FILES, &-1, 1);
        see!(ring.run(FILES_UPDATE, -1, 0, files as usize, 1));
    });
}

fn a_socket_as_the_source_of_a_splice(net: Net) {
    with_unread_bytes(net, |ring, ours, _| {
        let ((from, to), source) = (Socket::pipe(), (ours.fd as u64) << 32);
        let request = [on(SPLICE, to.fd), NO_OFFSET, NO_OFFSET, 3, 0, source, 0, 0];
        see!(ring.submit(request), from.nonblocking().read(9));
    });
}

fn a_socket_passed_by_a_request(net: Net) {
    with_unread_bytes(net, |ring, ours, _| {
        let (sender, receiver) = Socket::unix_pair();
        let sent = with_rights(ours.fd, "x", |header| {
            ring.run(SENDMSG, sender.fd, 0, &raw const header as usize, 1)
        });
        see!(sent);
        let copy = receive_descriptor(receiver.fd).expect("it was sent").0;
        see!(copy.read(9));
    });
}

fn a_socket_closed_by_a_request(net: Net) {
    with_unread_bytes(net, |ring, ours, peer| {
        see!(ours.read(9), ours.write(b"last"));
        see!(ring.run(CLOSE, ours.leak(), 0, NULL, 0));
        see!(peer.recv(9, MSG_WAITALL), peer.read(9));
    });
}

fn a_poll_of_an_epoll_set(net: Net) {
    with_unread_bytes(net, |ring, ours, _| {
        let (set, events) = (Epoll::watching(&ours, EPOLLIN), (POLLIN as u64) << 32);
        see!(ring.submit([on(POLL_ADD, set.fd), 0, 0, events, 0, 0, 0, 0]));
        see!(set.ready(), ours.read(9));
    });
}
