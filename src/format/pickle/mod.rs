//! Python's pickles, read as data. A call is recorded and never made, so no code runs.
//!
//! serde-pickle has no persistent ids, which is how torch refers to storages, and drops the calls
//! that describe tensors. The unpicklers inside tensor libraries build an owned tree and copy each
//! shared object, so that a small file can ask for any amount of memory. Here objects live in an
//! arena and are shared by index: parsing is linear, cycles are harmless and nothing recurses.

mod machine;
pub(super) mod op;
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
    /// The bytes that this pickle and those before it in the file have taken, and their limit.
    unfolded: Cell<u64>,
    limit: u64,
    pub budget: &'a Budget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// An integer of more than eight bytes, in little-endian two's complement.
    Long(&'a [u8]),
    /// The same in decimal digits, as protocol 1 writes it.
    Digits(&'a str),
    Float(f64),
    Str(&'a str),
    Bytes(&'a [u8]),
    /// A range of `tuple_items`.
    Tuple(usize, usize),
    /// An index into `objects`.
    Object(usize),
}

impl Value<'_> {
    pub fn unsigned(self) -> Option<u64> {
        let Value::Int(number) = self else { return None };
        number.try_into().ok()
    }
}

/// Anything that has an identity, or that later opcodes may add to.
struct Object<'a> {
    constructor: Constructor<'a>,
    /// What `__setstate__` would get: as a rule, the dict of attributes.
    state: Value<'a>,
    items: Items<'a>,
}

#[derive(Clone, Copy)]
enum Constructor<'a> {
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
        Self::parse_inflated(bytes, bytes.len() as u64, budget)
    }

    /// The same for `bytes` that take up `stored` bytes of their file.
    pub fn parse_inflated(
        bytes: &'a [u8],
        stored: u64,
        budget: &'a Budget,
    ) -> Result<Option<Self>> {
        machine::run(bytes, Self::empty(0, budget.raised(limits::UNFOLDING.at(stored)), budget))
    }

    /// Parses the next pickle of the same file, within what this one left of the limits.
    pub fn parse_next(&self, bytes: &'a [u8]) -> Result<Option<Self>> {
        machine::run(bytes, Self::empty(self.unfolded.get(), self.limit, self.budget))
    }

    fn empty(unfolded: u64, limit: u64, budget: &'a Budget) -> Self {
        let (objects, tuple_items, unfolded) = (Vec::new(), Vec::new(), Cell::new(unfolded));
        Self { root: Value::None, len: 0, objects, tuple_items, unfolded, limit, budget }
    }

    /// How many more bytes may be [charged](Self::charge).
    fn affordable(&self) -> u64 {
        self.limit.saturating_sub(self.unfolded.get()).min(self.budget.left())
    }

    /// How many numbers [`node`](Self::node) can give.
    pub fn nodes(&self) -> usize {
        self.objects.len() + self.tuple_items.len()
    }

    /// A number of its own for each value that can hold others.
    pub fn node(&self, value: Value<'a>) -> Option<usize> {
        match value {
            Value::Object(index) => Some(index),
            Value::Tuple(start, end) if start < end => Some(self.objects.len() + start),
            _ => None,
        }
    }

    /// What `value` is made from, other than its items and its state: a callable and its arguments.
    pub fn makers(&self, value: Value<'a>) -> [Value<'a>; 2] {
        match self.object(value).map(|object| object.constructor) {
            Some(Constructor::Call(callable, arguments)) => [callable, arguments],
            Some(Constructor::Persistent(id)) => [id, Value::None],
            _ => [Value::None; 2],
        }
    }

    /// Every value that `value` refers to, whatever its type.
    pub fn parts(&self, value: Value<'a>) -> impl Iterator<Item = Value<'a>> {
        let items = match self.object(value).map(|object| &object.items) {
            Some(Items::Seq(items) | Items::Map(items)) => items,
            _ => self.tuple(value).unwrap_or_default(),
        };
        items.iter().copied().chain(self.makers(value)).chain([self.state(value)])
    }

    fn object(&self, value: Value<'a>) -> Option<&Object<'a>> {
        let Value::Object(index) = value else { return None };
        self.objects.get(index)
    }

    /// Counts bytes that a reader made or looked through. A pickle can refer to one object many
    /// times, so its length does not bound that work.
    pub fn charge(&self, bytes: usize) {
        self.unfolded.set(self.unfolded.get().saturating_add(bytes as u64));
        self.budget.charge(bytes as u64);
    }

    /// [Charges](Self::charge) `bytes`, and fails if that passes a limit.
    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.charge(bytes);
        self.check_charges()
    }

    /// Fails once too much has been [charged](Self::charge).
    pub fn check_charges(&self) -> Result<()> {
        if self.unfolded.get() > self.limit {
            let (limit, advice) = (Bytes(self.limit), limits::HOW_TO_RAISE);
            bail!(Limit, "the pickle unfolds past the limit of {limit}; {advice}");
        }
        self.budget.check()
    }
}
