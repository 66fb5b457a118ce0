//! The few facts about Ethernet, IP, TCP and UDP headers that rings need.

/// The length of an untagged Ethernet header, which is all that precedes a ring's IP packets.
pub const ETHERNET_HEADER: usize = 14;
pub const SOURCE_MAC: std::ops::Range<usize> = 6..12;
pub const ETHER_TYPE_OFFSET: usize = 12;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const IPV6_HEADER: usize = 40;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
/// IPv6 extension headers.
pub const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const DESTINATION_OPTIONS: u8 = 60;
/// The more-fragments flag and the fragment offset.
pub const IPV4_FRAGMENT_BITS: u16 = 0x3fff;
pub const TCP_FLAGS_OFFSET: usize = 13;
pub const TCP_CHECKSUM_OFFSET: usize = 16;
pub const UDP_HEADER: usize = 8;
pub const UDP_CHECKSUM_OFFSET: usize = 6;
/// The longest frame to send: Linux cuts up, in software, any of 64 KiB or more.
pub const LARGEST: usize = 65_535;

pub const CACHE_LINE: usize = 64;

/// Rounds up, in fewer instructions than `next_multiple_of`.
#[inline]
pub fn whole_lines(len: usize) -> usize {
    (len + CACHE_LINE - 1) & !(CACHE_LINE - 1)
}

#[inline]
pub fn is_ipv6(frame: &[u8]) -> bool {
    frame.get(ETHER_TYPE_OFFSET..ETHERNET_HEADER) == Some(&IPV6.to_be_bytes())
}

/// What follows the header of an IP frame.
#[inline]
pub fn protocol(frame: &[u8]) -> Option<u8> {
    let at = if is_ipv6(frame) { 6 } else { 9 };
    frame.get(ETHERNET_HEADER + at).copied()
}

/// The first header of an IPv6 frame that holds no options or route, and where it starts.
#[inline]
pub fn behind_options(frame: &[u8]) -> Option<(u8, usize)> {
    let (mut header, mut at) = (
        *frame.get(ETHERNET_HEADER + 6)?,
        ETHERNET_HEADER + IPV6_HEADER,
    );
    while matches!(header, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS) {
        let &[next, more_words] = frame.get(at..)?.first_chunk()?;
        (header, at) = (next, at + 8 + 8 * usize::from(more_words));
    }
    Some((header, at))
}

/// Whether an IP frame's destination is a multicast group.
#[inline]
pub fn is_to_group(frame: &[u8]) -> bool {
    match is_ipv6(frame) {
        true => frame.get(ETHERNET_HEADER + 24) == Some(&0xff),
        false => matches!(frame.get(ETHERNET_HEADER + 16), Some(224..=239)),
    }
}

/// Whether the frame is untagged TCP, and neither a fragment nor behind extension headers.
#[cfg(feature = "verbs")]
#[inline]
pub fn is_plain_tcp(frame: &[u8]) -> bool {
    let Some(head) = frame.first_chunk::<{ ETHERNET_HEADER + 10 }>() else {
        return false;
    };
    let word = |at: usize| u16::from_be_bytes([head[at], head[at + 1]]);
    match word(ETHER_TYPE_OFFSET) {
        IPV4 => {
            head[ETHERNET_HEADER + 9] == TCP && word(ETHERNET_HEADER + 6) & IPV4_FRAGMENT_BITS == 0
        }
        IPV6 => head[ETHERNET_HEADER + 6] == TCP,
        _ => false,
    }
}

/// Whether the frame is untagged UDP, or a fragment that may be a piece of that.
#[cfg(feature = "verbs")]
#[inline]
pub fn is_udp(frame: &[u8]) -> bool {
    if !is_ipv6(frame) {
        return frame.get(ETHER_TYPE_OFFSET..ETHERNET_HEADER) == Some(&IPV4.to_be_bytes())
            && protocol(frame) == Some(UDP);
    }
    match behind_options(frame) {
        Some((FRAGMENT, at)) => matches!(frame.get(at), Some(&(UDP | DESTINATION_OPTIONS))),
        other => matches!(other, Some((UDP, _))),
    }
}

/// Starts to fetch the two cache lines behind a received frame's first. Another processor wrote
/// them, and so they arrive while the headers are parsed.
#[inline]
pub fn prefetch(frame: &[u8]) {
    for line in [CACHE_LINE, 2 * CACHE_LINE].map(|offset| frame.as_ptr().wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint, and any address will do.
        unsafe {
            std::arch::x86_64::_mm_prefetch(line.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        let _ = line;
    }
}
