//! Asking about an interface with `ioctl`. No question changes anything.

use std::os::fd::AsFd;

use rustix::io::Result;
use syscalls::Sysno;

use crate::syscall;

/// These pass on frames from a kernel on the same machine, as that kernel left them.
const VIRTUAL_DRIVERS: [&[u8]; 4] = [b"veth", b"bridge", b"macvlan", b"ipvlan"];

/// An `ETHTOOL_G*` command whose answer is a structure of fixed size.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Question {
    /// `struct ethtool_drvinfo`.
    DriverInfo = 0x03,
    /// `struct ethtool_ringparam`.
    RingSizes = 0x10,
    /// `struct ethtool_channels`.
    Channels = 0x3c,
    /// `struct ethtool_ts_info`.
    Timestamping = 0x41,
    /// This and the rest answer with a `struct ethtool_value`.
    ReceiveChecksum = 0x14,
    TransmitChecksum = 0x16,
    Tso = 0x1e,
    Gso = 0x23,
    Gro = 0x2b,
}

/// The words of an answer. The first is the command, and there are more than any answer has.
pub struct Answer(pub [u32; 64]);

impl Answer {
    /// The string that starts at a word.
    pub fn text(&self, word: usize) -> Vec<u8> {
        let bytes = self.0[word..].iter().flat_map(|word| word.to_ne_bytes());
        bytes.take(32).take_while(|&byte| byte != 0).collect()
    }

    /// For an answer to [`Question::DriverInfo`].
    pub(crate) fn names_virtual_driver(&self) -> bool {
        VIRTUAL_DRIVERS.contains(&&*self.text(1))
    }
}

/// `SIOCETHTOOL`, through any socket of the interface's namespace.
pub fn ethtool(socket: impl AsFd, interface: &[u8], question: Question) -> Result<Answer> {
    let (mut request, mut words) = (named(interface), [0; 64]);
    words[0] = question as u32;
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the answer to each question fits.
    unsafe { control(socket, libc::SIOCETHTOOL as usize, &mut request) }?;
    Ok(Answer(words))
}

/// The name of the interface with this index.
pub fn name_of(socket: impl AsFd, index: u32) -> Result<Vec<u8>> {
    let mut request = named(b"");
    request.ifr_ifru.ifru_ifindex = index as i32;
    // SAFETY: the kernel writes only the request's name.
    unsafe { control(socket, libc::SIOCGIFNAME as usize, &mut request) }?;
    let name = request.ifr_name.iter().map(|&byte| byte as u8);
    Ok(name.take_while(|&byte| byte != 0).collect())
}

/// Whether the interface with this index is there, and up.
pub fn is_up(socket: impl AsFd, index: u32) -> bool {
    name_of(&socket, index).is_ok_and(|name| {
        let mut request = named(&name);
        // SAFETY: the kernel writes only the flags, which were zero before.
        unsafe {
            control(socket, libc::SIOCGIFFLAGS as usize, &mut request).is_ok()
                && i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_UP != 0
        }
    })
}

fn named(interface: &[u8]) -> libc::ifreq {
    // SAFETY: all zeroes is an empty request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    for (slot, &byte) in name.iter_mut().zip(interface) {
        *slot = byte as libc::c_char;
    }
    request
}

/// # Safety
/// The request must suit the command.
unsafe fn control(socket: impl AsFd, command: usize, request: &mut libc::ifreq) -> Result<()> {
    let request = std::ptr::from_mut(request) as usize;
    // SAFETY: the caller's promise.
    unsafe { syscall::call(Sysno::ioctl, [syscall::number(&socket), command, request]) }.map(drop)
}
