//! How preloaded processes tell each other which source ports they steer, and which flows they
//! carry from a shared one. The kernel knows neither.
//!
//! A claim is a bound abstract Unix name: of one network namespace, and gone with its process.

use std::fmt::Arguments;
use std::io::Write;
use std::net::SocketAddr;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use warmwire_ring::descriptor::{self, Descriptor};
use warmwire_stack::Flow;

use crate::sys::sync::Mutex;

#[derive(Clone, Copy)]
pub enum Subject {
    Port(SocketAddr),
    Flow(Flow),
}

/// It can be taken once, and lasts until it is dropped.
pub struct Claim(Descriptor);

impl Claim {
    /// This is the slow part.
    pub fn prepare() -> Option<Claim> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let make = || net::socket_with(family, SocketType::DGRAM, flags, None);
        let socket = descriptor::make_past_soft_limit(make).ok()?;
        // So nobody can queue anything on it.
        net::shutdown(&socket, net::Shutdown::Read).ok()?;
        Descriptor::keep(socket).ok().map(Claim)
    }

    /// Fails with `EADDRINUSE` if somebody has it.
    pub fn take(&self, subject: Subject) -> Result<()> {
        net::bind(&self.0, &subject.name()?)
    }
}

/// Asks about claims without taking them.
#[derive(Default)]
pub struct Enquiry(Mutex<Option<Claim>>);

impl Enquiry {
    pub fn is_claimed(&self, subject: Subject) -> bool {
        let mut socket = self.0.lock();
        if socket.is_none() {
            *socket = Claim::prepare();
        }
        let ask = |Claim(socket): &Claim| net::connect(socket, &subject.name()?);
        socket.as_ref().is_some_and(|socket| ask(socket).is_ok())
    }
}

impl Subject {
    fn name(self) -> Result<SocketAddrUnix> {
        // In hexadecimal, two IPv6 ends fit in the 107 bytes of a name.
        let bits = |end: SocketAddr| match end {
            SocketAddr::V4(end) => end.ip().to_ipv6_mapped().to_bits(),
            SocketAddr::V6(end) => end.ip().to_bits(),
        };
        match self {
            Subject::Port(end) => name(format_args!("port/{:x}/{}", bits(end), end.port())),
            Subject::Flow(Flow { local, remote }) => name(format_args!(
                "flow/{:x}/{}/{:x}/{}",
                bits(local),
                local.port(),
                bits(remote),
                remote.port()
            )),
        }
    }
}

fn name(subject: Arguments) -> Result<SocketAddrUnix> {
    let mut name = Vec::with_capacity(107);
    write!(name, "warmwire/1/{subject}").or(Err(Errno::NAMETOOLONG))?;
    SocketAddrUnix::new_abstract_name(&name)
}
