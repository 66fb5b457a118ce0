//! Making and deleting tables, chains, rules, sets and elements, and reading them back.
//! The numbers are from `linux/netfilter/nf_tables.h`.

use libc::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};
use rustix::io::{Errno, Result};
use rustix::net::netlink::NETFILTER;

use super::batch::{Batch, Family, TABLE};
use super::expression::{self, DATA_VALUE, Expressions, LIST_ELEMENT, Verdict};
use crate::network::netlink::{Channel, Request, Value};

const TABLE_FLAGS: u16 = 2;
const TABLE_USERDATA: u16 = 6;
const TABLE_OWNER: u16 = 7;
const TABLE_F_OWNER: i32 = 2;
const CHAIN_NAME: u16 = 3;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USERDATA: u16 = 7;
const SET_NAME: u16 = 2;
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_USERDATA: u16 = 6;
/// The kinds of user data: the one that `nft` prints, and one that it skips.
const COMMENT: u8 = 0;
const UNLISTED: u8 = 0xf0;

/// The type of a key or value, by which `nft` prints it, and its length.
#[derive(Clone, Copy)]
pub struct Type(pub i32, pub i32);

impl Type {
    pub const VERDICT: Type = Type(libc::NFT_DATA_VERDICT as i32, 0);

    /// Each part has six bits of the type, and whole registers.
    pub fn concatenation(parts: &[Type]) -> Type {
        let append =
            |all: Type, part: &Type| Type(all.0 << 6 | part.0, all.1 + (part.1 + 3) / 4 * 4);
        parts.iter().fold(Type(0, 0), append)
    }
}

/// Where in its chain a rule goes.
#[repr(i32)]
pub enum Place {
    First = 0,
    Last = NLM_F_APPEND,
}

