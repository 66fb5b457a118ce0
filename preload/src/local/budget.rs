//! Each connection in shared memory costs a descriptor and a mapping, which the program may need.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

use crate::sys::heap;
use crate::sys::kernel::Descriptor;
use crate::sys::sync::Arc;

/// Far below Linux's default limit of 65,530 mappings.
const MOST: u64 = 4096;
const SHARE_OF_OPEN_FILES: u64 = 8;
/// The first connection costs about a dozen descriptors.
const LEAST_OPEN_FILES: u64 = 128;
/// Under `ulimit -v`, this much is left to the program.
const SPARE_ADDRESS_SPACE: usize = 256 << 20;

/// Each descriptor has a reference.
#[derive(Default)]
pub struct Budget(Arc<()>);

pub struct Budgeted {
    descriptor: Descriptor,
    _counted: Arc<()>,
}

impl Budget {
    pub fn has_room(&self) -> bool {
        let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        files >= LEAST_OPEN_FILES
            && Arc::strong_count(&self.0) as u64 <= MOST.min(files / SHARE_OF_OPEN_FILES)
            && !heap::is_short()
            && (getrlimit(Resource::As).current.is_none()
                || heap::has_address_space(SPARE_ADDRESS_SPACE))
    }

    pub fn keep(&self, fd: OwnedFd) -> Result<Budgeted> {
        Ok(Budgeted {
            descriptor: Descriptor::keep(fd).map_err(|_| Errno::MFILE)?,
            _counted: Arc::clone(&self.0),
        })
    }
}

impl AsFd for Budgeted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl AsRawFd for Budgeted {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}
