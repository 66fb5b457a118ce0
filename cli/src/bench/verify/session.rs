//! The command's end of an agent.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde::de::DeserializeOwned;

use crate::bench::hosts::Host;
use crate::bench::probe::Order;
use crate::bench::probe::agent::{Request, VERSION};
use crate::bench::running::Running;

/// What an answer may take beyond the time that its request allows.
const GRACE: Duration = Duration::from_secs(30);

pub struct Session {
    running: Running,
    /// Names the agent in errors.
    name: String,
    /// The time that the requests allow.
    pub allowance: Duration,
    /// The agent has stopped answering, and must be killed.
    is_lost: bool,
}

impl Session {
    pub fn start(
        host: &Host,
        order: &Order,
        name: String,
        allowance: Duration,
    ) -> anyhow::Result<Self> {
        let mut running = Running::start(host, order)?;
        // No time limit: ssh may be asking for a password.
        let greeting: Result<String, String> = running
            .next()
            .with_context(|| format!("{name} did not start"))?;
        let (Ok(version) | Err(version)) = greeting;
        ensure!(
            version == VERSION,
            "{name} has warmwire {version}, and this is {VERSION}; both need the same version"
        );
        Ok(Self {
            running,
            name,
            allowance,
            is_lost: false,
        })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> anyhow::Result<T> {
        self.send(request)?;
        self.answer()
    }

    pub fn send(&mut self, request: &Request) -> anyhow::Result<()> {
        ensure!(!self.is_lost, "{} has stopped answering", self.name);
        self.running.send(request)
    }

    /// The answer to the oldest request that has had none.
    pub fn answer<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        self.outcome()?
            .map_err(|error| anyhow!("{}: {error}", self.name))
    }

    /// The same, but tells an error that the agent reports from the loss of the agent.
    pub fn outcome<T: DeserializeOwned>(&mut self) -> anyhow::Result<Result<T, String>> {
        let outcome = self.running.next_within(self.allowance + GRACE);
        self.is_lost |= outcome.is_err();
        outcome.with_context(|| self.name.clone())
    }

    /// Has the agent killed, for when it is busy with a request whose answer no longer matters.
    pub fn abandon(&mut self) {
        self.is_lost = true;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.send(&Request::Quit).is_ok() {
            // Its output ends when it has exited. Closing its input before that would kill it.
            let _ = self.running.next_within::<()>(GRACE);
        }
    }
}
