//! A sparse run of bytes that is written anywhere and consumed from the front.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::Range;

use branches::{likely, unlikely};

use super::pool::{PAGE, Page, Pool, Priority};
use crate::lazy::Lazy;

/// Enough for 128 KiB, wherever they start.
const MOST_FILLED: usize = 33;

/// Its owner knows which bytes were written. Small messages only ever touch `first`.
#[derive(Default)]
pub struct Pages {
    first: Option<Page>,
    rest: Lazy<VecDeque<Option<Page>>>,
    /// Where offset zero lies in `first`.
    head: u16,
}

impl Pages {
    /// Stores as much of `bytes` at `offset` as the pool allows, and says how much.
    #[inline(always)]
    pub fn write(
        &mut self,
        pool: &mut Pool,
        priority: Priority,
        offset: usize,
        bytes: &[u8],
    ) -> usize {
        let at = usize::from(self.head) + offset;
        if likely(at + bytes.len() <= PAGE && !bytes.is_empty()) {
            if self.first.is_none() {
                // The old value is empty, so `forget` leaks nothing, and it saves the code for a
                // drop.
                std::mem::forget(std::mem::replace(&mut self.first, pool.take(priority)));
            }
            let Some(page) = &mut self.first else {
                return 0;
            };
            page.bytes[at..][..bytes.len()].copy_from_slice(bytes);
            return bytes.len();
        }
        self.write_across(pool, priority, at, bytes)
    }

