//! The options and rules that reasons name, each stored once, so that a reason stays two bytes.

use std::fmt::{self, Display, Write};
use std::sync::OnceLock;

/// In bytes.
const LONGEST: usize = 120;

static NAMES: Names = Names::new();

/// A place in the table of names. A forked child has a copy of the table.
#[derive(Clone, Copy, Debug)]
pub struct Name {
    /// The kind of reason that it belongs to.
    pub(super) kind: u8,
    index: u8,
}

impl Name {
    /// A firewall that bans address after address could supply names without end.
    pub const MOST: usize = 64;

    /// `None` if the name is new and the table is full.
    pub(super) fn intern(kind: u8, name: &dyn Display) -> Option<Name> {
        NAMES.intern(kind, name)
    }

    pub(super) fn from_index(index: usize) -> Option<Name> {
        let &(kind, _) = NAMES.0.get(index)?.get()?;
        let index = index as u8;
        Some(Name { kind, index })
    }

    pub(super) fn index(self) -> usize {
        self.index.into()
    }

    pub(super) fn text(self) -> &'static str {
        NAMES.0[self.index()].get().map_or("", |(_, text)| text)
    }
}

struct Names([OnceLock<(u8, Box<str>)>; Name::MOST]);

impl Names {
    const fn new() -> Self {
        Self([const { OnceLock::new() }; Name::MOST])
    }

    fn intern(&self, kind: u8, name: &dyn Display) -> Option<Name> {
        let mut text = Shortened(String::with_capacity(LONGEST));
        let _ = write!(text, "{name}");
        let index = self.0.iter().position(|slot| {
            let (its_kind, its_text) = slot.get_or_init(|| (kind, text.0.as_str().into()));
            *its_kind == kind && **its_text == text.0
        })? as u8;
        Some(Name { kind, index })
    }
}

/// Takes the first [`LONGEST`] bytes, and then fails.
struct Shortened(String);

impl Write for Shortened {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = LONGEST - self.0.len();
        let fits = |&len: &usize| text.is_char_boundary(len);
        let len = (0..=room.min(text.len())).rev().find(fits).unwrap_or(0);
        self.0.push_str(&text[..len]);
        (len == text.len()).then_some(()).ok_or(fmt::Error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_still_finds_its_names_and_takes_no_more() {
        let names = Names::new();
        let index = |number: usize| names.intern(0, &number).map(Name::index);
        assert!((0..Name::MOST).all(|number| index(number) == Some(number)));
        assert_eq!((index(Name::MOST), index(7)), (None, Some(7)));
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        let names = Names::new();
        names.intern(0, &format_args!("x{}", "é".repeat(LONGEST)));
        assert_eq!(names.0[0].get().unwrap().1.len(), LONGEST - 1);
    }
}
