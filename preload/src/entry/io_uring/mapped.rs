//! Finds a ring's submission queue by its descriptor.
//!
//! We use the program's own mappings. One of ours would keep the ring, its requests and its
//! registered files alive after the program had closed it.

use std::collections::BTreeMap;
use std::ffi::c_int;

use super::queue::Queue;
use crate::sys::kernel;
use crate::sys::sync::Mutex;

const QUEUE_OFFSET: u64 = 0;
const REQUESTS_OFFSET: u64 = 0x1000_0000;

/// The start of `struct io_uring_params`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Parameters {
    entries: u32,
    _completion_entries: u32,
    pub flags: u32,
    _others: [u32; 7],
    head: u32,
    tail: u32,
    _other_offsets: [u32; 4],
    array: u32,
}

enum Ring {
    Unmapped(Parameters),
    Mapped(Queue),
}

/// By descriptor, each with its inode, since we do not follow what becomes of the number.
static RINGS: Mutex<BTreeMap<c_int, (u64, Ring)>> = Mutex::new(BTreeMap::new());

fn inode(fd: c_int) -> Option<u64> {
    let status = (fd >= 0).then(|| rustix::fs::fstat(kernel::borrow(fd)))?;
    Some(status.ok()?.st_ino)
}

fn note(fd: c_int, ring: Ring) {
    (RINGS.lock()).extend(inode(fd).map(|inode| (fd, (inode, ring))));
}

pub fn note_unmapped(fd: c_int, parameters: Parameters) {
    note(fd, Ring::Unmapped(parameters));
}

pub fn note_mapped(fd: c_int, queue: Queue) {
    note(fd, Ring::Mapped(queue));
}

pub fn forget(fd: c_int) {
    RINGS.lock().remove(&fd);
}

pub fn find(fd: c_int) -> Option<Queue> {
    let inode = inode(fd)?;
    let parameters = match RINGS.lock().get(&fd).filter(|it| it.0 == inode)?.1 {
        Ring::Mapped(queue) => return Some(queue),
        Ring::Unmapped(parameters) => parameters,
    };
    let maps = std::fs::read("/proc/thread-self/maps").ok()?;
    let queue = locate(&String::from_utf8_lossy(&maps), inode, &parameters)?;
    note_mapped(fd, queue);
    Some(queue)
}

fn locate(maps: &str, inode: u64, parameters: &Parameters) -> Option<Queue> {
    let (flags, entries) = (parameters.flags, parameters.entries);
    let (head, tail) = (parameters.head as usize, parameters.tail as usize);
    let array = parameters.array as usize;
    let len = match Queue::has_array(flags) {
        true => array + 4 * entries as usize,
        false => head.max(tail) + 4,
    };
    let queue = only_mapping(maps, inode, QUEUE_OFFSET, len)?;
    let len = entries as usize * Queue::request_size(flags);
    Some(Queue {
        head: queue + head,
        tail: queue + tail,
        array: queue + array,
        requests: only_mapping(maps, inode, REQUESTS_OFFSET, len)?,
        entries,
        flags,
    })
}

/// Where a part of a ring is mapped. Before Linux 5.16 all rings have one inode, so of two mappings
/// we could not tell the right one.
fn only_mapping(maps: &str, inode: u64, offset: u64, len: usize) -> Option<usize> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let lines = maps.lines().filter(|it| it.ends_with("[io_uring]"));
    let mut found = lines.filter_map(|line| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [range, access, at, _, file, _] = fields[..] else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let range = hex(start)? as usize..hex(end)? as usize;
        (access.starts_with('r') && hex(at)? == offset && file.parse() == Ok(inode))
            .then_some(range)
    });
    let first = found.next().filter(|range| range.len() >= len)?;
    found.next().is_none().then_some(first.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_must_be_the_rings_whole_and_alone() {
        let maps = "1000-3000 rw-s 00000000 00:10 7   anon_inode:[io_uring]\n\
                    4000-5000 rw-s 10000000 00:10 7   anon_inode:[io_uring]\n\
                    6000-7000 rw-s 00000000 00:10 8   anon_inode:[io_uring]\n\
                    8000-9000 rw-s 00000000 00:10 8   anon_inode:[io_uring]\n\
                    a000-b000 rw-s 00000000 08:01 7   /file\n";
        assert_eq!(only_mapping(maps, 7, QUEUE_OFFSET, 0x2000), Some(0x1000));
        assert_eq!(only_mapping(maps, 7, REQUESTS_OFFSET, 64), Some(0x4000));
        assert_eq!(only_mapping(maps, 7, REQUESTS_OFFSET, 0x1001), None);
        assert_eq!(only_mapping(maps, 8, QUEUE_OFFSET, 64), None);
    }
}
