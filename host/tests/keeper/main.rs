//! The keeper and the hand-off, against kernel peers in network namespaces.

mod checkpoint;
mod datagrams;
mod diag;
mod fidelity;
mod forward;
mod handoff;
mod icmp;
mod lifetime;
mod lossy;
mod ports;
mod program;
mod rig;
mod rights;
mod silence;
mod tenancy;
mod timing;
