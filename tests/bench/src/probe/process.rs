//! Calls that take a connection where the library cannot follow, and its way back.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::time::Instant;

use super::{micros, open, round_trip};
use crate::figure::median;

/// Prints the median microseconds of an `fdopen`, which hands the connection to the kernel.
pub fn hand_off(count: usize) {
    let streams: Vec<_> = (0..count).map(|_| open()).collect();
    let times = streams.iter().map(|stream| {
        assert!(!kernel_has(stream), "the connection was not offloaded");
        // SAFETY: the mode is a C string. The `FILE` is leaked, so the descriptor keeps one owner.
        let wrap = || unsafe { libc::fdopen(stream.as_raw_fd(), c"r".as_ptr()) };
        let time = micros(|| assert!(!wrap().is_null()));
        assert!(kernel_has(stream), "the connection was not handed off");
        round_trip(stream);
        time
    });
    println!("{}", median(&times.collect::<Vec<_>>()));
}

/// Prints the median milliseconds until `fork` returns in the parent.
pub fn fork(connections: usize) {
    let streams: Vec<_> = (0..connections).map(|_| open()).collect();
    let times = (0..50).map(|_| {
        let mut child = 0;
        // SAFETY: the child only exits.
        let time = micros(|| child = unsafe { libc::fork() });
        assert!(child >= 0, "fork failed");
        // SAFETY: `_exit` takes no pointer, and `waitpid` allows a null one.
        unsafe {
            if child == 0 {
                libc::_exit(0);
            }
            libc::waitpid(child, null_mut(), 0);
        }
        time / 1e3
    });
    println!("{}", median(&times.collect::<Vec<_>>()));
    streams.iter().for_each(round_trip);
}

/// Prints the medians, in milliseconds, of how long a busy connection stays on the kernel, and of its
/// longest round trip meanwhile. A child that has yet to warm takes it over, or else this process.
pub fn take_over(count: usize, in_child: bool) {
    let (mut reader, mut writer) = std::io::pipe().expect("a pipe");
    let mut measure = |stream: &TcpStream| {
        let (start, mut longest) = (Instant::now(), 0.0_f64);
        assert!(kernel_has(stream), "the connection was not handed off");
        while kernel_has(stream) {
            assert!(
                start.elapsed().as_secs() < 10,
                "the connection was not taken over"
            );
            longest = longest.max(micros(|| round_trip(stream)));
        }
        let delay = start.elapsed().as_secs_f64() * 1e3;
        (0..10).for_each(|_| longest = longest.max(micros(|| round_trip(stream))));
        writeln!(writer, "{delay} {}", longest / 1e3).expect("the pipe has room");
    };
    for stream in (0..count).map(|_| open()) {
        // SAFETY: the program has no other thread.
        let child = unsafe { libc::fork() };
        if child == 0 {
            round_trip(&stream);
            in_child.then(|| measure(&stream));
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(0) };
        }
        let kept = (!in_child).then_some(stream);
        // SAFETY: it allows a null pointer.
        unsafe { libc::waitpid(child, null_mut(), 0) };
        kept.as_ref().map(&mut measure);
    }
    drop(writer);
    let mut text = String::new();
    reader.read_to_string(&mut text).expect("text");
    let all: Vec<f64> = text.split_whitespace().flat_map(str::parse).collect();
    assert_eq!(all.len(), 2 * count, "a child failed");
    let column = |nth| median(&Vec::from_iter(all.iter().copied().skip(nth).step_by(2)));
    println!("{} {}", column(0), column(1));
}

fn kernel_has(stream: &TcpStream) -> bool {
    rustix::net::getpeername(stream).is_ok()
}

/// Listens, and waits for clients in each of `workers` children, or else itself. Each of those prints
/// a line once it has tried to accept.
pub fn idle_server(port: u16, workers: usize) {
    let listener = std::net::TcpListener::bind(("0.0.0.0", port)).expect("bind");
    listener.set_nonblocking(true).expect("O_NONBLOCK");
    // SAFETY: this program has no other thread.
    if workers == 0 || (0..workers).any(|_| unsafe { libc::fork() } == 0) {
        listener.accept().expect_err("nobody calls");
        println!("ready");
        let mut watched = libc::pollfd {
            fd: listener.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut watched, 1, -1) };
    } else {
        // SAFETY: `wait` allows a null pointer.
        unsafe { libc::wait(null_mut()) };
    }
}
