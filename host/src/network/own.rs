//! This host's addresses, for a process that keeps no copy of the network.

use std::io;
use std::net::IpAddr;

use super::address::Address;
use super::netlink::{Channel, Request};

/// The addresses of every interface, as they are now. It needs no privilege.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let request = Request::dump(libc::RTM_GETADDR, &[0; 8]);
    let addresses = Channel::open(None)?.ask(request, Address::parse)?;
    Ok(addresses.iter().map(|address| address.local).collect())
}
