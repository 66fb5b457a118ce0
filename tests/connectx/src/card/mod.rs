//! The hardware: it watches doorbells, reads descriptors and buffers from the program's memory,
//! and writes frames and completions there. The formats are those of `<infiniband/mlx5dv.h>`.

pub mod clock;
mod completion_queue;
mod context;
mod descriptor;
mod device;
mod doorbells;
mod events;
mod flow_tables;
mod port;
mod receive_queue;
mod regions;
mod send_queue;

pub use completion_queue::CompletionQueue;
pub use context::{Context, QueuePair, State};
pub use descriptor::{LONGEST_DESCRIPTOR, LONGEST_TSO};
pub use device::Device;
pub use doorbells::Doorbells;
pub use events::Channel;
pub use receive_queue::ReceiveQueue;
pub use regions::Region;
pub use send_queue::SendQueue;
