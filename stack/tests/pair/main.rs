//! Two stacks talking to each other. `tests/simulation` has the rules of the RFCs one by one.

mod link;
mod listeners;
mod short_cuts;
mod sockets;
mod transfers;
