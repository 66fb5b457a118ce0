//! The command together with the library, in test hosts. Both come from the release build.

mod bench;
mod capture;
mod doctor;
mod install;
mod require;
mod rules;
mod scene;
mod script;
mod stat;
mod totals;
mod udp;
mod verify;
