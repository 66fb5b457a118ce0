//! Steering as entries in the program's hash map.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::{Errno, Result};

use super::syscall;
use crate::descriptor::Descriptor;
use crate::error::ANOTHER_BACKEND;
use crate::mapping::Mapping;
use crate::steering::{Pattern, Table, Transport};
use crate::{Backend, SteerError, frame};

/// The map's buckets are allocated up front, at 16 bytes for each entry.
pub const CAPACITY: u32 = 1 << 14;
/// Different port masks at one time. Each in use costs a frame one look-up.
pub const MASKS: usize = 16;
/// Tells an empty mask from an unused slot.
const IN_USE: u64 = 1 << 32;

/// Marks the key of one connection.
pub const FLOW: u64 = 1 << 16;
/// Marks a key for UDP.
pub const DATAGRAM: u64 = 1 << 17;

/// A pattern. Each part has the value that the program gets by loading it from a frame.
#[repr(C)]
pub struct Key {
    /// The EtherType, [`FLOW`] and [`DATAGRAM`].
    pub kind: u64,
    /// Both ports in the lower half, and their mask in the upper.
    pub ports: u64,
    pub local: [u64; 2],
    pub remote: [u64; 2],
}

impl Key {
    fn is_flow(&self) -> bool {
        self.kind & FLOW != 0
    }

    /// The mask as the board holds it.
    fn board_word(&self) -> u64 {
        IN_USE | self.ports >> 32
    }
}

impl From<&Pattern> for Key {
    fn from(pattern: &Pattern) -> Self {
        let words = |address: IpAddr| match address {
            IpAddr::V4(address) => [address.to_bits().to_be().into(), 0],
            IpAddr::V6(address) => {
                [64, 0].map(|shift| ((address.to_bits() >> shift) as u64).to_be())
            }
        };
        let both = |first: u16, second: u16| {
            u64::from((u32::from(first) << 16 | u32::from(second)).to_be())
        };
        let ether_type = if pattern.local.is_ipv4() {
            frame::IPV4
        } else {
            frame::IPV6
        };
        let (source, destination) = (pattern.remote_port, pattern.local_port);
        let transport = match pattern.transport {
            Transport::Tcp => 0,
            Transport::Udp => DATAGRAM,
        };
        Self {
            kind: u64::from(ether_type.to_be()) | transport | pattern.remote.map_or(0, |_| FLOW),
            ports: both(source.mask, destination.mask) << 32
                | both(source.value, destination.value),
            local: words(pattern.local),
            remote: pattern.remote.map(words).unwrap_or_default(),
        }
    }
}

#[repr(C)]
pub struct Layout {
    pub masks: [AtomicU64; MASKS],
    pub strayed: AtomicU64,
}

/// Memory that is shared with the program.
pub struct Board(Mapping);

impl Board {
    pub fn map(array: &Descriptor) -> Result<Self> {
        Mapping::of(array, 0, size_of::<Layout>()).map(Self)
    }

    /// Whether a steered frame has arrived on a queue with no socket.
    pub fn has_strays(&self) -> bool {
        self.get().strayed.load(Relaxed) != 0
    }

    fn get(&self) -> &Layout {
        // SAFETY: the mapping is aligned and that long, and both sides access whole words.
        unsafe { &*self.0.at(0, size_of::<Layout>()).cast() }
    }
}

pub struct Rules {
    map: Descriptor,
    board: Arc<Board>,
    /// The patterns that have each of the board's masks.
    users: [usize; MASKS],
    held: usize,
    /// The program may see several datagrams as one, and cannot learn where each ends.
    pub sees_merged_datagrams: bool,
}

impl Rules {
    pub fn new(map: Descriptor, board: Arc<Board>) -> Self {
        Self {
            map,
            board,
            users: [0; MASKS],
            held: 0,
            sees_merged_datagrams: false,
        }
    }

    fn slot_holding(&self, word: u64) -> Option<usize> {
        self.board
            .get()
            .masks
            .iter()
            .position(|slot| slot.load(Relaxed) == word)
    }

    /// Why the program cannot serve the pattern.
    fn objection(&self, pattern: &Pattern) -> Option<&'static str> {
        if pattern.is_group() {
            Some("it would take the multicast group from every other socket")
        } else if pattern.transport == Transport::Udp && self.sees_merged_datagrams {
            Some("the generic hook of a virtual interface cannot tell merged datagrams apart")
        } else {
            None
        }
    }

    fn add(&mut self, key: &Key) -> Result<()> {
        let word = key.board_word();
        let slot = match key.is_flow() {
            false => Some(
                self.slot_holding(word)
                    .or_else(|| self.slot_holding(0))
                    .ok_or(Errno::TOOBIG)?,
            ),
            true => None,
        };
        // SAFETY: the map was made for such keys, and values of one byte.
        unsafe { syscall::update(&self.map, key, &0u8) }?;
        if let Some(slot) = slot {
            self.users[slot] += 1;
            self.board.get().masks[slot].store(word, Release);
        }
        self.held += 1;
        Ok(())
    }

    fn remove(&mut self, key: &Key) {
        // SAFETY: as in `add`.
        let _ = unsafe { syscall::delete(&self.map, key) };
        self.held -= 1;
        if !key.is_flow()
            && let Some(slot) = self.slot_holding(key.board_word())
        {
            self.users[slot] -= 1;
            if self.users[slot] == 0 {
                self.board.get().masks[slot].store(0, Release);
            }
        }
    }
}

impl Table for Rules {
    fn install(&mut self, patterns: &[Pattern]) -> std::result::Result<(), SteerError> {
        if let Some(objection) = patterns.iter().find_map(|it| self.objection(it)) {
            return Err(SteerError::Refused {
                backend: Backend::Xdp,
                source: io::Error::new(io::ErrorKind::Unsupported, objection),
                cure: ANOTHER_BACKEND,
            });
        }
        for (done, pattern) in patterns.iter().enumerate() {
            if let Err(errno) = self.add(&pattern.into()) {
                self.uninstall(&patterns[..done]);
                let backend = Backend::Xdp;
                let cure = match errno {
                    Errno::TOOBIG => {
                        return Err(SteerError::Full {
                            backend,
                            held: self.held,
                        });
                    }
                    Errno::PERM => "keep CAP_BPF, or use Linux 5.19 or later",
                    _ => "free some memory",
                };
                return Err(SteerError::Refused {
                    backend,
                    source: errno.into(),
                    cure,
                });
            }
        }
        Ok(())
    }

    fn uninstall(&mut self, patterns: &[Pattern]) {
        patterns
            .iter()
            .for_each(|pattern| self.remove(&pattern.into()));
    }
}
