//! Watches, ready lists, and spinning or sleeping on any kind of [`Source`].

mod kernel_checks;
mod one_shot;
mod pollers;
mod polling;
mod ready_list;
mod set;
mod source;
mod spin;
mod turns;
mod wait;
mod waiters;
mod watch;

pub use pollers::{Pollers, Role};
pub use ready_list::{Collected, ReadyLists, Target, Watched};
pub use set::{EpollSet, EpollSets, OUR_MEMBER};
pub use source::{Source, SourceSet, Sources, WaitCounts, Waiting};
pub use wait::{Condition, KernelFds, Timeout, multiplex, until};
pub use waiters::Waiters;
pub use watch::{Change, Watch, Watches};

/// The events of a listener with a connection to accept. `poll` and `epoll` use the same bits.
pub const READABLE: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
