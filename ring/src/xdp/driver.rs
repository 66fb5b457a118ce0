//! What the interface's driver says about itself. No question changes anything.

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};
use syscalls::Sysno;

use crate::descriptor::Descriptor;
use crate::netlink::{Channel, Request};
use crate::syscall;

const GET_DRIVER_INFO: u32 = 0x03;
const GET_RING_SIZES: u32 = 0x10;
const GET_CHANNELS: u32 = 0x3c;
/// These pass on frames from a kernel on the same machine, as that kernel left them.
const VIRTUAL_DRIVERS: [&[u8]; 4] = [b"veth", b"bridge", b"macvlan", b"ipvlan"];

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
        // SAFETY: all zeroes is an empty request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_ifindex = interface as i32;
        // SAFETY: the kernel writes only the request's name.
        unsafe { control(&socket, libc::SIOCGIFNAME as usize, &mut request) }?;
        let mut ask = |command| {
            // Longer than any of the answers.
            let mut words = [0u32; 64];
            words[0] = command;
            request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
            // SAFETY: the kernel writes only the answer.
            match unsafe { control(&socket, libc::SIOCETHTOOL as usize, &mut request) } {
                Ok(()) | Err(Errno::OPNOTSUPP) => Ok(words),
                Err(errno) => Err(errno),
            }
        };
        // Receive-only and combined channels: the most that there can be, then how many there are.
        let channels = ask(GET_CHANNELS)?;
        let [most, now] = [1, 5].map(|at| channels[at].saturating_add(channels[at + 3]).max(1));
        let [_, _, _, _, _, receive_ring, ..] = ask(GET_RING_SIZES)?;
        let info = ask(GET_DRIVER_INFO)?;
        let name = info[1..]
            .iter()
            .flat_map(|word| word.to_ne_bytes())
            .take_while(|&byte| byte != 0);
        Ok(Self {
            receive_queues: now,
            most_queues: most.max(now),
            receive_ring,
            is_virtual: VIRTUAL_DRIVERS.contains(&&*name.collect::<Vec<_>>()),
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

/// # Safety
/// The request must suit the command.
unsafe fn control(socket: &Descriptor, command: usize, request: &mut libc::ifreq) -> Result<()> {
    let arguments = [
        syscall::number(socket),
        command,
        std::ptr::from_mut(request) as usize,
    ];
    // SAFETY: the caller's promise.
    unsafe { syscall::call(Sysno::ioctl, arguments) }.map(drop)
}
