//! Counts of calls and frames, for the process and for each thread.

use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{Mode, OFlags};

macro_rules! counters {
    ($($variant:ident $name:literal,)*) => {
        /// The control-path calls, then the data-path calls, then the frames.
        #[derive(Clone, Copy, PartialEq, PartialOrd)]
        pub enum Counter { $($variant),* }
        const NAMES: &[(Counter, &str)] = &[$((Counter::$variant, $name)),*];
    };
}

counters! {
    GetDeviceList "get_device_list",
    OpenDevice "open_device",
    CloseDevice "close_device",
    QueryDevice "query_device",
    QueryPort "query_port",
    QueryGid "query_gid",
    AllocPd "alloc_pd",
    DeallocPd "dealloc_pd",
    RegMr "reg_mr",
    DeregMr "dereg_mr",
    CreateCompChannel "create_comp_channel",
    DestroyCompChannel "destroy_comp_channel",
    CreateCq "create_cq",
    DestroyCq "destroy_cq",
    CreateQp "create_qp",
    ModifyQp "modify_qp",
    QueryQp "query_qp",
    DestroyQp "destroy_qp",
    CreateFlow "create_flow",
    DestroyFlow "destroy_flow",
    PostSend "post_send",
    PostRecv "post_recv",
    ReqNotifyCq "req_notify_cq",
    Control "control",
    Sends "sends",
    InlineSends "inline_sends",
    SignaledSends "signaled_sends",
    TsoSends "tso_sends",
    CableSends "cable_sends",
    Receives "receives",
    RxOutOfBuffer "rx_out_of_buffer",
    RxOversize "rx_oversize",
    TxDropped "tx_dropped",
}

static PROCESS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

thread_local! {
    static THREAD: [Cell<u64>; NAMES.len()] = const { [const { Cell::new(0) }; NAMES.len()] };
}

impl Counter {
    pub fn named(name: &str) -> Option<Counter> {
        NAMES
            .iter()
            .find(|entry| entry.1 == name)
            .map(|entry| entry.0)
    }

    pub fn is_verb(self) -> bool {
        self < Counter::Control
    }

    pub fn is_control_path(self) -> bool {
        self < Counter::PostSend
    }

    pub fn bump(self) {
        self.add(1);
    }

    pub fn add(self, amount: u64) {
        PROCESS[self as usize].fetch_add(amount, Relaxed);
        THREAD.with(|counts| counts[self as usize].update(|count| count + amount));
    }

    /// Appends this call to the log. A lost line would pass for a call that was never made, so
    /// failure is reported.
    pub(super) fn log(self, path: &Path) {
        let line = format!(
            "{} {} {}\n",
            rustix::process::getpid().as_raw_nonzero(),
            rustix::thread::gettid().as_raw_nonzero(),
            NAMES[self as usize].1
        );
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
        let written = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))
            .map(crate::kernel::Descriptor::from)
            .and_then(|file| rustix::io::write(&file, line.as_bytes()));
        if let Err(error) = written {
            crate::kernel::complain(&format!("cannot append to SOFTVERBS_LOG={path:?}: {error}"));
        }
    }
}

pub fn process_count(counter: Counter) -> u64 {
    PROCESS[counter as usize].load(Relaxed)
}

pub fn thread_count(counter: Counter) -> u64 {
    THREAD.with(|counts| counts[counter as usize].get())
}
