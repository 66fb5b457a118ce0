//! The command's side of a segment. It trusts nothing that the process has written.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, Dir, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use serde::de::DeserializeOwned;

use super::layout::{self, Header, MAGIC, MAX_REPORT_LEN, NAME, NO_DOORBELL, REPORT_AT, VERSION};
use super::mapping::Mapping;
use super::{CaptureReader, Report, UdpReport};

const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// Why a process cannot be observed. Each reads well after "process 123: ".
#[derive(Debug, thiserror::Error)]
pub enum ObserveError {
    /// It does not exist, or no longer.
    #[error("no such process")]
    Gone,
    /// It is somebody else's.
    #[error(
        "permission denied; only its owner and root may look, and only root once it has changed user or gained capabilities"
    )]
    Denied,
    /// It has no segment.
    #[error("it publishes no statistics")]
    NoSegment,
    /// Something else has the segment's name.
    #[error("its statistics segment is not warmwire's")]
    Foreign,
    /// Another release wrote it.
    #[error(
        "its statistics have format {0}, and this command reads format {VERSION}; use the command that came with its library"
    )]
    Version(u64),
    /// The segment's contents are invalid.
    #[error("its statistics segment is damaged: {0}")]
    Damaged(&'static str),
    /// It wrote no report in time.
    #[error("it does not answer; is it stopped?")]
    Silent,
    /// It has no frames to capture.
    #[error("it offloads nothing; `warmwire stat` says why")]
    NotOffloading,
    /// There is room for one capture.
    #[error("another capture of it is running")]
    Busy,
    /// Any other failure.
    #[error(transparent)]
    System(io::Error),
}

impl From<Errno> for ObserveError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOENT | Errno::SRCH | Errno::PIPE | Errno::NXIO => Self::Gone,
            Errno::ACCESS | Errno::PERM => Self::Denied,
            Errno::NODATA => Self::Damaged("it is cut short"),
            other => Self::System(other.into()),
        }
    }
}

