//! `struct tcp_info`.

use std::os::fd::RawFd;
use std::time::Duration;

use warmwire_stack::{Info, State};

use crate::sys::kernel;

/// The kernel's structure in a buffer with room for any, and its length.
fn from_kernel(fd: RawFd) -> (Vec<u8>, usize) {
    let mut bytes = vec![0; 512];
    let len = kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut bytes).unwrap_or(0);
    (bytes, len)
}

/// Adds the connections that wait on the lanes to the length of the kernel's queue.
pub fn of_listener(fd: RawFd, waiting: usize) -> Vec<u8> {
    let (mut bytes, len) = from_kernel(fd);
    if let Some(queued) = bytes[24..].first_chunk_mut() {
        *queued = (u32::from_ne_bytes(*queued) + waiting as u32).to_ne_bytes();
    }
    bytes.truncate(len);
    bytes
}

/// Writes over the placeholder's own structure, which has this kernel's length and the defaults.
pub fn encode(info: &Info, placeholder: RawFd) -> Vec<u8> {
    let (mut bytes, len) = from_kernel(placeholder);
    let micros = |duration: Duration| duration.as_micros() as u32;
    let millis = |duration: Duration| duration.as_millis() as u32;
    let state = if info.state == State::TimeWait {
        State::Closed
    } else {
        info.state
    };
    let options = [
        info.timestamps,
        info.sack,
        info.window_scale.is_some(),
        info.ecn,
    ];
    let scale = info.window_scale.unwrap_or_default();
    bytes[..7].copy_from_slice(&[
        state as u8,
        info.phase as u8,
        info.timeouts,
        info.probes,
        info.timeouts,
        (0..)
            .zip(options)
            .map(|(bit, is_on)| u8::from(is_on) << bit)
            .sum(),
        scale.send | scale.receive << 4,
    ]);
    // By offset in linux/tcp.h.
    let words = [
        (8, micros(info.rto)),
        (16, info.send_mss),
        (20, info.receive_mss),
        (24, info.unacknowledged),
        (28, info.sacked),
        (32, info.lost),
        (44, millis(info.since_data_sent)),
        (52, millis(info.since_data_received)),
        (56, millis(info.since_ack_received)),
        (60, info.path_mtu),
        (64, info.receive_window),
        (68, micros(info.rtt)),
        (72, micros(info.rtt_variance)),
        (76, info.slow_start_threshold),
        (80, info.congestion_window),
        (84, info.advertised_mss),
        (96, info.receive_buffer as u32),
        (100, info.total_retransmits),
        (136, info.segments_out),
        (140, info.segments_in),
        (144, info.unsent as u32),
        (148, micros(info.min_rtt)),
        (228, info.send_window),
        (232, info.receive_window),
    ];
    for (offset, word) in words {
        bytes[offset..][..4].copy_from_slice(&word.to_ne_bytes());
    }
    for (offset, count) in [
        (120, info.bytes_acknowledged),
        (128, info.bytes_received),
        (200, info.bytes_sent),
    ] {
        bytes[offset..][..8].copy_from_slice(&count.to_ne_bytes());
    }
    bytes.truncate(len);
    bytes
}
