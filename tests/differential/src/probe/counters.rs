//! The kernel's own account of TCP and UDP in the probe's host.

use warmwire_harness::UdpCounters;

use super::net::is_preloaded;

/// Its counts of handshakes and of segments with data. Bare segments would not do: it rightly
/// resets strays, and closes connections that earlier scenarios handed to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelActivity {
    handshakes: usize,
    data_segments: usize,
}

impl KernelActivity {
    pub fn now() -> Self {
        let read = |file| std::fs::read_to_string(format!("/proc/thread-self/net/{file}"));
        let text = read("snmp").expect("snmp") + &read("netstat").expect("netstat");
        let rows: Vec<_> = text.lines().collect();
        let count = |name| -> usize {
            let mut columns = rows
                .chunks(2)
                .flat_map(|rows| rows[0].split(' ').zip(rows[1].split(' ')));
            let column = columns.find(|column| column.0 == name).expect(name);
            column.1.parse().expect(name)
        };
        Self {
            handshakes: count("ActiveOpens") + count("PassiveOpens"),
            data_segments: count("TCPOrigDataSent"),
        }
    }

    pub fn handshakes_since(self) -> usize {
        Self::now().handshakes - self.handshakes
    }

    #[track_caller]
    pub fn assert_unchanged(self) {
        let after = Self::now();
        assert!(after == self, "not offloaded: {self:?}, then {after:?}");
    }

    /// Without the library, proves that the check can fail.
    #[track_caller]
    pub fn assert_no_handshake_since(self) {
        let made = self.handshakes_since();
        assert!(
            (made == 0) == is_preloaded(),
            "the kernel made {made} handshakes"
        );
    }

    /// Proves that the library has since opened `least` of `total` connections, or more. Without
    /// the library, proves that the check can fail.
    #[track_caller]
    pub fn assert_offloaded_at_least(self, least: usize, total: usize) {
        let offloaded = total.saturating_sub(self.handshakes_since());
        assert!(
            (offloaded >= least) == is_preloaded(),
            "{offloaded} of {total} connections began offloaded, against {least}"
        );
    }
}

/// The datagrams that programs have sent and received through its sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelDatagrams {
    received: u64,
    sent: u64,
}

impl KernelDatagrams {
    pub fn now() -> Self {
        let counters = UdpCounters::of_this_thread();
        Self {
            received: counters.in_datagrams,
            sent: counters.out_datagrams,
        }
    }

    /// Without the library, proves that the check can fail.
    #[track_caller]
    pub fn assert_unchanged(self) {
        let after = Self::now();
        assert!(
            (after == self) == is_preloaded(),
            "the kernel counted {self:?}, then {after:?}"
        );
    }

    pub fn sent_since(self) -> u64 {
        Self::now().sent - self.sent
    }

    #[track_caller]
    pub fn assert_none_sent_since(self) {
        Self {
            sent: self.sent,
            ..Self::now()
        }
        .assert_unchanged();
    }
}
