//! Compares `Network` with the kernel, in network namespaces.

mod changes;
mod cost;
mod datagrams;
mod firewall;
mod flows;
mod links;
mod neighbours;
mod oracle;
mod random;
mod random_rules;
mod rig;
mod routes;
mod sysctl;
