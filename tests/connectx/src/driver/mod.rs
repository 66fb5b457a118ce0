//! The kernel's side: `ib_uverbs` and `mlx5_ib`, as libibverbs meets them through `ioctl`.

mod abi;
mod commands;
mod flows;
mod queries;
mod queues;
mod request;
mod serve;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use rustix::fs::inotify;
use rustix::io::{Errno, Result};
use softverbs::kernel::link;

use crate::card::{Context, Device, Doorbells, clock};
use crate::journal::Journal;
use crate::options::Options;
use crate::program::{Caller, DeviceFiles, Listener, Memory, Notification};
use commands::Command;
use request::Request;

/// The first number of an object. Lower keys have meanings of their own.
const FIRST_HANDLE: u32 = 0x200;

pub struct Driver<'a> {
    options: &'a Options,
    journal: &'a Journal,
    files: DeviceFiles,
    listener: Listener,
    /// `mlx5_N` is number N. A removed device keeps its place.
    devices: Vec<Device>,
    /// Reports the last close of a command descriptor, by the watches in `watched`.
    closes: OwnedFd,
    watched: BTreeMap<i32, (usize, (u64, u64))>,
    /// No handle is used twice, so a stale one never works.
    next_handle: u32,
}

impl<'a> Driver<'a> {
    pub fn new(
        options: &'a Options,
        journal: &'a Journal,
        files: DeviceFiles,
        listener: Listener,
    ) -> anyhow::Result<Self> {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        Ok(Self {
            options,
            journal,
            files,
            listener,
            devices: Vec::new(),
            closes: inotify::init(flags).context("cannot make an inotify instance")?,
            watched: BTreeMap::new(),
            next_handle: FIRST_HANDLE,
        })
    }

    /// Gives a card to each interface that lacks one, in the network namespace of a thread that is
    /// listing the devices. As on Linux by default, a device shows in every namespace.
    fn discover(&mut self, caller: Caller) -> anyhow::Result<()> {
        let Ok(namespace) = caller.network_namespace().map(Rc::new) else {
            return Ok(());
        };
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None)
            .context("cannot enter the program's network namespace")?;
        let inode = |namespace: &File| namespace.metadata().map(|status| status.ino()).ok();
        let wanted = &self.options.interfaces;
        for link in link::all().context("cannot list the interfaces")? {
            let is_served = self.devices.iter().any(|device| {
                !device.is_removed
                    && device.link.index == link.index
                    && inode(&device.namespace) == inode(&namespace)
            });
            if is_served
                || !wanted.is_empty() && !wanted.iter().any(|it| it.as_bytes() == link.name)
            {
                continue;
            }
            let (index, most) = (self.devices.len(), DeviceFiles::MOST_DEVICES);
            ensure!(index < most, "one run has room for only {most} cards");
            let monitor = link::Monitor::open().context("cannot watch the interfaces")?;
            let Ok(link) = link::by_index(link.index) else {
                continue;
            };
            (self.files.add(index, self.options.card, &link)).context("cannot publish a device")?;
            (self.devices).push(Device::new(link, Rc::clone(&namespace), monitor));
        }
        Ok(())
    }

    /// Runs one `ioctl`, and says how long the firmware would have taken.
    fn command(&mut self, notification: Notification, fd: RawFd, header: u64) -> Result<Duration> {
        let caller = notification.caller;
        let mut identity = caller.identify(fd)?;
        let is_its = |device: &Device| device.contexts.contains_key(&identity);
        let opened = self.devices.iter().position(is_its);
        let index = opened.or(DeviceFiles::index_of(&caller.name_of(fd)?));
        let index = index.filter(|&index| index < self.devices.len());
        let index = index.ok_or(Errno::NOTTY)?;
        let request = Request::read(Memory::of(caller.0)?, header)?;
        if self.devices[index].is_removed {
            return Err(Errno::IO);
        }
        let (name, run) = commands::find(&request)?;
        match (opened, name) {
            (None, commands::GET_CONTEXT) => {
                queries::check_context(&request)?;
                identity = self.open(notification, fd, index)?;
            }
            (None, _) | (Some(_), commands::GET_CONTEXT) => return Err(Errno::INVAL),
            (Some(_), _) => {}
        }
        // What the card was told before this command, it has done before it.
        self.devices[index].work(self.options, self.journal);
        let pinned = self.pinned_by(caller);
        self.next_handle += 1;
        let mut command = Command {
            options: self.options,
            journal: self.journal,
            listener: &self.listener,
            notification,
            request,
            device: &mut self.devices[index],
            identity,
            handle: self.next_handle,
            pinned,
            charge: Duration::ZERO,
        };
        let outcome = run(&mut command).map(|()| command.charge);
        let (thread, result) = (caller.0, outcome.map_or_else(Errno::raw_os_error, |_| 0));
        (self.journal).note(format_args!("{name} thread={thread} errno={result}"));
        outcome
    }

    /// Makes a context, and puts a file of its own in place of the open device node. The file holds
    /// the doorbells. It closes when its last descriptor and mapping are gone, as a real one does.
    fn open(&mut self, notification: Notification, fd: RawFd, index: usize) -> Result<(u64, u64)> {
        let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
        let (caller, path) = (notification.caller, DeviceFiles::context_path(index));
        let open = || {
            let mut options = File::options();
            let options = options.read(true).write(true).create(true);
            options.truncate(false).open(&path).map_err(errno)
        };
        let (ours, theirs) = (open()?, open());
        let watch = inotify::add_watch(&self.closes, &path, inotify::WatchFlags::CLOSE_WRITE);
        std::fs::remove_file(&path).map_err(errno)?;
        let (theirs, watch) = (theirs?, watch?);
        let process = caller.process().ok_or(Errno::SRCH)?;
        let context = Context::new(process, Memory::of(caller.0)?, Doorbells::in_file(&ours)?);
        clock::publish(&ours)?;
        self.listener.give(notification, &theirs, Some(fd))?;
        let status = rustix::fs::fstat(&ours)?;
        let identity = (status.st_dev, status.st_ino);
        self.devices[index].contexts.insert(identity, context);
        self.watched.insert(watch, (index, identity));
        Ok(identity)
    }

    /// Ends the contexts whose descriptors have closed.
    fn follow_closes(&mut self) {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.closes, &mut buffer);
        while let Ok(event) = events.next() {
            if let Some((index, identity)) = self.watched.remove(&event.wd()) {
                self.devices[index].close(identity, self.journal);
            }
        }
    }

    fn pinned_by(&self, caller: Caller) -> u64 {
        let process = caller.process();
        let contexts = self.devices.iter().flat_map(|it| it.contexts.values());
        let its = contexts.filter(|context| Some(context.process) == process);
        its.map(Context::pinned).sum()
    }
}
