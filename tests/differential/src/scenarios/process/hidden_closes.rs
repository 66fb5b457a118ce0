//! A socket that is closed without a call to `close`: inside libc, or by a raw system call.

use std::ffi::CString;

use crate::probe::passing::{receive_descriptor, send_descriptor};
use crate::probe::prelude::*;
use crate::probe::same_host::is_same_host;
use crate::probe::transcript::section;

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_close_inside_libc_frees_the_number)
        .once()
        .hands_off(),
    scenario!(a_close_inside_libc_ends_the_stream)
        .per_family()
        .hands_off(),
    scenario!(freopen_replaces_the_socket).once().hands_off(),
    scenario!(libc_gives_a_number_out_afresh_after_a_raw_close).once(),
    scenario!(an_unseen_copy_gets_the_unread_bytes)
        .once()
        .uses_kernel(),
];

/// One of libc's objects that own a descriptor.
struct Owner {
    name: &'static str,
    /// Returns the object and its descriptor.
    open: fn() -> (i64, Outcome),
    close: fn(i64) -> Outcome,
}

fn with_number(stream: Outcome) -> (i64, Outcome) {
    let stream = stream.must();
    assert_ne!(stream, 0, "no stream");
    (stream, call!(fileno(stream)))
}

fn null_stream() -> (i64, Outcome) {
    with_number(call!(fopen(c"/dev/null".as_ptr(), c"w".as_ptr())))
}

const OWNERS: [Owner; 4] = [
    Owner {
        name: "fclose",
        open: null_stream,
        close: |stream| call!(fclose(stream)),
    },
    Owner {
        name: "a freopen that fails",
        open: null_stream,
        close: |stream| call!(freopen(c"/no/such/file".as_ptr(), c"r".as_ptr(), stream)),
    },
    Owner {
        name: "pclose",
        open: || with_number(call!(popen(c"exit 0".as_ptr(), c"r".as_ptr()))),
        close: |stream| call!(pclose(stream)),
    },
    Owner {
        name: "closedir",
        open: || {
            let directory = call!(opendir(c"/".as_ptr())).must();
            (directory, call!(dirfd(directory)))
        },
        close: |directory| call!(closedir(directory)),
    },
];

/// Makes `fd` the only descriptor of a connection, and returns the peer's.
fn connect_on(net: Net, fd: c_int) -> Socket {
    let (ours, peer) = net.connection();
    call!(dup2(ours.fd, fd)).must();
    peer
}

/// Has each owner close a connection, and gives `check` its number and its peer.
fn close_by_each_owner(net: Net, check: impl Fn(c_int, Socket)) {
    for owner in OWNERS {
        section(&format!("{:?}, {}", net.family, owner.name));
        let (object, fd) = (owner.open)();
        let fd = fd.must() as c_int;
        let peer = connect_on(net, fd);
        see!(
            Socket::borrowed(fd).write(b"last words"),
            (owner.close)(object)
        );
        see!(peer.recv(10, MSG_WAITALL));
        check(fd, peer);
    }
}

fn read_to_end(peer: &Socket) -> impl std::fmt::Debug {
    peer.wait_for(POLLIN);
    peer.read(99)
}

fn a_close_inside_libc_frees_the_number(net: Net) {
    close_by_each_owner(net, |fd, peer| {
        let _fillers = Socket::fill_numbers_below(fd);
        // The library cannot see this open, so it must have seen the close.
        let file = Socket::from(unseen!(SYS_memfd_create, c"file".as_ptr(), 0));
        see!(
            file.write(b"for the file"),
            file.status().map(|status| status.st_size)
        );
        see!(read_to_end(&peer));
    });
}

fn a_close_inside_libc_ends_the_stream(net: Net) {
    close_by_each_owner(net, |fd, peer| {
        see!(Socket::borrowed(fd).write(b"too late"), read_to_end(&peer));
    });
}

