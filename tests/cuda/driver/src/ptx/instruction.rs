//! Instructions, decoded from their text.

use super::arithmetic::{self, Function};
use super::value::width_of;
use crate::memory::window;

// The state spaces are windows in the one space of addresses, under these numbers.
pub const SHARED: usize = 1;
pub const LOCAL: usize = 2;
pub const PARAMETERS: usize = 3;
pub const MODULE_DATA: usize = 4;

/// The number of a register. Constants and addresses of variables are registers too.
pub type Register = usize;

pub struct Instruction {
    pub guard: Option<Guard>,
    pub action: Action,
}

/// Only threads whose `predicate` is `wanted` take part.
#[derive(Clone, Copy)]
pub struct Guard {
    pub predicate: Register,
    pub wanted: bool,
}

pub enum Action {
    Compute {
        function: Function,
        result: Register,
        operands: [Register; 4],
    },
    Pack {
        whole: Register,
        parts: Vec<Register>,
        bits_each: usize,
    },
    Unpack {
        whole: Register,
        parts: Vec<Register>,
        bits_each: usize,
    },
    Load {
        at: Address,
        values: Vec<Register>,
        bytes_each: usize,
        is_signed: bool,
    },
    Store {
        at: Address,
        values: Vec<Register>,
        bytes_each: usize,
    },
    /// `function` gets the old value and the `operands`.
    Atomic {
        at: Address,
        old: Register,
        operands: [Register; 2],
        bytes: usize,
        function: Function,
    },
    /// Of `len` bytes into shared memory, of which those after the first `read` are zeros.
    StartCopy {
        to: Address,
        from: Address,
        len: usize,
        read: Register,
    },
    AwaitCopies,
    /// The threads in `members` wait for each other.
    Together {
        collective: Collective,
        members: Register,
    },
    Branch {
        label: String,
        target: usize,
    },
    Barrier,
    Exit,
    /// A fence, which means nothing while threads run one after another.
    Nothing,
    /// It is a fault only if a thread gets there.
    Fault(String),
}

/// An instruction in which the threads of a warp see each other's registers.
pub enum Collective {
    Sync,
    Ballot {
        result: Register,
        predicate: Register,
    },
    Shuffle {
        is_butterfly: bool,
        result: Register,
        is_in_range: Register,
        value: Register,
        lane: Register,
        clamp: Register,
    },
    LoadMatrices {
        at: Address,
        matrices: Vec<Register>,
        transposes: bool,
    },
    /// D = A · B + C, of 16 by 16 and 16 by 8.
    Multiply {
        is_bf16: bool,
        d: Vec<Register>,
        a: Vec<Register>,
        b: Vec<Register>,
        c: Vec<Register>,
    },
}

#[derive(Clone, Copy)]
pub struct Address {
    pub base: Register,
    pub offset: i64,
    /// The window that it is within, unless it is a generic or a global address.
    pub window: Option<usize>,
}

impl Address {
    pub fn resolve(self, base: u64) -> u64 {
        let address = base.wrapping_add_signed(self.offset);
        match self.window {
            Some(number) => window(number) + u64::from(address as u32),
            None => address,
        }
    }
}

/// Gives the register of an operand.
pub type Registers<'a> = &'a mut dyn FnMut(&str) -> Register;

pub fn decode(statement: &str, register: Registers) -> Instruction {
    let mut text = statement;
    let mut guard = None;
    if let Some((predicate, rest)) = text.strip_prefix('@').and_then(|rest| rest.split_once(' ')) {
        let name = predicate.trim_start_matches('!');
        guard = Some(Guard { predicate: register(name), wanted: name == predicate });
        text = rest;
    }
    let (opcode, operands) = text.split_once(' ').unwrap_or((text, ""));
    let opcode: Vec<_> = opcode.split('.').collect();
    let action = action(&opcode, &split_operands(operands), register);
    let unknown = || Action::Fault(format!("the instruction `{statement}` is unknown"));
    Instruction { guard, action: action.unwrap_or_else(unknown) }
}

/// Splits at the commas outside braces.
fn split_operands(text: &str) -> Vec<&str> {
    let mut is_in_vector = false;
    let is_separator = |character| {
        is_in_vector = (is_in_vector || character == '{') && character != '}';
        character == ',' && !is_in_vector
    };
    text.split(is_separator).map(str::trim).filter(|operand| !operand.is_empty()).collect()
}

fn vector(operand: &str, register: Registers) -> Vec<Register> {
    operand.trim_matches(['{', '}']).split(',').map(|name| register(name.trim())).collect()
}

fn window_named(opcode: &[&str]) -> Option<usize> {
    opcode.iter().find_map(|part| match *part {
        "shared" => Some(SHARED),
        "local" => Some(LOCAL),
        "param" => Some(PARAMETERS),
        _ => None,
    })
}

fn address(opcode: &[&str], operand: &str, register: Registers) -> Option<Address> {
    let inner = operand.strip_prefix('[')?.strip_suffix(']')?;
    let (base, offset) = inner.split_once('+').unwrap_or((inner, "0"));
    let offset = offset.trim().parse().ok()?;
    Some(Address { base: register(base.trim()), offset, window: window_named(opcode) })
}

