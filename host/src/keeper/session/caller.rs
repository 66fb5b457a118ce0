//! One request and its answer at a time, on one line to the keeper.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;
use warmwire_ring::descriptor::Descriptor;

use crate::keeper::line::{self, Message, Patience};
use crate::keeper::protocol::Refusal;

pub struct Caller {
    pub socket: Descriptor,
    /// Held during a call. After a failure, answers would no longer match their requests.
    failure: Mutex<Option<Errno>>,
}

impl Caller {
    pub fn new(socket: Descriptor) -> Self {
        Self {
            socket,
            failure: Mutex::new(None),
        }
    }

    pub fn call<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut failure = lock(&self.failure);
        if let Some(error) = *failure {
            return Err(unreachable(error));
        }
        let patience = &mut Patience::default();
        let answer = match line::send(&self.socket, request, descriptors, patience) {
            // Nothing was sent.
            Err(error @ (Errno::BADF | Errno::TOOMANYREFS | Errno::MSGSIZE)) => {
                return Err(error.into());
            }
            sent => sent.and_then(|()| line::receive(&self.socket, patience)),
        };
        *failure = answer.as_ref().err().copied();
        if failure.is_some() {
            // Whoever watches the line must learn that it is of no more use.
            let _ = net::shutdown(&self.socket, Shutdown::Both);
        }
        decode(answer.map_err(unreachable)?)
    }
}

pub fn decode<T: DeserializeOwned>(message: Message) -> io::Result<(T, Vec<OwnedFd>)> {
    if message.lost_descriptors {
        return Err(Errno::MFILE.into());
    }
    let answer: Result<T, Refusal> =
        postcard::from_bytes(&message.bytes).map_err(|_| Errno::PROTO)?;
    Ok((answer?, message.descriptors))
}

pub fn unreachable(error: Errno) -> io::Error {
    match error {
        Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN => {
            io::Error::new(ErrorKind::BrokenPipe, "the keeper is gone")
        }
        Errno::TIMEDOUT => io::Error::new(ErrorKind::TimedOut, "the keeper does not answer"),
        _ => error.into(),
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