fn freopen_replaces_the_socket(net: Net) {
    for reopen in [freopen, freopen64] {
        let (file, (stream, fd)) = (Socket::file(), null_stream());
        let number = Socket::borrowed(fd.must() as c_int);
        let peer = connect_on(net, number.fd);
        let path = CString::new(format!("/proc/self/fd/{}", file.fd)).expect("no NUL");
        see!(call!(reopen(path.as_ptr(), c"w".as_ptr(), stream)).must() == stream);
        see!(
            number.write(b"for the file"),
            file.read(99),
            read_to_end(&peer)
        );
        see!(call!(fclose(stream)));
    }
}

/// A function that makes a descriptor, given a Unix socket on which another one waits.
type Maker = fn(&Socket) -> Socket;

fn first_of_two(make: impl FnOnce(*mut c_int) -> Outcome) -> Socket {
    let mut fds = [-1; 2];
    make(fds.as_mut_ptr()).must();
    call!(close(fds[1])).must();
    Socket { fd: fds[0] }
}

/// Makes a [`Maker`] of a call that returns a descriptor.
macro_rules! maker {
    ($function:ident($($argument:expr),*)) => {
        (stringify!($function), |_| Socket::from(call!($function($($argument),*))))
    };
}

const NULL_DEVICE: *const c_char = c"/dev/null".as_ptr();

const MAKERS: &[(&str, Maker)] = &[
    maker!(open(NULL_DEVICE, O_RDWR)),
    maker!(open64(NULL_DEVICE, O_RDWR)),
    maker!(openat(AT_FDCWD, NULL_DEVICE, O_RDWR)),
    maker!(openat64(AT_FDCWD, NULL_DEVICE, O_RDWR)),
    maker!(__open_2(NULL_DEVICE, O_RDWR)),
    maker!(creat(NULL_DEVICE, 0o600)),
    maker!(eventfd(0, 0)),
    maker!(memfd_create(c"file".as_ptr(), 0)),
    maker!(timerfd_create(CLOCK_MONOTONIC, 0)),
    maker!(signalfd(-1, std::ptr::from_ref(&sigset_t::zeroed()), 0)),
    maker!(inotify_init1(0)),
    maker!(epoll_create1(0)),
    maker!(socket(AF_UNIX, SOCK_DGRAM, 0)),
    maker!(dup(0)),
    maker!(fcntl(0, F_DUPFD, 0)),
    ("pipe", |_| first_of_two(|fds| call!(pipe(fds)))),
    ("pipe2", |_| first_of_two(|fds| call!(pipe2(fds, 0)))),
    ("socketpair", |_| {
        first_of_two(|fds| call!(socketpair(AF_UNIX, SOCK_DGRAM, 0, fds)))
    }),
    ("fopen", |_| Socket::from(null_stream().1)),
    ("syscall", |_| {
        Socket::from(syscall!(SYS_openat, AT_FDCWD, NULL_DEVICE, O_RDWR))
    }),
    ("recvmsg", |channel| {
        receive_descriptor(channel.fd).expect("one waits").0
    }),
];

unsafe extern "C" {
    /// What `open` becomes under `_FORTIFY_SOURCE`.
    fn __open_2(path: *const c_char, flags: c_int) -> c_int;
}

fn libc_gives_a_number_out_afresh_after_a_raw_close(net: Net) {
    let (sender, channel) = Socket::unix_pair();
    send_descriptor(&sender, &Socket::file(), "a file");
    for (name, make) in MAKERS {
        section(name);
        let (ours, peer) = net.connection();
        let fd = ours.leak();
        unseen!(SYS_close, fd).must();
        let _fillers = Socket::fill_numbers_below(fd);
        let file = make(&channel);
        assert_eq!(file.fd, fd);
        // An eventfd takes eight bytes.
        see!(file.write(b"for file"), read_to_end(&peer));
    }
}

/// On a ring such a copy is a placeholder, so there the library is shown it.
fn an_unseen_copy_gets_the_unread_bytes(net: Net) {
    let (ours, peer) = net.connection();
    let copy = Socket::from(match is_same_host() {
        true => unseen!(SYS_dup, ours.fd),
        false => call!(dup(ours.fd)),
    });
    peer.deliver(b"unread", &ours);
    see!(ours.close(), copy.read(9));
}
