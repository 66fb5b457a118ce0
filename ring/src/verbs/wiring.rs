//! What a queue pair must do in place of the devices between an interface and its ports.

use super::vlan::Tag;
use crate::error::{ANOTHER_BACKEND, Obstacle};
use crate::{BondMode, LayerKind, Underlay, Vlan};

/// The part of an [`Underlay`] that a ring is opened for, and that a failover leaves as it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wiring {
    pub tag: Option<Tag>,
    /// The ports' indices.
    ports: Vec<u32>,
}

impl Wiring {
    /// Refuses all but a port or a bond, with at most one VLAN on top.
    pub fn of(underlay: &Underlay) -> Result<Self, Obstacle> {
        let refuse = |cause: &str| Err(Obstacle::new(cause, ANOTHER_BACKEND));
        let mut tag = None;
        for layer in &underlay.layers {
            match layer.kind {
                LayerKind::Vlan(vlan) if tag.is_none() && vlan.protocol == Vlan::DOT1Q => {
                    tag = Some(Tag::new(vlan))
                }
                LayerKind::Vlan(_) => return refuse("its rules match only a single 802.1Q tag"),
                LayerKind::Bond(
                    BondMode::ACTIVE_BACKUP | BondMode::BALANCE_XOR | BondMode::LACP,
                ) => {}
                LayerKind::Bond(mode) => {
                    return refuse(&format!("it does not follow a {mode} bond"));
                }
                LayerKind::Ipvlan { .. } => {
                    return refuse("a card cannot reach an ipvlan's peers on this host");
                }
            }
        }
        if underlay.ports.is_empty() {
            return refuse(&format!("it has no port here ({underlay})"));
        }
        let ports = underlay.ports.iter().map(|it| it.interface.index).collect();
        Ok(Self { tag, ports })
    }

    pub fn still_fits(&self, underlay: &Underlay) -> bool {
        Self::of(underlay).is_ok_and(|now| now == *self)
    }
}
