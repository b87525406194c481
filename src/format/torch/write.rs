//! What `torch.save` writes: a zip archive with a pickled dict and one member for each storage.
//!
//! The pickle is written here because no crate emits the persistent ids that name the storages. It
//! keeps to protocol 2, and to what `torch.load(weights_only=True)` allows.

use std::ops::Range;

use super::RECORDS_MEMBER;
use super::storage::storage_class;
use crate::catalog::{Contents, Stored};
use crate::error::Result;
use crate::format::layout::{
    Layout, check_header_len, inline_records, settings_record, value_record,
};
use crate::format::pickle::op;
use crate::format::records;
use crate::format::zip::write::Member;
use crate::value::Plain;

/// One file for each part. The first carries the persistent values, the settings and the metadata.
pub fn lay_out(contents: &Contents<'_>, parts: &[Range<usize>]) -> Result<Vec<Layout>> {
    let (mut first, mut inexact) = (Pickle::new(), Vec::new());
    for &(key, value) in &contents.values {
        let mark = first.0.len();
        first.string(key);
        if records::is_record(key) || first.value(value, 0).is_none() {
            first.0.truncate(mark);
            inexact.push(value_record(key, value));
        }
    }
    // Only values may be keys of the dict: `load_state_dict` refuses a key that it does not know.
    let (has_values, mut beside) = (!inexact.is_empty(), serde_json::Map::new());
    for (name, text) in inline_records(contents, inexact)? {
        if has_values && !name.starts_with(records::METADATA_PREFIX) {
            first.string(&name).string(&text);
        } else {
            beside.insert(name, text.into());
        }
    }
    beside.extend(settings_record(contents).map(|(name, text)| (name, text.into())));
    let beside = (!beside.is_empty()).then(|| serde_json::Value::Object(beside).to_string());

    let heads = std::iter::once((first, beside));
    let heads = heads.chain(std::iter::repeat_with(|| (Pickle::new(), None)));
    (parts.iter().zip(heads))
        .map(|(part, (pickle, records))| file(contents, part.clone(), pickle, records))
        .collect()
}

fn file(
    contents: &Contents<'_>,
    part: Range<usize>,
    mut pickle: Pickle,
    records: Option<String>,
) -> Result<Layout> {
    let member = |name: &str, head, tensor| Member::new(format!("archive/{name}"), head, tensor);
    for (storage, tensor) in contents.tensors[part.clone()].iter().enumerate() {
        pickle.string(tensor.key).tensor(tensor, storage);
        // Every key of a tie gets the very same object.
        let memo = (storage as u32).to_le_bytes();
        if !tensor.aliases.is_empty() {
            pickle.op(op::LONG_BINPUT).raw(&memo);
        }
        for alias in &tensor.aliases {
            pickle.string(alias).op(op::LONG_BINGET).raw(&memo);
        }
    }
    pickle.op(op::SETITEMS).op(op::STOP);
    check_header_len(pickle.0.len())?;

    let mut members =
        vec![member("data.pkl", pickle.0, None)?, member("byteorder", "little".into(), None)?];
    for (storage, tensor) in part.enumerate() {
        members.push(member(&format!("data/{storage}"), Vec::new(), Some(tensor))?);
    }
    if let Some(records) = records {
        check_header_len(records.len())?;
        members.push(member(RECORDS_MEMBER, records.into(), None)?);
    }
    members.push(member("version", "3\n".into(), None)?);
    Ok(Layout::Zip { members, comment: String::new() })
}

struct Pickle(Vec<u8>);

impl Pickle {
    /// Opens the outer dict, which then takes keys and values in turn.
    fn new() -> Self {
        Self(vec![op::PROTO, 2, op::EMPTY_DICT, op::MARK])
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn op(&mut self, op: u8) -> &mut Self {
        self.raw(&[op])
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.op(op::GLOBAL).raw(module.as_bytes()).raw(b"\n").raw(name.as_bytes()).raw(b"\n")
    }

    /// A string too long for its 32-bit length fails [`check_header_len`].
    fn string(&mut self, text: &str) -> &mut Self {
        self.op(op::BINUNICODE).raw(&(text.len() as u32).to_le_bytes()).raw(text.as_bytes())
    }

    fn integer(&mut self, number: i128) -> &mut Self {
        match i32::try_from(number) {
            Ok(small) => self.op(op::BININT).raw(&small.to_le_bytes()),
            Err(_) => {
                let len = (number ^ number >> 127).ilog2() as usize / 8 + 2;
                let bytes = &number.to_le_bytes()[..len.min(16)];
                self.op(op::LONG1).raw(&[bytes.len() as u8]).raw(bytes)
            }
        }
    }

    fn tuple(&mut self, numbers: impl Iterator<Item = usize>) -> &mut Self {
        self.op(op::MARK);
        numbers.fold(self, |pickle, number| pickle.integer(number as i128)).op(op::TUPLE)
    }

    fn tensor(&mut self, tensor: &Stored<'_>, storage: usize) {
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

    /// Writes a value as Python's own, or gives up part way if Python would not hold it exactly.
    fn value(&mut self, value: &Plain, depth: usize) -> Option<()> {
        /// Far enough below the reader's limit, which counts the outer dict too.
        const DEEPEST: usize = crate::limits::NESTING / 2;
        match value {
            Plain::Null => self.op(op::NONE),
            Plain::Bool(flag) => self.op(if *flag { op::NEWTRUE } else { op::NEWFALSE }),
            Plain::Int(number) => self.integer(*number),
            Plain::F32(x) if !x.is_nan() => self.op(op::BINFLOAT).raw(&f64::from(*x).to_be_bytes()),
            Plain::F64(x) if !x.is_nan() => self.op(op::BINFLOAT).raw(&x.to_be_bytes()),
            Plain::Str(text) => self.string(text),
            Plain::Seq(items) if depth < DEEPEST => {
                self.op(op::EMPTY_LIST).op(op::MARK);
                items.iter().try_for_each(|item| self.value(item, depth + 1))?;
                self.op(op::APPENDS)
            }
            Plain::Map(entries) if depth < DEEPEST => {
                self.op(op::EMPTY_DICT).op(op::MARK);
                for (key, item) in entries {
                    matches!(key, Plain::Str(_) | Plain::Int(_)).then_some(())?;
                    self.value(key, depth + 1)?;
                    self.value(item, depth + 1)?;
                }
                self.op(op::SETITEMS)
            }
            _ => return None,
        };
        Some(())
    }
}
