//! The table of commands, and those for a context's simple objects.
//!
//! Objects, methods and attributes are numbered in `<rdma/ib_user_ioctl_cmds.h>` and
//! `<rdma/mlx5_user_ioctl_cmds.h>`, and wrapped commands in `<rdma/ib_user_verbs.h>`.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use super::abi::{CORE_IN, CORE_OUT, PROVIDER_OUT, RegionRequest, WRITE_COMMAND};
use super::request::Request;
use super::{flows, queries, queues};
use crate::card::{Channel, Context, Device, Doorbells, Region};
use crate::journal::Journal;
use crate::options::Options;
use crate::program::{Listener, Notification};

pub const GET_CONTEXT: &str = "get_context";

/// One command in progress.
pub struct Command<'a> {
    pub options: &'a Options,
    pub journal: &'a Journal,
    pub listener: &'a Listener,
    pub notification: Notification,
    pub request: Request,
    pub device: &'a mut Device,
    /// Its context's.
    pub identity: (u64, u64),
    /// For the object that it makes.
    pub handle: u32,
    /// The bytes that the caller's process has pinned.
    pub pinned: u64,
    /// How long the firmware takes over it.
    pub charge: Duration,
}

type Handler = fn(&mut Command<'_>) -> Result<()>;

pub fn find(request: &Request) -> Result<(&'static str, Handler)> {
    const DEVICE: u16 = 0;
    const COMPLETION_QUEUE: u16 = 3;
    const QUEUE_PAIR: u16 = 4;
    const ASYNC_EVENT: u16 = 16;
    const UAR: u16 = 0x1008;
    Ok(match (request.object, request.method) {
        (DEVICE, 0) => return find_wrapped(request),
        (DEVICE, 2) => ("query_port", queries::port),
        (DEVICE, 3) => (GET_CONTEXT, queries::context),
        (DEVICE, 5) => ("query_gid_table", queries::gid_table),
        (DEVICE, 6) => ("query_gid", queries::gid),
        (COMPLETION_QUEUE, 0) => ("create_cq", queues::create_completion_queue),
        (COMPLETION_QUEUE, 1) => ("destroy_cq", queues::destroy_completion_queue),
        (QUEUE_PAIR, 0) => ("create_qp", queues::create_pair),
        (QUEUE_PAIR, 1) => ("destroy_qp", queues::destroy_pair),
        (ASYNC_EVENT, 0) => ("alloc_async_event", create_async_channel),
        (UAR, 0x1000) => ("alloc_uar", allocate_doorbells),
        (UAR, 0x1001) => ("destroy_uar", free_doorbells),
        (1, 0) => ("dealloc_pd", |it| free_domain(it, it.request.handle(0)?)),
        (7, 1) => ("dereg_mr", |it| deregister(it, it.request.handle(0)?)),
        (9, 0) => ("destroy_flow", |it| {
            flows::destroy(it, it.request.handle(0)?)
        }),
        _ => return Err(Errno::PROTONOSUPPORT),
    })
}

fn find_wrapped(request: &Request) -> Result<(&'static str, Handler)> {
    const EXTENDED: u64 = 1 << 31;
    let command = request.number(WRITE_COMMAND)?;
    if request.len(WRITE_COMMAND) != size_of::<u64>() {
        return Err(Errno::INVAL);
    }
    // libibverbs asks for this error, to learn that commands can be wrapped.
    if request.len(CORE_IN) == 0 {
        return Err(Errno::NOSPC);
    }
    Ok(match (command & EXTENDED != 0, command & !EXTENDED) {
        (_, 1) => ("query_device", queries::device),
        (false, 3) => ("alloc_pd", allocate_domain),
        (false, 4) => ("dealloc_pd", |it| {
            free_domain(it, it.request.input(CORE_IN)?)
        }),
        (false, 9) => ("reg_mr", register),
        (false, 13) => ("dereg_mr", |it| deregister(it, it.request.input(CORE_IN)?)),
        (false, 17) => ("create_comp_channel", create_channel),
        (_, 26) => ("modify_qp", queues::modify_pair),
        (true, 50) => ("create_flow", flows::create),
        (true, 51) => ("destroy_flow", flows::destroy_wrapped),
        _ => return Err(Errno::OPNOTSUPP),
    })
}

impl Command<'_> {
    pub fn context(&mut self) -> &mut Context {
        let context = self.device.contexts.get_mut(&self.identity);
        context.expect("a command has a context")
    }

    /// The kernel asks this of the calling thread, at each raw queue pair and each rule.
    pub fn require_net_raw(&self) -> Result<()> {
        let is_capable = self.notification.caller.is_capable(CapabilitySet::NET_RAW);
        is_capable.then_some(()).ok_or(Errno::PERM)
    }

    /// Checks that the caller may pin `bytes` more.
    pub fn pin(&mut self, bytes: u64) -> Result<()> {
        let caller = self.notification.caller;
        // A kernel would pin the caller's memory, but the model reaches only the opener's.
        if caller.process() != Some(self.context().process) {
            return Err(Errno::OPNOTSUPP);
        }
        match caller.locked_memory_limit() {
            Some(limit) if self.pinned.saturating_add(bytes) > limit => Err(Errno::NOMEM),
            _ => Ok(()),
        }
    }

    fn give(&self, file: OwnedFd) -> Result<u32> {
        let number = self.listener.give(self.notification, file, None)?;
        Ok(number as u32)
    }
}

