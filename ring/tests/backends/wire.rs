//! The far end of the link: a plain packet socket that shares no code with the backends. On a
//! cable it has a software device too.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};
use warmwire_harness::{Host, PATIENCE};

#[cfg(feature = "verbs")]
use crate::cable::FarEnd;
use crate::rig::{FAR_MAC, NEAR_MAC};
use crate::segment::Segment;

pub struct Wire {
    socket: OwnedFd,
    #[cfg(feature = "verbs")]
    device: Option<std::sync::Mutex<FarEnd>>,
}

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
            Self {
                socket,
                #[cfg(feature = "verbs")]
                device: None,
            }
        })
    }

    #[cfg(feature = "verbs")]
    pub fn with_device(self, device: Option<FarEnd>) -> Self {
        let device = device.map(Into::into);
        Self { device, ..self }
    }

    pub fn send(&self, segment: &Segment) {
        self.send_frame(&segment.frame(FAR_MAC, NEAR_MAC, true).0);
    }

    pub fn send_frame(&self, frame: &[u8]) {
        #[cfg(feature = "verbs")]
        if let Some(device) = &self.device {
            return device.lock().unwrap().send(frame);
        }
        // A receiver that overflows refuses the frame, which is loss like any other.
        match net::send(&self.socket, frame, SendFlags::empty()) {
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
        self.receive_from(NEAR_MAC, parse)
    }

    pub fn receive_from<T>(&self, mac: [u8; 6], parse: impl Fn(&[u8]) -> Option<T>) -> T {
        loop {
            let frame = self.next_frame();
            if frame[6..12] == mac
                && let Some(parsed) = parse(&frame)
            {
                return parsed;
            }
        }
    }

    fn next_frame(&self) -> Vec<u8> {
        #[cfg(feature = "verbs")]
        if let Some(device) = &self.device
            && let socket = std::os::fd::AsFd::as_fd(&self.socket)
            && let Some(frame) = device.lock().unwrap().receive_before(socket)
        {
            return frame;
        }
        let mut frame = Vec::with_capacity(1 << 16);
        let room = rustix::buffer::spare_capacity(&mut frame);
        net::recv(&self.socket, room, RecvFlags::empty()).expect("a frame");
        frame
    }
}
