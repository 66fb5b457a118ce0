//! The oldest Linux and glibc that warmwire runs on, and where the supported kernels differ.

use std::ffi::CStr;
use std::io::IoSliceMut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Resource, getrlimit};
use warmwire_ring::descriptor::Descriptor;

/// The keeper tells network namespaces apart by `SO_NETNS_COOKIE`, which this release added. The
/// nftables tables that end with their owner are a little older.
const OLDEST_LINUX: Version = (5, 14);
/// From this release on, the thread and loader functions that the library wraps are in libc itself.
const OLDEST_GLIBC: Version = (2, 34);

type Version = (u32, u32);

/// Fails if a file may not grow to `size`. Passing `ulimit -f` would raise `SIGXFSZ`.
pub fn check_file_size(size: u64) -> Result<(), Errno> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < size => Err(Errno::FBIG),
        _ => Ok(()),
    }
}

/// A part of the system that is too old. Displays as cause and cure.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("this is {part} {found}; warmwire needs {part} {}.{} or later", oldest.0, oldest.1)]
pub struct TooOld {
    part: &'static str,
    found: String,
    oldest: Version,
}

/// Checks the running kernel and C library.
pub fn check() -> Result<(), TooOld> {
    require("Linux", rustix::system::uname().release(), OLDEST_LINUX)?;
    // SAFETY: glibc returns a string constant.
    let glibc = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    require("glibc", glibc, OLDEST_GLIBC)
}

/// Whether the kernel's sockets refuse `RWF_NOWAIT` with `EOPNOTSUPP`, as those of Linux 6.1 do.
/// Distributions backport such changes, so it tries one. Once one has accepted, this is one load.
pub fn sockets_refuse_nowait() -> bool {
    static HAS_ACCEPTED: AtomicBool = AtomicBool::new(false);
    if HAS_ACCEPTED.load(Relaxed) {
        return false;
    }
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None);
    let Some(socket) = socket.ok().and_then(|socket| Descriptor::keep(socket).ok()) else {
        return false;
    };
    // The largest offset stands for the file's own position.
    let read = preadv2(
        &socket,
        &mut [IoSliceMut::new(&mut [0])],
        u64::MAX,
        ReadWriteFlags::NOWAIT,
    );
    HAS_ACCEPTED.store(read == Err(Errno::AGAIN), Relaxed);
    read == Err(Errno::OPNOTSUPP)
}

/// A release that cannot be read is given the benefit of the doubt.
fn require(part: &'static str, release: &CStr, oldest: Version) -> Result<(), TooOld> {
    let found = release.to_string_lossy();
    let mut numbers = found.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < oldest => Err(TooOld {
            part,
            found: found.into_owned(),
            oldest,
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_as_numbers() {
        for release in [
            c"5.14.0-427.el9.x86_64",
            c"5.100",
            c"6.1.0-50-amd64",
            c"10.0-rc1",
            c"odd",
        ] {
            assert_eq!(require("Linux", release, OLDEST_LINUX), Ok(()));
        }
        for release in [c"5.13.19", c"5.9", c"4.18.0-553.el8.x86_64"] {
            assert!(require("Linux", release, OLDEST_LINUX).is_err());
        }
    }

    #[test]
    fn nowait_is_refused_exactly_where_a_tcp_socket_refuses_it() {
        let tcp = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        let read = preadv2(
            tcp,
            &mut [IoSliceMut::new(&mut [0])],
            u64::MAX,
            ReadWriteFlags::NOWAIT,
        );
        for _ in 0..2 {
            let expected = if sockets_refuse_nowait() {
                Errno::OPNOTSUPP
            } else {
                Errno::NOTCONN
            };
            assert_eq!(read, Err(expected));
        }
    }

    #[test]
    fn the_message_names_both_versions() {
        let error = require("glibc", c"2.31", OLDEST_GLIBC).unwrap_err();
        assert_eq!(
            error.to_string(),
            "this is glibc 2.31; warmwire needs glibc 2.34 or later"
        );
    }
}
