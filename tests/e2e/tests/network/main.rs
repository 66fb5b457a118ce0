//! Whole programs on a host whose network is intricate, or changes under them. Most tests also run
//! on the plain kernel, whose behaviour is the specification.

mod addresses;
mod changes;
mod containers;
mod drivers;
mod errors;
mod faults;
mod firewall;
mod firewall_tools;
mod interfaces;
mod links;
mod neighbours;
mod rig;
mod routes;
mod sharing;
mod stateful_firewall;
mod xdp;
