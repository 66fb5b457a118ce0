//! The sockets that share a port with ours, and that this process does not steer.
//!
//! With `SO_REUSEADDR` or `SO_REUSEPORT` any process may bind the same port, and the kernel would
//! give it some or all of the unicast datagrams. Nothing announces that, so we look now and then.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use warmwire_host::diag::DatagramSocket;

use super::Udp;
use crate::lane::Host;
use crate::sys::{self, Instant, sync::Mutex};

const PERIOD: Duration = Duration::from_millis(100);
/// On a host with very many sockets, the period grows to this many times what a look takes.
const REST: u32 = 200;
/// For more ports than this, one list of all sockets is cheaper.
const MOST_QUESTIONS: usize = 4;

/// Far longer than a `bind` or `close` takes.
const PASSAGE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Rivals(Mutex<Ours>);

/// The inodes of this process's sockets that are no rivals.
#[derive(Default)]
struct Ours {
    /// The lanes sort their datagrams too. Each has its port and key.
    seated: FxHashMap<u64, (u16, u32)>,
    /// They are being bound or closed, and the kernel may list them meanwhile. The oldest come first.
    passing: VecDeque<(u64, Instant)>,
}

impl Ours {
    fn contains(&self, inode: u64) -> bool {
        self.seated.contains_key(&inode) || self.passing.iter().any(|it| it.0 == inode)
    }

    fn forget_passed(&mut self, now: Instant) {
        let over = self.passing.partition_point(|it| it.1 + PASSAGE < now);
        self.passing.drain(..over);
    }
}

/// The host's UDP sockets, read when first needed.
#[derive(Default)]
pub struct Census {
    by_port: FxHashMap<u16, Vec<DatagramSocket>>,
    is_complete: bool,
}

impl Census {
    /// `None` if the kernel does not say.
    pub fn on_port(&mut self, host: &Host, port: u16) -> Option<&[DatagramSocket]> {
        if !self.is_complete && !self.by_port.contains_key(&port) {
            let only = Some(port).filter(|_| self.by_port.len() < MOST_QUESTIONS);
            let sockets = host.diag.lock().datagram_sockets(only).ok()?;
            self.is_complete = only.is_none();
            self.by_port.retain(|_, _| only.is_some());
            self.by_port.entry(port).or_default();
            for socket in sockets {
                (self.by_port.entry(socket.address.port).or_default()).push(socket);
            }
        }
        Some(self.by_port.get(&port).map_or(&[], Vec::as_slice))
    }
}

impl Rivals {
    pub fn set_ours(&self, inode: u64, seat: Option<(u16, u32)>) {
        let mut ours = self.0.lock();
        match seat {
            Some(seat) => ours.seated.insert(inode, seat),
            None => ours.seated.remove(&inode),
        };
    }

    /// Keeps a socket that has no seat yet, or is about to lose it for good, from moving its
    /// siblings' flows to the kernel and back.
    pub fn let_pass(&self, inode: u64) {
        let (mut ours, now) = (self.0.lock(), sys::now());
        ours.forget_passed(now);
        ours.passing.push_back((inode, now));
    }

    pub fn end_passage(&self, inode: u64) {
        let passing = &mut self.0.lock().passing;
        if let Some(at) = passing.iter().rposition(|it| it.0 == inode) {
            passing.remove(at);
        }
    }

    /// The keys of the sockets on a port that are no rivals.
    pub fn ours_on(&self, port: u16) -> Vec<u32> {
        let ours = self.0.lock();
        (ours.seated.values())
            .filter(|it| it.0 == port)
            .map(|it| it.1)
            .collect()
    }

    /// Those on a port, in a fixed order. `None` if the kernel does not say.
    pub fn on_port(
        &self,
        host: &Host,
        census: &mut Census,
        port: u16,
    ) -> Option<Vec<DatagramSocket>> {
        let mut rivals = census.on_port(host, port)?.to_vec();
        let mut ours = self.0.lock();
        ours.forget_passed(sys::now());
        let is_apart = |ip: std::net::IpAddr| ip.is_multicast() || ip.is_loopback();
        rivals.retain(|it| !ours.contains(it.inode) && !it.address.address.is_some_and(is_apart));
        rivals.sort_by_key(|it| it.inode);
        Some(rivals)
    }

    /// Steers anew each socket whose rivals have changed. The caller holds no lock.
    pub fn check(&self, udp: &Udp) {
        let (mut census, mut is_needed, mut spent) = (Census::default(), false, Duration::ZERO);
        udp.for_each_socket(|state| {
            if state.may_have_rivals() {
                let began = sys::now();
                let have_changed = state.count_rivals(&mut census);
                (is_needed, spent) = (true, spent + sys::now().saturating_duration_since(began));
                if have_changed {
                    state.review();
                }
            }
        });
        if is_needed {
            udp.wake_in((spent * REST).clamp(PERIOD, 10 * PERIOD));
        }
    }
}
