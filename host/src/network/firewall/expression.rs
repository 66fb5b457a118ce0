//! Reads the expressions of an nftables rule. The numbers are from `linux/netfilter/nf_tables.h`.

use super::packet::LONGEST;
use super::ruleset::{
    ANY_PORT, Action, Field, Found, Rejection, Rule, SAME_PORT, Side, Step, Test,
};
use super::xtables;
use crate::network::netlink::Value;

const EXPR_NAME: u16 = 1;
const EXPR_DATA: u16 = 2;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;

/// Numbers the chains and sets of a rule's table.
pub trait Names {
    fn chain(&mut self, name: &[u8]) -> u32;
    fn set(&mut self, name: &[u8]) -> u32;
}

/// `ipv6` tells the family of an iptables rule.
pub fn parse_rule(expressions: Value<'_>, ipv6: bool, names: &mut impl Names) -> Rule {
    let mut rule = Rule::new();
    for (_, expression) in expressions.attributes() {
        let data = Data(expression.get(EXPR_DATA).unwrap_or_default());
        let name = expression.get(EXPR_NAME).unwrap_or_default().name();
        if parse(name, data, ipv6, names, &mut rule).is_none() {
            rule.push(Step::Act(Action::Alter));
        }
    }
    rule.shrink_to_fit();
    rule
}

/// Whether an expression only counts or logs.
pub fn only_observes(expression: Value<'_>) -> bool {
    let name = expression.get(EXPR_NAME).unwrap_or_default().name();
    matches!(name, b"counter" | b"last")
}

pub fn parse_verdict(verdict: Value<'_>, names: &mut impl Names) -> Action {
    const CODE: u16 = 1;
    const CHAIN: u16 = 2;
    let verdict = Data(verdict);
    match (verdict.number(CODE), verdict.0.get(CHAIN)) {
        (Some(libc::NF_ACCEPT), _) => Action::Accept,
        (Some(libc::NF_DROP), _) => Action::Drop,
        (Some(libc::NFT_CONTINUE | libc::NFT_BREAK), _) => Action::Continue,
        (Some(libc::NFT_RETURN), _) => Action::Return,
        (Some(libc::NFT_JUMP), Some(chain)) => Action::Jump(names.chain(chain.name())),
        (Some(libc::NFT_GOTO), Some(chain)) => Action::Goto(names.chain(chain.name())),
        _ => Action::Alter,
    }
}

/// An expression's attributes.
#[derive(Clone, Copy)]
struct Data<'a>(Value<'a>);

impl<'a> Data<'a> {
    fn number(self, kind: u16) -> Option<i32> {
        Some(self.0.get(kind)?.big_endian()? as i32)
    }

    fn byte(self, kind: u16) -> Option<u8> {
        self.number(kind)?.try_into().ok()
    }

    fn constant(self, kind: u16) -> Option<&'a [u8]> {
        Some(self.0.get(kind)?.get(DATA_VALUE)?.0)
    }

    /// The same bytes are known as four registers of 128 bits, and as sixteen of 32.
    fn register(self, kind: u16) -> Option<u8> {
        match self.byte(kind)? {
            wide @ 1..=4 => Some((wide - 1) * 16),
            narrow @ 8..=23 => Some((narrow - 8) * 4),
            _ => None,
        }
    }
}

/// `None` for what writes to the packet or its connection, and for what we do not know.
fn parse(
    name: &[u8],
    data: Data<'_>,
    ipv6: bool,
    names: &mut impl Names,
    rule: &mut Rule,
) -> Option<()> {
    let step = match name {
        b"counter" | b"log" | b"last" => return Some(()),
        b"limit" | b"quota" => Step::Test(Test::Maybe),
        // It counts the connections that it has seen, so it must see them.
        b"connlimit" => return None,
        b"objref" => return (data.number(1)? == NFT_OBJECT_COUNTER).then_some(()),
        b"meta" => return meta(data, rule),
        b"ct" => ct(data)?,
        b"payload" => payload(data)?,
        b"exthdr" => exthdr(data, rule)?,
        b"fib" => fib(data)?,
        b"bitwise" => bitwise(data)?,
        b"byteorder" => byteorder(data)?,
        b"cmp" => Step::Test(compare(data)?),
        b"range" => Step::Test(range(data)?),
        b"lookup" => lookup(data, names)?,
        b"immediate" => immediate(data, names)?,
        b"dynset" => Step::Act(Action::FillSet(names.set(data.0.get(1)?.name()))),
        b"reject" => Step::Act(Action::Reject(reject(data)?)),
        b"notrack" => Step::Act(Action::Untrack),
        b"masq" => Step::Act(Action::Translate(None)),
        b"nat" if data.number(1)? == libc::NFT_NAT_SNAT => Step::Act(Action::Translate(None)),
        b"nat" => translate(data, [5, 6], rule),
        b"redir" => translate(data, [1, 2], rule),
        b"rt" | b"numgen" | b"osf" | b"xfrm" => load(Field::Optional(16), data.register(1)?),
        b"hash" | b"socket" => load(Field::Optional(16), data.register(2)?),
        b"match" | b"target" => {
            let extension = xtables::Extension {
                name: data.0.get(1)?.name(),
                revision: data.byte(2)?,
                info: data.0.get(3)?,
                ipv6,
            };
            match name {
                b"match" => extension.add_match(rule),
                _ => extension.add_target(rule),
            }
            return Some(());
        }
        _ => return None,
    };
    rule.push(step);
    Some(())
}

