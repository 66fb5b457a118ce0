//! A queue of indices that is cheapest when it holds one, as it mostly does.

use std::collections::VecDeque;

const NONE: u32 = u32::MAX;

pub struct Queue {
    first: u32,
    rest: VecDeque<u32>,
}

impl Queue {
    pub fn new() -> Self {
        Self {
            first: NONE,
            rest: VecDeque::new(),
        }
    }

    pub fn reserve(&mut self, len: usize) {
        self.rest.reserve(len);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    #[inline(always)]
    pub fn are_empty(one: &Self, other: &Self) -> bool {
        one.first & other.first == NONE
    }

    /// Beyond every slab if the queue is empty.
    #[inline(always)]
    pub fn first(&self) -> usize {
        self.first as usize
    }

    #[inline(always)]
    pub fn push(&mut self, index: u32) {
        if self.is_empty() {
            self.first = index;
        } else {
            self.push_behind(index);
        }
    }

    #[inline(never)]
    fn pop_behind(&mut self) -> u32 {
        self.rest.pop_front().unwrap_or(NONE)
    }

    #[inline(never)]
    fn push_behind(&mut self, index: u32) {
        self.rest.push_back(index);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<u32> {
        if self.is_empty() {
            return None;
        }
        let next = if self.rest.is_empty() {
            NONE
        } else {
            self.pop_behind()
        };
        Some(std::mem::replace(&mut self.first, next))
    }
}
