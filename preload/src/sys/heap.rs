//! A heap of our own. The program's `malloc` may call our hooks, or be interrupted by a signal
//! handler that does.
//!
//! Rust aborts when an allocation fails. So when the kernel refuses more memory, allocations come
//! from a reserve, and [`is_short`] tells the engine to hand its sockets to the kernel.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::{Cell, RefCell, UnsafeCell};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dlmalloc::Dlmalloc;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::sync::Mutex;

/// Enough for a process that only finds out that it cannot offload.
const SMALL_RESERVE: usize = 256 << 10;
/// Enough to hand off a connection whose buffers are full. Its pages stay untouched until then.
const LARGE_RESERVE: usize = 32 << 20;
/// A shortage is over once this much can be allocated.
const RECOVERED: usize = 4 << 20;
const PAGE: usize = 4096;

#[repr(align(4096))]
struct SmallReserve(UnsafeCell<[u8; SMALL_RESERVE]>);

// SAFETY: only the heap uses it, under its lock.
unsafe impl Sync for SmallReserve {}

static SMALL: SmallReserve = SmallReserve(UnsafeCell::new([0; SMALL_RESERVE]));

struct Heap {
    main: Dlmalloc,
    reserve: Dlmalloc<Reserve>,
}

struct Allocator {
    heap: Mutex<Heap>,
    is_short: AtomicBool,
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator {
    heap: Mutex::new(Heap {
        main: Dlmalloc::new(),
        reserve: Dlmalloc::new_with_allocator(Reserve {
            is_small_used: Cell::new(false),
            large: RefCell::new(0..0),
            is_large_used: Cell::new(false),
        }),
    }),
    is_short: AtomicBool::new(false),
};

/// Maps the large reserve, unless this process or an ancestor has.
pub fn map_reserve() -> rustix::io::Result<()> {
    let heap = ALLOCATOR.heap.lock();
    let mut large = heap.reserve.allocator().large.borrow_mut();
    if large.start == 0 {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), LARGE_RESERVE, access, flags)? };
        *large = start.expose_provenance()..start.addr() + LARGE_RESERVE;
    }
    Ok(())
}

/// Whether the process's limits allow it to map `size` more bytes.
pub fn has_address_space(size: usize) -> bool {
    let is_limited = |resource| getrlimit(resource).current.is_some();
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::NORESERVE,
    );
    // SAFETY: the kernel chooses the address, and the mapping is never used.
    !(is_limited(Resource::As) || is_limited(Resource::Data))
        || unsafe {
            mmap_anonymous(ptr::null_mut(), size, access, flags).and_then(|at| munmap(at, size))
        }
        .is_ok()
}

/// Whether `size` bytes could be allocated without the reserve.
pub fn has_room(size: usize) -> bool {
    let main = &mut ALLOCATOR.heap.lock().main;
    // SAFETY: the block is freed as it was allocated, and never used.
    unsafe {
        let block = main.malloc(size, 8);
        match block.is_null() {
            true => ALLOCATOR.is_short.store(true, Relaxed),
            false => main.free(block, size, 8),
        }
        !block.is_null()
    }
}

/// Whether the kernel has refused us memory, and still does.
#[inline]
pub fn is_short() -> bool {
    if ALLOCATOR.is_short.load(Relaxed) && has_room(RECOVERED) {
        ALLOCATOR.is_short.store(false, Relaxed);
    }
    ALLOCATOR.is_short.load(Relaxed)
}

// SAFETY: each block goes back to the `Dlmalloc` that it came from, under a lock, with the caller's
// guarantees.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut heap = self.heap.lock();
        // SAFETY: as above.
        let block = unsafe { heap.main.malloc(layout.size(), layout.align()) };
        if !block.is_null() {
            return block;
        }
        self.is_short.store(true, Relaxed);
        // SAFETY: as above.
        unsafe { heap.reserve.malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let mut heap = self.heap.lock();
        // SAFETY: as above.
        unsafe {
            match heap.reserve.allocator().contains(block) {
                true => heap.reserve.free(block, layout.size(), layout.align()),
                false => heap.main.free(block, layout.size(), layout.align()),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let mut heap = self.heap.lock();
        // SAFETY: as above. A `realloc` that fails leaves the old block alone.
        unsafe {
            if !heap.reserve.allocator().contains(block) {
                let grown = (heap.main).realloc(block, layout.size(), layout.align(), size);
                if !grown.is_null() {
                    return grown;
                }
            }
            drop(heap);
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(block, moved, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// Gives each of the two regions to the reserve's heap once, and takes nothing back.
struct Reserve {
    is_small_used: Cell<bool>,
    large: RefCell<Range<usize>>,
    is_large_used: Cell<bool>,
}

impl Reserve {
    fn contains(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(SMALL.0.get().addr()) < SMALL_RESERVE
            || self.large.borrow().contains(&block.addr())
    }
}

// SAFETY: the regions are writable, zeroed, used for nothing else, and handed out once.
unsafe impl dlmalloc::Allocator for Reserve {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let large = self.large.borrow();
        if size <= SMALL_RESERVE && !self.is_small_used.replace(true) {
            (SMALL.0.get().cast(), SMALL_RESERVE, 0)
        } else if size <= large.len() && !self.is_large_used.replace(true) {
            (
                ptr::with_exposed_provenance_mut(large.start),
                large.len(),
                0,
            )
        } else {
            (ptr::null_mut(), 0, 0)
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        PAGE
    }
}
