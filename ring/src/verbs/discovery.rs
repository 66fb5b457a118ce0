//! Finding the device and port behind an interface.

use std::ffi::CStr;

use rustix::io::Errno;

use super::abi;
use super::device::Device;
use super::handle::{check, last_errno};
use super::library::Library;
use crate::error::{ANOTHER_BACKEND, Context, Obstacle};
use crate::{Interface, Port, sysfs};

/// How [`find_aggregate`] says that the members keep their own devices.
pub const NO_AGGREGATE: Errno = Errno::MEDIUMTYPE;

/// Asks sysfs, which costs nothing, and then each device, which needs no sysfs.
pub fn find(library: Library, interface: &Interface) -> Result<(Device, u8), Obstacle> {
    let list = List::for_use(library)?;
    if let Some(directory) = sysfs::Directory::of(interface)
        && let Some(index) = (0..list.len).find(|&index| list.belongs_to(index, &directory))
    {
        let device = list.open(index)?;
        let numbered = directory.number("dev_port").unwrap_or(0).saturating_add(1);
        let numbered = numbered.min(device.attributes.orig_attr.phys_port_cnt.into()) as u8;
        let port = port_by_gid(&device, interface)
            .ok()
            .flatten()
            .unwrap_or(numbered);
        return require_ethernet(device, port);
    }
    let mut obstacle = Obstacle::new("no RDMA device serves this interface", ANOTHER_BACKEND);
    for index in 0..list.len {
        let found = list
            .open(index)
            .and_then(|device| Ok(port_by_gid(&device, interface)?.map(|port| (device, port))));
        match found {
            Ok(Some((device, port))) => return require_ethernet(device, port),
            Ok(None) => {}
            // It may have been the one.
            Err(closed) => obstacle = closed,
        }
    }
    Err(obstacle)
}

/// The one device of a card that has aggregated its ports for `bond` (hardware LAG).
///
/// Only its name tells it from others. The active member of a bond across cards also has the bond in
/// its GIDs, but its device would not follow a failover.
pub fn find_aggregate(
    library: Library,
    bond: &Interface,
    members: &[Port],
) -> Result<(Device, u8), Obstacle> {
    let list = List::for_use(library)?;
    for index in (0..list.len).filter(|&index| list.name(index).contains("bond")) {
        // It sits on the card's first function.
        let mut directories = (members.iter()).flat_map(|it| sysfs::Directory::of(&it.interface));
        let is_of_member = directories.any(|directory| list.belongs_to(index, &directory));
        let device = match list.open(index) {
            Err(_) if !is_of_member => continue,
            outcome => outcome?,
        };
        let port = port_by_gid(&device, bond).ok().flatten();
        if let Some(port) = port.or(is_of_member.then_some(1)) {
            return require_ethernet(device, port);
        }
    }
    Err(NO_AGGREGATE).context("no card aggregates the bond's members")
}

fn port_by_gid(device: &Device, interface: &Interface) -> Result<Option<u8>, Obstacle> {
    let gids = device
        .gids()
        .context("cannot read an RDMA device's addresses")?;
    let own = gids.iter().find(|entry| is_ports_own(entry, interface));
    Ok(own.map(|entry| entry.port_num as u8))
}

/// Only a port's first entry, the default one, names the port's own interface or its bond. Later
/// ones also name the bridges, macvlans and VLANs above it, whose local peers the port cannot reach.
///
/// The index alone could be that of an interface in another network namespace, so the address must
/// also be the one made from the MAC.
fn is_ports_own(entry: &abi::GidEntry, interface: &Interface) -> bool {
    let [a, b, c, d, e, f] = interface.mac;
    let eui64 = [a ^ 2, b, c, 0xff, 0xfe, d, e, f];
    entry.gid_index == 0 && entry.ndev_ifindex == interface.index && entry.gid[8..] == eui64
}

fn require_ethernet(device: Device, port: u8) -> Result<(Device, u8), Obstacle> {
    let attributes = device.port(port).context("cannot query the RDMA port")?;
    if attributes.link_layer != abi::LINK_LAYER_ETHERNET {
        return Err(Obstacle::new(
            "the RDMA port is not in Ethernet mode",
            ANOTHER_BACKEND,
        ));
    }
    Ok((device, port))
}

struct List {
    library: Library,
    devices: *mut *mut abi::Device,
    len: usize,
}

impl List {
    fn for_use(library: Library) -> Result<Self, Obstacle> {
        // SAFETY: takes no argument. Where the kernel copies pinned pages at a fork, it does nothing.
        check(unsafe { (library.fork_init)() })
            .context("cannot make verbs safe for fork")
            .map_err(|obstacle| obstacle.cured_by("set RDMAV_FORK_SAFE=1"))?;
        Self::new(library)
            .context("cannot list RDMA devices")
            .map_err(|obstacle| obstacle.cure_for(Errno::NOSYS, "load the ib_uverbs module"))
    }

    fn new(library: Library) -> Result<Self, Errno> {
        let mut len = 0;
        // SAFETY: it writes one integer.
        let devices = unsafe { (library.get_device_list)(&mut len) };
        if devices.is_null() {
            return Err(last_errno());
        }
        Ok(Self {
            library,
            devices,
            len: len as usize,
        })
    }

    fn get(&self, index: usize) -> *mut abi::Device {
        // SAFETY: the list has `len` entries.
        unsafe { std::slice::from_raw_parts(self.devices, self.len)[index] }
    }

    fn name(&self, index: usize) -> String {
        // SAFETY: a listed device has a name.
        let name = unsafe { CStr::from_ptr((self.library.get_device_name)(self.get(index))) };
        name.to_string_lossy().into_owned()
    }

    fn belongs_to(&self, index: usize, interface: &sysfs::Directory) -> bool {
        interface.has(&format!("device/infiniband/{}", self.name(index)))
    }

    fn open(&self, index: usize) -> Result<Device, Obstacle> {
        // SAFETY: the list is not yet freed.
        unsafe { Device::open(self.library, self.get(index)) }
            .context(&format!("cannot open {}", self.name(index).escape_debug()))
            .map_err(|obstacle| {
                obstacle.cure_for(Errno::ACCESS, "give this user access to /dev/infiniband")
            })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: open devices stay valid without their list.
        unsafe { (self.library.free_device_list)(self.devices) };
    }
}

#[cfg(test)]
mod tests {
    use super::abi::Zeroed;
    use super::*;

    #[test]
    fn the_link_local_address_of_a_device_above_the_port_does_not_count() {
        let interface = Interface {
            index: 7,
            name: "br0".into(),
            mac: [2, 0, 0, 0, 0, 1],
            mtu: 1500,
        };
        let mut entry = abi::GidEntry::zeroed();
        entry.gid = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xfe, 0, 0, 1];
        entry.ndev_ifindex = 7;
        assert!(is_ports_own(&entry, &interface));
        entry.gid_index = 2;
        assert!(!is_ports_own(&entry, &interface));
    }
}
