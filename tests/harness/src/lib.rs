//! Test hosts in network namespaces.
//!
//! A [`Host`] is a namespace with no name, held only by a descriptor, so tests run in parallel and
//! leave nothing behind. Making one needs `CAP_SYS_ADMIN`: be root, or run under
//! `unshare --map-root-user --net`. Everything here panics on failure, with the cause.
//!
//! ```no_run
//! use warmwire_harness::{Backend, SERVER_V4, on_each_backend, run};
//!
//! fn redis_answers(backend: Backend) {
//!     let net = backend.pair();
//!     let mut redis = net.server.command("redis-server");
//!     let _redis = net.server.serve(redis.args(["--protected-mode", "no"]), 6379);
//!     let mut ping = net.client.preloaded(backend, "redis-cli");
//!     run(ping.args(["-h", &SERVER_V4.to_string(), "-r", "100", "ping"])).success();
//!     backend.assert_carried(net.client.tcp_counters());
//! }
//! on_each_backend!(redis_answers);
//! # fn main() {}
//! ```

mod backend;
mod cards;
pub mod connectx;
mod counters;
mod host;
mod limit;
mod namespace;
mod process;
mod same_host;
mod skip;
mod topology;

pub use backend::{Backend, is_linux_at_least, is_real_root, library};
pub use cards::take_cards;
pub use counters::{TcpCounters, UdpCounters};
pub use host::Host;
pub use limit::{PATIENCE, TimeLimit, once_free, time_limit, wait_until};
pub use process::{Finished, Process, run};
pub use same_host::{preload_unprivileged, preload_without_rings};
pub use skip::skip;
pub use topology::{CLIENT_V4, CLIENT_V6, Pair, Routed, SERVER_V4, SERVER_V6};
