//! Starts what an order asks for: the runs of a job, on one core, or an agent.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Job, Order, Preload, monotonic};
use crate::library;

/// How much longer than planned a client may take.
const GRACE: Duration = Duration::from_secs(30);

pub fn run() -> anyhow::Result<ExitCode> {
    // An agent inherits the input. Nothing follows the order until the agent has said that it runs,
    // so this buffered read takes nothing from it.
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let order = serde_json::from_str(&line)
        .context("bad job; both hosts need the same version of warmwire")?;
    match order {
        Order::Measure(job) => measure(&job),
        Order::Agent {
            environment,
            preloaded,
        } => {
            let mut command = probe()?;
            if preloaded {
                load(&mut command, &environment)?;
            } else {
                library::exclude(command.envs(environment.variables));
            }
            Ok(supervise(command.arg("--agent"), None)?.unwrap_or(ExitCode::SUCCESS))
        }
    }
}

fn measure(job: &Job) -> anyhow::Result<ExitCode> {
    let is_server = job.task.role.is_server();
    pin(is_server)?;
    let limit = (!is_server).then(|| Duration::from_millis(job.task.milliseconds) + GRACE);
    for _ in 0..job.runs {
        let mut command = probe()?;
        command
            .arg(serde_json::to_string(&job.task)?)
            .stdin(Stdio::null());
        match &job.preload {
            Some(preload) => load(&mut command, preload)?,
            None => drop(command.env_remove("LD_PRELOAD")),
        }
        command.arg(monotonic().as_nanos().to_string());
        if let Some(status) = supervise(&mut command, limit)? {
            return Ok(status);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `command` until it or our input ends. Gives a status if no further run should follow.
fn supervise(command: &mut Command, limit: Option<Duration>) -> anyhow::Result<Option<ExitCode>> {
    let mut child = command.spawn()?;
    let watched = watch(&child, limit);
    if !matches!(watched, Ok(End::Exited)) {
        child.kill()?;
    }
    let status = child.wait()?;
    match watched? {
        End::Dismissed => Ok(Some(ExitCode::SUCCESS)),
        // It has said why.
        End::Exited if status.code() == Some(1) => Ok(Some(ExitCode::FAILURE)),
        End::Exited if status.success() => Ok(None),
        End::Exited => bail!("a probe ended with {status}"),
    }
}

fn probe() -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("probe");
    // SAFETY: the closure makes one system call, which is allowed after a fork.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    Ok(command)
}

fn load(command: &mut Command, preload: &Preload) -> anyhow::Result<()> {
    library::preload(command, &library::choose(preload.library.as_deref())?)?;
    command.envs(preload.variables.iter().cloned());
    Ok(())
}

enum End {
    Exited,
    Dismissed,
}

fn watch(child: &Child, limit: Option<Duration>) -> anyhow::Result<End> {
    let (exit, input) = (
        pidfd_open(Pid::from_child(child), PidfdFlags::empty())?,
        io::stdin(),
    );
    let mut set = [
        PollFd::new(&exit, PollFlags::IN),
        // Only its end: what arrives on it is for an agent.
        PollFd::new(&input, PollFlags::RDHUP),
    ];
    let timeout = limit.map(TryInto::try_into).transpose()?;
    if rustix::io::retry_on_intr(|| poll(&mut set, timeout.as_ref()))? == 0 {
        bail!("the server does not answer: check its address, and the firewalls on the way");
    }
    Ok(if set[0].revents().is_empty() {
        End::Dismissed
    } else {
        End::Exited
    })
}

/// Servers take the last allowed core and clients the first, which keeps test hosts apart.
fn pin(is_server: bool) -> anyhow::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let mut chosen = CpuSet::new();
    chosen.set(
        if is_server {
            cores.next_back()
        } else {
            cores.next()
        }
        .context("no core")?,
    );
    Ok(sched_setaffinity(None, &chosen)?)
}
