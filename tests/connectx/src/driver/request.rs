//! One `RDMA_VERBS_IOCTL`: a header that names a method of an object, and a list of attributes.

use std::mem::offset_of;

use bytemuck::Pod;
use rustix::io::{Errno, Result};

use super::abi::{Attribute, DRIVER_MLX5, Header};
use crate::program::Memory;

const VALID_OUTPUT: u16 = 2;

pub struct Request {
    /// The caller's, which need not be that of the process that opened the device.
    memory: Memory,
    pub object: u16,
    pub method: u16,
    /// Each with its address.
    attributes: Vec<(u64, Attribute)>,
}

impl Request {
    pub fn read(memory: Memory, address: u64) -> Result<Self> {
        let header: Header = memory.get(address)?;
        let offset = |index: u16| size_of::<Header>() + usize::from(index) * size_of::<Attribute>();
        if usize::from(header.length) != offset(header.num_attrs) {
            return Err(Errno::INVAL);
        }
        if (header.reserved1, header.reserved2) != (0, 0) {
            return Err(Errno::PROTONOSUPPORT);
        }
        if header.driver_id != DRIVER_MLX5 {
            return Err(Errno::INVAL);
        }
        let attributes = (0..header.num_attrs)
            .map(|index| address + offset(index) as u64)
            .map(|address| Ok((address, memory.get(address)?)))
            .collect::<Result<_>>()?;
        Ok(Self {
            memory,
            object: header.object_id,
            method: header.method_id,
            attributes,
        })
    }

    fn find(&self, id: u16) -> Result<(u64, Attribute)> {
        let found = self.attributes.iter().find(|(_, it)| it.attr_id == id);
        found.copied().ok_or(Errno::INVAL)
    }

    /// The length of an attribute's buffer; 0 if there is none.
    pub fn len(&self, id: u16) -> usize {
        self.find(id).map_or(0, |(_, it)| it.len.into())
    }

    /// A handle, descriptor, constant or other number of up to eight bytes.
    pub fn number(&self, id: u16) -> Result<u64> {
        let (_, Attribute { len, data, .. }) = self.find(id)?;
        Ok(match len {
            1..8 => data & ((1 << (8 * len)) - 1),
            _ => data,
        })
    }

    pub fn handle(&self, id: u16) -> Result<u32> {
        self.number(id)?.try_into().or(Err(Errno::NOENT))
    }

    /// Up to eight bytes lie in the attribute itself, and more where it points.
    pub fn bytes(&self, id: u16) -> Result<Vec<u8>> {
        let (_, Attribute { len, data, .. }) = self.find(id)?;
        let mut bytes = data.to_ne_bytes().to_vec();
        bytes.resize(len.into(), 0);
        if len > 8 {
            self.memory.read(data, &mut bytes)?;
        }
        Ok(bytes)
    }

    /// The start of an input. Newer libraries append fields.
    pub fn input<T: Pod>(&self, id: u16) -> Result<T> {
        split_off(&mut &self.bytes(id)?[..])
    }

    /// Writes as much of `value` as the caller has room for.
    pub fn output<T: Pod>(&self, id: u16, value: &T) -> Result<()> {
        let (address, attribute) = self.find(id)?;
        let bytes = bytemuck::bytes_of(value);
        let len = bytes.len().min(attribute.len.into());
        self.memory.write(attribute.data, &bytes[..len])?;
        let flags = (attribute.flags | VALID_OUTPUT).to_ne_bytes();
        (self.memory).write(address + offset_of!(Attribute, flags) as u64, &flags)
    }

    /// Gives the caller the handle or descriptor of a new object.
    pub fn output_handle(&self, id: u16, handle: u32) -> Result<()> {
        let address = self.find(id)?.0 + offset_of!(Attribute, data) as u64;
        self.memory.write(address, &u64::from(handle).to_ne_bytes())
    }
}

/// Takes a struct from the front of `bytes`.
pub fn split_off<T: Pod>(bytes: &mut &[u8]) -> Result<T> {
    let front = bytes.split_off(..size_of::<T>()).ok_or(Errno::NOSPC)?;
    Ok(bytemuck::pod_read_unaligned(front))
}
