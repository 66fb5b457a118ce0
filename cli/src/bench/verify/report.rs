//! The verdicts, with what a bug report needs, as JSON and as text.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use warmwire_ring::Backend;

use super::testbed::{Side, Subject, Testbed};
use crate::bench::environment;
use crate::bench::probe::agent::{Description, RingInfo, VERSION};
use crate::table::{self, printable};

#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase", tag = "verdict", content = "detail")]
pub enum Verdict {
    /// With what was done.
    Passed(String),
    /// With the first thing that was wrong.
    Failed(String),
    /// With why it did not run, or proved nothing.
    Skipped(String),
}

#[derive(Serialize)]
pub struct Report<'a> {
    pub passed: bool,
    summary: String,
    version: &'static str,
    real_hosts: bool,
    /// The user's `WARMWIRE_` and `SOFTVERBS_` variables.
    variables: BTreeMap<String, String>,
    client: &'a Description,
    server: &'a Description,
    rings: Vec<Ring>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Ring {
    backend: Backend,
    host: Side,
    /// Software stood in for the card.
    modelled: bool,
    #[serde(flatten)]
    info: RingInfo,
}

#[derive(Serialize)]
struct Check {
    backend: Backend,
    on: Subject,
    check: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
}

impl<'a> Report<'a> {
    pub fn new(testbed: &'a Testbed<'_>) -> Self {
        Self {
            passed: false,
            summary: String::new(),
            version: VERSION,
            real_hosts: testbed.is_real(),
            variables: environment::inherited().into_iter().collect(),
            client: testbed.description(Side::Client),
            server: testbed.description(Side::Server),
            rings: Vec::new(),
            checks: Vec::new(),
        }
    }

    pub fn add(&mut self, backend: Backend, on: Subject, check: &'static str, verdict: Verdict) {
        // Keeps the checks of one backend and subject together.
        let last = self
            .checks
            .iter()
            .rposition(|other| (other.backend, other.on) == (backend, on));
        let at = last.map_or(self.checks.len(), |last| last + 1);
        self.checks.insert(
            at,
            Check {
                backend,
                on,
                check,
                verdict,
            },
        );
    }

    pub fn add_ring(&mut self, backend: Backend, host: Side, info: RingInfo) {
        // A veth has no RDMA card, so whatever library serves it is a model.
        let is_veth = [self.client, self.server][host as usize].driver.as_deref() == Some("veth");
        let mut libraries = info.libraries.iter();
        let is_software = libraries.any(|name| environment::is_software_device(name.as_ref()));
        let modelled = backend == Backend::Verbs && (is_veth || is_software);
        self.rings.push(Ring {
            backend,
            host,
            modelled,
            info,
        });
    }

    /// It is no success if no stream crossed any backend, or none crossed one that was `named`.
    pub fn conclude(&mut self, named: &[Backend]) {
        let count = |word| {
            self.checks
                .iter()
                .filter(|check| check.verdict.parts().0 == word)
                .count()
        };
        let [passed, failed, skipped] = ["passed", "FAILED", "skipped"].map(count);
        let is_proof = |check: &&Check| {
            check.check == "offloaded" && matches!(check.verdict, Verdict::Passed(_))
        };
        let carried: Vec<_> = self
            .checks
            .iter()
            .filter(is_proof)
            .map(|check| check.backend)
            .collect();
        let shortfall = match named.iter().find(|backend| !carried.contains(backend)) {
            _ if failed > 0 => String::new(),
            Some(backend) => format!(", but {backend} could not be checked"),
            None if carried.is_empty() => ", but no backend could be checked".into(),
            None => String::new(),
        };
        self.passed = failed == 0 && shortfall.is_empty();
        self.summary = format!("{passed} passed, {failed} failed, {skipped} skipped{shortfall}");
    }

    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let hosts = if self.real_hosts {
            "real hosts"
        } else {
            "test hosts on a veth pair"
        };
        writeln!(output, "warmwire {}, between two {hosts}", self.version)?;
        for (name, value) in &self.variables {
            writeln!(output, "{}", printable(&format!("{name}={value}")))?;
        }
        writeln!(output)?;
        let heading = [
            "HOST",
            "KERNEL",
            "INTERFACE",
            "ADDRESS",
            "MTU",
            "DRIVER",
            "FIRMWARE",
            "OFFLOADS",
        ];
        let hosts = Side::BOTH.into_iter().zip([self.client, self.server]);
        table::write(
            output,
            heading,
            hosts.map(|(side, host)| host_row(side, host)),
        )?;
        writeln!(output)?;
        let groups = self
            .checks
            .chunk_by(|a, b| (a.backend, a.on) == (b.backend, b.on));
        let rows = groups.flat_map(|group| match group {
            [first, rest @ ..] if rest.iter().all(|check| check.verdict == first.verdict) => {
                vec![first.row("all")]
            }
            _ => group.iter().map(|check| check.row(check.check)).collect(),
        });
        table::write(
            output,
            ["BACKEND", "ON", "CHECK", "VERDICT", "DETAIL"],
            rows,
        )?;
        writeln!(output)?;
        if self.rings.iter().any(|ring| ring.modelled) {
            writeln!(
                output,
                "Modelled: verbs ran on a software device, not on a NIC."
            )?;
        }
        let word = if self.passed { "Passed" } else { "FAILED" };
        writeln!(output, "{word}: {}.", self.summary)
    }
}

impl Check {
    fn row(&self, name: &str) -> [String; 5] {
        let (word, detail) = self.verdict.parts();
        [
            self.backend.to_string(),
            self.on.to_string(),
            name.into(),
            word.into(),
            detail.into(),
        ]
    }
}

impl Verdict {
    fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Passed(detail) => ("passed", detail),
            Self::Failed(detail) => ("FAILED", detail),
            Self::Skipped(detail) => ("skipped", detail),
        }
    }
}

impl From<anyhow::Error> for Verdict {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

impl From<anyhow::Result<String>> for Verdict {
    fn from(outcome: anyhow::Result<String>) -> Self {
        outcome.map_or_else(Self::from, Self::Passed)
    }
}

pub fn describe_ring(ring: &RingInfo) -> String {
    let mut parts: Vec<_> = ring
        .mode
        .iter()
        .map(|mode| format!("{mode} mode"))
        .collect();
    parts.push(format!(
        "{}checksum offload",
        if ring.checksum_offload { "" } else { "no " }
    ));
    parts.push(match ring.segmentation_offload {
        Some(longest) => format!("segmentation offload up to {longest} bytes"),
        None => "no segmentation offload".into(),
    });
    parts.extend(ring.libraries.iter().cloned());
    parts.join(", ")
}

fn host_row(side: Side, host: &Description) -> [String; 8] {
    let driver: Vec<_> = host
        .driver
        .iter()
        .chain(&host.driver_version)
        .cloned()
        .collect();
    [
        side.to_string(),
        host.kernel.clone(),
        host.interface.clone(),
        host.address.to_string(),
        host.mtu.to_string(),
        driver.join(" "),
        host.firmware.clone().unwrap_or_default(),
        host.offloads.join(","),
    ]
    .map(|cell| if cell.is_empty() { "-".into() } else { cell })
}
