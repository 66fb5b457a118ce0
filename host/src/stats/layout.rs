//! Where things are in a segment. The file is sparse, and sealed against shrinking.

use std::os::fd::AsFd;

use rustix::io::{Errno, Result, pread, pwrite, retry_on_intr};

/// The segment's name in `/proc/PID/fd`, after `/memfd:`.
pub const NAME: &str = "warmwire-stats";
pub const MAGIC: u64 = u64::from_le_bytes(*b"warmwire");
/// Of everything after the header's first two words.
pub const VERSION: u64 = 1;

/// The process has stopped offloading, and its report is the last.
pub const NO_DOORBELL: u64 = 0;

/// A multiple of every page size.
pub const CAPTURE_AT: u64 = 64 << 10;
/// About 5 ms of frames at 10 Gbit/s.
pub const CAPTURE_LEN: usize = 8 << 20;
/// The [`Report`](super::Report), as postcard encodes it, and then the
/// [`UdpReport`](super::UdpReport).
pub const REPORT_AT: u64 = CAPTURE_AT + CAPTURE_LEN as u64;
/// Enough for a million sockets.
pub const MAX_REPORT_LEN: u64 = 256 << 20;

/// The start of the segment, as little-endian words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub magic: u64,
    pub version: u64,
    /// The inode of the doorbell, whose descriptor may move; or [`NO_DOORBELL`].
    pub doorbell: u64,
    /// Odd while the report is being written.
    pub sequence: u64,
    pub report_len: u64,
    /// Zero if the library is older than UDP's report.
    pub udp_len: u64,
}

impl Header {
    pub fn read(segment: impl AsFd) -> Result<Self> {
        let mut words = [[0; 8]; 6];
        read_exact(segment, words.as_flattened_mut(), 0)?;
        let [magic, version, doorbell, sequence, report_len, udp_len] =
            words.map(u64::from_le_bytes);
        Ok(Self {
            magic,
            version,
            doorbell,
            sequence,
            report_len,
            udp_len,
        })
    }

    pub fn write(&self, segment: impl AsFd) -> Result<()> {
        let words = [
            self.magic,
            self.version,
            self.doorbell,
            self.sequence,
            self.report_len,
            self.udp_len,
        ];
        write_all(segment, words.map(u64::to_le_bytes).as_flattened(), 0)
    }
}

/// Fails with `ENODATA` at the end of the file.
pub fn read_exact(file: impl AsFd, bytes: &mut [u8], at: u64) -> Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match retry_on_intr(|| pread(&file, &mut bytes[done..], at + done as u64))? {
            0 => return Err(Errno::NODATA),
            len => done += len,
        }
    }
    Ok(())
}

pub fn write_all(file: impl AsFd, bytes: &[u8], at: u64) -> Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        done += retry_on_intr(|| pwrite(&file, &bytes[done..], at + done as u64))?;
    }
    Ok(())
}
