//! Looks into the queue of the kernel's socket, without taking from it.

use std::ffi::c_int;
use std::hash::BuildHasher;
use std::io::IoSliceMut;
use std::os::fd::RawFd;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::io::{Errno, Result};

use crate::sys::kernel;
use crate::sys::message::{self, Message};
use crate::transport::control::software_stamp;
use crate::udp::address::End;
use crate::udp::lane::Datagram;

const LONGEST_DATAGRAM: usize = 1 << 16;

fn set_offset(fd: RawFd, offset: c_int) -> Result<()> {
    kernel::set_option(
        fd,
        libc::SOL_SOCKET,
        libc::SO_PEEK_OFF,
        &offset.to_ne_bytes(),
    )
}

fn peek(fd: RawFd, room: &mut [u8]) -> Result<Message> {
    let flags = libc::MSG_PEEK | libc::MSG_TRUNC;
    message::receive(fd, &mut [IoSliceMut::new(room)], &mut [], flags)
}

/// Whether it has datagrams, and no error that a peek would take from the program.
pub fn can_peek(fd: RawFd, hears_errors: bool) -> bool {
    let events = kernel::ready_events(fd, libc::POLLIN);
    events & libc::POLLIN != 0 && !(hears_errors && events & libc::POLLERR != 0)
}

/// How many bytes of payload it holds, or zero if it [cannot say](can_peek). It also has the kernel
/// stamp those that follow.
pub fn mark(fd: RawFd, hears_errors: bool) -> Result<usize> {
    let _ = message::last_stamp(fd);
    if !can_peek(fd, hears_errors) {
        return Ok(0);
    }
    let has_byte = |offset: usize| {
        // An empty datagram shows only to the first peek that meets it.
        let mut lengths = std::iter::repeat_with(|| {
            (set_offset(fd, offset as c_int).and_then(|()| peek(fd, &mut []))).map(|it| it.len)
        });
        lengths
            .find(|len| *len != Ok(0))
            .is_some_and(|len| len.is_ok())
    };
    let (mut low, mut high) = (0, 64);
    while high < 1 << 30 && has_byte(high) {
        (low, high) = (high + 1, 2 * high);
    }
    while low < high {
        let middle = (low + high) / 2;
        match has_byte(middle) {
            true => low = middle + 1,
            false => high = middle,
        }
    }
    set_offset(fd, -1)?;
    Ok(low)
}

/// Takes from `datagrams` those that the kernel has queued beyond `mark`. That costs the socket
/// its pending error, which is better than to repeat them.
pub fn strike_out(fd: RawFd, mark: usize, datagrams: &mut Vec<Datagram>) -> Result<()> {
    if datagrams.is_empty() || !can_peek(fd, false) {
        return Ok(());
    }
    let name = |source: End, payload: &[u8]| FxBuildHasher.hash_one((source, payload));
    let (mut queued, mut room) = (
        FxHashMap::<u64, usize>::default(),
        vec![0; LONGEST_DATAGRAM],
    );
    set_offset(fd, mark as c_int)?;
    // Each peek moves the offset on. The bound is for a sender that keeps up with us.
    for _ in 0..2 * datagrams.len() + 1024 {
        let (len, source) = match peek(fd, &mut room) {
            Ok(Message {
                len,
                source: Some(source),
                ..
            }) => (len, source),
            Err(Errno::AGAIN) => break,
            _ => continue,
        };
        *queued
            .entry(name(source.into(), &room[..len.min(room.len())]))
            .or_default() += 1;
    }
    datagrams.retain(
        |it| match queued.get_mut(&name(it.header.source(), &it.payload)) {
            Some(count @ 1..) => {
                *count -= 1;
                false
            }
            _ => true,
        },
    );
    set_offset(fd, -1)
}

/// Whether the kernel's first datagram had come by then. One without a stamp is taken to have.
/// An error is the socket's, and no longer pending.
pub fn has_older(fd: RawFd, than: crate::sys::Instant) -> Result<bool> {
    let (monotonic, wall) = crate::sys::now_and_wall_nanos();
    let (now, age) = (
        Duration::from_nanos(wall),
        monotonic.saturating_duration_since(than),
    );
    let mut control = [0; 128];
    let first = match message::receive(fd, &mut [], &mut control, libc::MSG_PEEK) {
        Err(Errno::AGAIN) => return Ok(false),
        outcome => outcome?,
    };
    // A socket with a timestamp option has it only in a message.
    let stamp =
        software_stamp(&control[..first.control_len]).or_else(|| message::last_stamp(fd).ok());
    // The kernel gives the present for a datagram without one.
    let stamp = stamp.filter(|&stamp| stamp < now);
    Ok(stamp.is_none_or(|stamp| now - stamp >= age))
}