pub enum Data<'a> {
    None,
    Value(&'a [u8]),
    Verdict(Verdict<'a>),
}

impl<'a> Batch<'a> {
    /// The table belongs to the socket that sends this, and ends with it.
    pub fn add_table(&mut self, unlisted: &[u8]) {
        self.message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE | NLM_F_EXCL, |table| {
            table.number(TABLE_FLAGS, TABLE_F_OWNER);
            table.user_data(TABLE_USERDATA, UNLISTED, unlisted);
        });
    }

    pub fn delete_table(&mut self) {
        self.message(libc::NFT_MSG_DELTABLE, 0, |_| {});
    }

    pub fn add_chain(&mut self, name: &str) {
        self.message(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| {
            chain.text(CHAIN_NAME, name);
        });
    }

    pub fn add_base_chain(&mut self, name: &str, hook: i32, priority: i32, device: Option<&[u8]>) {
        const CHAIN_HOOK: u16 = 4;
        const CHAIN_TYPE: u16 = 7;
        const NUMBER: u16 = 1;
        const PRIORITY: u16 = 2;
        const DEVICE: u16 = 3;
        self.message(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| {
            chain.text(CHAIN_NAME, name).text(CHAIN_TYPE, "filter");
            chain.nested(CHAIN_HOOK, |it| {
                if let Some(device) = device {
                    it.bytes(DEVICE, &[device, &[0]].concat());
                }
                it.number(NUMBER, hook).number(PRIORITY, priority)
            });
        });
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.message(libc::NFT_MSG_DELCHAIN, 0, |chain| {
            chain.text(CHAIN_NAME, name);
        });
    }

    pub fn append_rule(
        &mut self,
        chain: &str,
        comment: &str,
        body: impl FnOnce(&mut Expressions<'a, '_>),
    ) {
        self.add_rule(Place::Last, chain, comment, body);
    }

    pub fn add_rule(
        &mut self,
        place: Place,
        chain: &str,
        comment: &str,
        body: impl FnOnce(&mut Expressions<'a, '_>),
    ) {
        self.message(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | place as i32, |rule| {
            rule.text(RULE_CHAIN, chain);
            rule.user_data(RULE_USERDATA, COMMENT, comment.as_bytes());
            rule.nested(RULE_EXPRESSIONS, |list| {
                body(&mut Expressions(list));
                list
            });
        });
    }

    pub fn delete_rule(&mut self, rule: &ListedRule) {
        self.message(libc::NFT_MSG_DELRULE, 0, |message| {
            (message.text(RULE_CHAIN, &rule.chain)).bytes(RULE_HANDLE, &rule.handle);
        });
    }

    /// With a type for values, it is a map.
    pub fn add_set(&mut self, name: &str, key: Type, value: Option<Type>) {
        const FLAGS: u16 = 3;
        const KEY_TYPE: u16 = 4;
        const KEY_LEN: u16 = 5;
        const DATA_TYPE: u16 = 6;
        const DATA_LEN: u16 = 7;
        const ID: u16 = 10;
        self.message(libc::NFT_MSG_NEWSET, NLM_F_CREATE, |set| {
            set.text(SET_NAME, name).number(ID, 0);
            set.number(KEY_TYPE, key.0).number(KEY_LEN, key.1);
            if let Some(Type(kind, len)) = value {
                set.number(FLAGS, libc::NFT_SET_MAP);
                set.number(DATA_TYPE, kind).number(DATA_LEN, len);
            }
        });
    }

    pub fn delete_set(&mut self, name: &str) {
        self.message(libc::NFT_MSG_DELSET, 0, |set| {
            set.text(SET_NAME, name);
        });
    }

    pub fn add_element(&mut self, set: &str, key: &[u8], data: Data<'_>, comment: &str) {
        self.element(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, set, key, |it| {
            it.user_data(ELEMENT_USERDATA, COMMENT, comment.as_bytes());
            match data {
                Data::None => it,
                Data::Value(bytes) => expression::value(it, ELEMENT_DATA, bytes),
                Data::Verdict(verdict) => expression::verdict(it, ELEMENT_DATA, verdict),
            }
        });
    }

    pub fn delete_element(&mut self, set: &str, key: &[u8]) {
        self.element(libc::NFT_MSG_DELSETELEM, 0, set, key, |it| it);
    }

    fn element(
        &mut self,
        kind: i32,
        flags: i32,
        set: &str,
        key: &[u8],
        rest: impl FnOnce(&mut Self) -> &mut Self,
    ) {
        self.message(kind, flags, |message| {
            message.text(SET_NAME, set).nested(ELEMENTS, |list| {
                list.nested(LIST_ELEMENT, |it| {
                    rest(expression::value(it, ELEMENT_KEY, key))
                })
            });
        });
    }

    /// In libnftnl's form: a kind, a length, and a string with its NUL.
    fn user_data(&mut self, attribute: u16, kind: u8, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.bytes(
                attribute,
                &[&[kind, bytes.len() as u8 + 1], bytes, &[0]].concat(),
            );
        }
    }
}

fn user_data(attributes: Value<'_>, attribute: u16) -> &[u8] {
    match attributes.get(attribute) {
        Some(Value([_kind, _len, bytes @ .., 0])) => bytes,
        _ => &[],
    }
}

fn comment(attributes: Value<'_>, attribute: u16) -> String {
    String::from_utf8_lossy(user_data(attributes, attribute)).into_owned()
}

pub struct ListedTable {
    pub name: String,
    /// The netlink port of the socket that owns it.
    pub owner: Option<u32>,
    pub unlisted: Vec<u8>,
}

pub struct ListedRule {
    pub chain: String,
    pub comment: String,
    handle: [u8; 8],
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedElement {
    pub key: Vec<u8>,
    pub comment: String,
}

/// Reads the ruleset, which needs `CAP_NET_ADMIN` too. What is missing is no error.
pub struct Reader(Channel);

impl Reader {
    /// Fails without the capability: a socket that was opened without it would never gain it.
    pub fn open() -> Result<Reader> {
        let mut reader = Reader(Channel::open(Some(NETFILTER))?);
        reader.table(Family::Inet, "warmwire")?;
        Ok(reader)
    }

    pub fn tables(&mut self) -> Result<Vec<ListedTable>> {
        let request = Request::dump(kind(libc::NFT_MSG_GETTABLE), &header(Family::Inet));
        self.ask(request, listed_table)
    }

    pub fn table(&mut self, family: Family, name: &str) -> Result<Option<ListedTable>> {
        let request = request(libc::NFT_MSG_GETTABLE, 0, family, name);
        Ok(self.ask(request, listed_table)?.pop())
    }

