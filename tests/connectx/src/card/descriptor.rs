//! One send descriptor (WQE), and all that can be wrong with it.
//!
//! It is made of 16-byte units: a control segment, an Ethernet segment that may run on with the
//! start of the frame, and then pointers to the rest of the frame or the rest itself.

use softverbs::wire::Headers;

use super::regions::Pointer;

pub const UNIT: usize = 16;
/// A descriptor starts on a boundary of this many bytes.
pub const BLOCK: usize = 64;
pub const LONGEST_DESCRIPTOR: usize = 1024;
/// The most payload in one TSO request.
pub const LONGEST_TSO: usize = 256 * 1024;
/// What the model leaves in the blocks that it has consumed. A card leaves them as they are.
pub const CONSUMED: [u8; UNIT] = *b"\x7fconsumed block\x7f";

const NOP: u8 = 0x00;
const SEND: u8 = 0x0a;
const TSO: u8 = 0x0e;
const SIGNALLED: u8 = 0x08;
const BOTH_CHECKSUMS: u8 = 0xc0;
const INLINE: u32 = 1 << 31;
/// Where the start of the frame is.
const INLINE_HEADER: usize = 30;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("it is stale: unit {0} was not written since the queue's last lap")]
    Stale(usize),
    #[error("it is stale or misplaced: it carries the index {0}")]
    Index(u16),
    #[error("it names another queue pair, {0}")]
    Pair(u32),
    #[error("its {0} units do not match its contents, or pass the doorbell record")]
    Size(usize),
    #[error("the doorbell record claims {0} blocks, more than the queue holds")]
    Overrun(u16),
    #[error("a raw-packet queue has no opcode {0:#x}")]
    Opcode(u8),
    #[error("the model has only both checksums or neither, not the flags {0:#x}")]
    Checksums(u8),
    #[error("it holds {0} bytes of the frame's start, and this card needs {1}")]
    InlineHeader(usize, usize),
    #[error("unit {0} is an empty pointer, which a card reads as 2 GiB")]
    EmptyPointer(usize),
    #[error("{0} are not registered for this queue")]
    Protection(Pointer),
    #[error("a frame of {0} bytes is too short or too long")]
    Length(usize),
    #[error("TSO needs a segment size, both checksums, and exactly the headers up to TCP's inline")]
    TsoHeader,
    #[error("its IP header describes {declared} bytes of payload, and it carries {carried}")]
    TsoLength { declared: usize, carried: usize },
}

/// `struct mlx5_wqe_ctrl_seg`.
pub struct Control {
    pub opcode: u8,
    index: u16,
    pair: u32,
    pub units: usize,
    pub is_signalled: bool,
    is_consumed: bool,
}

impl Control {
    pub fn parse(unit: &[u8; UNIT]) -> Self {
        Self {
            index: u16::from_be_bytes([unit[1], unit[2]]),
            opcode: unit[3],
            pair: u32::from_be_bytes([0, unit[4], unit[5], unit[6]]),
            units: usize::from(unit[7] & 0x3f),
            is_signalled: unit[11] & SIGNALLED != 0,
            is_consumed: *unit == CONSUMED,
        }
    }

    pub fn blocks(&self) -> usize {
        (self.units * UNIT).div_ceil(BLOCK).max(1)
    }

