//! The part of `<infiniband/verbs.h>` that the backend uses, with the header's field names.
//!
//! `rdma-sys` would link libibverbs and need libclang to build. `check.rs` compares every offset,
//! size and constant here with the real header.

#[cfg(test)]
mod check;
mod device;
mod flow;
mod kernel;
mod mlx5;
mod queue;

pub use device::*;
pub use flow::*;
pub use kernel::*;
pub use mlx5::*;
pub use queue::*;

/// A C struct whose unset fields are zero.
///
/// # Safety
/// All-zero bytes must be a valid value of the type.
pub unsafe trait Zeroed: Sized {
    fn zeroed() -> Self {
        // SAFETY: the implementor's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! zeroed {
    ($($name:ty),*) => {$(
        // SAFETY: it holds only integers and raw pointers.
        unsafe impl Zeroed for $name {}
    )*};
}

zeroed!(
    ClockInfo,
    CqInitAttrEx,
    DeviceAttrEx,
    DirectObjects,
    DirectQp,
    PortAttr,
    GidEntry,
    AsyncEvent,
    QpInitAttrEx,
    QpAttr,
    SendWr,
    Wc
);
