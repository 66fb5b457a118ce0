//! The part of `warmwire bench verify` that runs on each host.
//!
//! An agent prints its version, and then answers each [`Request`] with a `Result`, one line each.
//! It only acts and observes: the command judges.

mod carrier;
mod host;
mod messages;
mod steering;
mod transfer;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use warmwire_ring::{Backend, Rule};

pub use carrier::{Evidence, KernelCounters, Lane};
pub use host::Description;
pub use messages::Series;
pub use steering::{Arrivals, Flow, RingInfo};
pub use transfer::{Fault, Transfer};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Gives the [`Description`] of this host and of its interface towards `peer`.
    Describe {
        local: Option<IpAddr>,
        peer: IpAddr,
    },
    /// Waits until the interface has a carrier.
    AwaitLink {
        interface: String,
        timeout: Duration,
    },
    /// Gives a [`RingInfo`].
    OpenRing {
        interface: String,
        backend: Backend,
    },
    /// Has kernel sockets listen on `ports`, and adds `rule` to the ring.
    Steer {
        ports: Vec<SocketAddr>,
        rule: Option<Rule>,
    },
    /// Gives the [`Arrivals`] of this many flows, and undoes `Steer`.
    Watch {
        flows: usize,
        timeout: Duration,
    },
    /// Closes all connections, and starts a handshake for each of these flows.
    SendSyns {
        from: IpAddr,
        to: IpAddr,
        flows: Vec<Flow>,
    },
    Listen(SocketAddr),
    /// Adds a connection, and gives its maximum segment size.
    Connect {
        to: SocketAddr,
        timeout: Duration,
    },
    /// Adds a connection.
    Accept,
    /// Uses the connections that were added since the last transfer. Gives an optional [`Fault`].
    Transfer(Transfer),
    /// Gives the [`Evidence`] of who carried the connections.
    Inspect,
    /// Exits as a program would, so that the library frees its ports.
    Quit,
}

#[derive(Default)]
struct Agent {
    ring: Option<steering::Observer>,
    listener: Option<TcpListener>,
    connections: Vec<TcpStream>,
    /// How many of `connections` have had their transfer.
    used: usize,
}

pub fn run() -> anyhow::Result<ExitCode> {
    let mut agent = Agent::default();
    reply(Ok(VERSION.into()))?;
    for line in io::stdin().lines() {
        let request = serde_json::from_str(&line?)
            .context("bad request; both hosts need the same version of warmwire")?;
        if let Request::Quit = request {
            break;
        }
        reply(agent.perform(request))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn reply(outcome: anyhow::Result<Value>) -> anyhow::Result<()> {
    let outcome = outcome.map_err(|error| format!("{error:#}"));
    Ok(writeln!(
        io::stdout(),
        "{}",
        serde_json::to_string(&outcome)?
    )?)
}

impl Agent {
    fn perform(&mut self, request: Request) -> anyhow::Result<Value> {
        match request {
            Request::Describe { local, peer } => {
                return Ok(to_value(host::describe(local, peer)?)?);
            }
            Request::AwaitLink { interface, timeout } => host::await_link(&interface, timeout)?,
            Request::OpenRing { interface, backend } => {
                let ring = self
                    .ring
                    .insert(steering::Observer::open(&interface, backend)?);
                return Ok(to_value(ring.info())?);
            }
            Request::Steer { ports, rule } => self.ring()?.steer(&ports, rule)?,
            Request::Watch { flows, timeout } => {
                return Ok(to_value(self.ring()?.watch(flows, timeout)?)?);
            }
            Request::SendSyns { from, to, flows } => {
                self.connections.clear();
                for flow in flows {
                    self.connections.push(steering::send_syn(from, to, flow)?);
                }
            }
            Request::Listen(address) => self.listener = Some(steering::listen(address)?),
            Request::Connect { to, timeout } => {
                let stream = TcpStream::connect_timeout(&to, timeout)
                    .with_context(|| format!("cannot connect to {to}"))?;
                let mss = transfer::segment_size(&stream)?;
                self.connections.push(stream);
                return Ok(mss.into());
            }
            Request::Accept => {
                let listener = self.listener.as_ref().context("nothing listens")?;
                self.connections
                    .push(listener.accept().context("cannot accept")?.0);
            }
            Request::Transfer(transfer) => {
                let first = std::mem::replace(&mut self.used, self.connections.len());
                return Ok(to_value(transfer.run(&self.connections[first..])?)?);
            }
            Request::Inspect => return Ok(to_value(carrier::inspect(&self.connections)?)?),
            Request::Quit => {}
        }
        Ok(Value::Null)
    }

    fn ring(&mut self) -> anyhow::Result<&mut steering::Observer> {
        self.ring.as_mut().context("no ring is open")
    }
}
