//! Sending and receiving one datagram, with its address and control messages.

use std::fmt;

use crate::probe::address::Address;
use crate::probe::call::Outcome;
use crate::probe::pattern::describe;
use crate::probe::socket::{Received, Socket};
use crate::probe::sys::*;

/// The start of the kernel's default range. Such a port differs between runs.
const FIRST_EPHEMERAL_PORT: u16 = 32768;
const HEADER: usize = size_of::<cmsghdr>();

/// What a receive returned.
pub struct Datagram {
    pub outcome: Outcome,
    pub bytes: Vec<u8>,
    pub from: Address,
    pub flags: c_int,
    pub control: Vec<Control>,
}

/// One control message.
#[derive(Clone)]
pub struct Control {
    pub level: c_int,
    pub kind: c_int,
    pub data: Vec<u8>,
}

impl Control {
    pub fn new(level: c_int, kind: c_int, data: &[u8]) -> Self {
        Self {
            level,
            kind,
            data: data.into(),
        }
    }

    pub fn int(level: c_int, kind: c_int, value: c_int) -> Self {
        Self::new(level, kind, &value.to_ne_bytes())
    }

    fn encode(&self) -> Vec<u8> {
        let len = HEADER + self.data.len();
        let (level, kind) = (self.level.to_ne_bytes(), self.kind.to_ne_bytes());
        let mut bytes = [&len.to_ne_bytes()[..], &level, &kind, &self.data].concat();
        bytes.resize(len.next_multiple_of(8), 0);
        bytes
    }

    fn decode(mut bytes: &[u8]) -> Vec<Self> {
        let mut all = Vec::new();
        while bytes.len() >= HEADER {
            let int = |at: usize| c_int::from_ne_bytes(bytes[at..at + 4].try_into().expect("4"));
            let len = usize::from_ne_bytes(bytes[..8].try_into().expect("8 bytes"));
            all.push(Self::new(int(8), int(12), &bytes[HEADER..len]));
            bytes = bytes.get(len.next_multiple_of(8)..).unwrap_or_default();
        }
        all
    }
}

impl Socket {
    pub fn send_to(&self, bytes: &[u8], to: Address, flags: c_int) -> Outcome {
        call!(sendto(
            self.fd,
            bytes.as_ptr(),
            bytes.len(),
            flags,
            to.pointer(),
            to.len
        ))
    }

    /// `sendmsg`.
    pub fn send_message(
        &self,
        parts: &[&[u8]],
        to: Option<Address>,
        control: &[Control],
    ) -> Outcome {
        let vectors: Vec<_> = parts.iter().map(|part| vector(part)).collect();
        let mut control: Vec<_> = control.iter().flat_map(Control::encode).collect();
        let mut header = message(&vectors);
        if let Some(to) = &to {
            (header.msg_name, header.msg_namelen) = (to.pointer().cast_mut().cast(), to.len);
        }
        if !control.is_empty() {
            (header.msg_control, header.msg_controllen) =
                (control.as_mut_ptr().cast(), control.len());
        }
        call!(sendmsg(self.fd, &raw const header, 0))
    }

    /// `recvfrom`.
    pub fn receive_from(&self, room: usize, flags: c_int) -> Datagram {
        let mut from = Address::room();
        let (name, len) = (&raw mut from.bytes, &raw mut from.len);
        let Received { outcome, bytes } = Received::by(room, |to| {
            call!(recvfrom(self.fd, to, room, flags, name, len))
        });
        Datagram {
            outcome,
            bytes,
            from,
            flags: 0,
            control: Vec::new(),
        }
    }

    /// `recvmsg`, into two buffers that have `room` between them.
    pub fn receive_message(&self, room: usize, control_room: usize, flags: c_int) -> Datagram {
        let (mut bytes, mut control) = (vec![b'.'; room], vec![0; control_room]);
        let mut from = Address::room();
        let vectors = <[_; 2]>::from(bytes.split_at_mut(room.min(3))).map(vector_mut);
        let mut header = message(&vectors);
        (header.msg_name, header.msg_namelen) = ((&raw mut from.bytes).cast(), from.len);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control_room);
        let outcome = call!(recvmsg(self.fd, &raw mut header, flags));
        from.len = header.msg_namelen;
        bytes.truncate(outcome.count().unwrap_or(0));
        let control =
            Control::decode(&control[..outcome.count().map_or(0, |_| header.msg_controllen)]);
        Datagram {
            outcome,
            bytes,
            from,
            flags: header.msg_flags,
            control,
        }
    }

    /// Waits for a datagram or an error, and takes all of it.
    #[track_caller]
    pub fn next(&self) -> Datagram {
        self.wait_for(POLLIN);
        self.take()
    }

    /// Takes every datagram and error that waits.
    pub fn queued(&self) -> Vec<Datagram> {
        let all = std::iter::repeat_with(|| self.take());
        all.take_while(|datagram| !datagram.outcome.is(EAGAIN))
            .collect()
    }

    fn take(&self) -> Datagram {
        self.receive_message(1 << 16, 512, MSG_DONTWAIT)
    }
}

impl Address {
    /// Every field, but for a port that the kernel or the library chose.
    pub fn comparable(&self) -> String {
        let flow_and_scope = match self.len as usize {
            len if len == size_of::<sockaddr_in>() => self.bytes[8..16].to_vec(),
            len if len == size_of::<sockaddr_in6>() => {
                [&self.bytes[4..8], &self.bytes[24..28]].concat()
            }
            len => return format!("{len} bytes of an address"),
        };
        let (family, address) = (self.bytes[0], self.parsed());
        let port = match address.port() {
            FIRST_EPHEMERAL_PORT.. => "ephemeral".into(),
            port => port.to_string(),
        };
        format!(
            "{} {port} ({family}, {})",
            address.ip(),
            hex(&flow_and_scope)
        )
    }
}

impl fmt::Debug for Datagram {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.outcome)?;
        if self.outcome.count().is_some() {
            let (bytes, from) = (describe(&self.bytes), self.from.comparable());
            write!(
                formatter,
                " {bytes} from {from}, flags {:#x} {:?}",
                self.flags, self.control
            )?;
        }
        Ok(())
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}/{}: {}",
            self.level,
            self.kind,
            hex(&self.data)
        )
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
