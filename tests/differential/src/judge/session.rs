//! One backend's run through a trial's scenarios.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use warmwire_harness::{
    Backend, CLIENT_V4, CLIENT_V6, Host, Process, Routed, SERVER_V4, SERVER_V6,
    preload_without_rings,
};

use super::{SameHost, Trial};
use crate::probe::passing::Heir;
use crate::probe::scenario::Scenario;
use crate::probe::setting;
use crate::probe::transcript::{END, FAILURE, REMARK, SCENARIO};
use crate::probe::waiting::patience;

pub struct Session<'a> {
    trial: &'a Trial<'a>,
    backend: Backend,
    ours: &'a Host,
    theirs: &'a Host,
    peer: (Ipv4Addr, Ipv6Addr),
}

impl Session<'_> {
    /// Makes the hosts and returns the transcript.
    pub fn run(trial: &Trial, backend: Backend) -> String {
        let run = |ours, theirs, peer| {
            let session = Session {
                trial,
                backend,
                ours,
                theirs,
                peer,
            };
            session.transcript()
        };
        let (pair, routed);
        if let Some(per_mille) = trial.loss_per_mille {
            routed = backend.routed();
            routed.lose(per_mille);
            // A frame with an unfinished checksum could not be replayed.
            routed.server.sh("ethtool -K eth0 tx off");
            let peer = (Routed::SERVER_V4, Routed::SERVER_V6);
            let transcript = run(&routed.client, &routed.server, peer);
            format!("{transcript}the link lost packets: {}\n", routed.lost() > 0)
        } else {
            pair = backend.pair();
            pair.server.sh("ip address add fe80::2/64 dev eth0 nodad");
            let peer = match trial.same_host {
                None => (SERVER_V4, SERVER_V6),
                Some(SameHost::WithoutRings) => (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
                Some(SameHost::BesideRings) => (CLIENT_V4, CLIENT_V6),
            };
            run(&pair.client, &pair.server, peer)
        }
    }

    /// Shares a process among as many scenarios as can, since opening a ring is slow.
    fn transcript(&self) -> String {
        self.theirs.sysctl("net/unix/max_dgram_qlen", "512");
        let heir = self.theirs.enter(Heir::new);
        let mut transcript = String::new();
        let together = |one: &Scenario, next: &Scenario| !one.is_alone && !next.is_alone;
        for mut batch in self.trial.scenarios.chunk_by(together) {
            while !batch.is_empty() {
                let output = self.run_process(batch);
                let begun = output.lines().filter(|line| line.starts_with(SCENARIO));
                batch = &batch[begun.count().max(1)..];
                transcript += &output;
                transcript.extend(heir.collect().into_iter().map(|line| line + "\n"));
            }
        }
        transcript
    }

    fn run_process(&self, batch: &[Scenario]) -> String {
        let mut probe = Process::spawn(self.command().args(batch.iter().map(Scenario::name)));
        let (mut printed, mut progress) = (0, Instant::now());
        // A scenario may go on in a child, and the keeper must leave by itself.
        while probe.is_running() || !self.ours.processes().is_empty() {
            let len = probe.stdout().len();
            if len > printed {
                (printed, progress) = (len, Instant::now());
            }
            // Later than the probe's own waits give up, since they can say what they wait for.
            if progress.elapsed() > patience() * 3 / 2 {
                for id in self.ours.processes() {
                    // SAFETY: takes no pointer. The process descends from our probe.
                    unsafe { libc::kill(id as libc::pid_t, libc::SIGKILL) };
                }
                return format!("{}{FAILURE} hung; {:?}\n", probe.stdout(), probe.stderr());
            }
            thread::sleep(Duration::from_millis(10));
        }
        let finished = probe.wait();
        let mut output = finished.stdout;
        if !finished.status.success() || output.lines().last() != Some(END) {
            output += &format!("{FAILURE} ended early, with {}\n", finished.status);
        }
        for line in finished.stderr.lines() {
            output += &format!("{REMARK} stderr: {}\n", line.escape_debug());
        }
        output
    }

    fn command(&self) -> Command {
        let wrapper = setting::<String>("WRAPPER").filter(|_| self.backend != Backend::Kernel);
        let mut command = match wrapper {
            None => self.ours.preloaded(self.backend, self.trial.probe),
            Some(wrapper) => {
                let mut command = self.ours.preloaded(self.backend, "sh");
                let script = format!(
                    "P=$LD_PRELOAD; unset LD_PRELOAD; exec {wrapper} env LD_PRELOAD=$P \"$@\""
                );
                command.args(["-c", &script, "sh"]).arg(self.trial.probe);
                command
            }
        };
        if let Some(how) = self.trial.same_host {
            // The probe takes that variable to mean that rings must carry its connections.
            command
                .env_remove("WARMWIRE_BACKEND")
                .env("DIFFERENTIAL_SAME_HOST", "1");
            if how == SameHost::WithoutRings && self.backend != Backend::Kernel {
                preload_without_rings(&mut command);
            }
        }
        command
            .env("DIFFERENTIAL_PEER_HOST", self.theirs.netns_path())
            .env("DIFFERENTIAL_PEER_V4", self.peer.0.to_string())
            .env("DIFFERENTIAL_PEER_V6", self.peer.1.to_string())
            .envs(self.trial.settings.iter().copied());
        command
    }
}