    /// Checks that it is the one expected at `index` of `pair`, within `posted` blocks.
    pub fn check(&self, index: u16, pair: u32, posted: usize) -> Result<(), Fault> {
        match self.opcode {
            _ if self.is_consumed => Err(Fault::Stale(0)),
            _ if self.index != index => Err(Fault::Index(self.index)),
            _ if self.pair != pair => Err(Fault::Pair(self.pair)),
            _ if self.units == 0 || self.blocks() > posted => Err(Fault::Size(self.units)),
            NOP | SEND | TSO => Ok(()),
            other => Err(Fault::Opcode(other)),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Part<'a> {
    Inline(&'a [u8]),
    Pointer(Pointer),
}

/// A request to send a frame.
#[derive(Debug, PartialEq, Eq)]
pub struct Descriptor<'a> {
    pub header: &'a [u8],
    pub parts: Vec<Part<'a>>,
    pub wants_checksums: bool,
    /// Set for TSO.
    pub segment_size: Option<usize>,
}

impl<'a> Descriptor<'a> {
    /// `None` for a no-op. `bytes` are exactly the units that `control` counts.
    pub fn parse(
        control: &Control,
        bytes: &'a [u8],
        least_inline_header: usize,
    ) -> Result<Option<Self>, Fault> {
        let (units, _) = bytes.as_chunks::<UNIT>();
        if control.opcode == NOP {
            return Ok(None);
        }
        let too_short = || Fault::Size(units.len());
        let ethernet = units.get(1).ok_or_else(too_short)?;
        // Only where a segment starts: the bytes of a frame may be anything.
        if *ethernet == CONSUMED {
            return Err(Fault::Stale(1));
        }
        let number = |at: usize| usize::from(u16::from_be_bytes([ethernet[at], ethernet[at + 1]]));
        let (checksums, segment_size, header_len) = (ethernet[4], number(6), number(12));
        if ![0, BOTH_CHECKSUMS].contains(&checksums) {
            return Err(Fault::Checksums(checksums));
        }
        if header_len < least_inline_header {
            return Err(Fault::InlineHeader(header_len, least_inline_header));
        }
        let header = bytes.get(INLINE_HEADER..INLINE_HEADER + header_len);
        let header = header.ok_or_else(too_short)?;
        let (mut parts, mut next) = (Vec::new(), (INLINE_HEADER + header_len).div_ceil(UNIT));
        while let Some(unit) = units.get(next) {
            let pointer = Pointer::parse(unit);
            if *unit == CONSUMED {
                return Err(Fault::Stale(next));
            } else if pointer.len & INLINE != 0 {
                let start = next * UNIT + 4;
                let end = start + (pointer.len & !INLINE) as usize;
                parts.push(Part::Inline(bytes.get(start..end).ok_or_else(too_short)?));
                next = end.div_ceil(UNIT);
            } else if pointer.len == 0 {
                return Err(Fault::EmptyPointer(next));
            } else {
                parts.push(Part::Pointer(pointer));
                next += 1;
            }
        }
        let descriptor = Self {
            header,
            parts,
            wants_checksums: checksums != 0,
            segment_size: (control.opcode == TSO).then_some(segment_size),
        };
        descriptor.check_lengths().map(|()| Some(descriptor))
    }

    fn check_lengths(&self) -> Result<(), Fault> {
        let len = self.header.len() + self.rest_len();
        if len < softverbs::wire::ETHERNET_LEN || self.rest_len() > LONGEST_TSO {
            return Err(Fault::Length(len));
        }
        let Some(segment_size) = self.segment_size else {
            return Ok(());
        };
        let payload = Headers::parse(self.header).and_then(|it| it.tcp_payload(self.header));
        (segment_size > 0 && self.wants_checksums && payload == Some(self.header.len()))
            .then_some(())
            .ok_or(Fault::TsoHeader)
    }

    /// A card ignores the IP length of a TSO request, so a lost piece of payload goes out under
    /// valid checksums. Where the sender filled that length in, the loss can be seen.
    pub fn check_declared_length(&self) -> Result<(), Fault> {
        let headers = self.segment_size.and(Headers::parse(self.header));
        let declared = headers.and_then(|headers| headers.end.checked_sub(self.header.len()));
        match (declared, self.rest_len()) {
            (Some(declared), carried) if declared != carried => {
                Err(Fault::TsoLength { declared, carried })
            }
            _ => Ok(()),
        }
    }

    fn rest_len(&self) -> usize {
        let len = |part: &Part<'_>| match part {
            Part::Inline(bytes) => bytes.len(),
            Part::Pointer(pointer) => pointer.len as usize,
        };
        self.parts.iter().map(len).sum()
    }
}
