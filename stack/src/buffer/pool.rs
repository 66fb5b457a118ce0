//! The pool of pages, and the cap on buffer memory.

pub const PAGE: usize = 4096;
/// Free pages that are kept, so that a bulk transfer does not allocate: 16 MiB.
const SPARE: usize = 4096;
/// Pages that may still be made once memory has run out, so that room which was promised is there.
const SLACK: usize = 64;

pub type Page = Box<Block>;

#[repr(C)]
pub struct Block {
    /// The next free page.
    next: Option<Page>,
    pub bytes: [u8; PAGE],
}

/// What a page is wanted for. A request is granted while fewer than this many eighths of the cap
/// are in use.
///
/// The last pages go to what lets a connection make progress, so that neither stalled
/// connections nor data beyond gaps can starve the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    OutOfOrder = 4,
    Backlog = 6,
    FirstToSend = 7,
    FirstToRead = 8,
}

pub struct Pool {
    /// Last in, first out, for the cache's sake.
    free: Option<Page>,
    /// Pages that exist, free or used.
    made: usize,

    used: usize,
    /// The most pages that may be in use, indexed by `Priority`.
    caps: [usize; 9],
    /// The caps that hold while there is memory.
    full_caps: [usize; 9],
    /// Whether this many more bytes could be allocated.
    pub has_room: fn(usize) -> bool,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        let caps = std::array::from_fn(|eighths| (bytes / PAGE * eighths).div_ceil(8));
        Self {
            free: None,
            made: 0,

            used: 0,
            caps,
            full_caps: caps,
            has_room: |_| true,
        }
    }

    /// Undoes the lowering of the caps that follows a lack of memory.
    pub fn restore_caps(&mut self) {
        self.caps = self.full_caps;
    }

    /// Makes and touches pages until `pages` are free.
    pub fn preallocate(&mut self, pages: usize) {
        while self.made < (self.used + pages.min(SPARE)).min(self.caps[8]) {
            let mut page = self.make();
            page.next = self.free.take();
            self.free = Some(page);
        }
    }

    /// The bytes that could be had for `priority`.
    #[inline]
    pub fn available(&self, priority: Priority) -> usize {
        self.caps[priority as usize].saturating_sub(self.used) * PAGE
    }

    /// The bytes of one page, if one could be had for `priority`.
    pub fn page_for(&self, priority: Priority) -> usize {
        self.available(priority).min(PAGE)
    }

    pub fn used(&self) -> usize {
        self.used * PAGE
    }

    #[inline(always)]
    pub(super) fn take(&mut self, priority: Priority) -> Option<Page> {
        if self.used >= self.caps[priority as usize] {
            return None;
        }
        self.used += 1;
        let Some(mut page) = self.free.take() else {
            return Some(self.make());
        };
        std::mem::swap(&mut self.free, &mut page.next);
        Some(page)
    }

    #[inline(always)]
    pub(super) fn give(&mut self, page: Option<Page>) {
        let Some(mut page) = page else { return };
        self.used -= 1;
        if self.made > self.used + SPARE {
            return self.destroy(page);
        }
        // A page in use has no `next`, so `forget` leaks nothing, and it saves the check for a
        // drop.
        std::mem::swap(&mut self.free, &mut page.next);
        std::mem::forget(self.free.replace(page));
    }

    #[cold]
    fn make(&mut self) -> Page {
        if !(self.has_room)(size_of::<Block>()) {
            self.caps = self.caps.map(|cap| cap.min(self.made + SLACK));
        }
        self.made += 1;
        // Not zero, which an allocator could provide without touching the memory.
        Box::new(Block {
            next: None,
            bytes: [0xff; PAGE],
        })
    }

    #[cold]
    fn destroy(&mut self, page: Page) {
        self.made -= 1;
        drop(page);
    }
}

impl Drop for Pool {
    /// One at a time, as the list is too long to drop by recursion.
    fn drop(&mut self) {
        while let Some(mut page) = self.free.take() {
            self.free = page.next.take();
        }
    }
}
