//! Like `puppet`, for UDP: an ordinary program that takes one order from each line of its input. It
//! answers each with a line: `ok ...`, `errno N` or `failed: ...`.

use std::ffi::{c_int, c_void};
use std::io::{self, BufRead};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::thread;

use nix::errno::Errno;
use nix::sys::socket::{TimestampingFlag, setsockopt, sockopt};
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
        [] if name == "ping" => None,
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
        ["outrun", to] => return Ok(outrun(socket, parse(to)?)?.to_string()),
        ["stamp-sends"] => {
            let flags = TimestampingFlag::SOF_TIMESTAMPING_TX_SOFTWARE;
            setsockopt(socket, sockopt::Timestamping, &flags)?;
        }
        ["offloaded"] => return Ok(is_offloaded(socket).to_string()),
        _ => return Err(io::Error::other("no such order")),
    }
    Ok(String::new())
}

fn echo(socket: &UdpSocket) -> io::Result<()> {
    let mut bytes = [0; datagrams::LEN];
    socket.set_read_timeout(None)?;
    loop {
        let (len, from) = socket.recv_from(&mut bytes)?;
        socket.send_to(&bytes[..len], from)?;
    }
}

/// Sends until the socket is full, and then waits for room as an edge-triggered loop does. False if
/// it never filled.
fn outrun(socket: &UdpSocket, to: SocketAddr) -> io::Result<bool> {
    let mut event = libc::epoll_event {
        events: (libc::EPOLLOUT | libc::EPOLLET) as u32,
        u64: 0,
    };
    // SAFETY: `event` is valid, and the new descriptor has no other owner.
    let set = unsafe {
        let set = Errno::result(libc::epoll_create1(libc::EPOLL_CLOEXEC))?;
        let fd = socket.as_raw_fd();
        Errno::result(libc::epoll_ctl(
            set,
            libc::EPOLL_CTL_ADD,
            fd,
            &raw mut event,
        ))?;
        OwnedFd::from_raw_fd(set)
    };
    let mut wait = || {
        // SAFETY: there is room for one event.
        Errno::result(unsafe { libc::epoll_wait(set.as_raw_fd(), &raw mut event, 1, -1) })
    };
    let is_full = |numbers| match datagrams::send(socket, to, numbers) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        outcome => outcome.map(|()| false),
    };
    socket.set_nonblocking(true)?;
    wait()?;
    let has_filled = is_full(0..100_000)?;
    if has_filled {
        wait()?;
        while is_full(0..1)? {
            wait()?;
        }
    }
    Ok(has_filled)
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
