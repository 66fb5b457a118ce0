//! The process's side of a segment.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::{self, FallocateFlags, FlockOperation, MemfdFlags, Mode, SealFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use warmwire_ring::descriptor::Descriptor;

use super::layout::{
    self, CAPTURE_AT, CAPTURE_LEN, Header, MAGIC, NAME, NO_DOORBELL, REPORT_AT, VERSION,
};
use super::mapping::Mapping;
use super::{CaptureWriter, Report, UdpReport};
use crate::platform::check_file_size;

/// A segment and its doorbell. A forked child needs its own.
pub struct Publisher {
    segment: Descriptor,
    doorbell: Descriptor,
    /// Without a writer, the doorbell would always poll as hung up.
    _writing_end: Descriptor,
    header: Header,
}

impl Publisher {
    /// Makes a segment that has no report yet.
    pub fn new() -> io::Result<Self> {
        check_file_size(REPORT_AT)?;
        let segment = Descriptor::keep(fs::memfd_create(
            NAME,
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?)?;
        fs::fchmod(&segment, Mode::RUSR | Mode::WUSR)?;
        fs::ftruncate(&segment, REPORT_AT)?;
        fs::fcntl_add_seals(&segment, SealFlags::SHRINK | SealFlags::SEAL)?;
        let (reading_end, writing_end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let doorbell = fs::fstat(&reading_end)?.st_ino;
        let header = Header {
            magic: MAGIC,
            version: VERSION,
            doorbell,
            sequence: 0,
            report_len: 0,
            udp_len: 0,
        };
        header.write(&segment)?;
        Ok(Self {
            segment,
            doorbell: Descriptor::keep(reading_end)?,
            _writing_end: Descriptor::keep(writing_end)?,
            header,
        })
    }

    /// Readable when somebody wants a fresh report, or starts or ends a capture.
    pub fn doorbell(&self) -> RawFd {
        self.doorbell.as_raw_fd()
    }

    /// Whether somebody has rung since the last call.
    pub fn was_rung(&self) -> bool {
        rustix::io::read(&self.doorbell, &mut [0; 256]).is_ok_and(|len| len > 0)
    }

    /// Replaces the report with what `gather` returns. Readers wait from before it is called, so
    /// that none takes an older state for the answer to its ring.
    pub fn publish(&mut self, gather: impl FnOnce() -> Report) -> io::Result<()> {
        self.publish_with_udp(|| (gather(), UdpReport::default()))
    }

    /// Like [`publish`](Self::publish), for a process that may have UDP sockets.
    pub fn publish_with_udp(
        &mut self,
        gather: impl FnOnce() -> (Report, UdpReport),
    ) -> io::Result<()> {
        self.header.sequence |= 1;
        self.header.write(&self.segment)?;
        let (report, udp) = gather();
        let bytes = postcard::to_allocvec(&report).map_err(|_| Errno::INVAL)?;
        let report_len = bytes.len();
        let bytes = postcard::to_extend(&udp, bytes).map_err(|_| Errno::INVAL)?;
        check_file_size(REPORT_AT + bytes.len() as u64)?;
        layout::write_all(&self.segment, &bytes, REPORT_AT)?;
        // A reader may see part of a header, so the lengths are in place before the sequence.
        self.header.report_len = report_len as u64;
        self.header.udp_len = (bytes.len() - report_len) as u64;
        self.header.write(&self.segment)?;
        self.header.sequence += 1;
        Ok(self.header.write(&self.segment)?)
    }

    /// Leaves a last report for readers, who ring no more. Its descriptor is never closed.
    pub fn finish(self, report: Report) -> io::Result<()> {
        self.into_last_report(report).map(std::mem::forget)
    }

    /// Like [`finish`](Self::finish), but readers find the report only while the result lives.
    pub fn into_last_report(mut self, report: Report) -> io::Result<Descriptor> {
        self.publish(|| report)?;
        self.header.doorbell = NO_DOORBELL;
        self.header.write(&self.segment)?;
        Ok(self.segment)
    }

    /// Whether a capture is running. Its command holds a lock, which ends even if it is killed.
    pub fn is_captured(&self) -> bool {
        self.while_uncaptured(|| ()) == Err(Errno::WOULDBLOCK)
    }

    /// Gives back the queue's memory after its writer is gone, unless a new capture has begun.
    pub fn free_capture_queue(&self) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = self.while_uncaptured(|| {
            fs::fallocate(&self.segment, hole, CAPTURE_AT, CAPTURE_LEN as u64)
        });
    }

    /// The queue for captured frames. Make one at a time.
    pub fn capture_writer(&self) -> io::Result<CaptureWriter> {
        Ok(CaptureWriter(Mapping::new(&self.segment)?))
    }

    fn while_uncaptured<T>(&self, work: impl FnOnce() -> T) -> Result<T, Errno> {
        fs::flock(&self.segment, FlockOperation::NonBlockingLockShared)?;
        let outcome = work();
        fs::flock(&self.segment, FlockOperation::Unlock)?;
        Ok(outcome)
    }
}