    pub fn has_chain(&mut self, family: Family, table: &str, chain: &str) -> Result<bool> {
        let request =
            request(libc::NFT_MSG_GETCHAIN, 0, family, table).with(CHAIN_NAME, &text(chain));
        Ok(!self.ask(request, |_| Some(()))?.is_empty())
    }

    pub fn has_set(&mut self, family: Family, table: &str, set: &str) -> Result<bool> {
        let request = request(libc::NFT_MSG_GETSET, 0, family, table).with(SET_NAME, &text(set));
        Ok(!self.ask(request, |_| Some(()))?.is_empty())
    }

    /// Those of one chain, or of all.
    pub fn rules(
        &mut self,
        family: Family,
        table: &str,
        chain: Option<&str>,
    ) -> Result<Vec<ListedRule>> {
        let mut request = request(libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP, family, table);
        if let Some(chain) = chain {
            request = request.with(RULE_CHAIN, &text(chain));
        }
        self.ask(request, |rule| {
            Some(ListedRule {
                chain: rule.get(RULE_CHAIN)?.text(),
                comment: comment(rule, RULE_USERDATA),
                handle: rule.get(RULE_HANDLE)?.bytes_at(0)?,
            })
        })
    }

    pub fn sets(&mut self, family: Family, table: &str) -> Result<Vec<String>> {
        let request = request(libc::NFT_MSG_GETSET, libc::NLM_F_DUMP, family, table);
        self.ask(request, |set| Some(set.get(SET_NAME)?.text()))
    }

    /// While the kernel resizes the set, this may miss some and repeat others.
    pub fn elements(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
    ) -> Result<Vec<ListedElement>> {
        let request = request(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, family, table);
        let lists = self.ask(request.with(SET_NAME, &text(set)), listed_elements)?;
        Ok(lists.into_iter().flatten().collect())
    }

    pub fn element(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
        key: &[u8],
    ) -> Result<Option<ListedElement>> {
        const NESTED: u16 = libc::NLA_F_NESTED as u16;
        // Keys fill whole registers, so nothing needs padding.
        let wrap = |bytes: Vec<u8>, kind: u16| {
            [
                &(4 + bytes.len() as u16).to_ne_bytes(),
                &kind.to_ne_bytes(),
                &bytes[..],
            ]
            .concat()
        };
        let kinds = [DATA_VALUE, ELEMENT_KEY | NESTED, LIST_ELEMENT | NESTED];
        let request = request(libc::NFT_MSG_GETSETELEM, 0, family, table)
            .with(SET_NAME, &text(set))
            .with(
                ELEMENTS | NESTED,
                &kinds.into_iter().fold(key.to_vec(), wrap),
            );
        Ok(self
            .ask(request, listed_elements)?
            .pop()
            .and_then(|mut it| it.pop()))
    }

    fn ask<T>(
        &mut self,
        request: Request,
        parse: impl Fn(Value<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        match self.0.ask(request, |answer| parse(answer.split::<4>()?.1)) {
            Err(Errno::NOENT) => Ok(Vec::new()),
            outcome => outcome,
        }
    }
}

fn listed_table(table: Value<'_>) -> Option<ListedTable> {
    Some(ListedTable {
        name: table.get(TABLE)?.text(),
        owner: table.get(TABLE_OWNER).and_then(Value::big_endian),
        unlisted: user_data(table, TABLE_USERDATA).into(),
    })
}

fn listed_elements(message: Value<'_>) -> Option<Vec<ListedElement>> {
    let listed = |(_, element): (u16, Value<'_>)| {
        Some(ListedElement {
            key: element.get(ELEMENT_KEY)?.get(DATA_VALUE)?.0.into(),
            comment: comment(element, ELEMENT_USERDATA),
        })
    };
    Some(
        message
            .get(ELEMENTS)?
            .attributes()
            .filter_map(listed)
            .collect(),
    )
}

fn request(message: i32, flags: i32, family: Family, table: &str) -> Request {
    Request::new(kind(message), flags as u16, &header(family)).with(TABLE, &text(table))
}

fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn header(family: Family) -> [u8; 4] {
    [family as u8, 0, 0, 0]
}

fn text(value: &str) -> Vec<u8> {
    value.bytes().chain([0]).collect()
}
