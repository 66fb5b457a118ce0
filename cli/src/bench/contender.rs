//! Who takes part in a measurement.

use std::path::PathBuf;

use serde::Serialize;

use super::probe::Preload;
use super::{Arguments, Workload, environment};

/// One way of carrying TCP, at both ends.
#[derive(Clone, Debug, Serialize)]
pub struct Contender {
    pub name: String,
    /// `None` is the kernel.
    pub backend: Option<String>,
    pub profile: Option<String>,
    /// It runs on the software verbs device or the model of a card, and so its timings are modelled.
    pub modelled: bool,
    /// The client has `WARMWIRE_PREWARM=off`.
    pub cold: bool,
    /// The programs poll rather than block.
    pub spinning: bool,
    #[serde(skip)]
    library: Option<PathBuf>,
    #[serde(skip)]
    verbs_library: Option<PathBuf>,
}

/// The kernel comes first.
pub fn line_up(arguments: &Arguments, workload: Workload) -> anyhow::Result<Vec<Contender>> {
    let kernel = Contender {
        name: "kernel".into(),
        backend: None,
        profile: None,
        modelled: false,
        cold: false,
        spinning: false,
        library: arguments.libraries.library.clone(),
        verbs_library: None,
    };
    let mut all = vec![kernel.clone()];
    if workload == Workload::RoundTrip {
        all.push(Contender {
            name: "kernel, spinning".into(),
            spinning: true,
            ..kernel.clone()
        });
    }
    let usual = if workload == Workload::Throughput {
        "default"
    } else {
        "latency"
    };
    for backend in &arguments.backend {
        let verbs_library =
            environment::verbs_library(&arguments.libraries, &arguments.real, backend)?;
        let modelled = match &verbs_library {
            Some(library) if environment::is_software_device(library) => true,
            _ => environment::is_above_card_model() && ["verbs", "auto"].contains(&&**backend),
        };
        let label = if modelled { " (modelled)" } else { "" };
        let stem = if backend == "auto" {
            "warmwire".into()
        } else {
            format!("warmwire {backend}")
        };
        let warm = Contender {
            name: format!("{stem}{label}"),
            backend: Some(backend.clone()),
            profile: Some(arguments.profile.as_deref().unwrap_or(usual).into()),
            modelled,
            verbs_library,
            ..kernel.clone()
        };
        all.push(warm.clone());
        if workload == Workload::Connect {
            all.push(Contender {
                name: format!("{stem}, PREWARM=off{label}"),
                cold: true,
                ..warm
            });
        }
    }
    Ok(all)
}

impl Contender {
    /// What the server loads.
    pub fn server(&self) -> Option<Preload> {
        let mut variables = environment::inherited();
        let mut set = |name: &str, value: &str| variables.push((name.into(), value.into()));
        set("WARMWIRE_BACKEND", self.backend.as_ref()?);
        set("WARMWIRE_PROFILE", self.profile.as_ref()?);
        set("WARMWIRE_PREWARM", "auto");
        if let Some(path) = &self.verbs_library {
            set("WARMWIRE_VERBS_LIBRARY", &path.to_string_lossy());
        }
        Some(Preload {
            library: self.library.clone(),
            variables,
        })
    }

    /// What the client loads.
    pub fn client(&self) -> Option<Preload> {
        let mut preload = self.server()?;
        if self.cold {
            preload
                .variables
                .push(("WARMWIRE_PREWARM".into(), "off".into()));
        }
        Some(preload)
    }
}