/// Each descriptor of a process, with what `/proc` says that it is, such as `socket:[123]`.
pub fn descriptors(pid: u32) -> Result<Vec<(RawFd, String)>, ObserveError> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = fs::open(format!("/proc/{pid}/fd"), flags, Mode::empty())?;
    let mut found = Vec::new();
    for entry in Dir::read_from(&directory)? {
        let entry = entry?;
        let Ok(fd) = entry.file_name().to_string_lossy().parse() else {
            continue;
        };
        match fs::readlinkat(&directory, entry.file_name(), Vec::new()) {
            Ok(target) => found.push((fd, target.to_string_lossy().into())),
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(found)
}

/// An open segment.
pub struct Observer {
    segment: OwnedFd,
    /// `None` if the report is the last.
    doorbell: Option<OwnedFd>,
}

impl Observer {
    /// Finds the segment among the [`descriptors`] of a process.
    pub fn open(pid: u32, descriptors: &[(RawFd, String)]) -> Result<Self, ObserveError> {
        let find = |wanted: String| {
            descriptors
                .iter()
                .find(|(_, target)| *target == wanted)
                .map(|(fd, _)| format!("/proc/{pid}/fd/{fd}"))
        };
        // A process without rings has a last report, and may later answer for its shared memory.
        let (name, mut found) = (format!("/memfd:{NAME} (deleted)"), None);
        for (fd, _) in descriptors.iter().filter(|(_, target)| *target == name) {
            let path = format!("/proc/{pid}/fd/{fd}");
            let (segment, owner) = open_as(&path, FileType::RegularFile, OFlags::RDWR)?;
            let header = checked_header(&segment)?;
            let is_live = header.doorbell != NO_DOORBELL;
            found = Some((segment, owner, header));
            if is_live {
                break;
            }
        }
        let (segment, owner, header) = found.ok_or(ObserveError::NoSegment)?;
        if header.doorbell == NO_DOORBELL {
            return Ok(Self {
                segment,
                doorbell: None,
            });
        }
        let path = find(format!("pipe:[{}]", header.doorbell))
            .ok_or(ObserveError::Damaged("its doorbell is missing"))?;
        let (doorbell, doorbell_owner) = open_as(&path, FileType::Fifo, OFlags::WRONLY)?;
        // Root must not be led to write into a third party's pipe.
        if owner != doorbell_owner {
            return Err(ObserveError::Foreign);
        }
        Ok(Self {
            segment,
            doorbell: Some(doorbell),
        })
    }

    /// Writes to the doorbell, and waits for a report that was begun after that.
    pub fn report(&self, timeout: Duration) -> Result<Report, ObserveError> {
        Ok(self.report_with_udp(timeout)?.0)
    }

    /// Like [`report`](Self::report), with the UDP sockets of the same moment.
    pub fn report_with_udp(&self, timeout: Duration) -> Result<(Report, UdpReport), ObserveError> {
        let Some(doorbell) = &self.doorbell else {
            return self
                .read(0)?
                .ok_or(ObserveError::Damaged("its last report is unfinished"));
        };
        let wanted = checked_header(&self.segment)?.sequence.saturating_add(3) & !1;
        match rustix::io::write(doorbell, &[1]) {
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(error) => return Err(error.into()),
        }
        let start = Instant::now();
        while start.elapsed() < timeout {
            if let Some(report) = self.read(wanted)? {
                return Ok(report);
            }
            if self.has_ended() {
                return Err(ObserveError::Gone);
            }
            sleep(POLL_INTERVAL);
        }
        Err(ObserveError::Silent)
    }

    /// Starts a capture, which lasts until this observer is dropped. On return, it is running.
    pub fn capture(
        &self,
        snap_length: u32,
        timeout: Duration,
    ) -> Result<CaptureReader, ObserveError> {
        if self.doorbell.is_none() {
            return Err(ObserveError::NotOffloading);
        }
        // The process takes the lock for a moment when it looks for a capture.
        let start = Instant::now();
        while fs::flock(&self.segment, FlockOperation::NonBlockingLockExclusive).is_err() {
            if start.elapsed() > timeout {
                return Err(ObserveError::Busy);
            }
            sleep(POLL_INTERVAL);
        }
        let reader = CaptureReader::new(Mapping::new(&self.segment)?, snap_length);
        self.report(timeout)?;
        Ok(reader)
    }

    /// Whether the process has exited, replaced its program or stopped offloading.
    pub fn has_ended(&self) -> bool {
        self.doorbell.as_ref().is_none_or(|doorbell| {
            let mut set = [PollFd::new(doorbell, PollFlags::empty())];
            poll(&mut set, Some(&Timespec::default())) == Ok(1)
        })
    }

    /// `None` if the report is older than `wanted`, or is being replaced.
    fn read(&self, wanted: u64) -> Result<Option<(Report, UdpReport)>, ObserveError> {
        let header = checked_header(&self.segment)?;
        if header.sequence < wanted || header.sequence % 2 == 1 {
            return Ok(None);
        }
        let len = header.report_len.saturating_add(header.udp_len);
        if len > MAX_REPORT_LEN {
            return Err(ObserveError::Damaged("its report has an impossible length"));
        }
        let mut bytes = vec![0; len as usize];
        layout::read_exact(&self.segment, &mut bytes, REPORT_AT)?;
        if Header::read(&self.segment)? != header {
            return Ok(None);
        }
        match bytes.split_at(header.report_len as usize) {
            (report, []) => Ok(Some((decode(report)?, UdpReport::default()))),
            (report, udp) => Ok(Some((decode(report)?, decode(udp)?))),
        }
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ObserveError> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(ObserveError::Damaged("its report cannot be decoded")),
    }
}

fn checked_header(segment: &OwnedFd) -> Result<Header, ObserveError> {
    match Header::read(segment)? {
        Header { magic, .. } if magic != MAGIC => Err(ObserveError::Foreign),
        Header { version, .. } if version != VERSION => Err(ObserveError::Version(version)),
        header => Ok(header),
    }
}

/// Looks before it opens, since the number may have come to mean a device or a file on disk.
/// Also returns the owner.
pub(super) fn open_as(
    path: &str,
    kind: FileType,
    access: OFlags,
) -> Result<(OwnedFd, u32), ObserveError> {
    let handle = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let status = fs::fstat(&handle)?;
    let is_on_disk = kind == FileType::RegularFile && status.st_nlink != 0;
    if FileType::from_raw_mode(status.st_mode) != kind || is_on_disk {
        return Err(ObserveError::Foreign);
    }
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = fs::open(
        format!("/proc/self/fd/{}", handle.as_raw_fd()),
        flags,
        Mode::empty(),
    )?;
    Ok((file, status.st_uid))
}
