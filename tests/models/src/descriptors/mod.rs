//! The library's `descriptors` layer, with entries that belong to the running schedule.

#[allow(dead_code, reason = "the library uses more of it than the models")]
#[path = "../../../../preload/src/descriptors/entry.rs"]
mod entry;
#[allow(dead_code, reason = "the library uses more of it than the models")]
#[path = "../../../../preload/src/descriptors/file.rs"]
mod file;
#[allow(dead_code, reason = "the library uses more of it than the models")]
#[path = "../../../../preload/src/descriptors/reason.rs"]
mod reason;
#[path = "../../../../preload/src/descriptors/reason_names.rs"]
mod reason_names;
#[allow(dead_code, reason = "no model converts a socket")]
#[path = "../../../../preload/src/descriptors/table.rs"]
mod table;

use std::ops::Deref;

pub use entry::{Entries, Entry, Shortcut};
pub use file::File;
pub use reason::Reason;
pub use table::{Description, Table};

use crate::world::{is_child, world};

pub static ENTRIES: CurrentEntries = CurrentEntries;

pub struct CurrentEntries;

impl Deref for CurrentEntries {
    type Target = Entries;

    fn deref(&self) -> &Entries {
        match is_child() {
            true => &world().child_entries,
            false => &world().entries,
        }
    }
}

/// Copies the entries, as a fork copies memory.
pub fn copy_entries_to_child() {
    for (fd, entry) in world().entries.iter() {
        world().child_entries.set(fd, entry);
    }
}
