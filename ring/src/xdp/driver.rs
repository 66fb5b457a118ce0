//! What the interface's driver says about itself. No question changes anything.

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};

use crate::descriptor::Descriptor;
use crate::ioctl::{self, Answer, Question};
use crate::netlink::{Channel, Request};

pub struct Driver {
    pub receive_queues: u32,
    /// How many receive queues it can be given.
    pub most_queues: u32,
    /// The descriptors in each of the NIC's receive rings, or zero if it does not say.
    pub receive_ring: u32,
    pub is_virtual: bool,
}

impl Driver {
    /// Asks through ethtool.
    pub fn of(interface: u32) -> std::io::Result<Self> {
        let socket = socket_with(
            AddressFamily::UNIX,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let socket = Descriptor::keep(socket)?;
        let name = ioctl::name_of(&socket, interface)?;
        let ask = |question| match ioctl::ethtool(&socket, &name, question) {
            Err(Errno::OPNOTSUPP) => Ok(Answer([0; _])),
            answer => answer,
        };
        // Receive-only and combined channels: the most that there can be, then how many there are.
        let channels = ask(Question::Channels)?.0;
        let [most, now] = [1, 5].map(|at| channels[at].saturating_add(channels[at + 3]).max(1));
        let [_, _, _, _, _, receive_ring, ..] = ask(Question::RingSizes)?.0;
        Ok(Self {
            receive_queues: now,
            most_queues: most.max(now),
            receive_ring,
            is_virtual: ask(Question::DriverInfo)?.names_virtual_driver(),
        })
    }
}

/// Whether the driver offers zero-copy sockets. Kernels before 6.3 do not say.
pub fn has_zero_copy(interface: u32) -> Option<bool> {
    // From `linux/netdev.h`.
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const XSK_ZEROCOPY: u64 = 8;
    let mut kernel = Channel::open(Some(netlink::GENERIC)).ok()?;
    let family = generic_family(&mut kernel, b"netdev")?;
    let request =
        Request::new(family, 0, &[DEV_GET, 1, 0, 0]).with(IFINDEX, &interface.to_ne_bytes());
    let features = kernel.ask(request, |answer| {
        answer.split::<4>()?.1.get(XDP_FEATURES)?.bytes_at(0)
    });
    Some(u64::from_ne_bytes(features.ok()?.pop()?) & XSK_ZEROCOPY != 0)
}

/// Lists all families, since asking by name for a missing one makes the kernel run `modprobe`.
fn generic_family(kernel: &mut Channel, name: &[u8]) -> Option<u16> {
    let command = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
    let request = Request::dump(libc::GENL_ID_CTRL as u16, &command);
    let found = kernel.ask(request, |family| {
        let (_, attributes) = family.split::<4>()?;
        let number = attributes
            .get(libc::CTRL_ATTR_FAMILY_ID as u16)?
            .u16_at(0)?;
        (attributes.get(libc::CTRL_ATTR_FAMILY_NAME as u16)?.name() == name).then_some(number)
    });
    found.ok()?.pop()
}
