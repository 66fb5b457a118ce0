//! An ordinary socket program that takes one order from each line of its input, so that a test can
//! change the network between them. It answers each with a line: `ok ...`, or `errno N`.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;

use nix::errno::Errno;
use nix::unistd::{self, ForkResult};
use socket2::{Domain, Socket, Type};
use warmwire_e2e::{NOBODY, traffic};

#[derive(Default)]
struct Puppet {
    listener: Option<TcpListener>,
    /// Orders use the newest.
    streams: Vec<TcpStream>,
}

fn main() {
    let mut puppet = Puppet::default();
    for line in io::stdin().lock().lines() {
        let line = line.expect("reading an order");
        match puppet.obey(&line.split(' ').collect::<Vec<_>>()) {
            Ok(answer) => println!("ok {answer}"),
            Err(error) => match error.raw_os_error() {
                Some(errno) => println!("errno {errno}"),
                None => println!("failed: {error}"),
            },
        }
    }
}

impl Puppet {
    fn obey(&mut self, words: &[&str]) -> io::Result<String> {
        match *words {
            ["connect", address, ref options @ ..] => {
                let socket = open(address, options)?;
                socket.connect(&parse::<SocketAddr>(address)?.into())?;
                self.streams.push(socket.into());
                return Ok(self.stream()?.local_addr()?.ip().to_string());
            }
            ["listen", address, ref options @ ..] => {
                self.listener = Some(listen(address, options)?)
            }
            ["accept"] => {
                let listener = self.listener.as_ref().ok_or(Errno::EBADF)?;
                let (stream, peer) = listener.accept()?;
                thread::spawn(move || traffic::echo(&stream));
                return Ok(peer.to_string());
            }
            ["serve", address, ref options @ ..] => serve(listen(address, options)?),
            ["talk"] => traffic::talk(self.stream()?, 40)?,
            ["stream", len] => traffic::stream_through(self.stream()?, parse(len)?)?,
            ["sizes", least, most] => {
                traffic::every_size(self.stream()?, parse(least)?..=parse(most)?)?
            }
            ["write", len] => self.stream()?.write_all(&traffic::pattern(parse(len)?))?,
            ["echo"] => {
                let stream = self.stream()?.try_clone()?;
                thread::spawn(move || traffic::echo(&stream));
            }
            // Sends the connection to the kernel for good.
            ["fdopen"] => {
                // SAFETY: the mode is a C string. The stream is never used or closed.
                unsafe { libc::fdopen(self.stream()?.as_raw_fd(), c"r".as_ptr()) };
            }
            ["mss"] => {
                return Ok(socket2::SockRef::from(self.stream()?)
                    .tcp_mss()?
                    .to_string());
            }
            ["close"] => drop(self.streams.pop()),
            ["setns", path] => {
                let namespace = File::open(path)?;
                // SAFETY: it takes no pointer.
                Errno::result(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })?;
            }
            ["drop-root"] => unistd::setuid(NOBODY.into())?,
            // The child takes the further orders.
            ["fork"] => {
                // SAFETY: tests give this order before any that starts a thread.
                if let ForkResult::Parent { .. } = unsafe { unistd::fork() }? {
                    nix::sys::wait::wait()?;
                    std::process::exit(0);
                }
            }
            ["ping"] => {}
            _ => return Err(io::Error::other("no such order")),
        }
        Ok(String::new())
    }

    fn stream(&self) -> io::Result<&TcpStream> {
        Ok(self.streams.last().ok_or(Errno::EBADF)?)
    }
}

fn parse<T: std::str::FromStr>(word: &str) -> io::Result<T> {
    word.parse()
        .map_err(|_| io::Error::other(format!("cannot read {word:?}")))
}

/// A socket of `address`'s family, with the options `from IP` and `dev NAME`.
fn open(address: &str, options: &[&str]) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(parse(address)?), Type::STREAM, None)?;
    for option in options.chunks(2) {
        match *option {
            ["from", ip] => socket.bind(&SocketAddr::new(parse(ip)?, 0).into())?,
            ["dev", name] => socket.bind_device(Some(name.as_bytes()))?,
            _ => return Err(io::Error::other("no such option")),
        }
    }
    Ok(socket)
}

fn listen(address: &str, options: &[&str]) -> io::Result<TcpListener> {
    let socket = open(address, options)?;
    socket.bind(&parse::<SocketAddr>(address)?.into())?;
    socket.listen(128)?;
    Ok(socket.into())
}

fn serve(listener: TcpListener) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || traffic::echo(&stream));
        }
    });
}
