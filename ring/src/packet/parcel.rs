//! A frame that is sent without its ring.

use std::sync::Arc;

use super::socket::Socket;
use super::transmit::send_to;

/// A full frame of an ordinary link, behind its virtio header.
const ROOM: usize = 1536;

/// A frame that [`Ring::detach`](crate::Ring::detach) has taken out of its ring.
#[must_use]
pub struct Parcel {
    socket: Arc<Socket>,
    address: Option<libc::sockaddr_ll>,
    len: usize,
    bytes: [u8; ROOM],
}

impl Parcel {
    /// `None` if the message is too long.
    #[inline]
    pub(super) fn new(
        socket: &Arc<Socket>,
        address: Option<libc::sockaddr_ll>,
        message: &[u8],
    ) -> Option<Self> {
        let mut bytes = [0; ROOM];
        bytes.get_mut(..message.len())?.copy_from_slice(message);
        Some(Self {
            socket: Arc::clone(socket),
            address,
            len: message.len(),
            bytes,
        })
    }

    /// Sends it. If the interface does not take it, even for congestion, it is lost, and the ring counts that.
    pub fn send(&self) {
        let send = || send_to(&self.socket, &self.bytes[..self.len], self.address.as_ref());
        // A link that was down is reported once, even if it is up again.
        if send().or_else(|_| send()).is_err() {
            self.socket.note_lost_parcel();
        }
    }
}
