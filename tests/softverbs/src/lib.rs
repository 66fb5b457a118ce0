//! A software verbs device with the ABI of libibverbs. `docs/softverbs.md` is its manual.
//!
//! The device has no thread. The kernel stores steered frames in a packet ring, and every call
//! that could observe the receive queue first delivers what has arrived since the last such call.
//! Nothing can change the queue in between, so the outcome is that of a NIC that works on its own.
//!
//! The library runs under `LD_PRELOAD` hooks, so it makes its system calls without libc.

#[allow(missing_docs, reason = "verbs.h documents them")]
mod abi;
mod cable;
mod context;
mod controls;
mod exports;
mod nic;

// The model of a ConnectX, in `tests/connectx`, is built on these too. They are no interface for others.
#[doc(hidden)]
pub mod kernel;
#[doc(hidden)]
pub mod steering;
#[doc(hidden)]
pub mod wire;
#[doc(hidden)]
pub use controls::Charges;
