//! Storages: the runs of bytes that tensors view, and a pickle's references to them.

use std::collections::HashMap;

use crate::catalog::{Blob, View};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail};
use crate::format::pickle::{Pickle, Value};

/// What a class of storage holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Number(DType),
    /// Integers that stand for real numbers, given their tensor's scale and zero point.
    Quantized(DType),
    /// The same, with several to a byte.
    Packed,
}

const CLASSES: [(&str, Element); 18] = [
    ("DoubleStorage", Element::Number(DType::F64)),
    ("FloatStorage", Element::Number(DType::F32)),
    ("HalfStorage", Element::Number(DType::F16)),
    ("BFloat16Storage", Element::Number(DType::BF16)),
    ("LongStorage", Element::Number(DType::I64)),
    ("IntStorage", Element::Number(DType::I32)),
    ("ShortStorage", Element::Number(DType::I16)),
    ("CharStorage", Element::Number(DType::I8)),
    ("ByteStorage", Element::Number(DType::U8)),
    ("BoolStorage", Element::Number(DType::Bool)),
    ("UntypedStorage", Element::Number(DType::U8)),
    ("ComplexDoubleStorage", Element::Number(DType::C128)),
    ("ComplexFloatStorage", Element::Number(DType::C64)),
    ("QInt32Storage", Element::Quantized(DType::I32)),
    ("QInt8Storage", Element::Quantized(DType::I8)),
    ("QUInt8Storage", Element::Quantized(DType::U8)),
    ("QUInt4x2Storage", Element::Packed),
    ("QUInt2x4Storage", Element::Packed),
];

/// The typed storage class of a dtype. Newer dtypes have none.
pub(super) fn storage_class(dtype: DType) -> Option<&'static str> {
    CLASSES.iter().find(|(_, element)| *element == Element::Number(dtype)).map(|&(name, _)| name)
}

/// Where the tensor data of one pickle lies.
#[derive(Default)]
pub(super) struct Storages<'a> {
    pub blobs: Vec<Blob>,
    /// The blob of each storage that lies outside the pickle.
    pub by_key: HashMap<&'a str, usize>,
    /// Each storage that lies inside the pickle, by its [node](Pickle::node).
    pub embedded: HashMap<usize, (usize, Element)>,
    /// Each NumPy array of numbers, by its node, or what keeps it from being read.
    pub arrays: HashMap<usize, Result<View, String>>,
    pub big_endian: bool,
}

/// A storage that was found in the file.
pub(super) struct Located<'a> {
    pub blob: usize,
    /// What it holds, or else the name of its unknown class.
    pub element: Result<Element, &'a str>,
    /// The element at which it starts in the blob.
    pub first: u64,
}

impl<'a> Storages<'a> {
    pub fn insert(&mut self, key: &'a str, blob: Blob) {
        self.by_key.insert(key, self.blobs.len());
        self.blobs.push(blob);
    }

    /// The storage that `value` stands for, if it is one.
    pub fn locate<'p>(&self, pickle: &Pickle<'p>, value: Value<'p>) -> Result<Option<Located<'p>>> {
        let Some(storage) = Storage::parse(pickle, value) else {
            let found = pickle.node(value).and_then(|node| self.embedded.get(&node));
            return Ok(found.map(|&(blob, it)| Located { blob, element: Ok(it), first: 0 }));
        };
        let Some(&blob) = self.by_key.get(storage.key) else {
            bail!(Format, "the file lacks the tensor's storage {}", Quoted(storage.key));
        };
        let element = storage.element().ok_or(storage.class);
        Ok(Some(Located { blob, element, first: storage.first }))
    }
}

/// A pickle's reference to a storage that lies outside it.
pub(super) struct Storage<'a> {
    pub key: &'a str,
    /// Its elements.
    pub count: u64,
    class: &'a str,
    /// The element at which this part starts, in files from when a storage could view another.
    first: u64,
}

impl<'a> Storage<'a> {
    pub fn parse(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Self> {
        let &[Value::Str("storage"), class, Value::Str(key), _device, count, ref part @ ..] =
            pickle.persistent_id(value)?
        else {
            return None;
        };
        let first = match part {
            [] | [Value::None] => 0,
            &[part] => pickle.tuple(part)?.get(1)?.unsigned()?,
            _ => return None,
        };
        pickle.charge(key.len());
        Some(Self { key, count: count.unsigned()?, class: pickle.global(class)?.1, first })
    }

    pub fn element(&self) -> Option<Element> {
        CLASSES.iter().find(|(name, _)| *name == self.class).map(|&(_, element)| element)
    }

    pub fn byte_len(&self) -> Result<u64> {
        match self.element() {
            Some(Element::Number(dtype) | Element::Quantized(dtype)) => {
                Ok(self.count.saturating_mul(dtype.size() as u64))
            }
            Some(Element::Packed) => Ok(self.count),
            None => bail!(Format, "{} is not a known class of storage", Quoted(self.class)),
        }
    }
}
