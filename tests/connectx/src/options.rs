//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};

/// Runs a program with a model of a ConnectX card on each Ethernet interface of its network
/// namespace.
///
/// The exit status is the program's, or 125 if the model rejected a descriptor or failed.
#[derive(Parser)]
#[command(name = "with-connectx")]
pub struct Options {
    /// The card to model
    #[arg(long, value_enum, default_value_t = Card::ConnectX5)]
    pub card: Card,
    /// The clock that stamps completions
    #[arg(long, value_enum, default_value_t = Clock::FreeRunning)]
    pub clock: Clock,
    /// Give a card only to these interfaces
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub interfaces: Vec<String>,
    /// The most requests that the card claims a queue can hold
    #[arg(long, value_name = "N", default_value_t = 32768,
          value_parser = clap::value_parser!(u32).range(1..=32768))]
    pub max_requests: u32,
    /// Send whatever a real card would, even from a stale or inconsistent descriptor
    #[arg(long)]
    pub unchecked: bool,
    /// Append a line to this file for each command, flow table and retired queue
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Card {
    /// Needs the first 18 bytes of each frame inside its descriptor
    #[value(name = "connectx-4-lx")]
    ConnectX4Lx,
    /// Needs only the headers of a TSO request there
    #[value(name = "connectx-5")]
    ConnectX5,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Clock {
    /// Counts ticks, and runs 37 seconds ahead of the system's
    FreeRunning,
    /// The card cannot stamp in ticks, and refuses a queue pair that asks it to
    RealTimeOnly,
    /// The kernel publishes none
    None,
}

impl Card {
    pub const PCI_VENDOR: u16 = 0x15b3;

    pub fn pci_device(self) -> u16 {
        match self {
            Self::ConnectX4Lx => 0x1015,
            Self::ConnectX5 => 0x1017,
        }
    }

    /// How much of every frame must be inside its descriptor.
    pub fn least_inline_header(self) -> usize {
        match self {
            Self::ConnectX4Lx => 18,
            Self::ConnectX5 => 0,
        }
    }

    pub fn name(self) -> String {
        let value = self.to_possible_value().expect("no card is hidden");
        value.get_name().into()
    }
}
