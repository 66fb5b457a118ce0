//! A lane's way into a running capture.

use warmwire_host::stats::{CaptureWriter, Direction};

use crate::sys::sync::{Arc, Mutex};

pub struct Tap {
    writer: Arc<Mutex<CaptureWriter>>,
    interface: String,
}

impl Tap {
    pub fn new(writer: Arc<Mutex<CaptureWriter>>, interface: &str) -> Box<Self> {
        Box::new(Self {
            writer,
            interface: interface.into(),
        })
    }

    #[cold]
    #[inline(never)]
    pub(super) fn received(&self, frame: &[u8]) {
        (self.writer.lock()).record(&self.interface, Direction::In, frame);
    }

    /// The frame is the first `len` bytes of `room`.
    #[cold]
    #[inline(never)]
    pub fn sent(&self, room: &[u8], len: usize) {
        let frame = room.get(..len).unwrap_or(room);
        (self.writer.lock()).record(&self.interface, Direction::Out, frame);
    }
}
