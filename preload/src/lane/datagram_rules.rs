//! Adds and removes a lane's rules for UDP, together with those that silence the kernel.
//!
//! A rule reaches the ring before the kernel is silenced, and leaves it after. So no datagram is lost,
//! but between the two halves both the ring and the kernel's socket get each one.
//!
//! A ring that [hides its frames](Lane::hides_frames) has no such time, and the kernel is not silenced
//! for it at all: its socket is the right place for whatever the ring misses.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use warmwire_ring::{DatagramRule, SteerError};

use super::Lane;
use crate::sys::kernel;
use crate::sys::sync::Mutex;

impl Lane {
    /// Adds all of the rules or none. A rule that is added twice must be removed twice. The caller
    /// does not hold the lane's lock.
    ///
    /// `sockets`, 250 at most, are the bound UDP sockets that prove the right to the ports. A connected
    /// one proves only its flow, and a group needs none. Nothing keeps them open.
    pub fn add_datagram_rules(
        &self,
        sockets: &[BorrowedFd<'_>],
        rules: &[DatagramRule],
    ) -> io::Result<()> {
        self.steer_datagrams(sockets, rules)?;
        (self.silence_datagrams(sockets, rules)).inspect_err(|_| self.unsteer_datagrams(rules))
    }

    /// After a failure the kernel is still silenced, so the rules stay.
    pub fn remove_datagram_rules(&self, rules: &[DatagramRule]) -> io::Result<()> {
        self.unsilence_datagrams(rules)?;
        self.unsteer_datagrams(rules);
        Ok(())
    }

    /// The first half of [`add_datagram_rules`](Self::add_datagram_rules). On return the ring gets
    /// every datagram, and the kernel does too unless the ring [hides them](Self::hides_frames).
    pub fn steer_datagrams(
        &self,
        sockets: &[BorrowedFd<'_>],
        rules: &[DatagramRule],
    ) -> io::Result<()> {
        if rules.is_empty() {
            return Ok(());
        } else if !self.host.privileges.net_admin {
            let cause = "offloading UDP needs CAP_NET_ADMIN";
            return Err(io::Error::new(ErrorKind::PermissionDenied, cause));
        }
        let mut steering = self.steering.lock();
        let outcome = (self.host.proofs).lend(sockets, || steering.add_datagrams(rules));
        outcome.map_err(|error| match &error {
            SteerError::Refused { source, .. } => io::Error::new(source.kind(), error),
            _ => io::Error::other(error),
        })
    }

    /// The second half. On return the kernel gets no more, except for groups and fragments. It fails
    /// with [`ErrorKind::AddrInUse`] if another process has silenced one of the rules.
    pub fn silence_datagrams(
        &self,
        sockets: &[BorrowedFd<'_>],
        rules: &[DatagramRule],
    ) -> io::Result<()> {
        match self.hides_frames() {
            true => Ok(()),
            false => (self.host.keeper).silence_datagrams(self.interface.index, sockets, rules),
        }
    }

    /// Undoes [`silence_datagrams`](Self::silence_datagrams), ignoring unknown rules. It is the first
    /// half of [`remove_datagram_rules`](Self::remove_datagram_rules).
    pub fn unsilence_datagrams(&self, rules: &[DatagramRule]) -> io::Result<()> {
        match self.hides_frames() {
            true => Ok(()),
            false => (self.host.keeper).unsilence_datagrams(self.interface.index, rules),
        }
    }

    /// Undoes [`steer_datagrams`](Self::steer_datagrams), ignoring unknown rules.
    pub fn unsteer_datagrams(&self, rules: &[DatagramRule]) {
        if !rules.is_empty() {
            self.steering.lock().remove_datagrams(rules);
        }
    }
}

/// The sockets whose rules are being steered just now. A ring's steering knows nothing of sockets,
/// but where the keeper installs its rules, it must show them.
#[derive(Default)]
pub struct Proofs(Mutex<Vec<RawFd>>);

impl Proofs {
    fn lend<T>(&self, sockets: &[BorrowedFd<'_>], steer: impl FnOnce() -> T) -> T {
        let numbers = || sockets.iter().map(AsRawFd::as_raw_fd);
        self.0.lock().extend(numbers());
        let outcome = steer();
        let mut lent = self.0.lock();
        for number in numbers() {
            if let Some(at) = lent.iter().position(|&it| it == number) {
                lent.swap_remove(at);
            }
        }
        outcome
    }

    /// The lock keeps each lender, and so its sockets, until `request` is over.
    pub fn show<T>(&self, request: impl FnOnce(&[BorrowedFd<'_>]) -> T) -> T {
        let lent = self.0.lock();
        request(&Vec::from_iter(lent.iter().copied().map(kernel::borrow)))
    }
}