fn create_async_channel(command: &mut Command<'_>) -> Result<()> {
    const DESCRIPTOR: u16 = 0;
    let (channel, reader) = Channel::for_async_events()?;
    let number = command.give(reader)?;
    command.context().async_channel.get_or_insert(channel);
    command.request.output_handle(DESCRIPTOR, number)
}

fn create_channel(command: &mut Command<'_>) -> Result<()> {
    let (channel, reader) = Channel::for_completions()?;
    let number = command.give(reader)?;
    let channels = &mut command.context().channels;
    channels.retain(|channel| !channel.is_abandoned());
    channels.push(channel);
    command.request.output(CORE_OUT, &number)
}

fn allocate_doorbells(command: &mut Command<'_>) -> Result<()> {
    const HANDLE: u16 = 0x1000;
    const MMAP_OFFSET: u16 = 0x1002;
    const MMAP_LENGTH: u16 = 0x1003;
    const PAGE_ID: u16 = 0x1004;
    let page = command.context().doorbells.allocate()?;
    let request = &command.request;
    request.output(MMAP_OFFSET, &((page * Doorbells::PAGE) as u64))?;
    request.output(MMAP_LENGTH, &(Doorbells::PAGE as u32))?;
    request.output(PAGE_ID, &(page as u32))?;
    request.output_handle(HANDLE, page as u32)
}

fn free_doorbells(command: &mut Command<'_>) -> Result<()> {
    const HANDLE: u16 = 0x1000;
    let page = command.request.handle(HANDLE)?;
    command.context().doorbells.free(page as usize)
}

fn allocate_domain(command: &mut Command<'_>) -> Result<()> {
    let handle = command.handle;
    command.context().domains.insert(handle);
    command.request.output(PROVIDER_OUT, &handle)?;
    command.request.output(CORE_OUT, &handle)
}

fn free_domain(command: &mut Command<'_>, domain: u32) -> Result<()> {
    let context = command.context();
    if context.regions.values().any(|it| it.domain == domain)
        || context.pairs.values().any(|it| it.domain == domain)
    {
        return Err(Errno::BUSY);
    }
    context.domains.take(&domain).map(drop).ok_or(Errno::NOENT)
}

fn register(command: &mut Command<'_>) -> Result<()> {
    const LOCAL_WRITE: u32 = 1;
    let wish: RegionRequest = command.request.input(CORE_IN)?;
    let end = wish.hca_va.checked_add(wish.length).ok_or(Errno::INVAL)?;
    if wish.length == 0 || !command.context().domains.contains(&wish.pd_handle) {
        return Err(Errno::INVAL);
    }
    command.pin(wish.length)?;
    let (key, context) = (command.handle, command.context());
    for address in [wish.start, wish.start.saturating_add(wish.length - 1)] {
        context.memory.get::<u8>(address)?;
    }
    let region = Region {
        domain: wish.pd_handle,
        addresses: wish.hca_va..end,
        start: wish.start,
        is_writable: wish.access_flags & LOCAL_WRITE != 0,
    };
    context.regions.insert(key, region);
    // The handle, the local key and the remote key.
    command.request.output(CORE_OUT, &[key; 3])
}

fn deregister(command: &mut Command<'_>, key: u32) -> Result<()> {
    let region = command.context().regions.remove(&key);
    region.map(drop).ok_or(Errno::NOENT)
}
