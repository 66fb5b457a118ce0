//! Like `puppet`, for UDP: an ordinary program that takes one order from each line of its input. It
//! answers each with a line: `ok ...`, `errno N` or `failed: ...`.

use std::ffi::{c_int, c_void};
use std::io::{self, BufRead};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread;

use nix::errno::Errno;
use socket2::SockRef;
use warmwire_e2e::{datagrams, traffic};

/// The sockets by name. An order begins with a name, as in `feed bind 0.0.0.0:7000`.
type Sockets = std::collections::HashMap<String, UdpSocket>;

fn main() {
    let mut sockets = Sockets::new();
    for line in io::stdin().lock().lines() {
        let line = line.expect("reading an order");
        let words: Vec<_> = line.split(' ').collect();
        match obey(&mut sockets, words[0].to_owned(), &words[1..]) {
            Ok(answer) => println!("ok {answer}"),
            Err(error) => match error.raw_os_error() {
                Some(errno) => println!("errno {errno}"),
                None => println!("failed: {error}"),
            },
        }
    }
}

fn obey(sockets: &mut Sockets, name: String, words: &[&str]) -> io::Result<String> {
    let old = match *words {
        ["bind", address] => sockets.insert(name, datagrams::bind(parse(address)?, false)?),
        ["share", address] => sockets.insert(name, datagrams::bind(parse(address)?, true)?),
        ["open", like] => sockets.insert(name, datagrams::unbound(parse(like)?)?),
        ["close"] => sockets.remove(&name),
        ["serve-tcp", address] => {
            let listener = TcpListener::bind(address)?;
            thread::spawn(move || traffic::echo(&listener.accept()?.0));
            None
        }
        _ => return use_socket(sockets.get(&name).ok_or(Errno::EBADF)?, words),
    };
    drop(old);
    Ok(String::new())
}

fn use_socket(socket: &UdpSocket, words: &[&str]) -> io::Result<String> {
    match *words {
        ["connect", address] => socket.connect(address)?,
        ["buffer", bytes] => {
            datagrams::set_buffer(socket, parse(bytes)?)?;
            return Ok(SockRef::from(socket).recv_buffer_size()?.to_string());
        }
        ["join", group] => datagrams::join(socket, parse(group)?)?,
        ["join", group, "from", source] => SockRef::from(socket).join_ssm_v4(
            &parse(source)?,
            &parse(group)?,
            &Ipv4Addr::UNSPECIFIED,
        )?,
        ["leave", group] => datagrams::leave(socket, parse(group)?)?,
        ["send", to, first, end] => {
            datagrams::send(socket, parse(to)?, parse(first)?..parse(end)?)?
        }
        ["receive", count] => {
            return Ok(datagrams::as_runs(&datagrams::receive(
                socket,
                parse(count)?,
            )?));
        }
        ["drain"] => {
            socket.set_nonblocking(true)?;
            let numbers = datagrams::receive(socket, usize::MAX);
            socket.set_nonblocking(false)?;
            return Ok(datagrams::as_runs(&numbers?));
        }
        ["echo"] => {
            let socket = socket.try_clone()?;
            thread::spawn(move || echo(&socket));
        }
        ["offloaded"] => return Ok(is_offloaded(socket).to_string()),
        _ => return Err(io::Error::other("no such order")),
    }
    Ok(String::new())
}

fn echo(socket: &UdpSocket) -> io::Result<()> {
    let mut bytes = [0; datagrams::LEN];
    loop {
        let (len, from) = socket.recv_from(&mut bytes)?;
        socket.send_to(&bytes[..len], from)?;
    }
}

/// As `warmwire.h` asks.
fn is_offloaded(socket: &UdpSocket) -> bool {
    type Call = Option<extern "C" fn(c_int) -> c_int>;
    // SAFETY: the name is a C string, and the symbol is absent or has this type.
    let call = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"warmwire_v1_is_offloaded".as_ptr());
        std::mem::transmute::<*mut c_void, Call>(symbol)
    };
    call.is_some_and(|call| call(socket.as_raw_fd()) == 1)
}

fn parse<T: std::str::FromStr>(word: &str) -> io::Result<T> {
    word.parse()
        .map_err(|_| io::Error::other(format!("cannot read {word:?}")))
}
