//! What the loaded ELF objects say about the program.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::slice;

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use rustix::mm::{Advice, madvise};

use super::io_uring;

const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;

/// A program that imports one of these may open sockets.
const NETWORK_IMPORTS: [&CStr; 7] = [
    c"connect", c"listen", c"accept", c"accept4", c"bind", c"sendto", c"dlopen",
];
/// These have such imports for their own purposes, and even programs like `ls` load them.
const IGNORED_LIBRARIES: [&str; 9] = [
    "libc.so",
    "ld-linux",
    "libselinux",
    "libsystemd",
    "libaudit",
    "libpam",
    "libasan",
    "libjemalloc",
    "libtcmalloc",
];

pub enum Program {
    /// It shows no sign of opening sockets.
    Plain,
    Networked,
    /// Its socket calls bypass libc.
    Opaque(&'static str),
}

pub fn survey() -> Program {
    let mut program = Program::Plain;
    each(|object| {
        let name = object.file_name();
        if io_uring::is_liburing(&object) {
            io_uring::expect();
        } else if object.is_go() {
            program = Program::Opaque("Go programs bypass libc, and cannot be offloaded");
        } else if matches!(program, Program::Plain)
            && !object.is_ours()
            && !IGNORED_LIBRARIES
                .iter()
                .any(|ignored| name.starts_with(ignored.as_bytes()))
            && object.imports().any(|name| NETWORK_IMPORTS.contains(&name))
        {
            program = Program::Networked;
        }
    });
    program
}

pub fn program_name() -> String {
    unsafe extern "C" {
        static program_invocation_short_name: *const c_char;
    }
    // SAFETY: glibc points it at a C string before any constructor runs.
    let name = unsafe { CStr::from_ptr(program_invocation_short_name) };
    name.to_string_lossy().into()
}

/// Absolute, since the program may have changed directory by the time that the keeper starts.
pub fn own_path() -> Option<CString> {
    let mut path = None;
    each(|object| {
        if object.is_ours() {
            path = object.mapped_path().or_else(|| Some(object.path().into()));
        }
    });
    path
}

pub fn loader_path() -> Option<CString> {
    let mut path = None;
    each(|object| {
        if object.file_name().starts_with(b"ld-linux") {
            path = Some(object.path().into());
        }
    });
    path
}

/// Of every loaded library but ours.
pub fn library_paths() -> Vec<CString> {
    let mut paths = Vec::new();
    each(|object| {
        if !object.is_ours() && !object.path().is_empty() {
            paths.push(object.path().into());
        }
    });
    paths
}

/// Maps our code and constants now rather than page by page during the first connection.
pub fn prefault_own_pages() {
    each(|object| {
        for segment in object.segments(libc::PT_LOAD).filter(|_| object.is_ours()) {
            let range = object.range(segment);
            let (start, end) = (
                range.start & !0xfff,
                range.start + segment.p_filesz as usize,
            );
            // SAFETY: populating changes no contents.
            let _ =
                unsafe { madvise(start as *mut c_void, end - start, Advice::LinuxPopulateRead) };
        }
    });
}

/// Brings our code into the last-level cache, from which clearing the rings' memory has driven it.
/// The hot functions lie first and are read last, so that they stay in the nearer caches too.
pub fn read_own_code() {
    const CACHE_LINE: usize = 64;
    let is_code = |segment: &&Elf64_Phdr| segment.p_flags == libc::PF_R | libc::PF_X;
    each(|object| {
        let segments = object.segments(libc::PT_LOAD).filter(|_| object.is_ours());
        for segment in segments.filter(is_code) {
            for line in object.range(segment).step_by(CACHE_LINE).rev() {
                // SAFETY: the segment is mapped and readable, and nothing writes to it.
                unsafe { (line as *const u8).read_volatile() };
            }
        }
    });
}

/// Valid while the loader's lock is held, that is, within [`each`].
pub(super) struct Object<'a>(&'a dl_phdr_info);

pub(super) fn each<F: FnMut(Object)>(mut visit: F) {
    unsafe extern "C" fn callback<F: FnMut(Object)>(
        info: *mut dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given.
        unsafe { (*visit.cast::<F>())(Object(&*info)) };
        0
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(callback::<F>), (&raw mut visit).cast()) };
}

