//! The descriptors from which libibverbs reads completion events and asynchronous events.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::Result;
use rustix::pipe::{PipeFlags, pipe_with};

/// `enum ibv_event_type`.
#[derive(Clone, Copy)]
pub enum AsyncEvent {
    CompletionQueueError = 0,
    QueuePairFatal = 1,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
}

/// A pipe of records, each of which starts with the library's name for the object concerned.
pub struct Channel {
    pipe: OwnedFd,
    record_len: usize,
    /// The device and inode numbers of the pipe.
    pub identity: (u64, u64),
}

impl Channel {
    /// With the end that the program reads.
    pub fn for_completions() -> Result<(Self, OwnedFd)> {
        Self::new(8)
    }

    /// With the end that the program reads.
    pub fn for_async_events() -> Result<(Self, OwnedFd)> {
        Self::new(16)
    }

    fn new(record_len: usize) -> Result<(Self, OwnedFd)> {
        let (reader, pipe) = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        let status = rustix::fs::fstat(&pipe)?;
        let channel = Self {
            pipe,
            record_len,
            identity: (status.st_dev, status.st_ino),
        };
        Ok((channel, reader))
    }

    /// Says whether the event was queued.
    pub fn complete(&self, object: u64) -> bool {
        self.write(&object.to_ne_bytes())
    }

    /// Says whether the event was queued.
    pub fn raise(&self, object: u64, event: AsyncEvent) -> bool {
        self.write(bytemuck::bytes_of(&[object, event as u64]))
    }

    fn write(&self, record: &[u8]) -> bool {
        rustix::io::write(&self.pipe, record).is_ok()
    }

    /// Takes back the unread events of an object that is being destroyed, and counts them.
    pub fn withdraw(&self, object: u64) -> u32 {
        let mut unread = Vec::new();
        let path = format!("/proc/self/fd/{}", self.pipe.as_raw_fd());
        let mut options = File::options();
        let Ok(mut reader) = options.read(true).custom_flags(libc::O_NONBLOCK).open(path) else {
            return 0;
        };
        // It ends with `EAGAIN`, since this end of the pipe stays open.
        let _ = reader.read_to_end(&mut unread);
        let mut withdrawn = 0;
        for record in unread.chunks(self.record_len) {
            if record.starts_with(&object.to_ne_bytes()) {
                withdrawn += 1;
            } else {
                self.write(record);
            }
        }
        withdrawn
    }

    /// Whether the program has closed its end.
    pub fn is_abandoned(&self) -> bool {
        let mut watched = [PollFd::new(&self.pipe, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }
}
