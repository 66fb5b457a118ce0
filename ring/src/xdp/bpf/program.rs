//! The XDP program. It never changes: a rule is an entry in a hash map.
//!
//! It builds a [`Key`] from the frame, looks it up once for each port mask in use and once as a
//! flow, and passes to the kernel whatever it does not find.
//!
//! It writes its stack only in whole words. Many kernels let only a process with `CAP_PERFMON` load a
//! program that overwrites a part of one.

use std::mem::offset_of;
use std::os::fd::RawFd;

use super::assembler::Condition::{Above, AnyBit, Equal, Unequal};
use super::assembler::Operation::{Add, And, Move, ShiftLeft};
use super::assembler::Register::{self, R0, R1, R2, R3, R4, R6, R7, R8, Stack};
use super::assembler::Width::{U8, U16, U32, U64};
use super::assembler::{Assembler, Instruction, Label, Operand};
use super::rules::{DATAGRAM, FLOW, Key, Layout, MASKS};
use crate::frame;

pub const KEY: usize = size_of::<Key>();

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
const MAP_LOOKUP_ELEM: i32 = 1;
const REDIRECT_MAP: i32 = 51;
const XDP_LOAD_BYTES: i32 = 189;
/// Offsets in `struct xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const RX_QUEUE_INDEX: i16 = 16;

const IP: i16 = frame::ETHERNET_HEADER as i16;
const IPV4_HEADER: i16 = 20;
const IPV6_HEADER: i16 = frame::IPV6_HEADER as i16;

/// Scratch registers that hold the frame's bounds until the first call.
const FRAME: Register = R2;
const FRAME_END: Register = R3;
const CONTEXT: Register = R6;
const PORTS: Register = R7;
const BOARD: Register = R8;

/// The stack holds the key, and below it the source address until the key needs that.
const KEY_AT: i16 = -(KEY as i16);
const SOURCE_AT: i16 = KEY_AT - 16;
/// Below that lies the copy of the headers, if one is made. Its IP header is aligned.
const HEADERS_AT: i16 = SOURCE_AT - (IP + IPV6_HEADER + 8);

/// How the program reads a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Through pointers. Older kernels let only a process with `CAP_PERFMON` add a variable to one,
    /// and some even compare two.
    Direct,
    /// From a copy on the stack, made by a helper that Linux 5.18 added.
    Copied,
}

macro_rules! key {
    ($field:ident) => {
        KEY_AT + offset_of!(Key, $field) as i16
    };
}

#[derive(Clone, Copy)]
pub struct Maps {
    pub sockets: RawFd,
    pub patterns: RawFd,
    pub board: RawFd,
}

pub fn build(mac: [u8; 6], maps: Maps, access: Access) -> Vec<Instruction> {
    let (mut code, mut pass, mut take) = <(Assembler, Label, Label)>::default();
    code.compute(Move, CONTEXT, R1);
    for offset in (SOURCE_AT..0).step_by(8) {
        code.store(U64, Stack, offset, 0);
    }
    parse(&mut code, mac, access, &mut pass);
    code.load_value(BOARD, maps.board);
    find(&mut code, maps.patterns, &mut take);
    code.bind(pass);
    code.compute(Move, R0, XDP_PASS);
    code.exit();
    code.bind(take);
    redirect(&mut code, maps.sockets);
    code.finish()
}

fn parse(code: &mut Assembler, mac: [u8; 6], access: Access, pass: &mut Label) {
    let (mut ipv6, mut ports) = <(Label, Label)>::default();
    if access == Access::Direct {
        code.load(U32, FRAME, CONTEXT, DATA);
        code.load(U32, FRAME_END, CONTEXT, DATA_END);
    }
    require_bytes(code, access, IP + IPV4_HEADER, pass);
    for (offset, pair) in (0..).step_by(2).zip(mac.as_chunks().0) {
        code.load(U16, R4, FRAME, offset);
        code.jump_if(R4, Unequal, i32::from(u16::from_ne_bytes(*pair)), pass);
    }
    code.load(U16, R4, FRAME, frame::ETHER_TYPE_OFFSET as i16);
    code.store(U64, Stack, key!(kind), R4);
    code.jump_if(R4, Equal, on_the_wire(frame::IPV6), &mut ipv6);
    code.jump_if(R4, Unequal, on_the_wire(frame::IPV4), pass);

    require_transport(code, frame::IPV4, IP + 9, pass);
    code.load(U16, R4, FRAME, IP + 6);
    code.jump_if(R4, AnyBit, on_the_wire(frame::IPV4_FRAGMENT_BITS), pass);
    save_addresses(code, IP + 12, 4);
    code.load(U8, R4, FRAME, IP);
    code.compute(And, R4, 0x0f);
    code.compute(ShiftLeft, R4, 2);
    // Moves the frame's start on by the length of the IP header.
    match access {
        Access::Direct => {
            code.compute(Add, FRAME, R4);
            require_bytes(code, access, IP + 4, pass);
        }
        Access::Copied => copy_headers(code, R4, IP + 4, pass),
    }
    code.load(U32, PORTS, FRAME, IP);
    code.jump(&mut ports);

    code.bind(ipv6);
    require_bytes(code, access, IP + IPV6_HEADER + 4, pass);
    require_transport(code, frame::IPV6, IP + 6, pass);
    save_addresses(code, IP + 8, 16);
    code.load(U32, PORTS, FRAME, IP + IPV6_HEADER);
    code.bind(ports);
}

