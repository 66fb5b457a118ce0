//! What an interface's driver reports, as `ethtool -i` and `ethtool -k` show it.

use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType, socket};

const ETHTOOL_GDRVINFO: u32 = 3;
/// The size of `struct ethtool_drvinfo`, which is the longest answer that we ask for.
const ANSWER_LEN: usize = 196;

pub struct Driver {
    pub name: String,
    pub version: String,
    /// Empty if the device has none.
    pub firmware: String,
}

pub fn driver(interface: &str) -> Option<Driver> {
    let answer = ask(interface, ETHTOOL_GDRVINFO)?;
    // Strings of 32 bytes each follow the command.
    let [name, version, firmware] = [4, 36, 68].map(|start| {
        let text = answer[start..start + 32].split(|&byte| byte == 0).next();
        String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
    });
    Some(Driver {
        name,
        version,
        firmware,
    })
}

/// The offloads that are switched on for the kernel's own traffic, by `ethtool -K`'s names.
pub fn offloads(interface: &str) -> Vec<String> {
    // ETHTOOL_GRXCSUM, GTXCSUM, GTSO, GGSO and GGRO, which each answer with a `struct ethtool_value`.
    let commands = [
        ("rx", 0x14),
        ("tx", 0x16),
        ("tso", 0x1e),
        ("gso", 0x23),
        ("gro", 0x2b),
    ];
    let is_on = |command| ask(interface, command).is_some_and(|answer| answer[4..8] != [0; 4]);
    let on = commands.into_iter().filter(|&(_, command)| is_on(command));
    on.map(|(name, _)| name.into()).collect()
}

fn ask(interface: &str, command: u32) -> Option<[u8; ANSWER_LEN]> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None).ok()?;
    let mut answer = [0; ANSWER_LEN];
    answer[..4].copy_from_slice(&command.to_ne_bytes());
    // SAFETY: zeroes make a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(interface.bytes())
    {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    // SAFETY: no command of this module writes more than `ANSWER_LEN` bytes.
    (unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &mut request) } == 0)
        .then_some(answer)
}
