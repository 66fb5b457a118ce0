//! The command's end of a probe that is running, and the line that shows progress meanwhile.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::hosts::Host;
use super::probe::Order;

/// A probe, which ends when its input does. Each message is one line of JSON.
pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(host: &Host, order: &Order) -> anyhow::Result<Self> {
        let mut command = host.probe()?;
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let output = BufReader::new(child.stdout.take().expect("piped"));
        let mut running = Self { child, output };
        running.send(order)?;
        Ok(running)
    }

    pub fn send(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        let input = self.child.stdin.as_mut().context("it has ended")?;
        // If it has left already, `next` says so.
        let _ = input.write_all(line.as_bytes());
        Ok(())
    }

    pub fn next<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let mut line = String::new();
        ensure!(
            self.output.read_line(&mut line)? > 0,
            "it ended without a result"
        );
        serde_json::from_str(&line).with_context(|| {
            let start: String = line.chars().take(60).collect();
            format!("it said {start:?}; both hosts need the same version of warmwire")
        })
    }

    pub fn next_within<T: DeserializeOwned>(&mut self, limit: Duration) -> anyhow::Result<T> {
        if self.output.buffer().is_empty() {
            let mut set = [PollFd::new(self.output.get_ref(), PollFlags::IN)];
            let timeout = limit.try_into()?;
            let ready = rustix::io::retry_on_intr(|| poll(&mut set, Some(&timeout)))?;
            ensure!(ready > 0, "it gave no answer in {} s", limit.as_secs());
        }
        self.next()
    }

    pub fn finish(&mut self) -> io::Result<bool> {
        // `wait` closes the input first.
        Ok(self.child.wait()?.success())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\x1b[K{text}\r");
    }
}
