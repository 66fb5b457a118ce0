//! A ring at the near end of a veth pair, driven as a lane drives it.

use std::cell::Cell;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{
    CapabilitySet, CapabilitySets, CpuSet, capabilities, move_into_link_name_space, sched_getcpu,
    sched_setaffinity, set_capabilities,
};
use warmwire_harness::{
    CLIENT_V4, CLIENT_V6, Host, PATIENCE, Pair, TimeLimit, connectx, time_limit, wait_until,
};
use warmwire_ring::{
    Backend, Interface, OpenError, Opened, Outgoing, PortRange, PortSlice, Ring, RingConfig,
    RingSize, Rule, Steering,
};

use crate::segment::Segment;
use crate::software_device;
use crate::wire::Wire;

pub const NEAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const FAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const PORT: u16 = 7000;

#[derive(Debug, Clone, Copy)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// An address of the ring's. The near kernel does not have it, and so stays silent.
    pub fn near(self, port: u16) -> SocketAddr {
        let address = match self {
            Self::V4 => "198.51.100.9",
            Self::V6 => "2001:db8::9",
        };
        SocketAddr::new(address.parse().unwrap(), port)
    }

    pub fn far(self, port: u16) -> SocketAddr {
        match self {
            Self::V4 => (CLIENT_V4, port).into(),
            Self::V6 => (CLIENT_V6, port).into(),
        }
    }

    pub fn inbound(self, port: u16, payload: &[u8]) -> Segment {
        Segment::new(self.far(5000), self.near(port), payload)
    }

    pub fn outbound(self, payload: &[u8]) -> Segment {
        Segment::new(self.near(PORT), self.far(5000), payload)
    }

    pub fn port(self, port: u16) -> Rule {
        ports(self.near(0).ip(), port, 1)
    }
}

pub fn ports(address: IpAddr, first: u16, len: u32) -> Rule {
    Rule::Ports {
        address,
        local: PortRange { first, len },
        remote: PortSlice::ALL,
    }
}

thread_local! {
    static QUEUES: Cell<u32> = const { Cell::new(1) };
    static OPENERS_CAPABILITIES: Cell<CapabilitySet> = const { Cell::new(CapabilitySet::all()) };
}

/// Runs a test on links that have `queues` queues at each end.
pub fn with_queues(queues: u32, test: impl FnOnce()) {
    let usual = QUEUES.replace(queues);
    test();
    QUEUES.set(usual);
}

/// Runs a test whose rings are opened with no other capabilities than these.
pub fn with_capabilities(kept: CapabilitySet, test: impl FnOnce()) {
    let usual = OPENERS_CAPABILITIES.replace(kept);
    test();
    OPENERS_CAPABILITIES.set(usual);
}

/// The two hosts. The thread that makes them moves into the near one.
pub struct Link {
    pub near: Host,
    pub far: Host,
    mtu: u32,
    _limit: TimeLimit,
}

impl Link {
    pub fn new() -> Self {
        Self::with_mtu(1500)
    }

    pub fn with_mtu(mtu: u32) -> Self {
        let _limit = time_limit(PATIENCE * 2);
        // veth keeps frames in order only if they are sent from one processor.
        let mut here = CpuSet::new();
        here.set(sched_getcpu());
        sched_setaffinity(None, &here).unwrap();
        let Pair {
            client: far,
            server: near,
        } = Pair::with_queues(QUEUES.get());
        near.sh(&format!(
            "ip link set eth0 address 02:00:00:00:00:02 mtu {mtu}"
        ));
        far.sh(&format!(
            "ip link set eth0 address 02:00:00:00:00:01 mtu {mtu}
             ip neighbour add 198.51.100.9 lladdr 02:00:00:00:00:02 dev eth0
             ip neighbour add 2001:db8::9 lladdr 02:00:00:00:00:02 dev eth0"
        ));
        // A ring that recovers makes new sockets, which must not be the machine's.
        let namespace = File::open(near.netns_path()).unwrap();
        move_into_link_name_space(namespace.as_fd(), None).unwrap();
        Self {
            near,
            far,
            mtu,
            _limit,
        }
    }

    pub fn interface(&self) -> Interface {
        let listing = self.near.sh("ip -o link show eth0");
        let index = listing.split(':').next().unwrap().parse().unwrap();
        Interface {
            index,
            name: "eth0".into(),
            mac: NEAR_MAC,
            mtu: self.mtu,
        }
    }

    pub fn try_open(&self, config: RingConfig) -> Result<Opened, OpenError> {
        software_device::set("CHARGES", "none");
        let (interface, all) = (self.interface(), capabilities(None).unwrap());
        let effective = all.effective & OPENERS_CAPABILITIES.get();
        set_capabilities(None, CapabilitySets { effective, ..all }).unwrap();
        let opened = warmwire_ring::open(&interface, config);
        set_capabilities(None, all).unwrap();
        opened
    }

    /// Opens a ring that takes `PORT` in both families.
    pub fn open(&self, backend: Backend) -> Lane {
        Lane::new(self.try_open(config(backend)).unwrap())
    }