const NFT_OBJECT_COUNTER: i32 = 1;

fn load(field: Field, to: u8) -> Step {
    Step::Load { field, to }
}

fn set_mark(target: Field, at: u8) -> Step {
    Step::Mark {
        target,
        source: Field::Register { at, len: 4 },
        clear: u32::MAX,
        keep: u32::MAX,
        xor: 0,
    }
}

fn meta(data: Data<'_>, rule: &mut Rule) -> Option<()> {
    const DESTINATION: u16 = 1;
    const KEY: u16 = 2;
    const SOURCE: u16 = 3;
    const IIFKIND: i32 = 26;
    const OIFKIND: i32 = 27;
    const TIME_NS: i32 = 30;
    const SDIFNAME: i32 = 34;
    let Some(to) = data.register(DESTINATION) else {
        match data.number(KEY)? {
            libc::NFT_META_NFTRACE => {}
            libc::NFT_META_MARK => rule.push(set_mark(Field::Mark, data.register(SOURCE)?)),
            _ => return None,
        }
        return Some(());
    };
    let field = match data.number(KEY)? {
        libc::NFT_META_L4PROTO => Field::Protocol,
        libc::NFT_META_NFPROTO => Field::Family,
        libc::NFT_META_PROTOCOL => Field::EtherType,
        libc::NFT_META_PKTTYPE => Field::PacketType,
        libc::NFT_META_MARK => Field::Mark,
        libc::NFT_META_IIF => Field::Interface { out: false },
        libc::NFT_META_OIF => Field::Interface { out: true },
        libc::NFT_META_IIFNAME => Field::InterfaceName { out: false },
        libc::NFT_META_OIFNAME => Field::InterfaceName { out: true },
        libc::NFT_META_BRI_IIFNAME | libc::NFT_META_BRI_OIFNAME => Field::Optional(16),
        IIFKIND | OIFKIND | SDIFNAME => Field::Optional(16),
        TIME_NS => Field::Unknown(8),
        ..SDIFNAME => Field::Optional(4),
        _ => Field::Optional(LONGEST as u8),
    };
    rule.push(load(field, to));
    Some(())
}

fn ct(data: Data<'_>) -> Option<Step> {
    const DESTINATION: u16 = 1;
    const KEY: u16 = 2;
    const SOURCE: u16 = 4;
    let field = match data.number(KEY)? {
        libc::NFT_CT_STATE => Field::State,
        libc::NFT_CT_STATUS => Field::Status,
        libc::NFT_CT_MARK => Field::ConnectionMark,
        _ => Field::Tracked(16),
    };
    match data.register(DESTINATION) {
        Some(to) => Some(load(field, to)),
        None if field == Field::ConnectionMark => Some(set_mark(field, data.register(SOURCE)?)),
        None => None,
    }
}

fn payload(data: Data<'_>) -> Option<Step> {
    const DESTINATION: u16 = 1;
    const BASE: u16 = 2;
    const OFFSET: u16 = 3;
    const LEN: u16 = 4;
    let len = data.byte(LEN)?;
    let field = match (data.number(BASE)?, data.byte(OFFSET)) {
        (libc::NFT_PAYLOAD_NETWORK_HEADER, Some(at)) => Field::Network { at, len },
        (libc::NFT_PAYLOAD_TRANSPORT_HEADER, Some(at)) => Field::Transport { at, len },
        _ => Field::Optional(len),
    };
    Some(load(field, data.register(DESTINATION)?))
}

