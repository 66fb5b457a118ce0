//! The usual options of a connection, which its placeholder gets only when someone is to look at it.
//!
//! They then cost no system call, and the placeholder can be used again. Only values that the kernel
//! is sure to accept are put off.

use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use libc::*;

use super::options::{SocketOptions, integer};
use crate::sys::kernel;

struct Usual {
    option: (c_int, c_int),
    valid: RangeInclusive<c_int>,
    value: fn(&SocketOptions) -> c_int,
}

const ANY: RangeInclusive<c_int> = c_int::MIN..=c_int::MAX;

static USUAL: [Usual; 6] = [
    Usual {
        option: (IPPROTO_TCP, TCP_NODELAY),
        valid: ANY,
        value: |it| it.stack.no_delay.into(),
    },
    Usual {
        option: (IPPROTO_TCP, TCP_CORK),
        valid: ANY,
        value: |it| it.stack.cork.into(),
    },
    Usual {
        option: (SOL_SOCKET, SO_KEEPALIVE),
        valid: ANY,
        value: |it| it.stack.keepalive.is_some().into(),
    },
    Usual {
        option: (IPPROTO_TCP, TCP_KEEPIDLE),
        valid: 1..=32767,
        value: |it| it.keepalive.unwrap_or_default().idle.as_secs() as c_int,
    },
    Usual {
        option: (IPPROTO_TCP, TCP_KEEPINTVL),
        valid: 1..=32767,
        value: |it| it.keepalive.unwrap_or_default().interval.as_secs() as c_int,
    },
    Usual {
        option: (IPPROTO_TCP, TCP_KEEPCNT),
        valid: 1..=127,
        value: |it| it.keepalive.unwrap_or_default().probes as c_int,
    },
];

/// Which of them the program has set, and the placeholder lacks.
#[derive(Default)]
pub struct DeferredOptions(u8);

impl DeferredOptions {
    /// Notes a setting, unless the kernel must judge it.
    pub fn add(&mut self, option: (c_int, c_int), value: &[u8]) -> bool {
        let is_it = |it: &Usual| it.option == option && it.valid.contains(&integer(value, 0));
        let is_plain = value.len() == size_of::<c_int>();
        let found = USUAL.iter().position(|it| is_plain && is_it(it));
        found.map(|index| self.0 |= 1 << index).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub fn apply(self, options: &SocketOptions, fd: RawFd) {
        for (index, Usual { option, value, .. }) in USUAL.iter().enumerate() {
            if self.0 & (1 << index) != 0 {
                let _ = kernel::set_option(fd, option.0, option.1, &value(options).to_ne_bytes());
            }
        }
    }
}
