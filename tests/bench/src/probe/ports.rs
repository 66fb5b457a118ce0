//! Sockets that come and go, from local ports of each kind.

use std::io::Read;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};

use super::{micros, round_trip};
use crate::figure::median;
use crate::plan::PORT;

const FIRST_OWN_PORT: u16 = 20_000;

/// Where a connection's port comes from. One that is bound has `SO_REUSEADDR`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Source {
    Any,
    /// The same each time, as for a session that reconnects.
    Fixed,
    /// Another each time, as for a session that begins.
    Fresh,
}

fn bound_socket(port: Option<u16>) -> (Socket, f64) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("socket");
    let bind = |port| {
        socket.set_reuse_address(true).expect("SO_REUSEADDR");
        let own = SocketAddr::from(([0; 4], port)).into();
        micros(|| socket.bind(&own).expect("bind"))
    };
    let time = port.map_or(0.0, bind);
    (socket, time)
}

/// Prints the median microseconds of `connect`, and of `bind`. Each connection ends in TIME_WAIT.
pub fn dial(server: IpAddr, count: u16, source: Source) {
    let server = SocketAddr::new(server, PORT).into();
    let call = |nth| {
        let (socket, bind) = bound_socket(match source {
            Source::Any => None,
            Source::Fixed => Some(FIRST_OWN_PORT),
            Source::Fresh => Some(FIRST_OWN_PORT + nth),
        });
        let connect = micros(|| socket.connect(&server).expect("connect"));
        let mut stream = TcpStream::from(socket);
        round_trip(&stream);
        stream.shutdown(Shutdown::Write).expect("shutdown");
        assert_eq!(stream.read(&mut [0]).expect("the end"), 0);
        (connect, bind)
    };
    let (connects, binds): (Vec<_>, Vec<_>) = (0..count).map(call).unzip();
    println!("{} {}", median(&connects), median(&binds));
}

/// Prints the median microseconds of a server's `bind`, and of that and `listen` together.
pub fn listens(count: u16) {
    let open = |nth| {
        let (socket, bind) = bound_socket(Some(FIRST_OWN_PORT + nth));
        (bind, bind + micros(|| socket.listen(128).expect("listen")))
    };
    let (binds, both): (Vec<_>, Vec<_>) = (0..count).map(open).unzip();
    println!("{} {}", median(&binds), median(&both));
}
