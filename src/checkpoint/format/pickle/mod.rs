//! Python's pickles, read as data. A call is recorded and never made, so no code runs.
//!
//! serde-pickle has no persistent ids, which is how torch refers to storages, and drops the calls
//! that describe tensors. The unpicklers inside tensor libraries build an owned tree and copy each
//! shared object, so that a small file can ask for any amount of memory. Here objects live in an
//! arena and are shared by index: parsing is linear, cycles are harmless and nothing recurses.

mod machine;
pub(crate) mod op;
mod python;

use std::cell::Cell;

pub(super) use self::python::Name;
use super::Budget;
use crate::error::{Bytes, Result, bail};
use crate::limits;

/// A parsed pickle, which borrows its strings from the bytes.
pub(super) struct Pickle<'a> {
    pub root: Value<'a>,
    /// How many bytes it took.
    pub len: usize,
    objects: Vec<Object<'a>>,
    tuple_items: Vec<Value<'a>>,
    spent: Spent,
    unfolded: Cell<u64>,
    budget: &'a Budget,
}

/// What a file's pickles have used of the limits so far.
#[derive(Clone, Copy, Default)]
struct Spent {
    steps: usize,
    objects: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// An integer of more than eight bytes, in little-endian two's complement.
    Long(&'a [u8]),
    Float(f64),
    Str(&'a str),
    Bytes(&'a [u8]),
    /// A range of `tuple_items`.
    Tuple(usize, usize),
    /// An index into `objects`.
    Object(usize),
}

/// Anything that has an identity, or that later opcodes may add to.
struct Object<'a> {
    origin: Origin<'a>,
    /// What `__setstate__` would get: as a rule, the dict of attributes.
    state: Value<'a>,
    items: Items<'a>,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    /// A list, a set or a dict.
    Literal,
    Global(Name<'a>),
    /// A reference to something outside the pickle.
    Persistent(Value<'a>),
    /// A class or function, and its arguments.
    Call(Value<'a>, Value<'a>),
}

enum Items<'a> {
    None,
    Seq(Vec<Value<'a>>),
    /// Keys and values in turn.
    Map(Vec<Value<'a>>),
}

impl<'a> Pickle<'a> {
    /// Parses the pickle at the front of `bytes`. Gives `None` if they end before it does.
    pub fn parse(bytes: &'a [u8], budget: &'a Budget) -> Result<Option<Self>> {
        machine::run(bytes, Spent::default(), budget)
    }

    /// Parses the next pickle of the same file, within what this one left of the limits.
    pub fn parse_next(&self, bytes: &'a [u8]) -> Result<Option<Self>> {
        machine::run(bytes, self.spent, self.budget)
    }

    /// Counts bytes that a reader made or looked through. A pickle can refer to one object many
    /// times, so its length does not bound that work.
    pub fn charge(&self, bytes: usize) {
        self.unfolded.set(self.unfolded.get().saturating_add(bytes as u64));
        self.budget.charge(bytes as u64);
    }

    /// Fails once too much has been [charged](Self::charge).
    pub fn check_charges(&self) -> Result<()> {
        if self.unfolded.get() > limits::PICKLE_UNFOLDED {
            bail!(Limit, "the pickle unfolds past the limit of {}", Bytes(limits::PICKLE_UNFOLDED));
        }
        self.budget.check()
    }
}
