//! What an interface's driver reports, as `ethtool -i` and `ethtool -k` show it.

use rustix::net::{AddressFamily, SocketType, socket};
use warmwire_ring::ioctl::{self, Answer, Question};

pub struct Driver {
    pub name: String,
    pub version: String,
    /// Empty if the device has none.
    pub firmware: String,
}

pub fn driver(interface: &str) -> Option<Driver> {
    let answer = ask(interface, Question::DriverInfo)?;
    // Strings of 32 bytes each follow the command.
    let [name, version, firmware] =
        [1, 9, 17].map(|word| String::from_utf8_lossy(&answer.text(word)).into_owned());
    Some(Driver {
        name,
        version,
        firmware,
    })
}

/// The offloads that are switched on for the kernel's own traffic, by `ethtool -K`'s names.
pub fn offloads(interface: &str) -> Vec<String> {
    let questions = [
        ("rx", Question::ReceiveChecksum),
        ("tx", Question::TransmitChecksum),
        ("tso", Question::Tso),
        ("gso", Question::Gso),
        ("gro", Question::Gro),
    ];
    let is_on = |question| ask(interface, question).is_some_and(|answer| answer.0[1] != 0);
    let on = questions.into_iter().filter(|&(_, it)| is_on(it));
    on.map(|(name, _)| name.into()).collect()
}

fn ask(interface: &str, question: Question) -> Option<Answer> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None).ok()?;
    ioctl::ethtool(socket, interface.as_bytes(), question).ok()
}
