//! Publishes ticks, and times each order that answers one.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use clap::Parser;
use tick_to_trade::{LEN, LIMIT, Message};

/// Lets the handler finish with one message before the next.
const GAP: Duration = Duration::from_micros(100);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Serve one feed handler, and print the nanoseconds from each tick to its order.
#[derive(Parser)]
struct Arguments {
    /// The feed's group and port
    feed: SocketAddr,
    /// Where to take orders
    address: SocketAddr,
    /// How many orders to provoke
    orders: u64,
}

fn main() -> io::Result<()> {
    let arguments = Arguments::parse();
    let feed = UdpSocket::bind((arguments.address.ip(), 0))?;
    feed.connect(arguments.feed)?;
    let (mut session, _) = TcpListener::bind(arguments.address)?.accept()?;
    session.set_nodelay(true)?;
    session.set_nonblocking(true)?;
    let mut times = Vec::new();
    // Every second tick is worth an order.
    for (number, price) in (0..2 * arguments.orders).zip([LIMIT + 1, LIMIT].into_iter().cycle()) {
        let (tick, quiet) = (Message { number, price }, Instant::now());
        while quiet.elapsed() < GAP {}
        let sent = Instant::now();
        feed.send(&tick.encode())?;
        if price <= LIMIT {
            let order = spin_for_order(&session, sent)?;
            times.push(sent.elapsed().as_nanos().to_string());
            if order != tick {
                return Err(io::Error::other(format!("{order:?} answers {tick:?}")));
            }
            session.write_all(&order.encode())?;
        }
    }
    println!("{}", times.join("\n"));
    Ok(())
}

fn spin_for_order(mut session: &TcpStream, since: Instant) -> io::Result<Message> {
    let (mut bytes, mut len) = ([0; LEN], 0);
    while len < LEN {
        match session.read(&mut bytes[len..]) {
            Ok(0) => return Err(io::Error::other("the handler has left")),
            Ok(more) => len += more,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Err(_) if since.elapsed() > TIMEOUT => {
                return Err(io::Error::other("a tick got no order"));
            }
            Err(_) => {}
        }
    }
    Ok(Message::decode(&bytes))
}
