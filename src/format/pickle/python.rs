//! What a pickle's objects would be in Python, for the types of its standard library.

use std::borrow::Cow;
use std::fmt;

use super::{Constructor, Items, Object, Pickle, Value};
use crate::dtype::Shape;
use crate::value::Plain;

/// A module, and a class or function in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Name<'a>(pub &'a str, pub &'a str);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Pickles of protocol 2 use Python 2's name for the module.
macro_rules! builtin {
    ($name:pat) => {
        Name("builtins" | "__builtin__", $name)
    };
}

impl<'a> Pickle<'a> {
    pub fn tuple(&self, value: Value<'a>) -> Option<&[Value<'a>]> {
        let Value::Tuple(start, end) = value else { return None };
        self.tuple_items.get(start..end)
    }

    pub fn global(&self, value: Value<'a>) -> Option<Name<'a>> {
        let named = |value| match self.object(value)?.constructor {
            Constructor::Global(name) => Some(name),
            _ => None,
        };
        // A legacy PyTorch file stores a module's class together with its source.
        if let Some(&[Value::Str("module"), class, ..]) = self.persistent_id(value) {
            return named(class);
        }
        let Constructor::Call(callable, arguments) = self.object(value)?.constructor else {
            return named(value);
        };
        // dill refers to a built-in type through a call.
        match (named(callable)?, self.tuple(arguments)?) {
            (Name("dill._dill", "_load_type"), &[Value::Str(name)]) => Some(Name("builtins", name)),
            _ => None,
        }
    }

    /// What is called to make `value`, and with which arguments.
    pub fn call(&self, value: Value<'a>) -> Option<(Name<'a>, &[Value<'a>])> {
        let Constructor::Call(callable, arguments) = self.object(value)?.constructor else {
            return None;
        };
        Some((self.global(callable)?, self.tuple(arguments)?))
    }

    /// The tuple that stands for something outside the pickle.
    pub fn persistent_id(&self, value: Value<'a>) -> Option<&[Value<'a>]> {
        let Constructor::Persistent(id) = self.object(value)?.constructor else { return None };
        self.tuple(id)
    }

    /// Every object in the order of their [nodes](Self::node), whether the root reaches it or not.
    pub fn objects(&self) -> impl Iterator<Item = Value<'a>> {
        (0..self.objects.len()).map(Value::Object)
    }

    pub fn state(&self, value: Value<'a>) -> Value<'a> {
        self.object(value).map_or(Value::None, |object| object.state)
    }

    /// The items of a tuple, a list, a set or a subclass of those.
    pub fn sequence(&self, value: Value<'a>) -> Option<&[Value<'a>]> {
        let value = match self.call(value) {
            Some((builtin!("set" | "frozenset") | Name("torch", "Size"), &[items])) => items,
            _ => value,
        };
        match self.object(value) {
            Some(Object { items: Items::Seq(items), .. }) => Some(items),
            _ => self.tuple(value),
        }
    }

    /// A shape, or a list of strides.
    pub fn axes(&self, value: Value<'a>) -> Option<Shape> {
        let items = self.sequence(value)?;
        self.charge(size_of_val(items));
        items.iter().map(|item| item.unsigned()?.try_into().ok()).collect()
    }

    /// The keys and values of a dict or of any subclass of it.
    pub fn pairs(&self, value: Value<'a>) -> Option<Cow<'_, [[Value<'a>; 2]]>> {
        let set_on = |value| match &self.object(value)?.items {
            Items::Map(items) => Some(Cow::Borrowed(items.as_chunks().0)),
            _ => None,
        };
        let pairs = set_on(value).or_else(|| match self.call(value)? {
            (Name("collections", "OrderedDict" | "Counter"), &[source]) => {
                set_on(source).or_else(|| self.listed_pairs(source).map(Cow::Owned))
            }
            (Name("collections", "OrderedDict" | "defaultdict"), _) => Some(Cow::default()),
            _ => None,
        })?;
        self.charge(size_of_val(&*pairs));
        Some(pairs)
    }

    /// Python 2 passes an `OrderedDict` its items as a list of lists.
    fn listed_pairs(&self, list: Value<'a>) -> Option<Vec<[Value<'a>; 2]>> {
        let items = self.sequence(list)?;
        self.charge(size_of_val(items));
        items.iter().map(|&pair| self.sequence(pair)?.try_into().ok()).collect()
    }

    /// The content of `bytes` or a `bytearray`. Protocols 1 and 2 spell them as Latin-1 text.
    pub fn bytes(&self, value: Value<'a>) -> Option<Cow<'a, [u8]>> {
        let value = match self.call(value) {
            Some((builtin!("bytes" | "bytearray"), [])) => return Some(Cow::default()),
            Some((builtin!("bytearray"), &[content])) => content,
            _ => value,
        };
        match (value, self.call(value)) {
            (Value::Bytes(bytes), _) => Some(bytes.into()),
            (_, Some((Name("_codecs", "encode"), [Value::Str(text), Value::Str("latin1")]))) => {
                self.charge(text.len());
                latin1(text)
            }
            _ => None,
        }
    }

    /// `None`, a bool, a number, a string or bytes.
    pub fn scalar(&self, value: Value<'a>) -> Option<Plain> {
        Some(match value {
            Value::None => Plain::Null,
            Value::Bool(flag) => Plain::Bool(flag),
            Value::Int(number) => Plain::Int(number.into()),
            Value::Long(bytes) => match bytes.split_first_chunk() {
                Some((&low, [0])) => u128::from_le_bytes(low).into(),
                _ => Plain::Int(i128::from_le_bytes(sign_extended(bytes)?)),
            },
            Value::Digits(digits) => {
                self.charge(digits.len());
                digits.parse().map(Plain::Int).or_else(|_| digits.parse().map(Plain::Huge)).ok()?
            }
            Value::Float(number) => Plain::F64(number),
            Value::Str(text) => {
                self.charge(text.len());
                Plain::Str(text.into())
            }
            Value::Tuple(..) => return None,
            Value::Bytes(_) | Value::Object(_) => Plain::Bytes(match self.bytes(value)? {
                Cow::Borrowed(bytes) => {
                    self.charge(bytes.len());
                    bytes.into()
                }
                Cow::Owned(bytes) => bytes,
            }),
        })
    }

    /// The class of an object that a call makes, or else the function that makes it.
    pub fn class(&self, value: Value<'a>) -> Option<Name<'a>> {
        let (maker, arguments) = self.call(value)?;
        if maker.0.starts_with("numpy.") && maker.1 == "_frombuffer" {
            return Some(Name("numpy", "ndarray"));
        }
        // `copyreg` and NumPy have makers that take the class first.
        let class = arguments.first().filter(|_| maker.1.starts_with("_reconstruct"));
        Some(class.and_then(|&class| self.global(class)).unwrap_or(maker))
    }

    /// The type of an object that is not understood, for people.
    pub fn type_name(&self, value: Value<'a>) -> String {
        if let Some(class) = self.class(value) {
            return class.to_string();
        }
        match (value, self.global(value)) {
            (_, Some(Name("torch", name))) if is_dtype(name) => "torch.dtype".into(),
            (_, Some(name)) => format!("reference to {name}"),
            (Value::Long(_) | Value::Digits(_), _) => "int of more than 128 bits".into(),
            _ if self.persistent_id(value).is_some() => "torch.Storage".into(),
            _ => "object".into(),
        }
    }
}

/// The bytes whose values are the characters of `text`.
fn latin1(text: &str) -> Option<Cow<'_, [u8]>> {
    if text.is_ascii() {
        return Some(text.as_bytes().into());
    }
    // UTF-8 spells the upper half with 0xc2 or 0xc3 in front. An array's bytes are as good as
    // random, so the loop has no branch to mispredict.
    let (mut bytes, mut len, mut previous, mut highest) = (vec![0; text.len()], 0, 0, 0);
    for &byte in text.as_bytes() {
        bytes[len] = byte | u8::from(previous == 0xc3) << 6;
        len += usize::from(byte < 0xc2);
        (previous, highest) = (byte, highest.max(byte));
    }
    bytes.truncate(len);
    (highest <= 0xc3).then_some(bytes.into())
}

fn is_dtype(name: &str) -> bool {
    ["float", "bfloat", "int", "uint", "complex", "bool", "qint", "quint"]
        .iter()
        .any(|family| name.starts_with(family))
}

/// Widens a little-endian two's complement number to `N` bytes, if it has no more.
pub(super) fn sign_extended<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let negative = bytes.last().is_some_and(|&top| top >= 0x80);
    let mut wide = [if negative { 0xff } else { 0 }; N];
    wide.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(wide)
}

#[test]
fn only_the_first_256_characters_are_bytes() {
    let text: String = (0..=255).map(char::from).collect();
    assert_eq!(latin1(&text).unwrap(), Vec::from_iter(0..=255));
    assert_eq!(latin1("a\u{100}"), None);
}
