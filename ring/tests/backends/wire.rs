//! The far end of the link: a plain packet socket that shares no code with the backends.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};
use warmwire_harness::{Host, PATIENCE};

use crate::rig::{FAR_MAC, NEAR_MAC};
use crate::segment::Segment;

pub struct Wire(OwnedFd);

impl Wire {
    pub fn new(host: &Host) -> Self {
        host.enter(|| {
            let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
            sockopt::set_socket_recv_buffer_size(&socket, 4 << 20).unwrap();
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
            let address = libc::sockaddr_ll {
                sll_family: libc::AF_PACKET as u16,
                sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
                sll_ifindex: net::netdevice::name_to_index(&socket, "eth0").unwrap() as i32,
                sll_hatype: 0,
                sll_pkttype: 0,
                sll_halen: 0,
                sll_addr: [0; 8],
            };
            let len = size_of_val(&address) as u32;
            // SAFETY: the address is as long as stated.
            let status =
                unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) };
            assert_eq!(status, 0);
            Self(socket)
        })
    }

    pub fn send(&self, segment: &Segment) {
        self.send_frame(&segment.frame(FAR_MAC, NEAR_MAC, true).0);
    }

    pub fn send_frame(&self, frame: &[u8]) {
        // A receiver that overflows refuses the frame, which is loss like any other.
        match net::send(&self.0, frame, SendFlags::empty()) {
            Ok(_) | Err(rustix::io::Errno::NOBUFS) => {}
            Err(error) => panic!("sending from the far end: {error}"),
        }
    }

    /// The next TCP segment from the near end, whose checksums must be right.
    pub fn receive(&self) -> Segment {
        self.receive_as(|frame| Segment::parse(frame, false))
    }

    /// The next frame from the near end that `parse` takes.
    pub fn receive_as<T>(&self, parse: impl Fn(&[u8]) -> Option<T>) -> T {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let (len, _) =
                net::recv(&self.0, &mut buffer[..], RecvFlags::empty()).expect("a frame");
            if buffer[6..12] == NEAR_MAC
                && let Some(parsed) = parse(&buffer[..len])
            {
                return parsed;
            }
        }
    }
}
