//! What we say about a variable that we ignore.

use std::ffi::OsStr;
use std::fmt;

use super::{ALL, PREFIX};

/// Enough of a name or value to recognise it by.
const QUOTED_CHARACTERS: usize = 80;

/// Why a variable was ignored. It displays as one line, with outside text escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Complaint {
    text: String,
    is_mistake: bool,
}

impl Complaint {
    /// False if the variable was right for libvma or Onload, and merely has no meaning here.
    pub fn is_mistake(&self) -> bool {
        self.is_mistake
    }

    pub(super) fn invalid(name: &str, text: &OsStr, values: &str, kept: &str) -> Self {
        let text = excerpt(text);
        Self::mistake(format!(
            "{name}=\"{text}\" is not valid: expected {values}; using `{kept}`"
        ))
    }

    pub(super) fn untrusted(name: &str) -> Self {
        Self::mistake(format!(
            "{name} is ignored in a setuid, setgid or file-capability program; \
             grant ambient capabilities instead"
        ))
    }

    pub(super) fn unknown(name: &OsStr) -> Self {
        let name = excerpt(name);
        Self::mistake(match nearest(&name) {
            Some(meant) => format!("{name} is not a setting; did you mean {meant}?"),
            None => format!("{name} is not a setting; `warmwire config` lists them"),
        })
    }

    pub(super) fn meaningless(names: &[&OsStr]) -> Self {
        let mut names: Vec<_> = names.iter().map(|name| excerpt(name)).collect();
        names.sort();
        Self {
            text: format!(
                "these have no meaning here, and are ignored: {}",
                names.join(", ")
            ),
            is_mistake: false,
        }
    }

    fn mistake(text: String) -> Self {
        Self {
            text,
            is_mistake: true,
        }
    }
}

impl fmt::Display for Complaint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The start of some outside text, escaped.
pub(crate) fn excerpt(text: &OsStr) -> String {
    let text = text.to_string_lossy();
    let mut characters = text.chars();
    let start = characters.by_ref().take(QUOTED_CHARACTERS);
    let mut excerpt: String = start.flat_map(char::escape_debug).collect();
    if characters.next().is_some() {
        excerpt.push_str("...");
    }
    excerpt
}

/// The setting that is a few typos away from `name`, or that has words more or fewer at its end.
fn nearest(name: &str) -> Option<&'static str> {
    let typed = name.get(PREFIX.len()..)?.to_ascii_uppercase();
    let candidates = ALL.iter().filter_map(|setting| {
        let known = &setting.name[PREFIX.len()..];
        let slips = strsim::osa_distance(&typed, known);
        let shares_start =
            typed.len() >= 3 && (known.starts_with(&typed) || typed.starts_with(known));
        let is_close = slips <= known.len().div_ceil(4);
        (is_close || shares_start).then_some((slips, setting.name))
    });
    candidates.min().map(|(_, name)| name)
}