/// Jumps to `take` if a rule matches, and otherwise falls through.
fn find(code: &mut Assembler, patterns: RawFd, take: &mut Label) {
    let mut look_up = |code: &mut Assembler, mask: Register| {
        code.compute(Move, R3, mask);
        code.compute(ShiftLeft, R3, 32);
        code.compute(And, mask, PORTS);
        code.compute(Add, mask, R3);
        code.store(U64, Stack, key!(ports), mask);
        code.load_map(R1, patterns);
        code.compute(Move, R2, Stack);
        code.compute(Add, R2, i32::from(KEY_AT));
        code.call(MAP_LOOKUP_ELEM);
        code.jump_if(R0, Unequal, 0, take);
    };
    for slot in 0..MASKS {
        let mut unused = Label::default();
        code.load(
            U64,
            R4,
            BOARD,
            (offset_of!(Layout, masks) + 8 * slot) as i16,
        );
        code.jump_if(R4, Equal, 0, &mut unused);
        look_up(code, R4);
        code.bind(unused);
    }
    copy(code, Stack, SOURCE_AT, key!(remote), 16);
    code.load(U64, R4, Stack, key!(kind));
    code.compute(Add, R4, FLOW as i32);
    code.store(U64, Stack, key!(kind), R4);
    code.compute(Move, R4, -1);
    look_up(code, R4);
}

/// A frame on a queue with no socket is dropped, since the kernel would answer it with a reset.
fn redirect(code: &mut Assembler, sockets: RawFd) {
    let mut done = Label::default();
    code.load_map(R1, sockets);
    code.load(U32, R2, CONTEXT, RX_QUEUE_INDEX);
    code.compute(Move, R3, XDP_DROP);
    code.call(REDIRECT_MAP);
    code.jump_if(R0, Unequal, XDP_DROP, &mut done);
    code.store(U64, BOARD, offset_of!(Layout, strayed) as i16, 1);
    code.bind(done);
    code.exit();
}

/// Makes `len` bytes readable at [`FRAME`], or passes the frame if it is shorter.
fn require_bytes(code: &mut Assembler, access: Access, len: i16, pass: &mut Label) {
    if access == Access::Copied {
        return copy_headers(code, 0, len, pass);
    }
    code.compute(Move, R4, FRAME);
    code.compute(Add, R4, i32::from(len));
    code.jump_if(R4, Above, FRAME_END, pass);
}

fn copy_headers(code: &mut Assembler, offset: impl Into<Operand>, len: i16, pass: &mut Label) {
    let point_at_copy = |code: &mut Assembler, register| {
        code.compute(Move, register, Stack);
        code.compute(Add, register, i32::from(HEADERS_AT));
    };
    code.compute(Move, R1, CONTEXT);
    code.compute(Move, R2, offset);
    point_at_copy(code, R3);
    code.compute(Move, R4, i32::from(len));
    code.call(XDP_LOAD_BYTES);
    code.jump_if(R0, Unequal, 0, pass);
    point_at_copy(code, FRAME);
}

/// Passes all but TCP and UDP, and marks the key for the latter.
fn require_transport(code: &mut Assembler, ether_type: u16, offset: i16, pass: &mut Label) {
    let mut tcp = Label::default();
    code.load(U8, R4, FRAME, offset);
    code.jump_if(R4, Equal, i32::from(frame::TCP), &mut tcp);
    code.jump_if(R4, Unequal, i32::from(frame::UDP), pass);
    code.store(
        U64,
        Stack,
        key!(kind),
        on_the_wire(ether_type) | DATAGRAM as i32,
    );
    code.bind(tcp);
}

fn save_addresses(code: &mut Assembler, source: i16, len: i16) {
    copy(code, FRAME, source, SOURCE_AT, len);
    copy(code, FRAME, source + len, key!(local), len);
}

/// Fills whole words of the stack with an address of 4 or 16 bytes.
fn copy(code: &mut Assembler, base: Register, from: i16, to: i16, len: i16) {
    for word in (0..len).step_by(8) {
        code.load(if len == 4 { U32 } else { U64 }, R4, base, from + word);
        code.store(U64, Stack, to + word, R4);
    }
}

/// What loading this big-endian field gives.
fn on_the_wire(value: u16) -> i32 {
    value.to_be().into()
}
