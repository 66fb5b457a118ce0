//! A VLAN's tag, which the ring writes into each frame and takes out of each.
//!
//! Either way only the two MAC addresses move. A card can strip tags too, but then reports them only
//! through the extended completion interface, and cannot insert them for raw queue pairs.

use crate::Vlan;
use crate::frame::ETHER_TYPE_OFFSET as ADDRESSES;

/// An 802.1Q tag, as it lies in a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tag([u8; Tag::LEN]);

impl Tag {
    pub const LEN: usize = 4;
    /// The bits of the tag's second half that a rule matches. Senders choose the others.
    pub const ID_BITS: u16 = 0x0fff;

    pub fn new(vlan: Vlan) -> Self {
        let control = u16::from(vlan.priority) << 13 | vlan.id;
        Self((u32::from(Vlan::DOT1Q) << 16 | u32::from(control)).to_be_bytes())
    }

    pub fn id(self) -> u16 {
        u16::from_be_bytes([self.0[2], self.0[3]]) & Self::ID_BITS
    }

    /// How many bytes of an Ethernet header are a tag.
    pub fn len_in(header: &[u8]) -> usize {
        let is_tagged = header[ADDRESSES..].starts_with(&Vlan::DOT1Q.to_be_bytes());
        if is_tagged { Self::LEN } else { 0 }
    }

    /// Tags the frame that starts [`LEN`](Self::LEN) bytes into `room`, so that it starts with `room`.
    #[inline]
    pub fn insert(self, room: &mut [u8]) {
        room.copy_within(Self::LEN..Self::LEN + ADDRESSES, 0);
        room[ADDRESSES..ADDRESSES + Self::LEN].copy_from_slice(&self.0);
    }

    /// The frame without its tag. Only frames with this one match the ring's rules.
    #[inline]
    pub fn strip(frame: &mut [u8]) -> &mut [u8] {
        if frame.len() < ADDRESSES + Self::LEN {
            return &mut [];
        }
        frame.copy_within(..ADDRESSES, Self::LEN);
        &mut frame[Self::LEN..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_goes_between_the_addresses_and_the_type_and_comes_out_again() {
        let tag = Tag::new(Vlan {
            protocol: Vlan::DOT1Q,
            id: 0x4d2,
            priority: 5,
            shows_tags: false,
        });
        let mut room = *b"....dddddDsssssS\x08\x00ip";
        tag.insert(&mut room);
        assert_eq!(&room, b"dddddDsssssS\x81\x00\xa4\xd2\x08\x00ip");
        assert_eq!(Tag::strip(&mut room), b"dddddDsssssS\x08\x00ip");
        assert_eq!(tag.id(), 0x4d2);
        assert!(Tag::strip(&mut room[..15]).is_empty());
    }
}
