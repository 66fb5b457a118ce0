//! Reads a multicast feed and trades on a TCP session, in one epoll loop. It knows nothing of warmwire.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use clap::Parser;
use mio::net::{TcpStream, UdpSocket};
use mio::{Events, Interest, Poll, Token};
use tick_to_trade::{LEN, LIMIT, Message};

const FEED: Token = Token(0);
const SESSION: Token = Token(1);

/// Buy whenever the feed's price is low enough, until the exchange ends the session.
#[derive(Parser)]
struct Arguments {
    /// The feed's group and port
    feed: SocketAddrV4,
    /// The exchange's address and port for orders
    exchange: SocketAddr,
    /// Poll without ever sleeping
    #[arg(long)]
    spin: bool,
}

#[derive(Default)]
struct Handler {
    next_tick: u64,
    missed_ticks: u64,
    orders: u64,
    fill_bytes: usize,
}

fn main() -> io::Result<()> {
    let arguments = Arguments::parse();
    let mut feed = UdpSocket::bind(arguments.feed.into())?;
    feed.join_multicast_v4(arguments.feed.ip(), &Ipv4Addr::UNSPECIFIED)?;
    let session = std::net::TcpStream::connect(arguments.exchange)?;
    session.set_nodelay(true)?;
    session.set_nonblocking(true)?;
    let mut session = TcpStream::from_std(session);

    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(2));
    poll.registry()
        .register(&mut feed, FEED, Interest::READABLE)?;
    poll.registry()
        .register(&mut session, SESSION, Interest::READABLE)?;
    let mut handler = Handler::default();
    loop {
        unless_idle(poll.poll(&mut events, arguments.spin.then_some(Duration::ZERO)))?;
        for event in &events {
            if event.token() == FEED {
                handler.read_ticks(&feed, &session)?;
            } else if !handler.read_fills(&session)? {
                let Handler {
                    next_tick,
                    missed_ticks,
                    orders,
                    fill_bytes,
                } = handler;
                println!(
                    "{next_tick} ticks, {missed_ticks} missed, {orders} orders, {} fills",
                    fill_bytes / LEN
                );
                return Ok(());
            }
        }
    }
}

impl Handler {
    fn read_ticks(&mut self, feed: &UdpSocket, mut session: &TcpStream) -> io::Result<()> {
        let mut bytes = [0; LEN];
        while let Some(len) = unless_idle(feed.recv(&mut bytes))? {
            let tick = Message::decode(&bytes);
            // Never trade on a damaged or repeated tick.
            if len < LEN || tick.number < self.next_tick {
                continue;
            }
            if tick.price <= LIMIT {
                // A full buffer means that the exchange has stopped reading, which ends the day.
                session.write_all(&tick.encode())?;
                self.orders += 1;
            }
            self.missed_ticks += tick.number - self.next_tick;
            self.next_tick = tick.number.saturating_add(1);
        }
        Ok(())
    }

    /// False once the exchange has ended the session.
    fn read_fills(&mut self, mut session: &TcpStream) -> io::Result<bool> {
        loop {
            match unless_idle(session.read(&mut [0; 16 * LEN]))? {
                None => return Ok(true),
                Some(0) => return Ok(false),
                Some(len) => self.fill_bytes += len,
            }
        }
    }
}

/// `None` if the call found nothing to do.
fn unless_idle<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
