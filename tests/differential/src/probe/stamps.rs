//! `recvmsg` and `sendmsg` with timestamps.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use super::call::Outcome;
use super::socket::Socket;
use super::sys::*;

/// What `recvmsg` gave. It prints all but the times and the packet.
pub struct Stamped {
    pub bytes: Vec<u8>,
    pub flags: c_int,
    pub name_len: socklen_t,
    /// The level, type and data of each control message.
    pub control: Vec<(c_int, c_int, Vec<u8>)>,
}

pub fn wall_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().expect("a later time")
}

/// When `action` began and ended. The start is in whole microseconds, as some stamps are.
pub fn span(action: impl FnOnce()) -> RangeInclusive<Duration> {
    let start = Duration::from_micros(wall_time().as_micros() as u64);
    action();
    start..=wall_time()
}

/// The times in a control message, if it is of a kind that has any.
fn times((level, kind, data): &(c_int, c_int, Vec<u8>)) -> Option<Vec<Duration>> {
    let unit = match (*level, *kind) {
        (SOL_SOCKET, SO_TIMESTAMP | SO_TIMESTAMP_NEW) => 1000,
        (SOL_SOCKET, SO_TIMESTAMPNS | SO_TIMESTAMPNS_NEW) => 1,
        (SOL_SOCKET, SO_TIMESTAMPING | SO_TIMESTAMPING_NEW) => 1,
        _ => return None,
    };
    let time = |pair: &[u8; 16]| {
        let [seconds, fraction] = [0, 1].map(|at| u64::from_ne_bytes(pair.as_chunks().0[at]));
        Duration::from_secs(seconds) + Duration::from_nanos(fraction * unit)
    };
    Some(data.as_chunks().0.iter().map(time).collect())
}

impl Stamped {
    /// The first software stamp.
    #[track_caller]
    pub fn time(&self) -> Duration {
        self.control.iter().find_map(times).expect("a stamp")[0]
    }

    /// The `ee_info` and `ee_data` of an entry of the error queue.
    #[track_caller]
    pub fn point_and_id(&self) -> (&'static str, u32) {
        let is_error = |it: &&(_, _, _)| {
            [(SOL_IP, IP_RECVERR), (SOL_IPV6, IPV6_RECVERR)].contains(&(it.0, it.1))
        };
        let data = &self.control.iter().find(is_error).expect("an error").2;
        let word = |at: usize| u32::from_ne_bytes(data.as_chunks().0[at]);
        (["sent", "scheduled", "acked"][word(2) as usize], word(3))
    }
}

impl fmt::Debug for Stamped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, flags, name_len) = (self.bytes.len(), self.flags, self.name_len);
        write!(formatter, "{len} bytes, flags {flags:#x}, name {name_len}")?;
        for message @ (level, kind, data) in &self.control {
            write!(formatter, "; {level}/{kind} of {}: ", data.len())?;
            match times(message) {
                Some(times) => (times.iter().map(|time| !time.is_zero()))
                    .try_for_each(|is_set| write!(formatter, "{}", u8::from(is_set)))?,
                None => write!(formatter, "{data:x?}")?,
            }
        }
        Ok(())
    }
}

impl Socket {
    pub fn set_timestamping(&self, flags: u32) -> Outcome {
        self.set(SOL_SOCKET, SO_TIMESTAMPING, flags as c_int)
    }

    pub fn recv_stamped(&self, len: usize, flags: c_int) -> Result<Stamped, Outcome> {
        self.recv_with_control(len, 512, flags)
    }

    /// With `room` bytes for control messages.
    pub fn recv_with_control(
        &self,
        len: usize,
        room: usize,
        flags: c_int,
    ) -> Result<Stamped, Outcome> {
        let (mut bytes, mut control, mut name) = (vec![0; len], vec![0_u8; room], [0_u8; 128]);
        let parts = [vector_mut(&mut bytes)];
        let mut header = message(&parts);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), room);
        (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), 128);
        let outcome = call!(recvmsg(self.fd, &raw mut header, flags));
        bytes.truncate(outcome.count().ok_or(outcome)?);
        let (mut rest, mut messages) = (&control[..header.msg_controllen], Vec::new());
        while let Some(head) = rest.first_chunk::<16>() {
            let len = usize::from_ne_bytes(head.as_chunks().0[0]);
            let [level, kind] = [2, 3].map(|at| c_int::from_ne_bytes(head.as_chunks().0[at]));
            messages.push((level, kind, rest[16..len].to_vec()));
            rest = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
        }
        Ok(Stamped {
            bytes,
            flags: header.msg_flags,
            name_len: header.msg_namelen,
            control: messages,
        })
    }

    /// Waits for an entry of the error queue, and takes it.
    #[track_caller]
    pub fn next_stamp(&self) -> Stamped {
        self.wait_for(0);
        self.recv_stamped(2000, MSG_ERRQUEUE).expect("an entry")
    }

    /// Empties the error queue.
    pub fn queued_stamps(&self) -> Vec<Stamped> {
        std::iter::from_fn(|| self.recv_stamped(2000, MSG_ERRQUEUE).ok()).collect()
    }

    /// Sends with a control message at `SOL_SOCKET` for each type and value.
    pub fn send_with(&self, bytes: &[u8], messages: &[(c_int, u32)]) -> Outcome {
        let encode =
            |&(kind, value): &(c_int, u32)| [20, 0, SOL_SOCKET as u32, kind as u32, value, 0];
        let mut control: Vec<u32> = messages.iter().flat_map(encode).collect();
        let parts = [vector(bytes)];
        let mut header = message(&parts);
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&control[..]);
        call!(sendmsg(self.fd, &raw const header, 0))
    }
}