/// Our packets have TCP options, but no IP options, and no extension header but that of a fragment.
fn exthdr(data: Data<'_>, rule: &mut Rule) -> Option<Step> {
    const DESTINATION: u16 = 1;
    const TYPE: u16 = 2;
    const LEN: u16 = 4;
    const FLAGS: u16 = 5;
    const OPERATION: u16 = 6;
    const IPV6_HEADER: i32 = 0;
    const TCP_OPTION: i32 = 1;
    const ASKS_IF_PRESENT: i32 = 1;
    let to = data.register(DESTINATION)?;
    let kind = i32::from(*data.0.get(TYPE)?.0.first()?);
    let is_transport = matches!(kind, libc::IPPROTO_TCP | libc::IPPROTO_UDP);
    let asks_if_present = data.number(FLAGS) == Some(ASKS_IF_PRESENT);
    let step = match data.number(OPERATION).unwrap_or(IPV6_HEADER) {
        operation if is_transport || operation == TCP_OPTION => {
            load(Field::Optional(data.byte(LEN)?), to)
        }
        IPV6_HEADER if kind == libc::IPPROTO_FRAGMENT && asks_if_present => {
            load(Field::HasFragmentHeader, to)
        }
        IPV6_HEADER if kind == libc::IPPROTO_FRAGMENT => {
            rule.push(Step::Test(Test::equal(Field::HasFragmentHeader, &[1])));
            load(Field::Unknown(data.byte(LEN)?), to)
        }
        _ if asks_if_present => Step::Constant {
            bytes: [0].into(),
            to,
        },
        _ => Step::Test(Test::Never),
    };
    Some(step)
}

fn fib(data: Data<'_>) -> Option<Step> {
    const DESTINATION: u16 = 1;
    const RESULT: u16 = 2;
    const FLAGS: u16 = 3;
    const INTERFACE: i32 = 1;
    const NAME: i32 = 2;
    const TYPE: i32 = 3;
    const SADDR: i32 = 1;
    const DADDR: i32 = 2;
    const MARK: i32 = 4;
    const IIF: i32 = 8;
    const PRESENT: i32 = 32;
    // The mark is zero, as in our own look-ups.
    let flags = data.number(FLAGS)? & !MARK;
    let strict = flags & IIF != 0;
    let field = match (data.number(RESULT)?, flags & !IIF) {
        (TYPE, SADDR) if !strict => Field::AddressType(Side::Source),
        (TYPE, DADDR) if !strict => Field::AddressType(Side::Destination),
        (INTERFACE, SADDR) => Field::ReversePath { strict },
        (INTERFACE, flags) if flags == SADDR | PRESENT => Field::HasReversePath { strict },
        (NAME, _) => Field::Unknown(16),
        _ => Field::Unknown(4),
    };
    Some(load(field, data.register(DESTINATION)?))
}

fn bitwise(data: Data<'_>) -> Option<Step> {
    const SOURCE: u16 = 1;
    const DESTINATION: u16 = 2;
    const LEN: u16 = 3;
    const MASK: u16 = 4;
    const XOR: u16 = 5;
    let (from, to) = (data.register(SOURCE)?, data.register(DESTINATION)?);
    Some(match (data.constant(MASK), data.constant(XOR)) {
        (Some(mask), Some(xor)) => Step::Bitwise {
            from,
            to,
            mask: mask.into(),
            xor: xor.into(),
        },
        // A shift, or an operation on two registers.
        _ => load(Field::Unknown(data.byte(LEN)?), to),
    })
}

fn byteorder(data: Data<'_>) -> Option<Step> {
    const SOURCE: u16 = 1;
    const DESTINATION: u16 = 2;
    const LEN: u16 = 4;
    const SIZE: u16 = 5;
    let size = data.byte(SIZE)?;
    Some(Step::Swap {
        from: data.register(SOURCE)?,
        to: data.register(DESTINATION)?,
        len: data.byte(LEN)?,
        size: if cfg!(target_endian = "big") { 1 } else { size },
    })
}