    #[inline(never)]
    fn write_across(
        &mut self,
        pool: &mut Pool,
        priority: Priority,
        at: usize,
        bytes: &[u8],
    ) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let (index, start) = ((at + done) / PAGE, (at + done) % PAGE);
            let slot = self.slot(index);
            if slot.is_none() {
                // Only the first page of a long write is needed for progress, so only it gets the
                // priority.
                let urgent = done == 0 || priority == Priority::OutOfOrder;
                *slot = pool.take(if urgent { priority } else { Priority::Backlog });
            }
            let Some(page) = slot else { break };
            let len = (PAGE - start).min(bytes.len() - done);
            page.bytes[start..start + len].copy_from_slice(&bytes[done..done + len]);
            done += len;
        }
        done
    }

    #[inline(always)]
    fn slot(&mut self, index: usize) -> &mut Option<Page> {
        if index == 0 {
            return &mut self.first;
        }
        let rest = self.rest.make();
        while rest.len() < index {
            rest.push_back(None);
        }
        &mut rest[index - 1]
    }

    /// Lends `fill` the room for `part`, page by page, if the pool can spare all of it.
    pub fn fill<R>(
        &mut self,
        pool: &mut Pool,
        part: Range<usize>,
        fill: impl FnOnce(&mut [IoSliceMut]) -> R,
    ) -> Option<R> {
        let head = usize::from(self.head);
        let (mut at, end) = (head + part.start, head + part.end);
        let indices = at / PAGE..end.div_ceil(PAGE);
        if indices.len() > MOST_FILLED || pool.available(Priority::Backlog) < indices.len() * PAGE {
            return None;
        }
        for index in indices.clone() {
            let slot = self.slot(index);
            if slot.is_none() {
                *slot = Some(pool.take(Priority::Backlog)?);
            }
        }
        let rest = self.rest.get_mut().into_iter().flat_map(|rest| {
            rest.range_mut(indices.start.saturating_sub(1)..indices.end.saturating_sub(1))
        });
        let first = Some(&mut self.first).filter(|_| indices.start == 0);
        let mut pieces = first.into_iter().chain(rest).flatten().map(|page| {
            let (start, len) = (at % PAGE, (PAGE - at % PAGE).min(end - at));
            at += len;
            &mut page.bytes[start..start + len]
        });
        let mut room: [_; MOST_FILLED] =
            std::array::from_fn(|_| IoSliceMut::new(pieces.next().unwrap_or_default()));
        Some(fill(&mut room[..indices.len()]))
    }

    /// Calls `copy` with each piece of `to`, its position, and the bytes that belong there.
    #[inline(always)]
    pub fn read_with(
        &self,
        offset: usize,
        to: &mut [u8],
        mut copy: impl FnMut(usize, &mut [u8], &[u8]),
    ) {
        let at = usize::from(self.head) + offset;
        if let Some(from) = (self.first.as_ref()).and_then(|page| page.bytes.get(at..at + to.len()))
        {
            return copy(0, to, from);
        }
        self.read_across(offset, to, &mut copy);
    }

    #[inline(never)]
    fn read_across(
        &self,
        offset: usize,
        to: &mut [u8],
        copy: &mut impl FnMut(usize, &mut [u8], &[u8]),
    ) {
        let mut done = 0;
        for piece in self.pieces(offset..offset + to.len()) {
            copy(done, &mut to[done..done + piece.len()], piece);
            done += piece.len();
        }
    }

    /// The bytes in `part`, which must have been written, page by page.
    pub fn pieces(&self, part: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let head = usize::from(self.head);
        let (mut at, end) = (head + part.start, head + part.end);
        std::iter::from_fn(move || {
            let (index, start) = (at / PAGE, at % PAGE);
            let len = (at < end).then(|| (PAGE - start).min(end - at))?;
            let page = match index {
                0 => self.first.as_ref(),
                _ => (self.rest.get()).and_then(|rest| rest.get(index - 1)?.as_ref()),
            };
            debug_assert!(page.is_some(), "read of bytes that were never written");
            at += len;
            Some(&page?.bytes[start..start + len])
        })
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        self.read_with(offset, to, |_, to, from| to.copy_from_slice(from));
    }

    pub fn to_vec(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.read(offset, &mut bytes);
        bytes
    }

    /// Drops `len` bytes from the front.
    pub fn advance(&mut self, pool: &mut Pool, len: usize) {
        let head = usize::from(self.head) + len;
        self.head = (head % PAGE) as u16;
        for _ in 0..head / PAGE {
            let next = self.rest.get_mut().and_then(VecDeque::pop_front).flatten();
            pool.give(std::mem::replace(&mut self.first, next));
        }
    }

    #[inline(always)]
    pub fn clear(&mut self, pool: &mut Pool) {
        self.head = 0;
        pool.give(self.first.take());
        if unlikely(self.rest.get().is_some_and(|rest| !rest.is_empty())) {
            self.clear_rest(pool);
        }
    }

    #[inline(never)]
    fn clear_rest(&mut self, pool: &mut Pool) {
        while let Some(page) = self.rest.get_mut().and_then(VecDeque::pop_back) {
            pool.give(page);
        }
    }

    pub fn has_grown(&self) -> bool {
        self.rest.get().is_some()
    }

    /// Frees the list of pages that a backlog made it allocate.
    pub fn shrink(&mut self) {
        self.rest.free_if(VecDeque::is_empty);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_writes_read_back_in_order_and_every_page_returns() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pool, mut pages) = (Pool::new(1 << 20), Pages::default());
        for _ in 0..300 {
            let bytes: Vec<u8> = (0..random.usize(..3 * PAGE))
                .map(|_| random.u8(..))
                .collect();
            let cut = random.usize(..=bytes.len());
            pages.write(&mut pool, Priority::OutOfOrder, cut, &bytes[cut..]);
            pages.write(&mut pool, Priority::Backlog, 0, &bytes[..cut]);
            assert_eq!(pages.to_vec(0, bytes.len()), bytes);
            pages.advance(&mut pool, bytes.len());
            assert!(pool.used() <= PAGE);
        }
        pages.clear(&mut pool);
        assert_eq!(pool.used(), 0);
    }

    #[test]
    fn the_last_pages_are_kept_for_progress() {
        let mut pool = Pool::new(8 * PAGE);
        let claims = [
            Priority::OutOfOrder,
            Priority::Backlog,
            Priority::FirstToSend,
            Priority::FirstToRead,
            Priority::FirstToRead,
        ];
        let stored = claims
            .map(|priority| Pages::default().write(&mut pool, priority, 0, &[0; 8 * PAGE]) / PAGE);
        assert_eq!(stored, [4, 2, 1, 1, 0]);
    }
}