    /// The far end, where the near end's frames arrive as a NIC would have finished them.
    pub fn wire(&self) -> Wire {
        self.near.sh("ethtool -K eth0 tx off");
        // The far kernel would answer with resets.
        self.far.sh("ip address flush dev eth0");
        let wire = Wire::new(&self.far);
        #[cfg(feature = "verbs")]
        let wire = wire.with_device(crate::cable::FarEnd::open(&self.far, self.mtu));
        wire
    }
}

pub fn config(backend: Backend) -> RingConfig {
    RingConfig {
        backend: Some(backend),
        size: RingSize::Small,
        verbs_library: (!connectx::is_present()).then(software_device::path),
        ..RingConfig::default()
    }
}

pub struct Lane {
    pub ring: Box<dyn Ring>,
    pub steering: Box<dyn Steering>,
}

impl Lane {
    pub fn new(
        Opened {
            ring, mut steering, ..
        }: Opened,
    ) -> Self {
        steering
            .add(&Family::BOTH.map(|family| family.port(PORT)))
            .unwrap();
        Self { ring, steering }
    }

    pub fn try_receive(&mut self) -> Option<Segment> {
        let received = self.ring.receive()?;
        Some(Segment::parse(received.frame, received.checksum_verified).expect("a TCP frame"))
    }

    /// Sleeps by the ring's protocol, so a lost wake-up shows as `None`.
    pub fn receive_within(&mut self, limit: Duration) -> Option<Segment> {
        self.wait_for(Self::try_receive, limit)
    }

    /// Any frame, and whether its checksum is called verified.
    #[track_caller]
    pub fn receive_frame(&mut self) -> (Vec<u8>, bool) {
        let look = |lane: &mut Self| {
            let received = lane.ring.receive()?;
            Some((received.frame.to_vec(), received.checksum_verified))
        };
        self.wait_for(look, PATIENCE).expect("a frame arrives")
    }

    fn wait_for<T>(&mut self, look: fn(&mut Self) -> Option<T>, limit: Duration) -> Option<T> {
        let deadline = Instant::now() + limit;
        loop {
            let found = look(self).or_else(|| {
                self.ring.arm();
                look(self)
            });
            if found.is_some() {
                return found;
            }
            if !self.fires_within(deadline.saturating_duration_since(Instant::now())) {
                return None;
            }
            self.ring.acknowledge();
        }
    }

    #[track_caller]
    pub fn receive(&mut self) -> Segment {
        self.receive_within(PATIENCE).expect("a frame arrives")
    }

    pub fn fires_within(&self, limit: Duration) -> bool {
        let mut numbers = Vec::new();
        (self.ring).each_frames_descriptor(&mut |fd| numbers.push(fd));
        assert_eq!(numbers, self.ring.descriptors().frames);
        // SAFETY: the ring outlives the poll.
        let borrowed = (numbers.iter()).map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let mut set: Vec<_> = borrowed
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        poll(&mut set, Some(&limit.try_into().unwrap())).unwrap() > 0
    }

    /// Commits without flushing, unless the queue is full.
    pub fn commit(&mut self, segment: &Segment, segment_size: Option<u16>) {
        let (frame, layout) = self.frame(segment, segment_size);
        self.write(&frame);
        self.ring.commit(layout);
    }

    /// Writes only the headers, and gives the payload in parts of `part` bytes.
    pub fn commit_gathered(&mut self, segment: &Segment, segment_size: Option<u16>, part: usize) {
        let (frame, layout) = self.frame(segment, segment_size);
        let (headers, payload) = frame.split_at(layout.header_len);
        self.write(headers);
        self.ring
            .commit_gathered(layout, &payload.chunks(part).collect::<Vec<_>>());
    }

    fn frame(&self, segment: &Segment, segment_size: Option<u16>) -> (Vec<u8>, Outgoing) {
        let (frame, mut layout) =
            segment.frame(NEAR_MAC, FAR_MAC, !self.ring.capabilities().checksum);
        layout.segment_size = segment_size;
        (frame, layout)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        wait_until("the ring has room", || {
            self.ring
                .reserve()
                .map(|room| room[..bytes.len()].copy_from_slice(bytes))
                .is_some()
        });
    }

    pub fn send(&mut self, segment: &Segment) {
        self.commit(segment, None);
        self.ring.flush();
    }

    /// Checks that a frame passes in each direction.
    #[track_caller]
    pub fn exchange(&mut self, wire: &Wire, text: &[u8]) {
        let (inbound, outbound) = (Family::V4.inbound(PORT, text), Family::V4.outbound(text));
        wire.send(&inbound);
        while self.receive() != inbound {}
        self.send(&outbound);
        while wire.receive() != outbound {}
    }

    /// Checks that, of the frames sent so far, the ring took no more.
    #[track_caller]
    pub fn expect_nothing_more(&mut self, wire: &Wire) {
        let sentinel = Family::V4.inbound(PORT, b"sentinel");
        wire.send(&sentinel);
        assert_eq!(self.receive(), sentinel);
    }
}