impl<'a> Object<'a> {
    fn path(&self) -> &'a CStr {
        // SAFETY: the loader gives every object a name, empty for the program.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    fn mapped_path(&self) -> Option<CString> {
        let range = self.range(self.segments(libc::PT_LOAD).next()?);
        let link = format!(
            "/proc/self/map_files/{:x}-{:x}",
            range.start,
            range.end.next_multiple_of(4096)
        );
        rustix::fs::readlink(link, Vec::new())
            .ok()
            .filter(|path| rustix::fs::stat(path.as_c_str()).is_ok())
    }

    pub(super) fn file_name(&self) -> &'a [u8] {
        self.path()
            .to_bytes()
            .rsplit(|&byte| byte == b'/')
            .next()
            .unwrap_or_default()
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &'a Elf64_Phdr> + use<'a> {
        // SAFETY: the loader gives the program headers and their number.
        let headers = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind)
    }

    fn range(&self, segment: &Elf64_Phdr) -> std::ops::Range<usize> {
        let start = self.0.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
        start..start + segment.p_memsz as usize
    }

    /// How many objects the process has ever loaded.
    pub(super) fn loaded_so_far(&self) -> u64 {
        self.0.dlpi_adds
    }

    pub(super) fn code(&self) -> impl Iterator<Item = &'a [u8]> {
        let wanted = libc::PF_R | libc::PF_X;
        let segments = self.segments(libc::PT_LOAD);
        (segments.filter(move |it| it.p_flags & wanted == wanted)).map(|segment| {
            let start = self.range(segment).start as *const u8;
            // SAFETY: the segment is mapped and readable.
            unsafe { slice::from_raw_parts(start, segment.p_filesz as usize) }
        })
    }

    fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD)
            .any(|segment| self.range(segment).contains(&address))
    }

    pub(super) fn is_ours(&self) -> bool {
        self.contains(survey as fn() -> Program as usize)
    }

    /// Go's linker leaves its build id in a note whose owner is `Go`.
    fn is_go(&self) -> bool {
        let ranges = self
            .segments(libc::PT_NOTE)
            .map(|segment| self.range(segment));
        ranges
            .filter(|range| self.contains(range.start))
            .any(|range| {
                // SAFETY: the segment is mapped.
                let notes = unsafe { slice::from_raw_parts(range.start as *const u8, range.len()) };
                notes.windows(8).any(|window| window == b"\x04\0\0\0Go\0\0")
            })
    }

    /// The address that a dynamic tag holds. glibc relocates these, but not the vDSO's.
    fn table(&self, wanted: u64) -> Option<usize> {
        let range = self.range(self.segments(libc::PT_DYNAMIC).next()?);
        // SAFETY: the dynamic segment is a mapped array of tags and values.
        let tags =
            unsafe { slice::from_raw_parts(range.start as *const [u64; 2], range.len() / 16) };
        let [_, value] = *tags
            .iter()
            .take_while(|[tag, _]| *tag != 0)
            .find(|[tag, _]| *tag == wanted)?;
        [value, value.wrapping_add(self.0.dlpi_addr)]
            .into_iter()
            .map(|address| address as usize)
            .find(|&address| self.contains(address))
    }

    pub(super) fn imports(&self) -> impl Iterator<Item = &'a CStr> + use<'a> {
        let tables = || {
            Some((
                self.table(DT_SYMTAB)?,
                self.table(DT_STRTAB)?,
                self.table(DT_HASH).or_else(|| self.table(DT_GNU_HASH))?,
            ))
        };
        tables().into_iter().flat_map(|(symbols, names, hash)| {
            // SAFETY: the second word of either hash table counts symbols: all of them, or those
            // that are not hashed, as imports are not. The loader has relied on the same tables.
            unsafe {
                let count = *(hash as *const u32).add(1) as usize;
                let symbols = slice::from_raw_parts(symbols as *const Elf64_Sym, count);
                let undefined = symbols.iter().filter(|symbol| symbol.st_shndx == 0);
                undefined.map(move |symbol| {
                    CStr::from_ptr((names + symbol.st_name as usize) as *const _)
                })
            }
        })
    }
}
