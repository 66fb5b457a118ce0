//! `libwarmwire.so`. `docs/architecture.md` explains the design.
//!
//! The modules are layers, listed from the top. Each uses only those below it, and the transports do
//! not use each other; `tests/layers.rs` checks both. News travels up as return values.

// Unit tests must not hook their own process, which leaves most of the crate without a caller.
#![cfg_attr(test, allow(dead_code, unused_imports, unused_macros))]

#[cfg(not(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu")))]
compile_error!("the preload library supports only x86-64 Linux with glibc");

#[cfg(not(test))]
mod entry;

mod calls;

mod engine;

mod local;
mod tcp;
mod udp;

mod transport;

mod lane;

mod readiness;

mod descriptors;

mod sys;
