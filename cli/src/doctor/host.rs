//! The checks that concern every interface.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use warmwire_host::network::Network;
use warmwire_host::rules::Rules;
use warmwire_host::settings::{Reading, Settings, Spin};
use warmwire_ring::Backend;

use super::finding::Level::{Fine, Note, Problem, Warning};
use super::finding::{Finding, Section, read};
use crate::library;

const GRANT: &str = "sudo warmwire run -- PROGRAM, or in a systemd unit AmbientCapabilities=CAP_NET_RAW CAP_NET_ADMIN";
/// Room for the largest ring of one lane.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;

/// `backends` are those that the interfaces would use.
pub fn examine(reading: &Reading, network: &Network, backends: &[Backend]) -> Section {
    let settings = &reading.settings;
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let pins_memory = backends.iter().any(|&backend| backend != Backend::Packet);
    let mut findings = vec![match library::find() {
        Ok(path) => Finding::new(Fine, "library", path.to_string_lossy()),
        Err(error) => Finding::new(Problem, "library", format!("{error:#}")),
    }];
    if let Err(too_old) = warmwire_host::platform::check() {
        findings.push(Finding::new(Problem, "system", too_old.to_string()).cure("upgrade it"));
    }
    findings.extend(environment(reading, network));
    findings.push(privileges(held));
    findings.push(locked_memory(held, pins_memory));
    findings.push(firewall(network, settings));
    findings.extend(huge_pages(Path::new("/sys")));
    findings.push(governor(Path::new("/sys")));
    if settings.spin == Spin::Forever
        && std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1)
    {
        let text = "a waiting thread spins for ever on the only core";
        findings.push(Finding::new(Warning, "spinning", text).cure("export WARMWIRE_SPIN_US=100"));
    }
    Section {
        interface: None,
        backend: None,
        findings,
    }
}

fn environment(reading: &Reading, network: &Network) -> Vec<Finding> {
    let complaints = reading.complaints.iter().map(|complaint| {
        let level = if complaint.is_mistake() {
            Warning
        } else {
            Note
        };
        Finding::new(level, "settings", complaint.to_string())
    });
    let named = reading.settings.interfaces.iter().flatten();
    let missing = named
        .filter(|&name| !network.links().any(|link| link.interface.name == *name))
        .map(|name| {
            Finding::new(
                Warning,
                "settings",
                format!("WARMWIRE_INTERFACES names {name}, which does not exist"),
            )
            .cure("choose from `ip -brief address`")
        });
    let rules = match Rules::load(&reading.settings, None) {
        Ok(rules) => rules.file().map(|file| {
            Finding::new(
                Fine,
                "rules",
                format!(
                    "{} for TCP and {} for UDP in {}",
                    rules.list().len(),
                    rules.for_datagrams().len(),
                    file.display()
                ),
            )
        }),
        Err(error) => Some(
            Finding::new(Problem, "rules", error.to_string())
                .cure("mend it, and check with `warmwire config`"),
        ),
    };
    complaints.chain(missing).chain(rules).collect()
}

fn privileges(held: CapabilitySet) -> Finding {
    let finding = |level, text| Finding::new(level, "capabilities", text);
    if !held.contains(CapabilitySet::NET_RAW) {
        finding(Problem, "no CAP_NET_RAW, which every ring needs").cure(GRANT)
    } else if !held.contains(CapabilitySet::NET_ADMIN) {
        finding(
            Warning,
            "no CAP_NET_ADMIN, so programs stay on the kernel unless WARMWIRE_BACKEND or WARMWIRE_REQUIRE is set; connections then cannot survive fork, exec or exit",
        )
        .cure(GRANT)
    } else {
        finding(Fine, "CAP_NET_RAW and CAP_NET_ADMIN")
    }
}

fn locked_memory(held: CapabilitySet, matters: bool) -> Finding {
    let finding = |level, text: &str| Finding::new(level, "locked memory", text);
    match getrlimit(Resource::Memlock)
        .current
        .filter(|_| !held.contains(CapabilitySet::IPC_LOCK))
    {
        None => finding(Fine, "no limit"),
        Some(limit) if limit >= AMPLE_LOCKED_MEMORY => {
            finding(Fine, &format!("{} MiB", limit >> 20))
        }
        Some(limit) => {
            let text = format!(
                "{} KiB, so verbs and xdp get smaller rings or none",
                limit >> 10
            );
            finding(if matters { Warning } else { Note }, &text)
                .cure("sudo prlimit --pid $$ --memlock=unlimited, or in a systemd unit LimitMEMLOCK=infinity")
        }
    }
}

fn firewall(network: &Network, settings: &Settings) -> Finding {
    let finding = |level, text: &str| Finding::new(level, "firewall", text);
    let barrier = (network.firewall_barrier(false)).or(network.firewall_barrier(true));
    match barrier
        .or(network.filtered(false))
        .or(network.filtered(true))
    {
        Some(rule) if settings.bypass_firewall => {
            finding(Warning, &format!("offloaded traffic skips it: {rule}"))
                .cure("unset WARMWIRE_BYPASS_FIREWALL")
        }
        Some(rule) if barrier.is_none() => finding(
            Note,
            &format!("each connection is offloaded if the rules accept it as it is; {rule}"),
        )
        .cure("warmwire stat names the chain that keeps one on the kernel"),
        Some(rule) => finding(Problem, &format!("sockets stay on the kernel: {rule}"))
            .cure("if offloaded traffic may skip the firewall, export WARMWIRE_BYPASS_FIREWALL=1"),
        None if network.has_read_firewall() => finding(Fine, "nothing filters or translates TCP"),
        None => finding(
            Note,
            "no sign of one, but reading the rules takes CAP_NET_ADMIN",
        )
        .cure("sudo warmwire doctor"),
    }
}

fn huge_pages(sys: &Path) -> Option<Finding> {
    let modes = read(sys.join("kernel/mm/transparent_hugepage/enabled"))?;
    let mode = modes.split(['[', ']']).nth(1)?;
    let finding = |level| {
        Finding::new(
            level,
            "huge pages",
            format!("transparent: {mode}; none need to be reserved"),
        )
    };
    Some(match mode {
        "never" => finding(Note)
            .cure("echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled"),
        _ => finding(Fine),
    })
}

fn governor(sys: &Path) -> Finding {
    let policies = std::fs::read_dir(sys.join("devices/system/cpu/cpufreq"))
        .into_iter()
        .flatten()
        .flatten();
    let governors: Vec<_> = policies
        .filter_map(|policy| read(policy.path().join("scaling_governor")))
        .collect();
    let finding = |level, text: &str| Finding::new(level, "CPU governor", text);
    match governors.iter().find(|&governor| governor != "performance") {
        Some(slow) => finding(
            Warning,
            &format!("{slow}, which slows the first messages after a pause"),
        )
        .cure("sudo cpupower frequency-set --governor performance"),
        None if governors.is_empty() => finding(
            Fine,
            "none; the firmware or the hypervisor sets the frequency",
        ),
        None => finding(Fine, "performance"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_core_is_enough_for_a_warning() {
        let sys = tempfile::tempdir().unwrap();
        for (policy, name, level) in [
            ("policy0", "performance\n", Fine),
            ("policy1", "powersave\n", Warning),
        ] {
            let directory = sys.path().join("devices/system/cpu/cpufreq").join(policy);
            std::fs::create_dir_all(&directory).unwrap();
            std::fs::write(directory.join("scaling_governor"), name).unwrap();
            assert_eq!(governor(sys.path()).level, level);
        }
    }
}
