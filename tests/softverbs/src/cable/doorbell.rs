//! A Unix socket for each port, named `FILE.N`. It wakes a sleeping owner across network namespaces,
//! and refuses once that is dead.

use std::path::{Path, PathBuf};

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{self, FileType, Mode};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::file::PORTS;
use crate::kernel::Descriptor;

pub struct Doorbell {
    socket: Descriptor,
    names: Vec<(PathBuf, SocketAddrUnix)>,
}

impl Doorbell {
    pub fn new(cable: &Path) -> Result<Doorbell> {
        let name = |index: usize| {
            let path = cable.with_added_extension(index.to_string());
            SocketAddrUnix::new(&path).map(|address| (path, address))
        };
        Ok(Doorbell {
            names: (0..PORTS).map(name).collect::<Result<_>>()?,
            socket: Descriptor::hidden(socket()?)?,
        })
    }

    /// In doubt, it has.
    pub fn has_owner(&self, index: usize) -> bool {
        let probe = socket().map(Descriptor::from);
        !is_refusal(probe.and_then(|probe| net::connect(&probe, &self.names[index].1)))
    }

    /// Takes the place of a dead owner's socket, but of no other file.
    pub fn bind(&mut self, index: usize) -> Result<()> {
        let (path, address) = &self.names[index];
        if fs::lstat(path).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Socket) {
            self.unlink(index);
        }
        net::bind(&self.socket, address)?;
        // A sender may have changed its user since it opened the cable.
        fs::chmod(path, Mode::from_raw_mode(0o666))
    }

    pub fn unlink(&self, index: usize) {
        let _ = fs::unlink(&self.names[index].0);
    }

    /// False if the port's owner is dead.
    pub fn ring(&self, index: usize) -> bool {
        let address = &self.names[index].1;
        !is_refusal(net::sendto(&self.socket, &[], SendFlags::empty(), address))
    }

    pub fn silence(&self) {
        while net::recv(&self.socket, &mut [0; 1], RecvFlags::empty()).is_ok() {}
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)
}

fn is_refusal<T>(outcome: Result<T>) -> bool {
    matches!(outcome, Err(Errno::CONNREFUSED | Errno::NOENT))
}
