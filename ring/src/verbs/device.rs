//! An open device: what it can do, and what befalls it.

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;

use rustix::io::{Errno, Result};

use super::abi::{self, Zeroed};
use super::clock::Clock;
use super::fork::Owner;
use super::handle::{Handle, check};
use super::library::{self, Library};
use super::shield::Shield;

/// What verbs.h reaches through the context, in inline functions.
#[derive(Clone, Copy)]
pub struct Operations {
    pub poll_cq: abi::PollCq,
    pub req_notify_cq: abi::ReqNotifyCq,
    pub post_send: abi::Post<abi::SendWr>,
    pub post_recv: abi::Post<abi::RecvWr>,
    pub create_flow: abi::CreateFlow,
    pub destroy_flow: abi::Destroy<abi::Flow>,
    pub create_qp_ex: Option<abi::CreateQpEx>,
    create_cq_ex: Option<abi::CreateCqEx>,
    query_device_ex: abi::QueryDeviceEx,
}

/// What an error has made unusable, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    QueuePair,
    CompletionQueue,
    Device,
}

pub struct Device {
    pub context: Handle<abi::Context>,
    pub library: Library,
    pub operations: Operations,
    pub attributes: abi::DeviceAttrEx,
    /// Set if the provider is libmlx5.
    pub mlx5: Option<abi::InitObj>,
    pub clock: Option<Clock>,
    pub owner: Owner,
    /// Readable when [`take_damage`](Self::take_damage) has an event to fetch.
    pub events: RawFd,
}

impl Device {
    /// # Safety
    /// `device` must be in a list that has not been freed.
    pub unsafe fn open(library: Library, device: *mut abi::Device) -> Result<Self> {
        let owner = Owner::new()?;
        // SAFETY: the caller's promise.
        let mut context =
            unsafe { Handle::new((library.open_device)(device), library.close_device, &owner) }?;
        context.protect(|context| &mut context.cmd_fd);
        let events = context.protect_events(|context| &mut context.async_fd)?;
        let operations = Operations::of(&context).ok_or(Errno::OPNOTSUPP)?;
        let mut attributes = abi::DeviceAttrEx::zeroed();
        let size = std::mem::offset_of!(abi::DeviceAttrEx, unread);
        // SAFETY: the struct is longer than any version of it.
        check(unsafe {
            (operations.query_device_ex)(context.get(), ptr::null(), &mut attributes, size)
        })?;
        let clock = (library::mlx5_get_clock_info(operations.post_send)
            .zip(operations.create_cq_ex))
        .and_then(|(get_info, create_queue)| Clock::of(&context, get_info, create_queue));
        Ok(Self {
            clock,
            context,
            library,
            operations,
            attributes,
            mlx5: library::mlx5_init_obj(operations.post_send),
            owner,
            events,
        })
    }

    /// The descriptor through which the kernel takes this context's commands.
    pub fn commands(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is live, and holds the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.context.get()).cmd_fd) }
    }

    pub fn port(&self, port: u8) -> Result<abi::PortAttr> {
        let mut attributes = abi::PortAttr::zeroed();
        // SAFETY: the struct is as long as any version of it.
        check(unsafe { (self.library.query_port)(self.context.get(), port, &mut attributes) })?;
        Ok(attributes)
    }

    /// The addresses of all ports. Empty if the library is too old to tell.
    pub fn gids(&self) -> Result<Vec<abi::GidEntry>> {
        /// The kernel's answer has a 16-bit length.
        const MOST: usize = u16::MAX as usize / size_of::<abi::GidEntry>();
        let Some(query) = self.library.query_gid_table else {
            return Ok(Vec::new());
        };
        let mut room = 0;
        for port in 1..=self.attributes.orig_attr.phys_port_cnt {
            room += self.port(port)?.gid_tbl_len as usize;
        }
        let mut entries = vec![abi::GidEntry::zeroed(); room.clamp(1, MOST)];
        let size = size_of::<abi::GidEntry>();
        // SAFETY: the library writes no more entries than it is told of.
        let found = unsafe {
            query(
                self.context.get(),
                entries.as_mut_ptr(),
                entries.len(),
                0,
                size,
            )
        };
        check(-found.min(0) as i32)?;
        entries.truncate(found as usize);
        Ok(entries)
    }

    pub fn finishes_checksums(&self) -> bool {
        self.attributes.orig_attr.device_cap_flags & abi::DEVICE_RAW_IP_CSUM != 0
    }

    /// The most payload that the device cuts into segments; 0 if it cannot.
    pub fn segmentation_limit(&self) -> usize {
        let abi::TsoCaps {
            max_tso,
            supported_qpts,
        } = self.attributes.tso_caps;
        let able = supported_qpts & 1 << abi::QPT_RAW_PACKET != 0
            && self.finishes_checksums()
            && self.operations.create_qp_ex.is_some();
        if able { max_tso as usize } else { 0 }
    }

    /// Fetches all asynchronous events, and returns the worst. A port that flaps harms nothing.
    pub fn take_damage(&self) -> Option<Damage> {
        let _shield = Shield::raise();
        let mut worst = None;
        let mut event = abi::AsyncEvent::zeroed();
        // SAFETY: the context is live, and its descriptor does not block.
        while unsafe { (self.library.get_async_event)(self.context.get(), &mut event) } == 0 {
            worst = worst.max(match event.event_type {
                abi::EVENT_QP_FATAL | abi::EVENT_QP_REQ_ERR | abi::EVENT_QP_ACCESS_ERR => {
                    Some(Damage::QueuePair)
                }
                abi::EVENT_CQ_ERR => Some(Damage::CompletionQueue),
                abi::EVENT_DEVICE_FATAL => Some(Damage::Device),
                _ => None,
            });
            // SAFETY: it was just fetched. Left unacknowledged, it would block a destruction.
            unsafe { (self.library.ack_async_event)(&mut event) };
        }
        worst
    }
}

impl Operations {
    /// `None` if the provider lacks one that raw frames need.
    fn of(context: &Handle<abi::Context>) -> Option<Self> {
        let context = context.get();
        // SAFETY: the context is live. `abi_compat` says that `sz` precedes it, and `sz` how much more.
        let (plain, extended) = unsafe {
            let needed = size_of::<abi::Extensions>() + size_of::<abi::Context>();
            if (*context).abi_compat != usize::MAX || context.cast::<usize>().sub(1).read() < needed
            {
                return None;
            }
            (
                &(*context).ops,
                context.cast::<abi::Extensions>().sub(1).read(),
            )
        };
        Some(Self {
            poll_cq: plain.poll_cq?,
            req_notify_cq: plain.req_notify_cq?,
            post_send: plain.post_send?,
            post_recv: plain.post_recv?,
            create_flow: extended.ibv_create_flow?,
            destroy_flow: extended.ibv_destroy_flow?,
            create_qp_ex: extended.create_qp_ex,
            create_cq_ex: extended.create_cq_ex,
            query_device_ex: extended.query_device_ex?,
        })
    }
}
