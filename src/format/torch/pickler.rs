//! Writing a pickle.
//!
//! No crate emits the persistent ids that name the storages. This keeps to protocol 2, and to what
//! `torch.load(weights_only=True)` allows.

use std::mem;

use super::key::spell;
use super::storage::storage_class;
use crate::catalog::Stored;
use crate::format::pickle::op;
use crate::value::{Container, Nesting, Plain};

pub(super) struct Pickler(pub Vec<u8>);

impl Pickler {
    pub fn new() -> Self {
        Self(vec![op::PROTO, 2])
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn op(&mut self, op: u8) -> &mut Self {
        self.raw(&[op])
    }

    pub fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.op(op::GLOBAL).raw(module.as_bytes()).raw(b"\n").raw(name.as_bytes()).raw(b"\n")
    }

    /// A string too long for its 32-bit length fails the check of the pickle's length.
    pub fn string(&mut self, text: &str) -> &mut Self {
        self.op(op::BINUNICODE).raw(&(text.len() as u32).to_le_bytes()).raw(text.as_bytes())
    }

    pub fn integer(&mut self, number: i128) -> &mut Self {
        match i32::try_from(number) {
            Ok(small) => self.op(op::BININT).raw(&small.to_le_bytes()),
            Err(_) => {
                let len = (number ^ number >> 127).ilog2() as usize / 8 + 2;
                let bytes = &number.to_le_bytes()[..len.min(16)];
                self.op(op::LONG1).raw(&[bytes.len() as u8]).raw(bytes)
            }
        }
    }

    pub fn tuple(&mut self, numbers: impl Iterator<Item = usize>) -> &mut Self {
        self.op(op::MARK);
        numbers.fold(self, |pickle, number| pickle.integer(number as i128)).op(op::TUPLE)
    }

    pub fn tensor(&mut self, tensor: &Stored<'_>, storage: usize) {
        let Stored { dtype, shape, .. } = *tensor;
        let class = storage_class(dtype);
        let rebuild = if class.is_some() { "_rebuild_tensor_v2" } else { "_rebuild_tensor_v3" };
        self.global("torch._utils", rebuild).op(op::MARK);

        self.op(op::MARK).string("storage");
        let (module, name, len) = match class {
            Some(class) => ("torch", class, shape.iter().product()),
            None => ("torch.storage", "UntypedStorage", tensor.byte_len()),
        };
        self.global(module, name);
        self.string(&storage.to_string()).string("cpu").integer(len as i128);
        self.op(op::TUPLE).op(op::BINPERSID);

        // The offset, the shape, the strides, `requires_grad` and the hooks.
        let stride = |axis: usize| shape[axis + 1..].iter().map(|&len| len.max(1)).product();
        self.integer(0).tuple(shape.iter().copied()).tuple((0..shape.len()).map(stride));
        self.op(op::NEWFALSE);
        self.global("collections", "OrderedDict").op(op::EMPTY_TUPLE).op(op::REDUCE);
        if let (None, Some(name)) = (class, dtype.torch_name()) {
            self.global("torch", name);
        }
        self.op(op::TUPLE).op(op::REDUCE);
    }

    /// A dict's key. One that Python cannot be given as it was is spelt out.
    pub fn name(&mut self, name: &Plain) {
        let mark = self.0.len();
        if self.value(name, None, 0).is_none() {
            let mut text = String::new();
            spell(name, &mut text);
            self.0.truncate(mark);
            self.string(&text);
        }
    }

    /// The opcodes for the value at `key`, if Python would hold it exactly.
    pub fn of_value(key: &str, value: &Plain, nesting: &Nesting) -> Option<Vec<u8>> {
        let mut pickler = Self(Vec::new());
        pickler.value(value, Some((key, nesting)), 0).map(|()| pickler.0)
    }

    /// Writes a value as Python's own, or gives up part way if Python would not hold it exactly.
    ///
    /// `place` is its key, and tells which lists were tuples. Without one, all are, as in a dict's key.
    fn value(
        &mut self,
        value: &Plain,
        place: Option<(&str, &Nesting)>,
        depth: usize,
    ) -> Option<()> {
        /// Far enough below the reader's limit, which counts the outer dict too.
        const DEEPEST: usize = crate::limits::NESTING / 2;
        let inner = |pickler: &mut Self, name: &Plain, item| {
            let Some((key, nesting)) = place.filter(|it| !it.1.containers.is_empty()) else {
                return pickler.value(item, place, depth + 1);
            };
            let mut path = format!("{key}.");
            spell(name, &mut path);
            pickler.value(item, Some((&path, nesting)), depth + 1)
        };
        match value {
            Plain::Null => self.op(op::NONE),
            Plain::Bool(flag) => self.op(if *flag { op::NEWTRUE } else { op::NEWFALSE }),
            Plain::Int(number) => self.integer(*number),
            Plain::F32(x) if !x.is_nan() => self.op(op::BINFLOAT).raw(&f64::from(*x).to_be_bytes()),
            Plain::F64(x) => self.op(op::BINFLOAT).raw(&x.to_be_bytes()),
            Plain::Str(text) => self.string(text),
            // Protocol 2 has no bytes, and this is how Python gets round that.
            Plain::Bytes(bytes) => {
                let text: String = bytes.iter().copied().map(char::from).collect();
                self.global("_codecs", "encode").op(op::MARK).string(&text).string("latin1");
                self.op(op::TUPLE).op(op::REDUCE)
            }
            Plain::Seq(items) if depth < DEEPEST => {
                let is_tuple =
                    place.is_none_or(|(key, it)| it.containers.get(key) == Some(&Container::Tuple));
                self.raw(if is_tuple { &[op::MARK] } else { &[op::EMPTY_LIST, op::MARK] });
                (0..).zip(items).try_for_each(|(n, item)| inner(self, &Plain::Int(n), item))?;
                self.op(if is_tuple { op::TUPLE } else { op::APPENDS })
            }
            Plain::Map(entries) if depth < DEEPEST && place.is_some() => {
                // Python holds 1, 1.0 and `True` to be one key.
                let is_number = |name: &&Plain| {
                    matches!(name, Plain::Bool(_) | Plain::Int(_) | Plain::F32(_) | Plain::F64(_))
                };
                let mut kinds =
                    entries.iter().map(|(name, _)| name).filter(is_number).map(mem::discriminant);
                kinds.next().is_none_or(|first| kinds.all(|kind| kind == first)).then_some(())?;
                self.op(op::EMPTY_DICT).op(op::MARK);
                for (name, item) in entries {
                    self.value(name, None, depth + 1)?;
                    inner(self, name, item)?;
                }
                self.op(op::SETITEMS)
            }
            _ => return None,
        };
        Some(())
    }
}
