//! What all backends' steering shares: checking rules and counting duplicates.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{DatagramRule, PortRange, PortSlice, Rule, RuleInstaller, SteerError, Steering};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Udp,
}

/// A valid rule, in the one shape that backends install.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub transport: Transport,
    pub local: IpAddr,
    /// Set for a flow, and then of the same family as `local`.
    pub remote: Option<IpAddr>,
    pub local_port: PortSlice,
    pub remote_port: PortSlice,
}

impl Pattern {
    /// Whether it copies a multicast group's datagrams.
    pub fn is_group(&self) -> bool {
        self.transport == Transport::Udp && self.local.is_multicast()
    }
}

fn check(holds: bool, fault: &'static str) -> Result<(), SteerError> {
    holds.then_some(()).ok_or(SteerError::Invalid(fault))
}

impl TryFrom<&Rule> for Pattern {
    type Error = SteerError;

    fn try_from(rule: &Rule) -> Result<Self, SteerError> {
        let pattern = match *rule {
            Rule::Ports {
                address,
                local,
                remote,
            } => {
                check(
                    local.len.is_power_of_two()
                        && local.len <= 1 << 16
                        && local.first & !local.mask() == 0,
                    "the block of ports is not an aligned power of two",
                )?;
                check(
                    remote.value & !remote.mask == 0,
                    "the port slice has bits outside its mask",
                )?;
                let local_port = PortSlice {
                    value: local.first,
                    mask: local.mask(),
                };
                Self {
                    transport: Transport::Tcp,
                    local: address,
                    remote: None,
                    local_port,
                    remote_port: remote,
                }
            }
            Rule::Flow { local, remote } => {
                check(
                    local.is_ipv4() == remote.is_ipv4(),
                    "the flow mixes IPv4 and IPv6",
                )?;
                Self {
                    transport: Transport::Tcp,
                    local: local.ip(),
                    remote: Some(remote.ip()),
                    local_port: PortSlice::single(local.port()),
                    remote_port: PortSlice::single(remote.port()),
                }
            }
        };
        check(
            !pattern.local.is_unspecified(),
            "the local address is a wildcard",
        )?;
        check(
            pattern.local == pattern.local.to_canonical(),
            "the local address is IPv4-mapped",
        )?;
        Ok(pattern)
    }
}

impl From<&Pattern> for Rule {
    fn from(pattern: &Pattern) -> Self {
        let (local, remote) = (pattern.local_port, pattern.remote_port);
        match pattern.remote {
            Some(address) => Rule::Flow {
                local: (pattern.local, local.value).into(),
                remote: (address, remote.value).into(),
            },
            None => Rule::Ports {
                address: pattern.local,
                local: PortRange {
                    first: local.value,
                    len: u32::from(!local.mask) + 1,
                },
                remote,
            },
        }
    }
}

impl TryFrom<&DatagramRule> for Pattern {
    type Error = SteerError;

    fn try_from(rule: &DatagramRule) -> Result<Self, SteerError> {
        let ports = |address, local| Rule::Ports {
            address,
            local,
            remote: PortSlice::ALL,
        };
        let same_for_tcp = match *rule {
            DatagramRule::Port { local } => ports(local.ip(), PortRange::single(local.port())),
            DatagramRule::Flow { local, remote } => Rule::Flow { local, remote },
            DatagramRule::Group { group } => {
                let (first, len) = (0, 1 << 16);
                ports(group, PortRange { first, len })
            }
        };
        let pattern = Self {
            transport: Transport::Udp,
            ..Self::try_from(&same_for_tcp)?
        };
        match rule {
            DatagramRule::Group { .. } => {
                check(pattern.is_group(), "the group is no multicast address")?
            }
            _ => check(
                !pattern.is_group() && pattern.local != Ipv4Addr::BROADCAST,
                "the local address is not unicast",
            )?,
        }
        Ok(pattern)
    }
}

