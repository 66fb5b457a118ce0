//! A scenario, and how it is run.

use super::address::Family;
use super::counters::KernelActivity;
use super::net::{End, Net, is_preloaded};
use super::transcript::{END, SCENARIO, line, section};

/// Makes a [`Scenario`] of a `fn(Net)`.
macro_rules! scenario {
    ($function:ident) => {
        $crate::probe::scenario::Scenario::new(
            concat!(module_path!(), "::", stringify!($function)),
            $function,
        )
    };
}

const VARIANTS: &[Net] = &[
    Net::new(Family::V4, End::Connecting),
    Net::new(Family::V6, End::Connecting),
    Net::new(Family::V4, End::Accepting),
    Net::new(Family::V6, End::Accepting),
];

/// What the kernel may do for a preloaded scenario.
#[derive(Clone, Copy)]
enum KernelMay {
    DoNothing,
    TakeOver,
    DoAnything,
}

/// By default it runs for both families and both ends, and the kernel must carry none of it.
#[derive(Clone, Copy)]
pub struct Scenario {
    path: &'static str,
    function: fn(Net),
    variants: usize,
    kernel_may: KernelMay,
    pub is_alone: bool,
}

impl Scenario {
    pub const fn new(path: &'static str, function: fn(Net)) -> Self {
        Self {
            path,
            function,
            variants: VARIANTS.len(),
            kernel_may: KernelMay::DoNothing,
            is_alone: false,
        }
    }

    /// Runs once for each family.
    pub const fn per_family(mut self) -> Self {
        self.variants = 2;
        self
    }

    pub const fn once(mut self) -> Self {
        self.variants = 1;
        self
    }

    /// The kernel may carry some of its traffic.
    pub const fn uses_kernel(mut self) -> Self {
        self.kernel_may = KernelMay::DoAnything;
        self
    }

    /// The kernel may take its connections over, but makes no handshake.
    pub const fn hands_off(mut self) -> Self {
        self.kernel_may = KernelMay::TakeOver;
        self
    }

    /// Runs once, in a process that it may change or end.
    pub const fn alone(mut self) -> Self {
        self.is_alone = true;
        self.once()
    }

    pub fn name(&self) -> &'static str {
        let parts = self.path.split_once("::scenarios::");
        parts.map_or(self.path, |parts| parts.1)
    }

    pub fn run(&self) {
        line(&format!("{SCENARIO} {}", self.name()));
        for &net in &VARIANTS[..self.variants] {
            section(&format!("{:?} {:?}", net.family, net.end));
            let before = KernelActivity::now();
            (self.function)(net);
            match self.kernel_may {
                KernelMay::DoNothing if is_preloaded() => before.assert_unchanged(),
                KernelMay::TakeOver => before.assert_no_handshake_since(),
                _ => {}
            }
        }
        line(END);
    }
}
