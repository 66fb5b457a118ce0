//! libibverbs, loaded at run time so that programs start on machines without it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::abi::*;
use crate::error::Obstacle;

const INSTALL: &str = "install libibverbs1 and ibverbs-providers, or check WARMWIRE_VERBS_LIBRARY";

type QueryGidTable = unsafe extern "C" fn(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The exported functions, less their `ibv_` prefix. The library is never unloaded.
        #[derive(Clone, Copy)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Since rdma-core 32.
            pub query_gid_table: Option<QueryGidTable>,
        }

        impl Library {
            fn resolve(handle: *mut c_void) -> Result<Self, Obstacle> {
                // SAFETY: each symbol is given the type that verbs.h declares for it.
                unsafe {
                    Ok(Self {
                        $($name: symbol(handle, concat!("ibv_", stringify!($name), "\0"))?,)*
                        query_gid_table: symbol(handle, "_ibv_query_gid_table\0").ok(),
                    })
                }
            }
        }
    };
}

library! {
    fork_init() -> c_int;
    get_device_list(*mut c_int) -> *mut *mut Device;
    free_device_list(*mut *mut Device);
    get_device_name(*mut Device) -> *const c_char;
    open_device(*mut Device) -> *mut Context;
    close_device(*mut Context) -> c_int;
    query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    ack_async_event(*mut AsyncEvent);
    alloc_pd(*mut Context) -> *mut Pd;
    dealloc_pd(*mut Pd) -> c_int;
    reg_mr(*mut Pd, *mut c_void, usize, c_int) -> *mut Mr;
    dereg_mr(*mut Mr) -> c_int;
    create_comp_channel(*mut Context) -> *mut CompChannel;
    destroy_comp_channel(*mut CompChannel) -> c_int;
    create_cq(*mut Context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
    destroy_cq(*mut Cq) -> c_int;
    get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
    ack_cq_events(*mut Cq, u32);
    create_qp(*mut Pd, *mut QpInitAttrEx) -> *mut Qp;
    modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    destroy_qp(*mut Qp) -> c_int;
}

impl Library {
    /// Loads `path`, or else the system's library if the machine has a device for it.
    pub fn load(path: Option<&Path>) -> Result<Self, Obstacle> {
        // Loading the library and its providers takes milliseconds; this takes microseconds.
        if path.is_none() && rustix::fs::stat(c"/dev/infiniband").is_err() {
            return Err(Obstacle::new(
                "there is no RDMA device in /dev/infiniband",
                "it needs a NIC such as a ConnectX, and the ib_uverbs module",
            ));
        }
        let path = path.unwrap_or(Path::new("libibverbs.so.1"));
        let path = CString::new(path.as_os_str().as_bytes())
            .map_err(|_| Obstacle::new("the library's name holds a NUL", INSTALL))?;
        // SAFETY: the name is a C string, and the user vouches for the library.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            return Err(loader_error());
        }
        Self::resolve(handle)
    }
}

/// `mlx5dv_init_obj`, if the provider that has `post_send` is libmlx5.
pub fn mlx5_init_obj(post_send: Post<SendWr>) -> Option<InitObj> {
    // SAFETY: this is the type that mlx5dv.h declares for it.
    unsafe { provider_symbol(post_send, "mlx5dv_init_obj\0") }
}

/// The same for `mlx5dv_get_clock_info`.
pub fn mlx5_get_clock_info(post_send: Post<SendWr>) -> Option<GetClockInfo> {
    // SAFETY: as above.
    unsafe { provider_symbol(post_send, "mlx5dv_get_clock_info\0") }
}

/// # Safety
/// As for [`symbol`].
unsafe fn provider_symbol<F>(post_send: Post<SendWr>, name: &str) -> Option<F> {
    // SAFETY: `dladdr` fills the struct with the name of a loaded object, and libibverbs never unloads a
    // provider.
    unsafe {
        let mut provider: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(post_send as *const c_void, &mut provider) == 0 {
            return None;
        }
        let handle = libc::dlopen(provider.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if handle.is_null() {
            loader_error();
            return None;
        }
        symbol(handle, name).ok()
    }
}

/// # Safety
/// `name` must end with a NUL, and `F` be that function's pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &str) -> Result<F, Obstacle> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr().cast());
        if address.is_null() {
            return Err(loader_error());
        }
        Ok(std::mem::transmute_copy(&address))
    }
}

/// Also clears the error, which the program would otherwise take for its own.
fn loader_error() -> Obstacle {
    // SAFETY: the result is null, or a C string until this thread's next call of the loader.
    let text = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    let text = text.unwrap_or_default().to_string_lossy();
    Obstacle::new(
        format!("cannot load the verbs library: {}", text.escape_debug()),
        INSTALL,
    )
}