fn action(opcode: &[&str], operands: &[&str], register: Registers) -> Option<Action> {
    let kind = *opcode.last()?;
    let bytes_each = width_of(kind).map(|bits| bits / 8);
    Some(match (opcode, operands) {
        (["bra", ..], [label]) => Action::Branch { label: (*label).to_owned(), target: 0 },
        (["ret" | "exit"], []) => Action::Exit,
        (["bar" | "barrier", "sync"], ["0"]) => Action::Barrier,
        (["membar" | "fence", ..], []) => Action::Nothing,
        (["trap"], []) => Action::Fault("it has trapped".into()),
        // The only call that is known is that of a failed assertion, so its arguments are not needed.
        (["st", "param", ..], _) => Action::Nothing,
        (["call", ..], ["__assertfail", ..]) => Action::Fault("an assertion has failed".into()),
        (["cp", "async", "wait_all"], []) => Action::AwaitCopies,
        (["cp", "async", "ca" | "cg", "shared", "global"], [to, from, len, read]) => {
            Action::StartCopy {
                to: address(opcode, to, register)?,
                from: address(&[], from, register)?,
                len: len.parse().ok()?,
                read: register(read),
            }
        }
        (["ld", ..], [values, at]) => Action::Load {
            at: address(opcode, at, register)?,
            values: vector(values, register),
            bytes_each: bytes_each?,
            is_signed: kind.starts_with('s'),
        },
        (["st", ..], [at, values]) => Action::Store {
            at: address(opcode, at, register)?,
            values: vector(values, register),
            bytes_each: bytes_each?,
        },
        (["atom", ..], [old, at, first, rest @ ..]) => Action::Atomic {
            at: address(opcode, at, register)?,
            old: register(old),
            operands: [register(first), register(rest.first().unwrap_or(&"0"))],
            bytes: bytes_each?,
            function: atomic_function(opcode)?,
        },
        (["mov", _], [parts, whole]) if parts.starts_with('{') => {
            let parts = vector(parts, register);
            Action::Unpack {
                whole: register(whole),
                bits_each: width_of(kind)? / parts.len(),
                parts,
            }
        }
        (["mov", _], [whole, parts]) if parts.starts_with('{') => {
            let parts = vector(parts, register);
            Action::Pack { whole: register(whole), bits_each: width_of(kind)? / parts.len(), parts }
        }
        (["cvta", direction, ..], [result, from]) => {
            let start = window_named(opcode).map_or(0, window).to_string();
            let name = if *direction == "to" { "sub" } else { "add" };
            action(&[name, "u64"], &[result, from, &start], register)?
        }
        ([_, .., "sync"] | [_, "sync", ..], _) => together(opcode, operands, register)?,
        (_, [result, sources @ ..]) if sources.len() <= 4 && !result.contains('|') => {
            Action::Compute {
                function: arithmetic::find(opcode)?,
                result: register(result),
                operands: std::array::from_fn(|index| register(sources.get(index).unwrap_or(&"0"))),
            }
        }
        _ => return None,
    })
}

fn atomic_function(opcode: &[&str]) -> Option<Function> {
    let is_hint = |part: &&str| matches!(*part, "atom" | "global" | "noftz");
    let parts: Vec<_> = opcode.iter().copied().filter(|part| !is_hint(part)).collect();
    match parts[..] {
        ["cas", "b32"] => arithmetic::compare_and_swap(),
        ["inc", "u32"] => arithmetic::increment_and_wrap(),
        _ => arithmetic::find(&parts),
    }
}

fn together(opcode: &[&str], operands: &[&str], register: Registers) -> Option<Action> {
    const WHOLE_WARP: &str = "-1";
    let (collective, members) = match (opcode, operands) {
        (["bar", "warp", "sync"], [members]) => (Collective::Sync, *members),
        (["vote", "sync", "ballot", "b32"], [result, predicate, members]) => (
            Collective::Ballot { result: register(result), predicate: register(predicate) },
            *members,
        ),
        (
            ["shfl", "sync", mode @ ("bfly" | "idx"), "b32"],
            [results, value, lane, clamp, members],
        ) => {
            let (result, is_in_range) = results.split_once('|').unwrap_or((results, "_"));
            let shuffle = Collective::Shuffle {
                is_butterfly: *mode == "bfly",
                result: register(result),
                is_in_range: register(is_in_range),
                value: register(value),
                lane: register(lane),
                clamp: register(clamp),
            };
            (shuffle, *members)
        }
        (["ldmatrix", "sync", "aligned", "m8n8", .., "shared", "b16"], [matrices, at]) => {
            let load = Collective::LoadMatrices {
                at: address(opcode, at, register)?,
                matrices: vector(matrices, register),
                transposes: opcode.contains(&"trans"),
            };
            (load, WHOLE_WARP)
        }
        (
            ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", kind, _, "f32"],
            [d, a, b, c],
        ) => {
            let product = Collective::Multiply {
                is_bf16: *kind == "bf16",
                d: vector(d, register),
                a: vector(a, register),
                b: vector(b, register),
                c: vector(c, register),
            };
            (product, WHOLE_WARP)
        }
        _ => return None,
    };
    Some(Action::Together { collective, members: register(members) })
}
