//! Streams whose bytes say which stream they belong to, and where in it.

use std::fmt;

/// The one byte of which a [`Header::LOG`] stream consists.
pub const LOG_BYTE: u8 = b'L';

/// A stream is a series of 8-byte words, each with its identity and the word's index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity(pub u32);

impl Identity {
    /// `len` bytes of the stream from `offset` on.
    pub fn bytes(self, offset: usize, len: usize) -> Vec<u8> {
        let indexes = offset as u64 / 8..(offset + len).div_ceil(8) as u64;
        let words = indexes.map(|index| (u64::from(self.0) << 32 | index).to_be_bytes());
        words.collect::<Vec<_>>().as_flattened()[offset % 8..][..len].to_vec()
    }

    /// Fails, showing the first wrong word, unless `bytes` are the stream's from `offset` on.
    pub fn check(self, offset: usize, bytes: &[u8]) -> Result<(), String> {
        let expected = self.bytes(offset, bytes.len());
        if bytes == expected {
            return Ok(());
        }
        let same = bytes
            .iter()
            .zip(&expected)
            .take_while(|(a, b)| a == b)
            .count();
        let start = same.saturating_sub((offset + same) % 8);
        let shown = start..bytes.len().min(start + 16);
        Err(format!(
            "from byte {} it has {:02x?} in place of {:02x?}",
            offset + start,
            &bytes[shown.clone()],
            &expected[shown]
        ))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "stream {:08x}", self.0)
    }
}

/// What the `stress` program sends first on each connection.
#[derive(Clone, Copy)]
pub struct Header {
    /// Whose bytes follow.
    pub identity: Identity,
    /// The program's own port, which shows that the header has reached the right peer.
    pub port: u16,
    /// How many bytes the peer sends back.
    pub echoed: usize,
    /// How many more it only reads, or [`LOG`](Self::LOG).
    pub tail: usize,
}

impl Header {
    /// The length on the wire.
    pub const LEN: usize = 16;
    /// A tail of any number of [`LOG_BYTE`]s.
    pub const LOG: usize = u32::MAX as usize;

    /// The bytes on the wire.
    pub fn encode(self) -> Vec<u8> {
        let words = [
            self.identity.0,
            self.port.into(),
            self.echoed as u32,
            self.tail as u32,
        ];
        words.map(u32::to_be_bytes).concat()
    }

    /// The reverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8]) -> Self {
        let word = |nth: usize| u32::from_be_bytes(bytes.as_chunks().0[nth]);
        Self {
            identity: Identity(word(0)),
            port: word(1) as u16,
            echoed: word(2) as usize,
            tail: word(3) as usize,
        }
    }
}
