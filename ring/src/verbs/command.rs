//! Creating and destroying a rule by the kernel's own commands, without libibverbs.
//!
//! libibverbs can create a rule only in the process that made the queue pair. The kernel takes the
//! `ioctl` from any holder of the descriptor, and checks that caller's capabilities.

use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use syscalls::Sysno;

use super::abi::{self, Attribute, CommandHeader, CreateFlowCommand};
use super::flow::Specs;
use crate::steering::Pattern;
use crate::{DeviceRule, syscall};

/// The drivers that have such rules. The kernel answers `EINVAL` unless a command names the right one.
const DRIVERS: [u32; 2] = [abi::RDMA_DRIVER_MLX5, abi::RDMA_DRIVER_MLX4];

/// Whether the descriptor is a kernel's device that takes these commands.
pub fn are_taken(device: BorrowedFd<'_>) -> bool {
    // SAFETY: with no buffers, the kernel only answers that they are too short.
    unsafe { invoke(device, abi::IB_USER_VERBS_EX_CMD_CREATE_FLOW, []) == Err(Errno::NOSPC) }
}

/// Gives the kernel's handle for the rule.
pub fn create_flow<R>(device: BorrowedFd<'_>, rule: &DeviceRule<R>) -> Result<u32>
where
    Pattern: for<'a> TryFrom<&'a R>,
{
    /// The specs follow the command with no gap.
    #[repr(C)]
    struct Request(CreateFlowCommand, [u8; Specs::LONGEST]);

    let pattern = Pattern::try_from(&rule.rule).or(Err(Errno::INVAL))?;
    let specs = Specs::new(rule.station, &pattern);
    let (num_of_specs, specs) = (specs.count(), specs.for_the_kernel());
    let command = CreateFlowCommand {
        qp_handle: rule.pair,
        size: specs.len() as u16,
        priority: super::flow::priority(rule.station, &pattern),
        flags: super::flow::flags(&pattern),
        num_of_specs,
        port: rule.port,
        ..CreateFlowCommand::default()
    };
    let mut request = Request(command, [0; Specs::LONGEST]);
    request.1[..specs.len()].copy_from_slice(&specs);
    let len = size_of::<CreateFlowCommand>() + specs.len();
    // A mask of optional fields, and the handle.
    let mut response = [0u32; 2];
    let buffers = [
        Attribute::new(abi::UVERBS_ATTR_CORE_IN, len, &raw const request as u64),
        Attribute::new(abi::UVERBS_ATTR_CORE_OUT, 8, &raw mut response as u64),
    ];
    // SAFETY: both buffers are as long as stated.
    unsafe { invoke(device, abi::IB_USER_VERBS_EX_CMD_CREATE_FLOW, buffers) }?;
    Ok(response[1])
}

/// Needs no privilege.
pub fn destroy_flow(device: BorrowedFd<'_>, handle: u32) -> Result<()> {
    // An empty mask of optional fields, and the handle. Eight bytes travel in the attribute itself.
    let mut request = [0; 8];
    request[4..].copy_from_slice(&handle.to_ne_bytes());
    let request = Attribute::new(abi::UVERBS_ATTR_CORE_IN, 8, u64::from_ne_bytes(request));
    // SAFETY: the attribute points to nothing.
    unsafe { invoke(device, abi::IB_USER_VERBS_EX_CMD_DESTROY_FLOW, [request]) }
}

/// # Safety
/// What `buffers` point to must be valid for the command.
unsafe fn invoke<const N: usize>(
    device: BorrowedFd<'_>,
    command: u32,
    buffers: [Attribute; N],
) -> Result<()> {
    #[repr(C)]
    struct Call<const N: usize>(CommandHeader, Attribute, [Attribute; N]);

    let command = abi::IB_USER_VERBS_CMD_FLAG_EXTENDED | command;
    let command = Attribute::new(abi::UVERBS_ATTR_WRITE_CMD, 8, command.into());
    for driver_id in DRIVERS {
        let header = CommandHeader {
            length: size_of::<Call<N>>() as u16,
            object_id: abi::UVERBS_OBJECT_DEVICE,
            method_id: abi::UVERBS_METHOD_INVOKE_WRITE,
            num_attrs: 1 + N as u16,
            driver_id,
            ..CommandHeader::default()
        };
        let mut call = Call(header, command, buffers);
        let (request, call) = (abi::RDMA_VERBS_IOCTL as usize, &raw mut call as usize);
        // SAFETY: the header counts the attributes that follow it; the caller promises the rest.
        match unsafe { syscall::call(Sysno::ioctl, [syscall::number(device), request, call]) } {
            Err(Errno::INVAL) => {}
            outcome => return outcome.map(drop),
        }
    }
    Err(Errno::INVAL)
}
