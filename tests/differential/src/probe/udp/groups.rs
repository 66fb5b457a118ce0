//! Multicast groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::Udp;
use crate::probe::address::Address;
use crate::probe::call::Outcome;
use crate::probe::socket::Socket;
use crate::probe::sys::*;

/// `struct group_source_req`, which begins with a `struct group_req`.
#[repr(C)]
struct Request {
    interface: u64,
    group: [u8; 128],
    source: [u8; 128],
}

pub fn our_interface() -> c_int {
    call!(if_nametoindex(c"eth0".as_ptr())).must() as c_int
}

impl Udp {
    pub fn group(self, nth: u8) -> IpAddr {
        let v6 = Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0xdb8, 0, nth.into());
        self.wire
            .pick(Ipv4Addr::new(233, 252, 0, nth).into(), v6.into())
    }

    /// One of the `MCAST_` options, on `eth0` of the socket's host.
    pub fn change_group(
        self,
        socket: &Socket,
        option: c_int,
        group: IpAddr,
        source: Option<IpAddr>,
    ) -> Outcome {
        let request = Request {
            interface: socket.interface() as u64,
            group: Address::new(group, 0).bytes,
            source: source.map_or([0; 128], |source| Address::new(source, 0).bytes),
        };
        let len = source.map_or(size_of::<group_req>(), |_| size_of::<group_source_req>());
        call!(setsockopt(
            socket.fd,
            self.level(),
            option,
            &raw const request,
            len
        ))
    }

    #[track_caller]
    pub fn join(self, socket: &Socket, nth: u8) {
        self.change_group(socket, MCAST_JOIN_GROUP, self.group(nth), None)
            .must();
    }

    /// Sets `IP_MULTICAST_IF` to `eth0`, since no host has a route for IPv4's groups.
    pub fn choose_interface(self, socket: &Socket) -> Outcome {
        match self.level() {
            SOL_IP => socket.set_value(SOL_IP, IP_MULTICAST_IF, [0, 0, socket.interface()]),
            _ => socket.set(SOL_IPV6, IPV6_MULTICAST_IF, socket.interface()),
        }
    }
}

impl Socket {
    /// The index of `eth0` in the socket's host.
    fn interface(&self) -> c_int {
        // A `struct ifreq`: the name, and then the index.
        let mut request = [0; 10];
        request[0] = c_int::from_ne_bytes(*b"eth0");
        unseen!(SYS_ioctl, self.fd, SIOCGIFINDEX, request.as_mut_ptr()).must();
        request[4]
    }
}
