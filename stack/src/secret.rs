//! The numbers that a peer must not be able to predict.

use std::hash::Hasher;

use siphasher::sip::SipHasher24;

use crate::Instant;
use crate::key::Key;
use crate::sequence::Seq;

/// Where a connection's sequence numbers and timestamps start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub sequence: Seq,
    pub timestamp_offset: u32,
}

pub struct Secret {
    origins: SipHasher24,
    cookies: SipHasher24,
}

impl Secret {
    pub fn new(secret: &[u8; 32]) -> Self {
        let (halves, _) = secret.as_chunks::<16>();
        Self {
            origins: SipHasher24::new_with_key(&halves[0]),
            cookies: SipHasher24::new_with_key(&halves[1]),
        }
    }

    /// RFC 6528, with Linux's 64 ns clock; and RFC 7323, 7.1.
    pub fn origin(&self, now: Instant, key: &Key) -> Origin {
        let hash = digest(self.origins, key, 0, 0);
        Origin {
            sequence: Seq(hash as u32) + (now.as_nanos() >> 6) as u32,
            timestamp_offset: (hash >> 32) as u32,
        }
    }

    pub fn cookie(&self, key: &Key, peer: Seq, context: u64) -> u32 {
        digest(self.cookies, key, peer.0, context) as u32
    }

    pub fn table_hasher(&self) -> TableHasher {
        TableHasher(std::array::from_fn(|index| {
            digest(self.origins, &Key::default(), 0, index as u64 + 1)
        }))
    }
}

fn digest(mut hasher: SipHasher24, key: &Key, word: u32, context: u64) -> u64 {
    let ([a, b], [c, d]) = (key.local.0, key.remote.0);
    let last = u64::from(key.ports) << 32 | u64::from(word);
    // The length is part of the digest, and so tells the families apart.
    let words: &[u64] = match key.local.is_v6() || key.remote.is_v6() {
        true => &[a, b, c, d, last, context],
        false => &[b >> 32 | d & !0xffff_ffff, last, context],
    };
    words.iter().for_each(|&word| hasher.write_u64(word));
    hasher.finish()
}

/// The hash of the flow tables: three multiplications, each with secrets in both factors.
#[derive(Clone, Copy)]
pub struct TableHasher([u64; 6]);

impl TableHasher {
    #[inline]
    pub fn hash(&self, key: &Key) -> u32 {
        let fold = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let secret = &self.0;
        let local = fold(key.local.0[0] ^ secret[0], key.local.0[1] ^ secret[1]);
        let remote = fold(key.remote.0[0] ^ secret[2], key.remote.0[1] ^ secret[3]);
        fold(local ^ remote ^ secret[4], u64::from(key.ports) ^ secret[5]) as u32
    }
}
