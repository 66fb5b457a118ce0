//! A scenario, and how it is run.

use super::address::Family;
use super::counters::{KernelActivity, KernelDatagrams};
use super::net::{End, Net, is_preloaded};
use super::transcript::{END, SCENARIO, line, section};
use super::udp::Udp;

/// Makes a [`Scenario`] of a `fn(Net)`.
macro_rules! scenario {
    ($function:ident) => {
        $crate::probe::scenario::Scenario::new(
            concat!(module_path!(), "::", stringify!($function)),
            $function,
        )
    };
}

/// Makes a [`Scenario`] of a `fn(Udp)`.
macro_rules! udp_scenario {
    ($function:ident) => {
        $crate::probe::scenario::Scenario::over_udp(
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
    DeliverMulticastOnXdp,
    DoAnything,
}

#[derive(Clone, Copy)]
enum Function {
    Tcp(fn(Net)),
    Udp(fn(Udp)),
}

/// By default it runs for both families and both ends, or for each of [`Udp::VARIANTS`], and the
/// kernel must carry none of it.
#[derive(Clone, Copy)]
pub struct Scenario {
    path: &'static str,
    function: Function,
    variants: usize,
    kernel_may: KernelMay,
    pub is_alone: bool,
}

impl Scenario {
    pub const fn new(path: &'static str, function: fn(Net)) -> Self {
        Self::of(path, Function::Tcp(function), VARIANTS.len())
    }

    pub const fn over_udp(path: &'static str, function: fn(Udp)) -> Self {
        Self::of(path, Function::Udp(function), Udp::VARIANTS.len())
    }

    const fn of(path: &'static str, function: Function, variants: usize) -> Self {
        Self {
            path,
            function,
            variants,
            kernel_may: KernelMay::DoNothing,
            is_alone: false,
        }
    }

    /// Runs once for each family.
    pub const fn per_family(mut self) -> Self {
        self.variants = 2;
        self
    }

    /// Runs for IPv4, IPv6 and dual-stack UDP sockets, which are not connected for it.
    pub const fn unconnected(mut self) -> Self {
        self.variants = 3;
        self
    }

    /// Like [`unconnected`](Self::unconnected), and on `xdp` the kernel may deliver its datagrams.
    pub const fn receives_multicast(mut self) -> Self {
        self.kernel_may = KernelMay::DeliverMulticastOnXdp;
        self.unconnected()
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

    pub fn is_udp(&self) -> bool {
        matches!(self.function, Function::Udp(_))
    }

    pub fn name(&self) -> &'static str {
        let parts = self.path.split_once("::scenarios::");
        parts.map_or(self.path, |parts| parts.1)
    }

    pub fn run(&self) {
        line(&format!("{SCENARIO} {}", self.name()));
        match self.function {
            Function::Tcp(function) => self.run_tcp(function),
            Function::Udp(function) => self.run_udp(function),
        }
        line(END);
    }

    fn run_tcp(&self, function: fn(Net)) {
        for &net in &VARIANTS[..self.variants] {
            section(&format!("{:?} {:?}", net.family, net.end));
            let before = KernelActivity::now();
            function(net);
            match self.kernel_may {
                KernelMay::DoNothing if is_preloaded() => before.assert_unchanged(),
                KernelMay::TakeOver => before.assert_no_handshake_since(),
                _ => {}
            }
        }
    }

    fn run_udp(&self, function: fn(Udp)) {
        let is_xdp = std::env::var("WARMWIRE_BACKEND").is_ok_and(|name| name == "xdp");
        for &udp in &Udp::VARIANTS[..self.variants] {
            section(&format!("{udp:?}"));
            Udp::prepare();
            let before = KernelDatagrams::now();
            function(udp);
            match self.kernel_may {
                KernelMay::DoAnything | KernelMay::TakeOver => {}
                KernelMay::DeliverMulticastOnXdp if is_xdp => before.assert_none_sent_since(),
                _ => before.assert_unchanged(),
            }
        }
    }
}
