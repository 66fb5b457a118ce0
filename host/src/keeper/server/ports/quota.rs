//! The host's quota of spare ports: those that are reserved, and that no connection uses.
//!
//! Keepers do not know each other, so the kernel keeps the count. The quota is a row of shares, and a
//! share belongs to whoever has bound its abstract Unix name. Those names are of one network namespace,
//! as the ports are, and a killed keeper's are free at once.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::keeper::protocol::Need;

/// The ports of one share.
const SHARE: u32 = 16;
/// Pools on standby take shares from the start of the row, and the more are gone, the fewer each
/// gets. Each step is its end, in eighths of the row, and the most shares that a pool may then have.
/// The last eighth is left for pools that are in use.
const STANDBY_STEPS: [(u32, usize); 3] = [(2, 16), (4, 4), (7, 1)];

/// A session's shares, by pool and by place in the row.
#[derive(Default)]
pub struct Quota(HashMap<u8, BTreeMap<u32, OwnedFd>>);

impl Quota {
    pub fn descriptors(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    /// Takes or gives back shares until a pool has `wanted` of the host's `quota` spare ports, or as
    /// many as it may. Gives that number.
    pub fn set(&mut self, pool: u8, wanted: u32, need: Need, quota: u32) -> u32 {
        let (shares, row) = (self.0.entry(pool).or_default(), quota / SHARE);
        let wanted = wanted.div_ceil(SHARE) as usize;
        while shares.len() > wanted {
            shares.pop_last();
        }
        // What could be taken before an error still counts.
        let _ = match need {
            Need::Standby => STANDBY_STEPS.iter().try_fold(0, |start, &(eighths, most)| {
                let end = (row * eighths).div_ceil(8);
                take(shares, start..end, wanted.min(most)).map(|()| end)
            }),
            // The first step stays open to processes that start meanwhile.
            Need::Busy => {
                take(shares, (row * STANDBY_STEPS[0].0 / 8..row).rev(), wanted).map(|()| 0)
            }
        };
        shares.len() as u32 * SHARE
    }
}

fn take(
    shares: &mut BTreeMap<u32, OwnedFd>,
    mut places: impl Iterator<Item = u32>,
    wanted: usize,
) -> Result<()> {
    while shares.len() < wanted {
        // It never listens, so nobody can connect to it.
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        loop {
            let Some(place) = places.next() else {
                return Ok(());
            };
            let name = format!("warmwire/1/spare-ports/{place}");
            match net::bind(
                &socket,
                &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
            ) {
                Ok(()) => {
                    shares.insert(place, socket);
                    break;
                }
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}
