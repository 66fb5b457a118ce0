//! The sent frames whose time of departure someone waits for.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Departures {
    /// The number of each one's request, and its token, in the order of their posting.
    awaited: VecDeque<(u32, u64)>,
    /// Tokens, with the card's ticks.
    known: VecDeque<(u64, u64)>,
}

impl Departures {
    pub fn expect(&mut self, request: u32, token: u64) {
        self.awaited.push_back((request, token));
    }

    /// Each awaited request is signalled, so it has a completion of its own.
    #[inline]
    pub fn complete(&mut self, request: u32, ticks: u64) {
        while let Some(&(_, token)) = self.awaited.front().filter(|it| it.0 == request) {
            self.awaited.pop_front();
            self.known.push_back((token, ticks));
        }
    }

    /// For requests that will never complete.
    pub fn abandon(&mut self) {
        self.awaited.clear();
    }

    pub fn take(&mut self) -> Option<(u64, u64)> {
        self.known.pop_front()
    }

    pub fn has_known(&self) -> bool {
        !self.known.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.awaited.is_empty() && self.known.is_empty()
    }
}
