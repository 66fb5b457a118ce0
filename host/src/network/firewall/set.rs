//! Sets and maps, of nftables and of ipset.

use serde::{Deserialize, Serialize};

use super::bits::{self, Byte, Doubt, Truth};
use super::ruleset::Action;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Set {
    /// The lengths of the parts of a key, each of which has a range of its own.
    parts: Vec<u8>,
    /// Sorted. They do not overlap, unless a key has several parts.
    elements: Vec<Element>,
    /// What every other key gives.
    catch_all: Option<Value>,
    pub data_len: u8,
    /// Its elements are known, and only an announced change alters them.
    pub is_known: bool,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Element {
    pub low: Box<[u8]>,
    /// Included.
    pub high: Box<[u8]>,
    pub value: Value,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Value {
    None,
    Data(Box<[u8]>),
    Verdict(Action),
}

impl Set {
    pub fn new(parts: Vec<u8>, mut elements: Vec<Element>, catch_all: Option<Value>) -> Set {
        elements.sort_unstable_by(|one, other| one.low.cmp(&other.low));
        Set {
            parts,
            elements,
            catch_all,
            data_len: 0,
            is_known: true,
        }
    }

    pub fn key_len(&self) -> usize {
        self.parts.iter().copied().map(usize::from).sum()
    }

    /// Whether it holds `key`. Gives `each` the values that it may find, and how surely.
    pub fn find<'a>(&'a self, key: &[Byte], mut each: impl FnMut(Truth, &'a Value)) -> Truth {
        let mut found = Truth::No;
        for element in self.candidates(key) {
            let truth = self.matches(element, key);
            if truth != Truth::No {
                each(truth, &element.value);
                found = found.or(truth);
            }
        }
        match &self.catch_all {
            Some(value) if found != Truth::Yes => {
                each(!found, value);
                Truth::Yes
            }
            _ => found,
        }
    }

    fn candidates(&self, key: &[Byte]) -> &[Element] {
        if self.parts.len() != 1 || bits::doubt_of(key) != Doubt::NONE {
            return &self.elements;
        }
        let key = || key.iter().filter_map(|byte| byte.get());
        let after = (self.elements).partition_point(|it| it.low.iter().copied().le(key()));
        &self.elements[after.saturating_sub(1)..after]
    }

    fn matches(&self, element: &Element, key: &[Byte]) -> Truth {
        let (mut truth, mut start) = (Truth::Yes, 0);
        for &len in &self.parts {
            let part = start..start + usize::from(len);
            start = part.end;
            let (low, high) = (
                element.low.get(part.clone()),
                element.high.get(part.clone()),
            );
            truth = truth.and(match (key.get(part), low, high) {
                (Some(key), Some(low), Some(high)) => bits::within(key, low, high),
                _ => Truth::RANDOM,
            });
            if truth == Truth::No {
                break;
            }
        }
        truth
    }
}
