//! The kernel's descriptor table.

use std::os::fd::{AsRawFd, RawFd};

use rustix::io::{Errno, Result};

use crate::sys::sync::{DESCRIPTORS, MutexGuard};
use crate::world::{Fault, has_fault, world};

/// The lowest number that the program gets, and the lowest for the library's own descriptors.
const FIRST: RawFd = 3;
const FIRST_PRIVATE: RawFd = 7;

/// Names an open file.
pub type Name = char;

#[derive(Clone, Default)]
pub struct Files {
    numbers: [Option<Name>; DESCRIPTORS],
    /// Sockets whose connection the library has, so that no call of the program may reach them.
    placeholders: Vec<Name>,
}

impl Files {
    pub fn get(&self, fd: RawFd) -> Result<Name> {
        self.numbers[fd as usize].ok_or(Errno::BADF)
    }

    pub fn is_placeholder(&self, name: Name) -> bool {
        self.placeholders.contains(&name)
    }

    /// The numbers that the program can see, open or not.
    pub fn public_numbers() -> impl Iterator<Item = RawFd> {
        FIRST..FIRST_PRIVATE
    }

    pub fn has_private_copies(&self) -> bool {
        (self.numbers[FIRST_PRIVATE as usize..].iter()).any(Option::is_some)
    }

    fn add(&mut self, name: Name, lowest: RawFd) -> RawFd {
        let fd = (lowest..).find(|&fd| self.get(fd).is_err()).unwrap();
        self.numbers[fd as usize] = Some(name);
        fd
    }
}

pub fn files() -> MutexGuard<'static, Files> {
    world().kernel.files.lock()
}

pub fn open(name: Name) -> RawFd {
    files().add(name, FIRST)
}

pub fn open_placeholder(name: Name) -> RawFd {
    let mut files = files();
    files.placeholders.push(name);
    files.add(name, FIRST)
}

/// Puts the connection `name` into the placeholder at `fd`.
pub fn restore(fd: RawFd, name: Name) {
    let mut files = files();
    assert_eq!(files.get(fd), Ok(name), "a hand-off met the wrong file");
    files.placeholders.retain(|&it| it != name);
}

/// Gives the file that got the bytes.
pub fn write(fd: RawFd) -> Result<Name> {
    let files = files();
    let name = files.get(fd)?;
    assert!(!files.is_placeholder(name), "a call reached a placeholder");
    Ok(name)
}

pub fn identity(fd: RawFd) -> Result<Name> {
    files().get(fd)
}

pub fn close(fd: RawFd) -> Result<usize> {
    let closed = files().numbers[fd as usize].take();
    closed.map(|_| 0).ok_or(Errno::BADF)
}

pub fn duplicate(fd: RawFd) -> Result<RawFd> {
    let mut files = files();
    let name = files.get(fd)?;
    Ok(files.add(name, FIRST))
}

pub fn duplicate_onto(old: RawFd, new: RawFd) -> Result<usize> {
    let mut files = files();
    files.numbers[new as usize] = Some(files.get(old)?);
    Ok(new as usize)
}

/// One of the library's own descriptors.
pub struct Descriptor(RawFd);

pub fn private_copy(fd: RawFd) -> Option<Descriptor> {
    if has_fault(Fault::NoPrivateCopy) {
        return Some(Descriptor(fd));
    }
    let mut files = files();
    let name = files.get(fd).ok()?;
    Some(Descriptor(files.add(name, FIRST_PRIVATE)))
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.0 >= FIRST_PRIVATE {
            close(self.0).unwrap();
        }
    }
}
