//! Servers that send back what they get, or drop it.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use super::epoll::Epoll;
use crate::plan::PORT;

/// One thread for all connections.
pub fn with_epoll() {
    let listener = listen(PORT);
    let mut epoll = Epoll::new();
    let listening = listener.as_raw_fd() as usize;
    epoll.add(&listener, listening);
    let (mut streams, mut ready) = (Vec::new(), Vec::new());
    let mut buffer = [0; 4096];
    loop {
        ready.extend(epoll.wait(-1));
        for number in ready.drain(..) {
            if number == listening {
                let stream = accept(&listener);
                let number = stream.as_raw_fd() as usize;
                epoll.add(&stream, number);
                streams.resize_with(streams.len().max(number + 1), || None);
                streams[number] = Some(stream);
            } else {
                streams[number].take_if(|stream| !answer(stream, &mut buffer));
            }
        }
    }
}

/// A thread for each connection, which blocks.
pub fn with_threads(port: u16) {
    let listener = listen(port);
    loop {
        let stream = accept(&listener);
        std::thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            while answer(&stream, &mut buffer) {}
        });
    }
}

/// Answers a connection's first message, and then drops the rest with few wake-ups.
pub fn sink() {
    const BATCH: i32 = 256 << 10;
    let listener = listen(PORT);
    loop {
        let mut stream = accept(&listener);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 4 * BATCH as usize];
            answer(&stream, &mut buffer);
            let (fd, mark) = (stream.as_raw_fd(), std::ptr::from_ref(&BATCH).cast());
            // SAFETY: the option is an integer.
            let status =
                unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark, 4) };
            assert_eq!(status, 0);
            while stream.read(&mut buffer).is_ok_and(|len| len > 0) {}
        });
    }
}

fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).expect("listen");
    // SAFETY: takes no pointer.
    assert_eq!(unsafe { libc::listen(listener.as_raw_fd(), 4096) }, 0);
    listener
}

fn accept(listener: &TcpListener) -> TcpStream {
    let (stream, _) = listener.accept().expect("accept");
    stream.set_nodelay(true).expect("TCP_NODELAY");
    stream
}

/// Whether the connection goes on.
fn answer(mut stream: &TcpStream, buffer: &mut [u8]) -> bool {
    stream
        .read(buffer)
        .is_ok_and(|len| len > 0 && stream.write_all(&buffer[..len]).is_ok())
}
