//! The keeper: a companion process that keeps the privileges a program drops, holds its ports, and
//! cleans up after it.
//!
//! A process tree shares one [`Door`], and each process enters through it for a [`Session`] of its
//! own. `docs/security.md` says what the keeper does for whom.

mod door;
mod launch;
mod ledger;
mod line;
mod protocol;
mod server;
mod session;
mod silence;

pub use door::Door;
pub use launch::Launcher;
pub(crate) use launch::set_signal_mask;
pub use ledger::{Entry, Ledger};
pub use protocol::{Hold, Need, Privileges};
pub use server::serve;
pub use session::Session;
pub use silence::Outlet;
