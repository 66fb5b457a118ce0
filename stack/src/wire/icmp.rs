//! Reading ICMP and ICMPv6 errors that quote a segment of ours.

use super::{TCP, field};
use crate::key::{Address, Key};
use crate::sequence::Seq;
use crate::{Failure, Icmp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpError {
    TooBig { mtu: u32 },
    Undeliverable(Failure),
}

#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub key: Key,
    pub seq: Seq,
    pub error: IcmpError,
    /// Linux drops a listener's half-open connection for it.
    pub ends_half_open: bool,
}

impl Report {
    pub fn parse(icmp: Icmp) -> Option<Self> {
        let (header, quote) = icmp.message.split_first_chunk::<8>()?;
        let (error, local, remote, tcp);
        if icmp.v6 {
            let (ip, rest) = quote.split_first_chunk::<40>()?;
            local = Address::v6(field::<8, 16, 40>(ip));
            remote = Address::v6(field::<24, 16, 40>(ip));
            if ip[0] >> 4 != 6 || ip[6] != TCP || !local.is_v6() {
                return None;
            }
            (error, tcp) = (v6_error(header)?, rest);
        } else {
            let ip = quote.first_chunk::<20>()?;
            let offset = u16::from_be_bytes(field::<6, 2, 20>(ip)) & 0x1fff;
            if !(0x45..=0x4f).contains(&ip[0]) || ip[9] != TCP || offset != 0 {
                return None;
            }
            local = Address::v4(field::<12, 4, 20>(ip));
            remote = Address::v4(field::<16, 4, 20>(ip));
            error = v4_error(header)?;
            tcp = quote.get(usize::from(ip[0] & 0xf) * 4..)?;
        }
        let tcp = tcp.first_chunk::<8>()?;
        let ports = u32::from_be_bytes(field::<0, 4, 8>(tcp)).rotate_left(16);
        Some(Self {
            key: Key {
                local,
                remote,
                ports,
            },
            seq: Seq(u32::from_be_bytes(field::<4, 4, 8>(tcp))),
            error,
            ends_half_open: ends_half_open(icmp.v6, header[0], header[1]),
        })
    }
}

/// The two families choose nearly opposite errors.
fn ends_half_open(v6: bool, kind: u8, code: u8) -> bool {
    match v6 {
        false => matches!((kind, code), (3, 0 | 1) | (11 | 12, _)),
        true => matches!((kind, code), (1, 1 | 4..) | (4, _)),
    }
}

/// By type and code (RFC 792, RFC 1812), with the errors that Linux reports.
fn v4_error(header: &[u8; 8]) -> Option<IcmpError> {
    Some(IcmpError::Undeliverable(match (header[0], header[1]) {
        (3, 4) => {
            let mtu = u16::from_be_bytes(field::<6, 2, 8>(header)).into();
            return Some(IcmpError::TooBig { mtu });
        }
        (3, 0 | 6 | 9 | 11) => Failure::NetworkUnreachable,
        (3, 1 | 10 | 12..=15) | (11, 0) => Failure::HostUnreachable,
        (3, 2) => Failure::ProtocolUnreachable,
        (3, 3) => Failure::Refused,
        (3, 5) => Failure::SourceRouteFailed,
        (3, 7) => Failure::HostDown,
        (3, 8) => Failure::HostIsolated,
        (12, _) => Failure::Protocol,
        _ => return None,
    }))
}

/// By type and code (RFC 4443).
fn v6_error(header: &[u8; 8]) -> Option<IcmpError> {
    Some(IcmpError::Undeliverable(match (header[0], header[1]) {
        (2, _) => {
            let mtu = u32::from_be_bytes(field::<4, 4, 8>(header));
            return Some(IcmpError::TooBig { mtu });
        }
        (1, 0) => Failure::NetworkUnreachable,
        (1, 1 | 5 | 6) => Failure::Prohibited,
        (1, 2 | 3) | (3, _) => Failure::HostUnreachable,
        (1, 4) => Failure::Refused,
        (1 | 4, _) => Failure::Protocol,
        _ => return None,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quote(kind: u8, code: u8) -> Vec<u8> {
        let ip = [
            0x45, 0, 5, 220, 0, 0, 0x40, 0, 64, TCP, 0, 0, 198, 51, 100, 1, 198, 51, 100, 2,
        ];
        [
            &[kind, code, 0, 0, 0, 0, 5, 0][..],
            &ip,
            &[3, 232, 0, 80, 0, 0, 0, 9],
        ]
        .concat()
    }

    #[test]
    fn an_error_names_the_flow_from_our_side() {
        let report = Report::parse(Icmp {
            v6: false,
            message: &quote(3, 4),
        })
        .unwrap();
        assert_eq!(
            report.key.flow().to_string(),
            "198.51.100.1:1000 -> 198.51.100.2:80"
        );
        assert_eq!(
            (report.seq, report.error),
            (Seq(9), IcmpError::TooBig { mtu: 1280 })
        );
    }

    #[test]
    fn source_quench_and_short_quotes_are_ignored() {
        for message in [&quote(4, 0)[..], &quote(3, 1)[..35]] {
            assert!(Report::parse(Icmp { v6: false, message }).is_none());
        }
    }
}
