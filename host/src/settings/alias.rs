//! Another library's variable that stands for one of our settings.

use std::ffi::{OsStr, OsString};

use super::{libvma, onload};

pub(super) struct Alias {
    /// Without the prefix.
    pub theirs: &'static str,
    pub ours: &'static str,
    /// Words that can follow "expected".
    pub values: &'static str,
    /// Their value as we would spell it.
    pub translate: fn(&OsStr) -> Option<OsString>,
}

/// Each with the prefixes that it may have. Where two stand for the same setting, the first counts.
pub(super) fn all() -> impl Iterator<Item = (&'static Alias, &'static [&'static str])> {
    let libvmas = libvma::ALIASES.iter().map(|it| (it, libvma::PREFIXES));
    libvmas.chain(onload::ALIASES.iter().map(|it| (it, onload::PREFIXES)))
}

/// Whether the name has the prefix of libvma, XLIO or Onload.
pub(super) fn is_theirs(name: &[u8]) -> bool {
    let mut prefixes = libvma::PREFIXES.iter().chain(onload::PREFIXES);
    prefixes.any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Whether we act on one of their variables.
pub(super) fn has_meaning(name: &[u8]) -> bool {
    let others = (libvma::OTHERS
        .map(|stem| (stem, libvma::PREFIXES))
        .into_iter())
    .chain(onload::OTHERS.map(|stem| (stem, onload::PREFIXES)));
    let aliases = all().map(|(alias, prefixes)| (alias.theirs, prefixes));
    aliases.chain(others).any(|(stem, prefixes)| {
        let prefix = name.strip_suffix(stem.as_bytes());
        prefixes.iter().any(|it| prefix == Some(it.as_bytes()))
    })
}