fn compare(data: Data<'_>) -> Option<Test> {
    const SOURCE: u16 = 1;
    const OPERATOR: u16 = 2;
    const DATA: u16 = 3;
    let value = data.constant(DATA)?;
    let (at, len) = (data.register(SOURCE)?, value.len() as u8);
    let field = Field::Register { at, len };
    let at_most = || Test::within(field, &vec![0; value.len()], value);
    let at_least = || Test::within(field, value, &vec![0xff; value.len()]);
    Some(match data.number(OPERATOR)? {
        libc::NFT_CMP_EQ => Test::equal(field, value),
        libc::NFT_CMP_NEQ => Test::equal(field, value).inverted_if(true),
        libc::NFT_CMP_LT => at_least().inverted_if(true),
        libc::NFT_CMP_LTE => at_most(),
        libc::NFT_CMP_GT => at_most().inverted_if(true),
        libc::NFT_CMP_GTE => at_least(),
        _ => Test::Maybe,
    })
}

fn range(data: Data<'_>) -> Option<Test> {
    const SOURCE: u16 = 1;
    const OPERATOR: u16 = 2;
    const FROM: u16 = 3;
    const TO: u16 = 4;
    let (low, high) = (data.constant(FROM)?, data.constant(TO)?);
    let (at, len) = (data.register(SOURCE)?, low.len() as u8);
    let is_inverted = data.number(OPERATOR)? == libc::NFT_RANGE_NEQ;
    Some(Test::within(Field::Register { at, len }, low, high).inverted_if(is_inverted))
}

fn lookup(data: Data<'_>, names: &mut impl Names) -> Option<Step> {
    const SET: u16 = 1;
    const SOURCE: u16 = 2;
    const DESTINATION: u16 = 3;
    const FLAGS: u16 = 5;
    let then = match data.number(DESTINATION) {
        Some(libc::NFT_REG_VERDICT) => Found::Verdict,
        Some(_) => Found::Data {
            to: data.register(DESTINATION)?,
        },
        None if data.number(FLAGS) == Some(libc::NFT_LOOKUP_F_INV) => Found::NotMember,
        None => Found::Member,
    };
    Some(Step::Lookup {
        set: names.set(data.0.get(SET)?.name()),
        key: data.register(SOURCE)?,
        then,
    })
}

fn immediate(data: Data<'_>, names: &mut impl Names) -> Option<Step> {
    const DESTINATION: u16 = 1;
    const DATA: u16 = 2;
    Some(match data.0.get(DATA)?.get(DATA_VERDICT) {
        Some(verdict) => Step::Act(parse_verdict(verdict, names)),
        None => Step::Constant {
            bytes: data.constant(DATA)?.into(),
            to: data.register(DESTINATION)?,
        },
    })
}

fn reject(data: Data<'_>) -> Option<Rejection> {
    const TYPE: u16 = 1;
    const CODE: u16 = 2;
    let code = || data.0.get(CODE)?.0.first().copied();
    let (ipv4, ipv6) = match data.number(TYPE)? {
        libc::NFT_REJECT_TCP_RST => return Some(Rejection::Reset),
        libc::NFT_REJECT_ICMP_UNREACH => (code()?, code()?),
        libc::NFT_REJECT_ICMPX_UNREACH => match code()?.into() {
            libc::NFT_REJECT_ICMPX_NO_ROUTE => (0, 0),
            libc::NFT_REJECT_ICMPX_PORT_UNREACH => (3, 4),
            libc::NFT_REJECT_ICMPX_HOST_UNREACH => (1, 3),
            libc::NFT_REJECT_ICMPX_ADMIN_PROHIBITED => (13, 1),
            _ => return None,
        },
        _ => return None,
    };
    Some(Rejection::Unreachable { ipv4, ipv6 })
}

/// A translation of the destination, to the ports in the registers that `attributes` name.
fn translate(data: Data<'_>, attributes: [u16; 2], rule: &Rule) -> Step {
    let port = |attribute| {
        let register = data.register(attribute)?;
        // A register that a map or an expression filled may have held a constant before.
        let mut constants = rule.iter().rev().map_while(|step| match step {
            Step::Constant { bytes, to } => Some((bytes, *to)),
            _ => None,
        });
        let (bytes, _) = constants.find(|&(_, to)| to == register)?;
        Value(bytes).bytes_at(0).map(u16::from_be_bytes)
    };
    let ports = match attributes.map(port) {
        [Some(low), high] => low..=high.unwrap_or(low),
        _ if data.register(attributes[0]).is_none() => SAME_PORT,
        _ => ANY_PORT,
    };
    Step::Act(Action::Translate(Some(ports)))
}
