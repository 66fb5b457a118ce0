//! The frames on the peer's link.

use super::net::socket_of_peer;
use super::socket::Socket;
use super::sys::*;

const ETHERNET: usize = 14;

pub struct Tap(Socket);

/// A frame that holds TCP.
#[derive(Clone)]
pub struct Segment {
    frame: Vec<u8>,
    tcp: usize,
}

impl Tap {
    pub fn new() -> Self {
        let tap = socket_of_peer(AF_PACKET, SOCK_RAW, 0);
        let mut request = [0_u8; size_of::<ifreq>()];
        request[..4].copy_from_slice(b"eth0");
        unseen!(SYS_ioctl, tap.fd, SIOCGIFINDEX, request.as_mut_ptr()).must();
        let mut link = sockaddr_ll::zeroed();
        link.sll_family = AF_PACKET as u16;
        link.sll_protocol = (ETH_P_ALL as u16).to_be();
        link.sll_ifindex = c_int::from_ne_bytes(request[16..20].try_into().expect("4 bytes"));
        unseen!(SYS_bind, tap.fd, &raw const link, size_of_val(&link)).must();
        Self(tap)
    }

    /// The segments that passed, in either direction, since the last call.
    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        let frames = std::iter::from_fn(|| {
            let received = self.0.recv(2048, MSG_DONTWAIT);
            received.outcome.count().map(|_| received.bytes)
        });
        frames.filter_map(|frame| {
            let tcp = match (&frame[12..14], frame.get(23), frame.get(20)) {
                ([0x08, 0x00], Some(6), _) => ETHERNET + 20,
                ([0x86, 0xdd], _, Some(6)) => ETHERNET + 40,
                _ => return None,
            };
            Some(Segment { frame, tcp })
        })
    }

    /// Waits for a segment that `wanted` accepts.
    #[track_caller]
    pub fn find(&self, wanted: impl Fn(&Segment) -> bool) -> Segment {
        loop {
            self.0.wait_for(POLLIN);
            if let Some(segment) = self.segments().find(&wanted) {
                return segment;
            }
        }
    }

    /// Sends one of the peer's segments again.
    pub fn replay(&self, segment: &Segment) {
        self.0.send(&segment.frame, MSG_DONTWAIT);
    }
}

impl Segment {
    pub fn source_port(&self) -> u16 {
        u16::from_be_bytes([self.frame[self.tcp], self.frame[self.tcp + 1]])
    }

    pub fn destination_port(&self) -> u16 {
        u16::from_be_bytes([self.frame[self.tcp + 2], self.frame[self.tcp + 3]])
    }

    pub fn sequence(&self) -> u32 {
        self.word(4)
    }

    pub fn is_reset(&self) -> bool {
        self.frame[self.tcp + 13] & 4 != 0
    }

    /// TSval and TSecr, which follow two NOPs in any segment but a SYN.
    pub fn timestamps(&self) -> (u32, u32) {
        assert_eq!(self.word(20), 0x0101_080a, "no timestamps");
        (self.word(24), self.word(28))
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(*self.frame[self.tcp + at..].first_chunk().expect("4 bytes"))
    }

    /// From the IP header on.
    pub fn packet(&self) -> &[u8] {
        &self.frame[ETHERNET..]
    }

    pub fn payload(&self) -> &[u8] {
        &self.frame[self.tcp + usize::from(self.frame[self.tcp + 12] >> 4) * 4..]
    }

    /// The traffic class and the hop limit.
    pub fn marking(&self) -> (u8, u8) {
        let ip = &self.frame[ETHERNET..];
        match ip[0] >> 4 {
            4 => (ip[1], ip[8]),
            _ => (ip[0] << 4 | ip[1] >> 4, ip[7]),
        }
    }
}
