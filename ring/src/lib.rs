//! Frames in and out of a network interface, and the rules that steer them.
//!
//! [`open()`] gives a [`Ring`], which moves frames, and a [`Steering`], which chooses the frames that
//! arrive. They are separate so that a slow rule change never holds up the data path.
//!
//! This code runs inside other people's programs. It starts no thread, makes its system calls
//! without libc, keeps its descriptors out of the way (see [`descriptor`]) and leaves no mapping to
//! a forked child.

mod closed;
mod delegation;
pub mod descriptor;
mod error;
mod frame;
// Shared with the command and `warmwire-host`, and no part of this crate's interface.
#[doc(hidden)]
pub mod ioctl;
mod mapping;
// Shared with `warmwire-host`, and no part of this crate's interface.
#[doc(hidden)]
pub mod netlink;
mod open;
mod packet;
mod ring;
mod rule;
mod stamps;
mod steering;
mod syscall;
mod sysfs;
mod underlay;
#[cfg(feature = "verbs")]
mod verbs;
mod xdp;

pub use delegation::{DeviceRule, RuleInstaller};
pub use error::{OpenError, RingFailure, SteerError};
pub use frame::ETHERNET_HEADER;
pub use open::{
    Backend, Interface, Opened, RingConfig, RingSize, open, open_or_divert, open_to_grow,
    open_without_waiting, survey_xdp,
};
pub use packet::{Diversion, Inbox, PACKET_BUFFER_BYTES, Parcel};
pub use ring::{
    Capabilities, Counters, Head, MOST_SCATTERED, Outgoing, Received, Ring, RingDescriptors,
};
pub use rule::{DatagramRule, PortRange, PortSlice, Rule, Steering};
pub use stamps::{Departure, HardwareStamps, Stamps};
pub use underlay::{BondMode, Layer, LayerKind, Port, Stacking, Underlay, Vlan};
pub use xdp::XdpSurvey;
