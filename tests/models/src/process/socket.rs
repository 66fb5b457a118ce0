//! A connected socket and its lane, reduced to what they do with their [`File`].

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::*;

use crate::descriptors::{Description, Entry, File, Reason, Shortcut};
use crate::sys::kernel::{self, Name};
use crate::sys::sync::{Arc, AtomicUsize, Mutex};

#[derive(Default)]
pub struct Lane {
    pub connections: Mutex<Vec<(Name, Arc<File>)>>,
    /// The sockets whose last reference has gone.
    pub released: RefCell<Vec<Name>>,
}

impl Lane {
    /// As in `tcp/lane/hand_off.rs`. It needs no reference to the socket.
    pub fn hand_off(&self, name: Name, reason: Reason) {
        let mut connections = self.connections.lock();
        if let Some(index) = connections.iter().position(|it| it.0 == name) {
            let (_, file) = connections.remove(index);
            let restore = |fd| {
                kernel::restore(fd, name);
                Ok(())
            };
            file.with_fd(restore).expect("a connection has a file");
            file.leave_to_kernel(reason);
        }
    }

    pub fn carries(&self, name: Name) -> bool {
        self.connections.lock().iter().any(|it| it.0 == name)
    }
}

/// A counted reference. It counts as `Arc` does, with an atomic that loom can see.
pub struct Socket {
    pub name: Name,
    file: Arc<File>,
    lane: Rc<Lane>,
    references: Rc<AtomicUsize>,
}

impl Socket {
    pub fn new(name: Name, file: File, lane: &Rc<Lane>) -> Self {
        Self {
            name,
            file: file.into(),
            lane: Rc::clone(lane),
            references: Rc::new(AtomicUsize::new(1)),
        }
    }

    pub fn connect(&self) {
        let mut connections = self.lane.connections.lock();
        connections.push((self.name, Arc::clone(&self.file)));
        (self.file).publish(Entry::Connected(Shortcut::new(0, 0, self.name.into())));
    }

    /// Asserts that its descriptor is its own.
    pub fn check_descriptor(&self) {
        let found = self.file.with_fd(kernel::identity);
        assert_eq!(found, Ok(self.name), "a held socket lost its file");
    }

    /// As `TcpSocket` does on drop, which ends by recycling the placeholder.
    fn release(&self) {
        self.lane.released.borrow_mut().push(self.name);
        let mut connections = self.lane.connections.lock();
        if let Some(index) = connections.iter().position(|it| it.0 == self.name) {
            connections.remove(index);
            self.file.publish(Entry::Open);
            drop(connections);
            self.check_descriptor();
        }
    }
}

impl Description for Socket {
    fn file(&self) -> &Arc<File> {
        &self.file
    }

    fn is_shared(&self) -> bool {
        self.references.load(Relaxed) > 1
    }
}

impl Clone for Socket {
    fn clone(&self) -> Self {
        self.references.fetch_add(1, Relaxed);
        Self {
            name: self.name,
            file: Arc::clone(&self.file),
            lane: Rc::clone(&self.lane),
            references: Rc::clone(&self.references),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.references.fetch_sub(1, AcqRel) == 1 {
            self.release();
        }
    }
}
