//! From descriptor numbers to open sockets, by the kernel's own rule.
//!
//! A call turns its number into an open socket once, with [`Table::hold`], and never looks at the
//! number again. It reaches the socket's placeholder through [`File::with_fd`], which works even
//! after the program has closed every number. Creating, duplicating and closing a descriptor each
//! look like one step to other threads, and a fork waits until none is under way.

mod entry;
mod file;
mod holders;
mod origins;
mod placeholders;
mod reason;
mod reason_names;
mod table;
pub mod totals;

pub use entry::{Entries, Entry, Shortcut};
pub use file::File;
pub use holders::{Holders, Records};
pub use origins::Origin;
pub use placeholders::{Placeholders, Reuse, tcp_socket};
pub use reason::Reason;
pub use table::{Description, Table};

/// Every hook starts with one load from here, so it is a static. Its owner is the [`Table`].
pub static ENTRIES: Entries = Entries::new();
