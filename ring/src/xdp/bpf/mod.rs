//! The XDP program that redirects steered frames, and the maps that tell it which.

mod assembler;
mod program;
mod rules;
mod syscall;

use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::socket::Socket;
use crate::Interface;
use crate::descriptor::Descriptor;
use crate::error::{ANOTHER_BACKEND, Context, Obstacle};
use program::Access;
pub use rules::{Board, Rules};
use syscall::{MapKind, create_map};

pub const PRIVILEGE: &str = "run as root, or with CAP_BPF, CAP_NET_ADMIN and CAP_NET_RAW";

/// Where the program runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// In the driver.
    Native = 1 << 2,
    /// In the kernel's receive path, for any interface.
    Generic = 1 << 1,
}

pub fn already_attached() -> Obstacle {
    Obstacle::new("another XDP program is attached", ANOTHER_BACKEND)
}

/// A loaded program. Once attached, it and its maps live as long as the link.
pub struct Program {
    code: Descriptor,
    sockets: Descriptor,
}

impl Program {
    pub fn load(interface: &Interface, queues: u32) -> Result<(Self, Rules, Arc<Board>), Obstacle> {
        let load = || {
            let sockets = create_map(MapKind::Sockets, 4, 4, queues)?;
            let patterns = create_map(MapKind::Hash, program::KEY, 1, rules::CAPACITY)?;
            let shared = create_map(MapKind::Shared, 4, size_of::<rules::Layout>(), 1)?;
            let board = Arc::new(Board::map(&shared)?);
            let maps = program::Maps {
                sockets: sockets.as_raw_fd(),
                patterns: patterns.as_raw_fd(),
                board: shared.as_raw_fd(),
            };
            let load = |access| syscall::load_program(&program::build(interface.mac, maps, access));
            let code =
                load(Access::Direct).or_else(|refusal| match Errno::from_io_error(&refusal) {
                    Some(Errno::ACCESS) => load(Access::Copied).map_err(|_| refusal),
                    _ => Err(refusal),
                })?;
            std::io::Result::Ok((
                Self { code, sockets },
                Rules::new(patterns, Arc::clone(&board)),
                board,
            ))
        };
        load()
            .context("cannot load an XDP program")
            .map_err(|obstacle| {
                obstacle.cure_for(Errno::PERM, PRIVILEGE).cure_for(
                    Errno::ACCESS,
                    "give CAP_PERFMON too, or use Linux 5.18 or later",
                )
            })
    }

    /// Returns the link. The kernel refuses one where any other program is attached.
    pub fn attach(&self, interface: u32, hook: Hook) -> Result<Descriptor, Obstacle> {
        match syscall::create_link(&self.code, interface, hook as u32)
            .context("cannot attach an XDP program")
        {
            Err(obstacle) if obstacle.is(Errno::BUSY) || obstacle.is(Errno::EXIST) => {
                Err(already_attached())
            }
            outcome => outcome.map_err(|obstacle| obstacle.cure_for(Errno::PERM, PRIVILEGE)),
        }
    }

    pub fn redirect(&self, queue: u32, socket: &Socket) -> Result<(), Obstacle> {
        let number = socket.descriptor().as_raw_fd();
        // SAFETY: the map's keys and values have four bytes.
        unsafe { syscall::update(&self.sockets, &queue, &number) }
            .context("cannot redirect to an XDP socket")
    }
}
