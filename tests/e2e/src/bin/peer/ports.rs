//! Steps that concern local ports.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use warmwire_e2e::traffic;

/// rustix goes past the library, to the kernel's socket.
pub fn is_offloaded(stream: &TcpStream) -> bool {
    rustix::net::getpeername(stream).is_err()
}

/// Connects again whenever the pool had no port at hand, and so the kernel made the connection.
pub fn connect_offloaded(address: &str) -> io::Result<TcpStream> {
    loop {
        let stream = TcpStream::connect(address)?;
        if is_offloaded(&stream) {
            return Ok(stream);
        }
        // With a reset, which leaves no TIME_WAIT.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Takes a port and an IPv4 address. With `on_thread`, another thread connects than has bound.
pub fn connect_from(arguments: &str, on_thread: bool) -> io::Result<TcpStream> {
    let (port, address) = arguments.split_once(' ').unwrap_or_default();
    let own = SocketAddr::from(([0; 4], port.parse().map_err(io::Error::other)?));
    let address: SocketAddr = address.parse().map_err(io::Error::other)?;
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&own.into())?;
    let connect = move || socket.connect(&address.into()).map(|()| socket.into());
    match on_thread {
        true => std::thread::spawn(connect).join().expect("no panic"),
        false => connect(),
    }
}

pub fn keep_one_in(count: usize, streams: &mut Vec<TcpStream>) {
    let mut indices = (0..count).cycle();
    streams.retain(|stream| {
        let is_kept = indices.next() == Some(0);
        if !is_kept {
            let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
        }
        is_kept
    });
}

pub fn talk_on_all(streams: &[TcpStream], rounds: usize) -> io::Result<()> {
    let offloaded = streams.iter().filter(|it| is_offloaded(it)).count();
    println!("{offloaded} of {} are offloaded", streams.len());
    streams.iter().try_for_each(|it| traffic::talk(it, rounds))
}
