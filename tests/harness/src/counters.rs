//! The kernel's own account of TCP and UDP in one host.

use std::ops::Sub;

/// The `Tcp:` row of `/proc/net/snmp`, which covers both address families. Subtract two readings
/// to see what happened between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpCounters {
    /// Connects begun.
    pub active_opens: u64,
    /// Handshakes completed for a listener.
    pub passive_opens: u64,
    /// Segments received, also those that a filter then dropped.
    pub in_segs: u64,
    /// Segments sent, without retransmissions.
    pub out_segs: u64,
    /// Segments sent again.
    pub retrans_segs: u64,
    /// Resets sent.
    pub out_rsts: u64,
}

impl TcpCounters {
    /// What the kernel may send for offloaded programs: the close of a few connections that were
    /// handed to it at exit. A test must exchange far more than this.
    pub const CLOSING_SEGMENTS: u64 = 16;

    /// Whether the kernel carried neither a handshake nor data. The opens alone would not show it,
    /// since a connection that is handed to the kernel opens nothing.
    pub fn is_offloaded(&self) -> bool {
        self.active_opens + self.passive_opens == 0 && self.out_segs <= Self::CLOSING_SEGMENTS
    }

    pub(crate) fn parse(snmp: &str) -> Self {
        let field = |name| snmp_field(snmp, "Tcp:", name);
        Self {
            active_opens: field("ActiveOpens"),
            passive_opens: field("PassiveOpens"),
            in_segs: field("InSegs"),
            out_segs: field("OutSegs"),
            retrans_segs: field("RetransSegs"),
            out_rsts: field("OutRsts"),
        }
    }
}

impl Sub for TcpCounters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            active_opens: self.active_opens - earlier.active_opens,
            passive_opens: self.passive_opens - earlier.passive_opens,
            in_segs: self.in_segs - earlier.in_segs,
            out_segs: self.out_segs - earlier.out_segs,
            retrans_segs: self.retrans_segs - earlier.retrans_segs,
            out_rsts: self.out_rsts - earlier.out_rsts,
        }
    }
}

/// The sums of the `Udp:` row of `/proc/net/snmp` and the `Udp6` rows of `/proc/net/snmp6`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UdpCounters {
    /// Datagrams that programs have read from its sockets.
    pub in_datagrams: u64,
    /// Datagrams that they have sent.
    pub out_datagrams: u64,
    /// Unicast datagrams that no socket wanted.
    pub no_ports: u64,
    /// Datagrams that were damaged, or found a buffer full.
    pub in_errors: u64,
}

impl UdpCounters {
    /// Those of the calling thread's network namespace.
    pub fn of_this_thread() -> Self {
        let [v4, v6] = ["snmp", "snmp6"].map(|name| {
            std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).expect(name)
        });
        let field = |name| {
            let mut rows = v6.lines().filter_map(|row| row.strip_prefix("Udp6"));
            let in_v6 = rows.find_map(|row| row.strip_prefix(name)?.trim().parse::<u64>().ok());
            snmp_field(&v4, "Udp:", name) + in_v6.expect(name)
        };
        Self {
            in_datagrams: field("InDatagrams"),
            out_datagrams: field("OutDatagrams"),
            no_ports: field("NoPorts"),
            in_errors: field("InErrors"),
        }
    }

    /// All that its UDP has handled.
    pub fn total(&self) -> u64 {
        self.in_datagrams + self.out_datagrams + self.no_ports + self.in_errors
    }
}

impl Sub for UdpCounters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            in_datagrams: self.in_datagrams - earlier.in_datagrams,
            out_datagrams: self.out_datagrams - earlier.out_datagrams,
            no_ports: self.no_ports - earlier.no_ports,
            in_errors: self.in_errors - earlier.in_errors,
        }
    }
}

/// A protocol has a row of names, and then one of values.
fn snmp_field(snmp: &str, protocol: &str, name: &str) -> u64 {
    let rows: Vec<_> = snmp
        .lines()
        .filter(|row| row.starts_with(protocol))
        .collect();
    let mut columns = rows[0].split(' ').zip(rows[1].split(' '));
    let value = columns.find(|column| column.0 == name);
    value.and_then(|column| column.1.parse().ok()).expect(name)
}
