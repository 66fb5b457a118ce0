//! Completion channels and queues.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::Arc;

use rustix::event::epoll;
use rustix::io::Errno;

use super::device::context;
use super::{construct, free, pointer_or_null, zero_or_errno, zero_or_minus_one};
use crate::abi::{self, CompChannel, Cq, Wc, Zeroed};
use crate::controls::Counter;
use crate::kernel::Descriptor;
use crate::nic::MAX_CQE;

#[repr(C)]
struct Channel {
    public: CompChannel,
    handle: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_comp_channel(public: *mut abi::Context) -> *mut Channel {
    // SAFETY: the context is live.
    let context = unsafe { context(public) };
    pointer_or_null(|| {
        context.command(Counter::CreateCompChannel)?;
        let epoll = Descriptor::from(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let shell = Channel {
            public: CompChannel {
                context: public,
                fd: -1,
                refcnt: 0,
            },
            handle: 0,
        };
        // SAFETY: the struct is freed only after the channel that holds its field.
        let (channel, ()) = construct(shell, |channel| unsafe {
            let epoll = Arc::new(epoll.publish(&raw mut (*channel).public.fd));
            (*channel).handle = context.nic().create_channel(epoll)?;
            Ok(())
        })?;
        Ok(channel)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int {
    // SAFETY: the channel is live, and the caller gives it up on success.
    zero_or_errno(|| unsafe {
        let context = context((*channel).public.context);
        context.settings.enter(Counter::DestroyCompChannel)?;
        context
            .nic()
            .completions
            .destroy_channel((*channel).handle)?;
        free(channel);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    public: *mut abi::Context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut Channel,
    vector: c_int,
) -> *mut Cq {
    // SAFETY: the context is live, the channel is null or live, and the new struct is ours.
    pointer_or_null(|| unsafe {
        let context = context(public);
        context.command(Counter::CreateCq)?;
        let foreign = !channel.is_null() && (*channel).public.context != public;
        if !(1..=MAX_CQE as c_int).contains(&entries) || vector != 0 || foreign {
            return Err(Errno::INVAL);
        }
        let cq = Box::into_raw(Box::new(Cq::zeroed()));
        let completions = &mut context.nic().completions;
        let handle = completions.create_queue(
            cq,
            entries as u32,
            (!channel.is_null()).then(|| (*channel).handle),
        );
        (*cq).context = public;
        (*cq).channel = channel.cast();
        (*cq).cq_context = cq_context;
        (*cq).handle = handle as u32;
        (*cq).cqe = completions.queues[handle].capacity as c_int;
        if !channel.is_null() {
            (*channel).public.refcnt += 1;
        }
        Ok(cq)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *mut Cq) -> c_int {
    // SAFETY: the queue and any channel are live, and the caller gives the queue up on success.
    zero_or_errno(|| unsafe {
        let context = context((*cq).context);
        context.settings.enter(Counter::DestroyCq)?;
        context.destroy(|nic| {
            let destroyed = nic.try_destroy_cq((*cq).handle as usize)?;
            if destroyed.is_some() && !(*cq).channel.is_null() {
                (*(*cq).channel).refcnt -= 1;
            }
            Ok(destroyed)
        })?;
        free(cq);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut Cq, capacity: c_int, out: *mut Wc) -> c_int {
    if capacity <= 0 {
        return 0;
    }
    // SAFETY: the queue is live, and `out` has room for `capacity` entries.
    unsafe {
        let out = std::slice::from_raw_parts_mut(out.cast(), capacity as usize);
        context((*cq).context)
            .nic()
            .poll((*cq).handle as usize, out) as c_int
    }
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut Cq, solicited_only: c_int) -> c_int {
    // SAFETY: the queue is live.
    let (context, handle) = unsafe { (context((*cq).context), (*cq).handle as usize) };
    zero_or_errno(|| {
        context.settings.enter(Counter::ReqNotifyCq)?;
        context.nic().arm(handle, solicited_only != 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut Channel,
    cq: *mut *mut Cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the channel is live.
    let (context, handle) = unsafe { (context((*channel).public.context), (*channel).handle) };
    zero_or_minus_one(|| {
        loop {
            let mut nic = context.nic();
            if let Some(fired) = nic.fetch_cq_event(handle)? {
                // SAFETY: both are writable, and a queue outlives its unacknowledged events.
                unsafe { (*cq, *cq_context) = (fired, (*fired).cq_context) };
                return Ok(());
            }
            let epoll = nic.completions.channels[handle].epoll.clone();
            drop(nic);
            epoll.wait()?;
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut Cq, count: c_uint) {
    // SAFETY: the queue is live.
    let (context, handle) = unsafe { (context((*cq).context), (*cq).handle as usize) };
    context.acknowledge(|nic| {
        // libibverbs waits for equal counts, so acknowledging too many blocks destruction too.
        let unacknowledged = &mut nic.completions.queues[handle].unacknowledged;
        *unacknowledged = unacknowledged.wrapping_sub(count);
    });
}

#[unsafe(no_mangle)]
extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    let text = match status {
        abi::WC_SUCCESS => c"success",
        abi::WC_LOC_LEN_ERR => c"local length error",
        abi::WC_LOC_QP_OP_ERR => c"local QP operation error",
        abi::WC_LOC_PROT_ERR => c"local protection error",
        abi::WC_WR_FLUSH_ERR => c"Work Request Flushed Error",
        _ => c"unknown",
    };
    text.as_ptr()
}
