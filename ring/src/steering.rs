//! What all backends' steering shares: checking rules and counting duplicates.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::{PortRange, PortSlice, Rule, RuleInstaller, SteerError, Steering};

/// A valid rule, in the one shape that backends install.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub local: IpAddr,
    /// Set for a flow, and then of the same family as `local`.
    pub remote: Option<IpAddr>,
    pub local_port: PortSlice,
    pub remote_port: PortSlice,
}

impl TryFrom<&Rule> for Pattern {
    type Error = SteerError;

    fn try_from(rule: &Rule) -> Result<Self, SteerError> {
        let check = |holds: bool, fault| holds.then_some(()).ok_or(SteerError::Invalid(fault));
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

impl<T: Table> Steering for Counted<T> {
    fn add(&mut self, rules: &[Rule]) -> Result<(), SteerError> {
        let patterns = rules
            .iter()
            .map(Pattern::try_from)
            .collect::<Result<Vec<_>, _>>()?;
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

    fn remove(&mut self, rules: &[Rule]) {
        let mut unused = Vec::new();
        for pattern in rules.iter().flat_map(Pattern::try_from) {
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
}

fn flow_patterns(rules: &[Rule]) -> Vec<Pattern> {
    let patterns = rules.iter().flat_map(Pattern::try_from);
    patterns.filter(|it| it.remote.is_some()).collect()
}
