//! Which backend an interface would get, found without disturbing its link or its traffic.

use std::path::Path;

use warmwire_host::network::{Link, Network, Unsuitable};
use warmwire_host::settings::Settings;
use warmwire_ring::{Backend, OpenError, RingConfig, Underlay};

use super::finding::Level::{self, Fine, Note, Problem, Warning};
use super::finding::{Finding, Section, shell_word};
use super::{card, driver};

pub fn is_worth_showing(link: &Link, settings: &Settings) -> bool {
    match &settings.interfaces {
        Some(names) => names.contains(&link.interface.name),
        None => link.unsuitable != Some(Unsuitable::Loopback),
    }
}

pub fn examine(link: &Link, network: &Network, settings: &Settings) -> Section {
    let name = &link.interface.name;
    let mut section = Section {
        interface: Some(name.clone()),
        backend: None,
        findings: Vec::new(),
    };
    // Most hosts have interfaces that nobody wants offloaded.
    let failure = if settings.interfaces.is_some() {
        Problem
    } else {
        Note
    };
    if let Some(objection) = objection(link, failure, settings.interfaces.is_some()) {
        section.findings.push(objection);
        return section;
    }
    let examined = match settings.backend {
        Some(Backend::Xdp) => survey_xdp(link),
        _ => open_ring(link, settings),
    };
    match examined {
        Ok((backend, findings)) => (section.backend, section.findings) = (Some(backend), findings),
        Err(error) => section.findings.push(refusal(
            if failure == Note { Warning } else { Problem },
            &error,
        )),
    }
    match network.underlay(link.interface.index) {
        Some(underlay) if !underlay.layers.is_empty() => {
            section.findings.extend(examine_ports(&underlay))
        }
        _ => section.findings.extend(examine_hardware(name)),
    }
    section
}

fn examine_hardware(name: &str) -> Vec<Finding> {
    let mut findings = driver::examine(name);
    findings.extend(card::examine(&Path::new("/sys/class/net").join(name)));
    findings
}

/// The drivers and cards that matter to a VLAN or a bond are those of its ports.
fn examine_ports(underlay: &Underlay) -> Vec<Finding> {
    let are_all_up = underlay.ports.iter().all(|port| port.is_up);
    let level = if are_all_up { Fine } else { Warning };
    let mut findings = vec![Finding::new(level, "ports", underlay.to_string())];
    for name in underlay.ports.iter().map(|port| &port.interface.name) {
        findings.extend(examine_hardware(name).into_iter().map(|mut finding| {
            finding.text = format!("{}: {}", name.escape_debug(), finding.text);
            finding
        }));
    }
    findings
}

type Examined = Result<(Backend, Vec<Finding>), OpenError>;

/// Does as the library would. A ring without rules takes no frames.
fn open_ring(link: &Link, settings: &Settings) -> Examined {
    let config = RingConfig {
        backend: settings.backend,
        verbs_library: settings.verbs_library.clone(),
        ..RingConfig::default()
    };
    let opened = warmwire_ring::open(&link.interface, config)?;
    let backend = opened.ring.capabilities().backend;
    let passed_over = opened.passed_over.iter().map(|error| refusal(Note, error));
    Ok((backend, passed_over.chain([chosen(backend)]).collect()))
}

/// Only asks, since opening this ring restarts the link on many NICs.
fn survey_xdp(link: &Link) -> Examined {
    let survey = warmwire_ring::survey_xdp(&link.interface)?;
    let (level, text) = match survey.zero_copy {
        Some(true) => (Fine, "the driver offers it"),
        Some(false) => (Note, "not with this driver and MTU, so frames are copied"),
        None => (Note, "unknown, since only Linux 6.3 and later say"),
    };
    let mut findings = vec![chosen(Backend::Xdp), Finding::new(level, "zero-copy", text)];
    if survey.may_restart_link {
        let text = "xdp may restart it whenever a program starts or ends, for the whole host";
        let cure = "give the program an interface of its own, or unset WARMWIRE_BACKEND";
        findings.push(Finding::new(Warning, "link", text).cure(cure));
    }
    Ok((Backend::Xdp, findings))
}

fn chosen(backend: Backend) -> Finding {
    let text = match backend {
        Backend::Verbs => "verbs: frames go straight to the card",
        Backend::Xdp => "xdp: frames leave the driver before the kernel's network stack",
        Backend::Packet => "packet: bypasses the kernel's TCP, but not its drivers",
    };
    Finding::new(Fine, "backend", text)
}

pub fn refusal(level: Level, error: &OpenError) -> Finding {
    Finding::new(
        level,
        "backend",
        format!("not {}: {}", error.backend, error.cause),
    )
    .cure(error.cure)
}

fn objection(link: &Link, level: Level, is_named: bool) -> Option<Finding> {
    let name = shell_word(&link.interface.name);
    if let Some(unsuitable) = &link.unsuitable {
        Some(Finding::new(level, "link", unsuitable.to_string()))
    } else if !link.up {
        Some(
            Finding::new(level, "link", "it is down, or has no carrier")
                .cure(format!("sudo ip link set dev {name} up")),
        )
    } else if link.addresses.is_empty() {
        Some(
            Finding::new(level, "link", "it has no address")
                .cure(format!("sudo ip address add ADDRESS/PREFIX dev {name}")),
        )
    } else if !is_named && !link.has_routable_address() {
        Some(
            Finding::new(level, "link", "it has no address but a link-local one")
                .cure("add one, or name the interface in WARMWIRE_INTERFACES"),
        )
    } else {
        None
    }
}
