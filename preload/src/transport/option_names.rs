//! The names of socket options, for telling an operator which one ended offload.

use std::ffi::c_int;
use std::fmt;

use libc::*;

/// A level and an option. It displays as in C, or as numbers if we have no name for it.
pub struct OptionName(pub c_int, pub c_int);

/// Those that can send a socket to the kernel. A number is given where libc has none.
macro_rules! names {
    (@number $name:ident) => { $name };
    (@number $name:ident $number:literal) => { $number };
    ($($level:ident: $($name:ident $(= $number:literal)?)*;)*) => {
        &[$($(($level, names!(@number $name $($number)?), stringify!($name)),)*)*]
    };
}

const NAMES: &[(c_int, c_int, &str)] = names! {
    SOL_SOCKET:
        SO_ATTACH_BPF SO_ATTACH_FILTER SO_ATTACH_REUSEPORT_CBPF SO_ATTACH_REUSEPORT_EBPF
        SO_BINDTODEVICE SO_BINDTOIFINDEX SO_BSDCOMPAT SO_BUF_LOCK SO_CNX_ADVICE SO_DETACH_FILTER
        SO_DETACH_REUSEPORT_BPF SO_DEVMEM_DONTNEED = 80 SO_DONTROUTE SO_LOCK_FILTER SO_MARK
        SO_MAX_PACING_RATE SO_NOFCS SO_OOBINLINE SO_PASSCRED SO_PASSPIDFD = 76 SO_PASSSEC
        SO_PEEK_OFF SO_RCVMARK = 75 SO_RCVPRIORITY = 82 SO_RESERVE_MEM = 73 SO_SELECT_ERR_QUEUE
        SO_TIMESTAMPING SO_TIMESTAMPING_NEW SO_TIMESTAMPNS_NEW SO_TIMESTAMP_NEW SO_TXREHASH = 74
        SO_TXTIME SO_WIFI_STATUS SO_ZEROCOPY;
    IPPROTO_TCP:
        TCP_AO_ADD_KEY = 38 TCP_AO_DEL_KEY = 39 TCP_AO_INFO = 40 TCP_AO_REPAIR = 42 TCP_CONGESTION
        TCP_DELACK_MAX_US = 46 TCP_FASTOPEN_CONNECT TCP_FASTOPEN_KEY TCP_FASTOPEN_NO_COOKIE
        TCP_MD5SIG TCP_MD5SIG_EXT TCP_REPAIR TCP_RTO_MAX_MS = 44 TCP_RTO_MIN_US = 45 TCP_SAVE_SYN
        TCP_TX_DELAY = 37 TCP_ULP;
    IPPROTO_UDP:
        UDP_CORK UDP_ENCAP UDP_GRO UDP_NO_CHECK6_RX UDP_NO_CHECK6_TX;
    IPPROTO_IP:
        IP_CHECKSUM = 23 IP_IPSEC_POLICY IP_LOCAL_PORT_RANGE = 51 IP_MINTTL IP_OPTIONS IP_PASSSEC
        IP_PKTINFO IP_RECVERR_RFC4884 = 26 IP_RECVOPTS IP_RECVTOS IP_RECVTTL IP_RETOPTS
        IP_TRANSPARENT IP_UNICAST_IF IP_XFRM_POLICY;
    IPPROTO_IPV6:
        IPV6_2292PKTOPTIONS IPV6_ADDRFORM IPV6_ADDR_PREFERENCES IPV6_AUTOFLOWLABEL IPV6_DONTFRAG
        IPV6_DSTOPTS IPV6_FLOWINFO IPV6_FLOWINFO_SEND IPV6_FLOWLABEL_MGR IPV6_HOPOPTS
        IPV6_IPSEC_POLICY IPV6_MINHOPCOUNT IPV6_MTU IPV6_PKTINFO IPV6_RECVDSTOPTS
        IPV6_RECVHOPLIMIT IPV6_RECVHOPOPTS IPV6_RECVORIGDSTADDR IPV6_RECVPATHMTU IPV6_RECVPKTINFO
        IPV6_RECVRTHDR IPV6_RECVTCLASS IPV6_RTHDR IPV6_RTHDRDSTOPTS IPV6_TRANSPARENT
        IPV6_UNICAST_IF IPV6_XFRM_POLICY;
};

impl fmt::Display for OptionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(level, option) = *self;
        match NAMES.iter().find(|it| (it.0, it.1) == (level, option)) {
            Some((.., name)) => f.write_str(name),
            None => write!(f, "option {option} of level {level}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_option_shows_its_own_name_or_its_numbers() {
        for &(level, option, name) in NAMES {
            assert_eq!(OptionName(level, option).to_string(), name);
        }
        assert_eq!(OptionName(6, 14).to_string(), "TCP_MD5SIG");
        assert_eq!(OptionName(6, 999).to_string(), "option 999 of level 6");
    }
}
