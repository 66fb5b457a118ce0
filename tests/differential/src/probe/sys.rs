//! libc, with what the `libc` crate leaves out.

use std::sync::OnceLock;

pub use libc::*;

pub const F_SETSIG: c_int = 10;
pub const F_GETSIG: c_int = 11;
pub const SIOCINQ: c_ulong = FIONREAD;
pub const SIOCOUTQ: c_ulong = TIOCOUTQ;
pub const SIOCATMARK: c_ulong = 0x8905;

unsafe extern "C" {
    pub safe fn strerrorname_np(errno: c_int) -> *const c_char;
    pub fn closefrom(lowest: c_int);
    pub fn vfork() -> pid_t;
    pub fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
    pub fn __dprintf_chk(fd: c_int, flag: c_int, format: *const c_char, ...) -> c_int;
    pub fn fcntl64(fd: c_int, command: c_int, ...) -> c_int;
    pub fn sockatmark(fd: c_int) -> c_int;
    pub fn quick_exit(status: c_int) -> !;
    pub fn _Exit(status: c_int) -> !;
    pub fn __read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    pub fn __write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    pub fn __send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    pub fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize;
    pub fn __recv_chk(fd: c_int, to: *mut c_void, len: usize, room: usize, flags: c_int) -> isize;
    pub fn __recvfrom_chk(
        fd: c_int,
        buffer: *mut c_void,
        len: usize,
        room: usize,
        flags: c_int,
        address: *mut sockaddr,
        address_len: *mut socklen_t,
    ) -> isize;
    pub fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int;
    pub fn __ppoll_chk(
        fds: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
        room: usize,
    ) -> c_int;
}

/// `fcntl` with a fixed signature, for `call!`.
pub unsafe fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: the caller's concern.
    unsafe { libc::fcntl(fd, command, argument) }
}

/// `ioctl` with a fixed signature, for `call!`.
pub unsafe fn ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int {
    // SAFETY: the caller's concern.
    unsafe { libc::ioctl(fd, request, argument) }
}

type Syscall = unsafe extern "C" fn(c_long, ...) -> c_long;

/// libc's own `syscall`, whatever is preloaded.
pub fn unhooked_syscall() -> Syscall {
    static FOUND: OnceLock<Syscall> = OnceLock::new();
    // SAFETY: libc is loaded, and its `syscall` has this type.
    *FOUND.get_or_init(|| unsafe {
        let libc = dlopen(c"libc.so.6".as_ptr(), RTLD_NOW | RTLD_NOLOAD);
        std::mem::transmute::<*mut c_void, Syscall>(dlsym(libc, c"syscall".as_ptr()))
    })
}

/// Ends the process as a crash would: the library gets no say.
pub fn exit_unseen(status: c_int) -> ! {
    unseen!(SYS_exit_group, status);
    unreachable!()
}

/// C structures for which all zeros is a value.
pub trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: implemented only for structures of integers and raw pointers.
        unsafe { std::mem::zeroed() }
    }
}

impl Plain for fd_set {}
impl Plain for mmsghdr {}
impl Plain for msghdr {}
impl Plain for posix_spawn_file_actions_t {}
impl Plain for pthread_attr_t {}
impl Plain for rlimit {}
impl Plain for sigaction {}
impl Plain for sigevent {}
impl Plain for sigset_t {}
impl Plain for sockaddr_ll {}
impl Plain for stat {}

/// The hard limit on a resource.
pub fn hard_limit(resource: __rlimit_resource_t) -> rlim_t {
    let mut limit = rlimit::zeroed();
    call!(getrlimit(resource, &raw mut limit)).must();
    limit.rlim_max
}

#[track_caller]
pub fn set_limits(resource: __rlimit_resource_t, rlim_cur: rlim_t, rlim_max: rlim_t) {
    let limit = rlimit { rlim_cur, rlim_max };
    call!(setrlimit(resource, &raw const limit)).must();
}

pub fn vector(bytes: &[u8]) -> iovec {
    iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    }
}

pub fn vector_mut(bytes: &mut [u8]) -> iovec {
    iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    }
}

pub fn message(vectors: &[iovec]) -> msghdr {
    let mut message = msghdr::zeroed();
    message.msg_iov = vectors.as_ptr().cast_mut();
    message.msg_iovlen = vectors.len();
    message
}

pub fn millis(count: i64) -> timespec {
    timespec {
        tv_sec: count / 1000,
        tv_nsec: count % 1000 * 1_000_000,
    }
}

pub fn timeval_millis(count: i64) -> timeval {
    timeval {
        tv_sec: count / 1000,
        tv_usec: count % 1000 * 1000,
    }
}

/// Calls `pthread_exit` as C would. It unwinds the stack, which Rust's `main` does not allow, so
/// the call is made on an empty one.
pub fn exit_thread() {
    // SAFETY: the context is complete before it is entered, and its stack is never freed.
    unsafe {
        let stack = Vec::leak(vec![0_u8; 1 << 20]);
        let mut context: ucontext_t = std::mem::zeroed();
        getcontext(&raw mut context);
        (context.uc_stack.ss_sp, context.uc_stack.ss_size) =
            (stack.as_mut_ptr().cast(), stack.len());
        let exit = std::mem::transmute::<*const (), extern "C" fn()>(pthread_exit as *const ());
        makecontext(&raw mut context, exit, 1, 0_usize);
        setcontext(&raw const context);
    }
}
