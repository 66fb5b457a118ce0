//! The two hosts, their ports, and starting agents on them.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;
use warmwire_ring::{Backend, PortRange};

use super::Arguments;
use super::session::Session;
use crate::bench::environment;
use crate::bench::hosts::{self, Hosts};
use crate::bench::probe::agent::{Description, Request};
use crate::bench::probe::{Order, Preload};

/// The most ports that the checks use, from `--port` on.
const PORTS: u16 = 12;
/// A copper link negotiates for several seconds.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Client,
    Server,
}

/// The hosts that use the backend in a check. Any other uses the kernel.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Client,
    Server,
    Both,
}

pub struct Testbed<'a> {
    pub arguments: &'a Arguments,
    hosts: Hosts,
    /// The client's and the server's. Empty only during `new`.
    descriptions: Vec<Description>,
}

impl<'a> Testbed<'a> {
    pub fn new(arguments: &'a Arguments) -> anyhow::Result<Self> {
        let real = &arguments.real;
        ensure!(real.address.len() <= 1, "verify takes one --address");
        ensure!(
            real.port.checked_add(PORTS - 1).is_some(),
            "verify needs {PORTS} ports, so --port {} is too high",
            real.port
        );
        if real.server.is_none() {
            crate::library::choose(arguments.libraries.library.as_deref())?;
            hosts::gain_privilege()?;
        }
        let hosts = Hosts::new(real)?;
        let server = hosts.addresses[0].ip().to_canonical();
        let mut testbed = Self {
            arguments,
            hosts,
            descriptions: Vec::new(),
        };
        let describe = |side, local, peer| -> anyhow::Result<Description> {
            testbed
                .start_plain(side)?
                .ask(&Request::Describe { local, peer })
        };
        let client = describe(Side::Client, None, server)?;
        let server = describe(Side::Server, Some(server), client.address)?;
        testbed.descriptions = vec![client, server];
        Ok(testbed)
    }

    pub fn is_real(&self) -> bool {
        self.arguments.real.server.is_some()
    }

    pub fn description(&self, side: Side) -> &Description {
        &self.descriptions[side as usize]
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.arguments.timeout)
    }

    /// The server's port for the streams. Each subject has its own, so that none meets the remains
    /// of the previous one's connections.
    pub fn stream_port(&self, subject: Subject) -> u16 {
        self.arguments.real.port + subject as u16
    }

    /// The ports that the rules steer. The port on either side of them is ours too.
    pub fn rule_ports(&self) -> PortRange {
        let first = (self.stream_port(Subject::Both) + 2).next_multiple_of(4);
        PortRange { first, len: 4 }
    }

    /// Confines the library to the backend and interface under test: `xdp` must not touch another link.
    pub fn environment(&self, side: Side, backend: Backend) -> anyhow::Result<Preload> {
        let Arguments {
            libraries, real, ..
        } = self.arguments;
        let (mut variables, backend) = (environment::inherited(), backend.to_string());
        let mut set = |name: &str, value: &str| variables.push((name.into(), value.into()));
        set("WARMWIRE_BACKEND", &backend);
        set("WARMWIRE_INTERFACES", &self.description(side).interface);
        set("WARMWIRE_LANES", "1");
        if let Some(path) = environment::verbs_library(libraries, real, &backend)? {
            set(
                "WARMWIRE_VERBS_LIBRARY",
                path.to_str()
                    .context("the verbs library's path is not UTF-8")?,
            );
        }
        Ok(Preload {
            library: libraries.library.clone(),
            variables,
        })
    }

    pub fn start(
        &self,
        side: Side,
        environment: Preload,
        preloaded: bool,
    ) -> anyhow::Result<Session> {
        let host = match side {
            Side::Client => &self.hosts.client,
            Side::Server => &self.hosts.server,
        };
        let order = Order::Agent {
            environment,
            preloaded,
        };
        Session::start(host, &order, format!("the {side}"), self.timeout())
    }

    /// Whether opening or closing a ring of `backend` may take the link down for a while.
    pub fn may_restart_link(&self, backend: Backend) -> bool {
        backend == Backend::Xdp && self.is_real()
    }

    /// Waits out any restart that the end of the previous check caused.
    pub fn await_links(&self, backend: Backend) -> anyhow::Result<()> {
        if self.may_restart_link(backend) {
            for side in Side::BOTH {
                self.await_link(side, &mut self.start_plain(side)?)?;
            }
        }
        Ok(())
    }

    /// On a direct cable, a restart at one end takes the carrier from the other too.
    pub fn await_link(&self, side: Side, session: &mut Session) -> anyhow::Result<()> {
        let (interface, timeout) = (self.description(side).interface.clone(), CARRIER_TIMEOUT);
        session.ask(&Request::AwaitLink { interface, timeout })
    }

    /// An agent that uses the kernel's TCP.
    pub fn start_plain(&self, side: Side) -> anyhow::Result<Session> {
        self.start(
            side,
            Preload {
                library: None,
                variables: Vec::new(),
            },
            false,
        )
    }
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Client, Self::Server];

    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

impl Subject {
    pub fn sides(self) -> &'static [Side] {
        match self {
            Self::Client => &[Side::Client],
            Self::Server => &[Side::Server],
            Self::Both => &Side::BOTH,
        }
    }
}

impl From<Side> for Subject {
    fn from(side: Side) -> Self {
        match side {
            Side::Client => Self::Client,
            Side::Server => Self::Server,
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Subject::from(*self).fmt(f)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Client => "client",
            Self::Server => "server",
            Self::Both => "both",
        })
    }
}
