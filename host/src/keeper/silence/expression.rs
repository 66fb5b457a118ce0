//! The expressions of which rules are made. The numbers are from `linux/netfilter/nf_tables.h`.

use super::batch::Batch;

/// The first 32-bit register. Every expression here works on it, and a key goes on in the next ones.
pub const REGISTER: i32 = libc::NFT_REG32_00;
pub const LIST_ELEMENT: u16 = 1;

/// Some bytes of a packet: the header, the offset and the length.
#[derive(Clone, Copy)]
pub struct Field(pub i32, pub i32, pub i32);

#[derive(Clone, Copy)]
pub enum Verdict<'a> {
    Accept,
    Drop,
    Jump(&'a str),
    Goto(&'a str),
}

/// The expressions of one rule.
pub struct Expressions<'a, 'b>(pub &'b mut Batch<'a>);

impl<'a> Expressions<'a, '_> {
    pub fn meta(&mut self, key: i32) -> &mut Self {
        const DESTINATION: u16 = 1;
        const KEY: u16 = 2;
        self.add("meta", |it| {
            it.number(DESTINATION, REGISTER).number(KEY, key)
        })
    }

    pub fn load(&mut self, field: Field) -> &mut Self {
        self.load_into(REGISTER, field)
    }

    /// Loads the fields one behind the other, each padded to whole registers.
    pub fn load_key(&mut self, mut register: i32, fields: &[Field]) -> &mut Self {
        for &field in fields {
            self.load_into(register, field);
            register += (field.2 + 3) / 4;
        }
        self
    }

    fn load_into(&mut self, register: i32, Field(header, offset, len): Field) -> &mut Self {
        const DESTINATION: u16 = 1;
        const BASE: u16 = 2;
        const OFFSET: u16 = 3;
        const LEN: u16 = 4;
        self.add("payload", |it| {
            it.number(DESTINATION, register)
                .number(BASE, header)
                .number(OFFSET, offset)
                .number(LEN, len)
        })
    }

    pub fn store(&mut self, Field(header, offset, len): Field) -> &mut Self {
        const BASE: u16 = 2;
        const OFFSET: u16 = 3;
        const LEN: u16 = 4;
        const SOURCE: u16 = 5;
        self.add("payload", |it| {
            it.number(SOURCE, REGISTER)
                .number(BASE, header)
                .number(OFFSET, offset)
                .number(LEN, len)
        })
    }

    /// Keeps only these of a port's bits.
    pub fn mask(&mut self, bits: u16) -> &mut Self {
        match bits {
            u16::MAX => self,
            _ => self.bitwise(&bits.to_be_bytes(), &[0; 2]),
        }
    }

    pub fn bitwise(&mut self, and: &[u8], xor: &[u8]) -> &mut Self {
        const SOURCE: u16 = 1;
        const DESTINATION: u16 = 2;
        const LEN: u16 = 3;
        const MASK: u16 = 4;
        const XOR: u16 = 5;
        self.add("bitwise", |it| {
            it.number(SOURCE, REGISTER)
                .number(DESTINATION, REGISTER)
                .number(LEN, and.len() as i32);
            value(value(it, MASK, and), XOR, xor)
        })
    }

    pub fn equals(&mut self, bytes: &[u8]) -> &mut Self {
        self.compare(libc::NFT_CMP_EQ, bytes)
    }

    pub fn differs_from(&mut self, bytes: &[u8]) -> &mut Self {
        self.compare(libc::NFT_CMP_NEQ, bytes)
    }

    fn compare(&mut self, operator: i32, with: &[u8]) -> &mut Self {
        const SOURCE: u16 = 1;
        const OPERATOR: u16 = 2;
        const DATA: u16 = 3;
        self.add("cmp", |it| {
            it.number(SOURCE, REGISTER).number(OPERATOR, operator);
            value(it, DATA, with)
        })
    }

    pub fn is_in(&mut self, set: &str) -> &mut Self {
        self.look_up(set, None, 0)
    }

    pub fn is_not_in(&mut self, set: &str) -> &mut Self {
        self.look_up(set, None, libc::NFT_LOOKUP_F_INV)
    }

    /// Replaces the key with its value. The rule ends here if there is none.
    pub fn map(&mut self, map: &str) -> &mut Self {
        self.look_up(map, Some(REGISTER), 0)
    }

    pub fn verdict_from(&mut self, map: &str) -> &mut Self {
        self.look_up(map, Some(libc::NFT_REG_VERDICT), 0)
    }

    fn look_up(&mut self, set: &str, destination: Option<i32>, flags: i32) -> &mut Self {
        const SET: u16 = 1;
        const SOURCE: u16 = 2;
        const DESTINATION: u16 = 3;
        const FLAGS: u16 = 5;
        self.add("lookup", |it| {
            if let Some(register) = destination {
                it.number(DESTINATION, register);
            }
            it.text(SET, set)
                .number(SOURCE, REGISTER)
                .number(FLAGS, flags)
        })
    }

    pub fn constant(&mut self, bytes: &[u8]) -> &mut Self {
        self.immediate(REGISTER, |it, kind| value(it, kind, bytes))
    }

    pub fn then(&mut self, outcome: Verdict<'_>) -> &mut Self {
        self.immediate(libc::NFT_REG_VERDICT, |it, kind| verdict(it, kind, outcome))
    }

    fn immediate(
        &mut self,
        register: i32,
        data: impl for<'c> FnOnce(&'c mut Batch<'a>, u16) -> &'c mut Batch<'a>,
    ) -> &mut Self {
        const DESTINATION: u16 = 1;
        const DATA: u16 = 2;
        self.add("immediate", |it| {
            data(it.number(DESTINATION, register), DATA)
        })
    }

    /// Takes the frame from the kernel, and sends it on an interface.
    pub fn forward_to(&mut self, interface: u32) -> &mut Self {
        const DEVICE: u16 = 1;
        self.constant(&interface.to_ne_bytes())
            .add("fwd", |it| it.number(DEVICE, REGISTER))
    }

    /// Sends a copy of the frame on an interface.
    pub fn copy_to(&mut self, interface: u32) -> &mut Self {
        const DEVICE: u16 = 2;
        self.constant(&interface.to_ne_bytes())
            .add("dup", |it| it.number(DEVICE, REGISTER))
    }

    fn add(
        &mut self,
        name: &str,
        data: impl for<'c> FnOnce(&'c mut Batch<'a>) -> &'c mut Batch<'a>,
    ) -> &mut Self {
        const NAME: u16 = 1;
        const DATA: u16 = 2;
        (self.0).nested(LIST_ELEMENT, |it| it.text(NAME, name).nested(DATA, data));
        self
    }
}

pub const DATA_VALUE: u16 = 1;

pub fn value<'a, 'b>(batch: &'b mut Batch<'a>, kind: u16, bytes: &[u8]) -> &'b mut Batch<'a> {
    batch.nested(kind, |data| data.bytes(DATA_VALUE, bytes))
}

pub fn verdict<'a, 'b>(
    batch: &'b mut Batch<'a>,
    kind: u16,
    verdict: Verdict<'_>,
) -> &'b mut Batch<'a> {
    const DATA_VERDICT: u16 = 2;
    const CODE: u16 = 1;
    const CHAIN: u16 = 2;
    batch.nested(kind, |data| {
        data.nested(DATA_VERDICT, |it| match verdict {
            Verdict::Accept => it.number(CODE, libc::NF_ACCEPT),
            Verdict::Drop => it.number(CODE, libc::NF_DROP),
            Verdict::Goto(chain) => it.number(CODE, libc::NFT_GOTO).text(CHAIN, chain),
            Verdict::Jump(chain) => it.number(CODE, libc::NFT_JUMP).text(CHAIN, chain),
        })
    })
}
