//! Accepting for ever.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use warmwire_e2e::traffic;

/// A first byte of `?` is answered with `name`; all else is echoed.
fn answer(mut stream: TcpStream, name: &str) -> io::Result<()> {
    let mut first = [0];
    if stream.peek(&mut first)? == 1 && first == *b"?" {
        stream.read_exact(&mut first)?;
        writeln!(stream, "{name}")?;
    }
    traffic::echo(&stream)
}

pub fn with_threads(listener: &TcpListener, name: &str) -> io::Result<()> {
    loop {
        let (stream, name) = (listener.accept()?.0, name.to_owned());
        thread::spawn(move || answer(stream, &name));
    }
}

/// Accepts the next connection only when the last has ended.
pub fn in_turn(listener: &TcpListener, name: &str) -> io::Result<()> {
    loop {
        answer(listener.accept()?.0, name)?;
    }
}

/// Answers each HTTP request without a body with a short page.
pub fn http(listener: &TcpListener) -> io::Result<()> {
    loop {
        let (stream, _) = listener.accept()?;
        thread::spawn(move || {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let page = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n";
            (lines.filter(String::is_empty)).try_for_each(|_| (&stream).write_all(page))
        });
    }
}
