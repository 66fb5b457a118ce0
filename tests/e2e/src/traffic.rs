//! Bytes whose loss, repetition or reordering shows, and ways to exchange them.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::thread;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use warmwire_harness::PATIENCE;

/// The first `len` bytes of one endless pseudo-random stream.
pub fn pattern(len: usize) -> Vec<u8> {
    /// A prime, so that no slip by a segment or a buffer lands on the same bytes.
    const PERIOD: usize = 1_000_003;
    let mut period = vec![0; len.next_multiple_of(8).min(PERIOD)];
    fastrand::Rng::with_seed(1).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Panics, saying where they differ, unless `bytes` are the [`pattern`] of length `len`.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], len: usize) {
    let expected = pattern(len);
    if bytes != expected {
        let same = bytes.iter().zip(&expected).take_while(|(a, b)| a == b);
        let (got, same) = (bytes.len(), same.count());
        panic!("got {got} of {len} bytes, and the first {same} are right");
    }
}

/// Puts a time limit on the stream's reads and writes.
pub fn bounded(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).expect("a socket");
    stream.set_write_timeout(Some(PATIENCE)).expect("a socket");
    stream
}

/// Accepts one connection, with a time limit.
pub fn accept(listener: &TcpListener) -> TcpStream {
    set_socket_timeout(listener, Timeout::Recv, Some(PATIENCE)).expect("a socket");
    bounded(listener.accept().expect("accepting").0)
}

/// Sends `rounds` small messages to an echo server, and checks each answer before the next.
pub fn talk(mut stream: &TcpStream, rounds: usize) -> io::Result<()> {
    for round in 0..rounds {
        let message = format!("{round:063}\n");
        stream.write_all(message.as_bytes())?;
        let mut answer = [0; 64];
        stream.read_exact(&mut answer)?;
        assert_eq!(String::from_utf8_lossy(&answer), message);
    }
    Ok(())
}

/// Sends `len` bytes to an echo server while another thread reads them back, and checks them.
pub fn stream_through(mut stream: &TcpStream, len: usize) -> io::Result<()> {
    let mut echoed = vec![0; len];
    thread::scope(|scope| {
        let writer = scope.spawn(move || stream.write_all(&pattern(len)));
        stream.read_exact(&mut echoed)?;
        writer.join().expect("the writer does not panic")
    })?;
    assert_pattern(&echoed, len);
    Ok(())
}

/// Sends an echo server one message of each length, and checks each answer before the next.
pub fn every_size(mut stream: &TcpStream, lengths: RangeInclusive<usize>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (bytes, mut answer) = (pattern(2 * lengths.end()), vec![0; *lengths.end()]);
    for len in lengths {
        let message = &bytes[len..2 * len];
        stream.write_all(message)?;
        stream.read_exact(&mut answer[..len])?;
        assert!(answer[..len] == *message, "{len} bytes came back altered");
    }
    Ok(())
}

/// Sends back what arrives, until the stream ends.
pub fn echo(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            len => stream.write_all(&buffer[..len])?,
        }
    }
}

/// Everything up to the end of the stream.
pub fn read_all(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    Ok(bytes)
}
