//! Round trips that never wait in a call.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

/// A `getpriority` before and after each round trip marks it in a trace.
pub fn talk(mut stream: &TcpStream, rounds: usize) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    rustix::process::getpriority_process(None)?;
    for round in 0..rounds {
        let (message, mut answer) = ([round as u8; 64], [0; 64]);
        stream.write_all(&message)?;
        assert_eq!((read(stream, &mut answer)?, answer), (64, message));
        rustix::process::getpriority_process(None)?;
    }
    Ok(())
}

pub fn echo(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let mut message = [0; 64];
    while let len @ 1.. = read(stream, &mut message)? {
        stream.write_all(&message[..len])?;
    }
    Ok(())
}

fn read(mut stream: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match stream.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}
