//! A process's memory, as the kernel and a card reach it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use rustix::io::{Errno, Result};

/// Stays tied to one address space: after an exit or an `exec`, every access fails.
pub struct Memory(File);

impl Memory {
    pub fn of(thread: u32) -> Result<Self> {
        let path = format!("/proc/{thread}/mem");
        let file = File::options().read(true).write(true).open(path);
        file.map(Self).or(Err(Errno::FAULT))
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.0.read_exact_at(bytes, address).or(Err(Errno::FAULT))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.0.write_all_at(bytes, address).or(Err(Errno::FAULT))
    }

    pub fn get<T: Pod>(&self, address: u64) -> Result<T> {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    /// A big-endian counter that the program may be changing. The kernel may copy it a byte at a
    /// time, so it is read until two readings agree.
    pub fn counter(&self, address: u64) -> Result<u32> {
        let mut last = self.get(address)?;
        loop {
            let again = self.get(address)?;
            if std::mem::replace(&mut last, again) == again {
                return Ok(u32::from_be(again));
            }
        }
    }
}
