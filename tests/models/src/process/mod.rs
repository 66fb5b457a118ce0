//! The program's calls, each with its hook's test and the real call behind it. They follow
//! `preload/src/calls` step by step, and must change when that does.

mod audit;
mod socket;

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::rc::Rc;

use loom::thread::JoinHandle;
use rustix::io::Result;
pub use socket::{Lane, Socket};

use crate::descriptors::{self, Description, ENTRIES, Entry, File, Reason, Table};
use crate::explore::spawn;
use crate::sys::kernel::{self, Name};
use crate::sys::thread::Thread;
use crate::world::as_child;

pub struct Process {
    pub table: Table<Socket>,
    pub lane: Rc<Lane>,
    /// Every socket that it has made.
    sockets: RefCell<Vec<Name>>,
}

impl Process {
    pub fn new() -> Rc<Self> {
        Rc::new(Self {
            table: Table::new(),
            lane: Rc::default(),
            sockets: RefCell::default(),
        })
    }

    pub fn spawn<T: Send + 'static>(
        self: &Rc<Self>,
        body: impl FnOnce(&Self) -> T + 'static,
    ) -> JoinHandle<T> {
        let process = Rc::clone(self);
        spawn(move || body(&process))
    }

    /// Makes an offloaded connection.
    pub fn accept(&self, name: Name) -> RawFd {
        self.sockets.borrow_mut().push(name);
        let fd = kernel::open_placeholder(name);
        let socket = Socket::new(name, File::new(fd, false, 0), &self.lane);
        socket.connect();
        self.table.install(&socket);
        fd
    }

    /// Opens a file that is not ours.
    pub fn open(&self, name: Name) -> RawFd {
        let fd = kernel::open(name);
        if ENTRIES.is_known(fd) {
            self.table.note_foreign(fd, None);
        }
        fd
    }

    /// Gives the file or connection that got the bytes, or `None` for `EBADF`.
    pub fn write(&self, fd: RawFd) -> Option<Name> {
        if let Entry::Connected(shortcut) = ENTRIES.get(fd) {
            let connections = self.lane.connections.lock();
            if ENTRIES.leads_to(fd, shortcut) {
                let found = (connections.iter()).find(|it| u32::from(it.0) == shortcut.key());
                return Some(found.expect("a shortcut outlived its connection").0);
            }
        }
        self.write_slowly(fd)
    }

    /// Like [`write`](Self::write), for a call that has no fast path.
    pub fn write_slowly(&self, fd: RawFd) -> Option<Name> {
        if ENTRIES.is_claimed(fd) {
            while let Some(socket) = self.table.hold(fd) {
                if self.lane.carries(socket.name) {
                    return Some(socket.name);
                }
                if !ENTRIES.is_claimed(fd) || socket.file().has_number(fd) {
                    break;
                }
            }
        }
        kernel::write(fd).ok()
    }

    pub fn close(&self, fd: RawFd) {
        let ours = ENTRIES.is_known(fd).then(|| self.table.close(fd, |_| ()));
        ours.flatten().unwrap_or_else(|| kernel::close(fd)).unwrap();
    }

    /// `dup`.
    pub fn duplicate(&self, fd: RawFd) -> Option<RawFd> {
        let Some(socket) = self.table.hold(fd) else {
            let new = kernel::duplicate(fd).ok()?;
            self.table.note_foreign(new, None);
            return Some(new);
        };
        Some(self.table.duplicate(&socket, kernel::duplicate).unwrap())
    }

    /// `dup2`.
    pub fn duplicate_onto(&self, old: RawFd, new: RawFd) -> Result<usize> {
        let source = ENTRIES.is_claimed(old).then(|| self.table.hold(old));
        let source = source.flatten();
        if source.is_none() {
            kernel::identity(old)?;
            if !ENTRIES.is_claimed(new) {
                self.table.detach(new, |_| ());
                self.table.note_foreign(new, None);
                return kernel::duplicate_onto(old, new);
            }
        }
        let replace = |was_ours: bool| {
            let Some(source) = &source else {
                return kernel::duplicate_onto(old, new);
            };
            if !was_ours && kernel::identity(new).is_ok() {
                self.lane.hand_off(source.name, Reason::Replaced);
            }
            source.file().with_fd(|fd| kernel::duplicate_onto(fd, new))
        };
        self.table.replace(new, source.as_ref(), replace, |_| ())
    }

    /// Forks, and audits the child. Gives the child's open files.
    pub fn fork(&self, thread: &Thread) -> String {
        thread.call(|| {
            let _paused = thread.pause_others();
            let files = kernel::files().clone();
            descriptors::copy_entries_to_child();
            as_child(|| {
                let (table, lane) = (Box::new(Table::new()), Rc::default());
                let mut inherited = Vec::new();
                table.inherit_from(&self.table, |old| {
                    assert!(!inherited.contains(&old.name), "inherited twice");
                    inherited.push(old.name);
                    Some(Socket::new(old.name, old.file().inherit(), &lane))
                });
                audit::compare(&table, &files)
            })
        })
    }
}
