//! `warmwire doctor --verbs`: the control path of a card, timed.

use std::net::Ipv4Addr;
use std::time::Instant;

use warmwire_host::network::Link;
use warmwire_host::settings::Settings;
use warmwire_ring::{Backend, PortRange, PortSlice, RingConfig, Rule};

use super::finding::Level::{Fine, Note, Problem};
use super::finding::{Finding, Section};
use super::interface::refusal;
use crate::bench::is_above_card_model;

/// Reserved for documentation, so the rules take nobody's frames.
const NOBODY: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 255);

pub fn exercise(link: &Link, settings: &Settings) -> Section {
    let mut section = Section {
        interface: Some(link.interface.name.clone()),
        backend: None,
        findings: Vec::new(),
    };
    let findings = &mut section.findings;
    if let Some(library) = &settings.verbs_library {
        let text = format!(
            "{} stands in for libibverbs; a software device's times are modelled",
            library.display()
        );
        findings.push(Finding::new(Note, "library", text));
    } else if is_above_card_model() {
        let text = "it runs above the model of a ConnectX, so the times are modelled";
        findings.push(Finding::new(Note, "library", text));
    }
    let config = RingConfig {
        backend: Some(Backend::Verbs),
        verbs_library: settings.verbs_library.clone(),
        ..RingConfig::default()
    };
    let start = Instant::now();
    let mut opened = match warmwire_ring::open(&link.interface, config) {
        Ok(opened) => opened,
        Err(error) => {
            findings.push(refusal(Problem, &error));
            return section;
        }
    };
    findings.push(Finding::new(
        Fine,
        "ring",
        format!("opened in {}", since(start)),
    ));
    let capabilities = opened.ring.capabilities();
    for (offload, has) in [
        ("checksums", capabilities.checksum),
        ("segmentation", capabilities.segmentation.is_some()),
    ] {
        let (level, text) = if has {
            (Fine, "by the card")
        } else {
            (Note, "by the CPU")
        };
        findings.push(Finding::new(level, offload, text));
    }
    let steps = [
        ("first rule", 9, 1),
        ("further rule", 10, 1),
        ("masked rule", 1024, 1024),
    ];
    for (check, first, len) in steps {
        let rule = Rule::Ports {
            address: NOBODY.into(),
            local: PortRange { first, len },
            remote: PortSlice::ALL,
        };
        let start = Instant::now();
        findings.push(match opened.steering.add(&[rule]) {
            Ok(()) => Finding::new(
                Fine,
                check,
                format!("{len} port(s) steered in {}", since(start)),
            ),
            Err(error) => Finding::new(Problem, check, error.to_string()),
        });
    }
    if findings.iter().all(|finding| finding.level != Problem) {
        section.backend = Some(Backend::Verbs);
    }
    section
}

fn since(start: Instant) -> String {
    format!("{:.2} ms", start.elapsed().as_secs_f64() * 1e3)
}
