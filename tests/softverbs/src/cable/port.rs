//! What a device shows of itself on the cable. Its owner writes, and senders read, under a seqlock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use crate::steering::{Key, Rule};

/// A sender tries each in turn. A device with more gets all its frames by the interface.
const MOST_RULES: usize = 1024;
/// Far longer than an owner takes to write its rules, unless it has lost its core.
const READ_ATTEMPTS: usize = 1000;
const WORDS: usize = size_of::<Key>() / 8;

/// What a device's rules make of a frame.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    Nothing,
    Steals,
    /// The device takes only a copy, or its rules cannot be read.
    NeedsInterface,
}

#[repr(C)]
struct SharedRule {
    mask: [AtomicU64; WORDS],
    value: [AtomicU64; WORDS],
    traps: AtomicBool,
}

#[repr(C, align(64))]
pub struct Port {
    /// Odd while the owner writes.
    version: AtomicU64,
    mac: AtomicU64,
    rule_count: AtomicUsize,
    /// The owner may be asleep. The sender that clears this rings its doorbell.
    pub is_armed: AtomicBool,
    rules: [SharedRule; MOST_RULES],
}

impl Port {
    pub fn show(&self, mac: [u8; 6], rules: &[Rule]) {
        // An owner that was killed may have left it odd.
        let version = self.version.load(Relaxed) | 1;
        self.version.store(version, Relaxed);
        fence(Release);
        self.mac.store(number(mac), Relaxed);
        self.rule_count.store(rules.len(), Relaxed);
        for (shared, rule) in self.rules.iter().zip(rules) {
            for word in 0..WORDS {
                shared.mask[word].store(rule.pattern.mask.0[word], Relaxed);
                shared.value[word].store(rule.pattern.value.0[word], Relaxed);
            }
            shared.traps.store(rule.traps, Relaxed);
        }
        self.version.store(version + 1, Release);
        // Either the owner's next drain finds a frame, or its sender finds the new version.
        fence(SeqCst);
    }

    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    /// The claim on a frame for the address `to`, and the version of the rules that made it.
    pub fn claim(&self, to: [u8; 6], frame: &Key) -> (Claim, u64) {
        if self.mac.load(Relaxed) != number(to) {
            return (Claim::Nothing, 0);
        }
        for _ in 0..READ_ATTEMPTS {
            let version = self.version();
            let claim = self.match_rules(frame);
            fence(Acquire);
            if version & 1 == 0 && self.version.load(Relaxed) == version {
                return (claim, version);
            }
            std::hint::spin_loop();
        }
        (Claim::NeedsInterface, 0)
    }

    fn match_rules(&self, frame: &Key) -> Claim {
        let Some(rules) = self.rules.get(..self.rule_count.load(Relaxed)) else {
            return Claim::NeedsInterface;
        };
        // Word by word, since a card takes no longer for the library's rules than for the bare ring's one.
        let matching = rules.iter().filter(|it| {
            (0..WORDS)
                .all(|at| frame.0[at] & it.mask[at].load(Relaxed) == it.value[at].load(Relaxed))
        });
        let claims = matching.map(|rule| match rule.traps.load(Relaxed) {
            true => Claim::Steals,
            false => Claim::NeedsInterface,
        });
        claims.max().unwrap_or(Claim::Nothing)
    }
}

fn number([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_ne_bytes([a, b, c, d, e, f, 0, 0])
}