impl From<&Pattern> for DatagramRule {
    fn from(pattern: &Pattern) -> Self {
        let local = SocketAddr::new(pattern.local, pattern.local_port.value);
        match pattern.remote {
            Some(address) => DatagramRule::Flow {
                local,
                remote: (address, pattern.remote_port.value).into(),
            },
            None if pattern.is_group() => DatagramRule::Group { group: local.ip() },
            None => DatagramRule::Port { local },
        }
    }
}

/// A backend's rules. It is never given a pattern that it holds, nor asked to drop one it lacks.
pub trait Table: Send {
    /// All or nothing.
    fn install(&mut self, patterns: &[Pattern]) -> Result<(), SteerError>;
    fn uninstall(&mut self, patterns: &[Pattern]);
    /// Unlike the others, these two may be given any flow at any time.
    fn exclude(&mut self, _flows: &[Pattern]) -> bool {
        false
    }
    fn include(&mut self, _flows: &[Pattern]) {}
    fn delegate_to(&mut self, _installer: RuleInstaller) -> bool {
        false
    }
    fn delegate_datagrams_to(&mut self, _installer: RuleInstaller<DatagramRule>) -> bool {
        false
    }
}

/// Makes a [`Steering`] of a [`Table`].
pub struct Counted<T> {
    table: T,
    uses: BTreeMap<Pattern, usize>,
}

impl<T: Table + 'static> Counted<T> {
    pub fn boxed(table: T) -> Box<dyn Steering> {
        Box::new(Self {
            table,
            uses: BTreeMap::new(),
        })
    }
}

impl<T: Table> Counted<T> {
    fn count_up(&mut self, patterns: Vec<Pattern>) -> Result<(), SteerError> {
        let mut new = patterns.clone();
        new.retain(|pattern| !self.uses.contains_key(pattern));
        new.sort_unstable();
        new.dedup();
        if !new.is_empty() {
            self.table.install(&new)?;
        }
        for pattern in patterns {
            *self.uses.entry(pattern).or_default() += 1;
        }
        Ok(())
    }

    fn count_down(&mut self, patterns: impl Iterator<Item = Pattern>) {
        let mut unused = Vec::new();
        for pattern in patterns {
            let Some(uses) = self.uses.get_mut(&pattern) else {
                continue;
            };
            *uses -= 1;
            if *uses == 0 {
                self.uses.remove(&pattern);
                unused.push(pattern);
            }
        }
        if !unused.is_empty() {
            self.table.uninstall(&unused);
        }
    }
}

impl<T: Table> Steering for Counted<T> {
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError> {
        let patterns = rules.iter().map(Pattern::try_from);
        self.count_up(patterns.collect::<Result<_, _>>()?)
    }

    fn remove(&mut self, rules: &[Rule]) {
        self.count_down(rules.iter().flat_map(Pattern::try_from));
    }

    fn add_datagrams(&mut self, rules: &[DatagramRule]) -> Result<(), SteerError> {
        let patterns = rules.iter().map(Pattern::try_from);
        self.count_up(patterns.collect::<Result<_, _>>()?)
    }

    fn remove_datagrams(&mut self, rules: &[DatagramRule]) {
        self.count_down(rules.iter().flat_map(Pattern::try_from));
    }

    fn exclude(&mut self, flows: &[Rule]) -> bool {
        let patterns = flow_patterns(flows);
        patterns.len() == flows.len() && self.table.exclude(&patterns)
    }

    fn include(&mut self, flows: &[Rule]) {
        self.table.include(&flow_patterns(flows));
    }

    fn delegate_to(&mut self, installer: RuleInstaller) -> bool {
        self.table.delegate_to(installer)
    }

    fn delegate_datagrams_to(&mut self, installer: RuleInstaller<DatagramRule>) -> bool {
        self.table.delegate_datagrams_to(installer)
    }
}

fn flow_patterns(rules: &[Rule]) -> Vec<Pattern> {
    let patterns = rules.iter().flat_map(Pattern::try_from);
    patterns.filter(|it| it.remote.is_some()).collect()
}
