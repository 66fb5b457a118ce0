//! The messages between the example's exchange and its feed handler.

/// The length of every message.
pub const LEN: usize = 64;

/// A tick of the feed, an order for the tick with the same number, or the fill of that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// Ticks are numbered from zero.
    pub number: u64,
    /// In cents.
    pub price: u64,
}

/// The handler buys at this price or less.
pub const LIMIT: u64 = 10_000;

impl Message {
    /// As it is sent.
    pub fn encode(self) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        bytes[..8].copy_from_slice(&self.number.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.price.to_be_bytes());
        bytes
    }

    /// Undoes [`encode`](Self::encode).
    pub fn decode(bytes: &[u8; LEN]) -> Self {
        let (words, _) = bytes.as_chunks();
        Self {
            number: u64::from_be_bytes(words[0]),
            price: u64::from_be_bytes(words[1]),
        }
    }
}
