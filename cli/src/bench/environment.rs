//! The variables and the verbs library that a probe gets.

use std::path::{Path, PathBuf};

use anyhow::ensure;

use super::{Libraries, RealHosts};

const SOFTWARE_DEVICE: &str = "libsoftverbs.so";

/// The user's own settings, which go along to another host too.
pub fn inherited() -> Vec<(String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| name.starts_with("WARMWIRE_") || name.starts_with("SOFTVERBS_"))
        .collect()
}

/// What `backend` should load in place of libibverbs, if anything.
pub fn verbs_library(
    libraries: &Libraries,
    real: &RealHosts,
    backend: &str,
) -> anyhow::Result<Option<PathBuf>> {
    if backend != "verbs" && backend != "auto" {
        return Ok(None);
    }
    let inherited = std::env::var_os("WARMWIRE_VERBS_LIBRARY").filter(|path| !path.is_empty());
    let named = libraries
        .verbs_library
        .clone()
        .or(inherited.map(PathBuf::from));
    if named.is_some() || backend == "auto" || real.server.is_some() || is_above_card_model() {
        return Ok(named);
    }
    let library = crate::library::choose(libraries.library.as_deref())?;
    let device = library.with_file_name(SOFTWARE_DEVICE);
    ensure!(
        device.exists(),
        "test hosts have no RDMA NIC, and {device:?} is missing: name it with --verbs-library"
    );
    Ok(Some(device))
}

/// Whether `scripts/with-connectx` stands in for the cards, below the system's own libibverbs.
pub fn is_above_card_model() -> bool {
    std::env::var_os("CONNECTX_MODEL").is_some()
}

pub fn is_software_device(verbs_library: &Path) -> bool {
    verbs_library.ends_with(SOFTWARE_DEVICE)
}
