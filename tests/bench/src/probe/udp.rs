//! A multicast feed, a resolver, and UDP's calls for callgrind to count.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};
use warmwire_harness::{SERVER_V4, SERVER_V6};

use super::calls::{counted_calls, socket_in};
use super::{MESSAGE, micros};
use crate::figure::median;
use crate::plan::{GROUP, PORT};

/// What a feed handler would ask for. It holds a burst of 10,000 in the kernel too.
const FEED_BUFFER: libc::c_int = 8 << 20;
/// Long enough for the library to steer a group in the background.
const STEERING: Duration = Duration::from_millis(200);

/// Sends `count` datagrams to the group, `rate` a second or else as fast as it can. Prints its rate.
pub fn publish(count: u32, rate: Option<f64>) {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).expect("bind");
    socket.connect((GROUP, PORT)).expect("connect");
    let start = Instant::now();
    for nth in 0..count {
        while rate.is_some_and(|rate| start.elapsed().as_secs_f64() * rate < nth.into()) {}
        socket.send(&[0; MESSAGE]).expect("send");
    }
    println!("{}", f64::from(count) / start.elapsed().as_secs_f64());
}

/// Reads the group until its input ends, or only then if it `is_late`. Prints how many came.
pub fn subscribe(is_late: bool) {
    let socket = UdpSocket::bind((GROUP, PORT)).expect("bind");
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, FEED_BUFFER)
        .expect("root may force a buffer");
    socket
        .join_multicast_v4(&GROUP, &Ipv4Addr::UNSPECIFIED)
        .expect("join");
    socket.set_nonblocking(true).expect("FIONBIO");
    std::thread::sleep(STEERING);
    println!("ready");
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let input = scope.spawn(|| {
            io::stdin().read_to_end(&mut Vec::new()).expect("input");
            has_ended.store(true, Relaxed);
        });
        if is_late {
            input.join().expect("no panic");
        }
        let (mut count, mut message) = (0, [0; MESSAGE]);
        loop {
            let was_last = has_ended.load(Relaxed);
            match socket.recv(&mut message) {
                Ok(_) => count += 1,
                Err(_) if was_last => return println!("{count}"),
                Err(_) => {}
            }
        }
    });
}

/// Answers each datagram without ever sleeping.
pub fn echo() {
    let socket = UdpSocket::bind((SERVER_V4, PORT)).expect("bind");
    socket.set_nonblocking(true).expect("FIONBIO");
    println!("ready");
    let mut message = [0; MESSAGE];
    loop {
        if let Ok((len, from)) = socket.recv_from(&mut message) {
            socket.send_to(&message[..len], from).expect("sendto");
        }
    }
}

/// Prints the time of the first query, and the median of the others, in microseconds.
pub fn queries(count: usize) {
    let times: Vec<_> = (0..count)
        .map(|_| micros(|| query().expect("a query")))
        .collect();
    println!("{} {}", times[0], median(&times[1..]));
}

/// The calls that glibc's resolver makes.
fn query() -> io::Result<()> {
    let kind = socket2::Type::DGRAM.nonblocking();
    let socket = UdpSocket::from(socket2::Socket::new(socket2::Domain::IPV4, kind, None)?);
    set_option(&socket, libc::SOL_IP, libc::IP_RECVERR, 1)?;
    socket.connect((SERVER_V4, PORT))?;
    let wait = |events| {
        let mut entry = libc::pollfd {
            fd: socket.as_raw_fd(),
            events,
            revents: 0,
        };
        // SAFETY: there is one entry.
        let ready = unsafe { libc::poll(&raw mut entry, 1, 5000) };
        assert_eq!(ready, 1, "no answer");
    };
    wait(libc::POLLOUT);
    socket.send(&[0; MESSAGE])?;
    wait(libc::POLLIN);
    socket.recv_from(&mut [0; MESSAGE]).map(drop)
}

fn set_option(
    socket: &UdpSocket,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) -> io::Result<()> {
    // SAFETY: the value has four bytes.
    match unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            4,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Like [`super::calls::exchange`]: each datagram comes to the next of the groups, and is answered
/// by unicast. More than one group means IPv6, since IPv4 has only 256 for documentation.
pub fn exchange(peer_namespace: &Path, groups: u16) {
    let (family, any, far): (_, IpAddr, IpAddr) = match groups {
        1 => (
            AddressFamily::INET,
            Ipv4Addr::UNSPECIFIED.into(),
            SERVER_V4.into(),
        ),
        _ => (
            AddressFamily::INET6,
            Ipv6Addr::UNSPECIFIED.into(),
            SERVER_V6.into(),
        ),
    };
    let group = |nth| match groups {
        1 => IpAddr::from(GROUP),
        _ => Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0xdb8, 0, nth).into(),
    };
    let peer =
        socket_in(peer_namespace, family, SocketType::DGRAM).expect("a socket in the peer's host");
    net::bind(&peer, &SocketAddr::new(far, PORT)).expect("bind");
    let socket = UdpSocket::bind((any, PORT)).expect("bind");
    for nth in 0..groups {
        let joined = match group(nth) {
            IpAddr::V4(group) => socket.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED),
            IpAddr::V6(group) => socket.join_multicast_v6(&group, 0),
        };
        joined.expect("join; 1,000 groups need a net.core.optmem_max of 64 KiB");
    }
    wait_until_offloaded(socket.as_raw_fd());
    let mut message = [0; MESSAGE];
    for (is_counted, nth) in counted_calls().zip((0..groups).cycle()) {
        let to = SocketAddr::new(group(nth), PORT);
        assert_eq!(
            net::sendto(&peer, &message, SendFlags::empty(), &to),
            Ok(MESSAGE)
        );
        let moved = match is_counted {
            true => measured_udp_exchange(socket.as_raw_fd(), &mut message),
            false => receive_and_answer(socket.as_raw_fd(), &mut message),
        };
        assert_eq!(moved, MESSAGE as isize);
        assert_eq!(
            net::recv(&peer, &mut message, RecvFlags::empty()),
            Ok((MESSAGE, MESSAGE))
        );
    }
}

fn wait_until_offloaded(fd: RawFd) {
    type Call = Option<extern "C" fn(RawFd) -> libc::c_int>;
    // SAFETY: the name is a C string, and the symbol is absent or has this type.
    let call = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"warmwire_v1_is_offloaded".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Call>(symbol)
    };
    let is_offloaded = call.expect("the library is loaded");
    warmwire_harness::wait_until("the groups are steered", || is_offloaded(fd) == 1);
}

#[unsafe(no_mangle)]
#[inline(never)]
fn measured_udp_exchange(fd: RawFd, message: &mut [u8; MESSAGE]) -> isize {
    receive_and_answer(fd, message)
}

#[inline(always)]
fn receive_and_answer(fd: RawFd, message: &mut [u8; MESSAGE]) -> isize {
    let mut from = std::mem::MaybeUninit::<libc::sockaddr_in6>::uninit();
    let (name, mut len) = (
        from.as_mut_ptr().cast(),
        size_of_val(&from) as libc::socklen_t,
    );
    // SAFETY: `message` and `from` have the stated lengths.
    let (received, sent) = unsafe {
        (
            libc::recvfrom(
                fd,
                message.as_mut_ptr().cast(),
                MESSAGE,
                0,
                name,
                &raw mut len,
            ),
            libc::sendto(fd, message.as_ptr().cast(), MESSAGE, 0, name, len),
        )
    };
    received.min(sent)
}
