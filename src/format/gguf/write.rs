//! One GGUF file of version 3. It has no ties, so each key of one gets a copy.

use super::types::{self, Kind};
use super::{MAGIC, TYPE_PREFIX, alignment, check_rows, split};
use crate::catalog::{Contents, Stored};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail};
use crate::format::layout::{
    Layout, check_header_len, inline_records, settings_record, value_record,
};
use crate::value::Plain;

/// The most axes, and the longest name in bytes, that ggml reads.
const RANK: usize = 4;
const NAME_BYTES: usize = 63;

pub fn lay_out(contents: &Contents<'_>) -> Result<Layout> {
    let mut header = Header([MAGIC, 3].map(u32::to_le_bytes).concat());
    let keys =
        contents.tensors.iter().enumerate().flat_map(|(n, it)| it.keys().map(move |key| (key, n)));
    let (keys, tensors): (Vec<_>, Vec<_>) = keys.unzip();
    header.count(keys.len());
    header.values(contents)?;

    let (alignment, mut offset) = (alignment(contents.values.iter().copied())?, 0);
    for (key, &n) in keys.into_iter().zip(&tensors) {
        header.tensor(key, &contents.tensors[n], offset).map_err(|error| error.at(key))?;
        offset += contents.tensors[n].byte_len().next_multiple_of(alignment);
    }
    let Header(mut header) = header;
    header.resize(header.len().next_multiple_of(alignment), 0);
    check_header_len(header.len())?;
    Ok(Layout::Flat { header, tensors, alignment })
}

struct Header(Vec<u8>);

impl Header {
    fn number(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn count(&mut self, count: usize) {
        self.0.extend((count as u64).to_le_bytes());
    }

    fn string(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.0.extend(bytes);
    }

    /// What GGUF has no type for becomes one of our records.
    fn values(&mut self, contents: &Contents<'_>) -> Result<()> {
        let (mut typed, mut records) = (Vec::new(), Vec::from_iter(settings_record(contents)));
        let file_type = file_type(&contents.tensors);
        // The copy of a split set is one file.
        for &(key, value) in contents.values.iter().filter(|(key, _)| !split::KEYS.contains(key)) {
            let names_blocks =
                key == "general.file_type" && !matches!(value, Plain::Int(0 | 1 | 32));
            let value = file_type.as_ref().filter(|_| names_blocks).unwrap_or(value);
            let read_as = contents.metadata.get(&*format!("{TYPE_PREFIX}{key}"));
            let read_as = read_as.and_then(|name| Kind::named(name));
            match read_as.filter(|kind| kind.holds(value)).or_else(|| Kind::usual(value)) {
                Some(kind) => typed.push((key, value, kind)),
                None => records.push(value_record(key, value)),
            }
        }
        let mut metadata = contents.metadata.clone();
        metadata.retain(|name, _| !name.starts_with(TYPE_PREFIX));
        let others =
            Contents { tensors: contents.tensors.clone(), metadata, ..Contents::default() };
        let records = inline_records(&others, records)?;
        let records: Vec<_> =
            records.into_iter().map(|(name, text)| (name, Plain::Str(text))).collect();
        typed.extend(records.iter().map(|(name, text)| (&**name, text, Kind::Text)));

        self.count(typed.len());
        for (key, value, kind) in typed {
            self.string(key.as_bytes());
            self.number(outer(value, kind).number());
            self.item(value, kind);
        }
        Ok(())
    }

    /// `kind` [holds](Kind::holds) the value.
    fn item(&mut self, value: &Plain, kind: Kind) {
        match (value, kind) {
            (Plain::Seq(items), _) => {
                self.number(items.first().map_or(kind, |first| outer(first, kind)).number());
                self.count(items.len());
                items.iter().for_each(|item| self.item(item, kind));
            }
            (Plain::Int(number), Kind::Scalar(dtype)) => {
                self.0.extend(&number.to_le_bytes()[..dtype.size()]);
            }
            (Plain::F32(number), _) => self.0.extend(number.to_le_bytes()),
            (&Plain::F64(wide), Kind::Scalar(DType::F32)) => {
                self.0.extend((wide as f32).to_le_bytes())
            }
            (Plain::F64(number), _) => self.0.extend(number.to_le_bytes()),
            (&Plain::Bool(flag), _) => self.0.push(flag.into()),
            (Plain::Str(text), _) => self.string(text.as_bytes()),
            (Plain::Bytes(bytes), _) => self.string(bytes),
            _ => unreachable!("no kind holds it"),
        }
    }

    fn tensor(
        &mut self,
        key: &str,
        &Stored { dtype, shape, .. }: &Stored<'_>,
        offset: usize,
    ) -> Result<()> {
        let Some(number) = types::number_of(dtype) else {
            let cure = if dtype.is_real() { "cast it with `dtype`, or use" } else { "use" };
            bail!(Format, "GGUF has no {dtype}; {cure} .safetensors or .pt");
        };
        if shape.len() > RANK {
            bail!(Format, "it has {} axes, and GGUF holds up to {RANK}", shape.len());
        } else if key.len() > NAME_BYTES || key.contains('\0') {
            bail!(
                Format,
                "GGUF's names have up to {NAME_BYTES} bytes and no NUL; rename {}",
                Quoted(key)
            );
        }
        check_rows(dtype, shape)?;
        self.string(key.as_bytes());
        self.number(shape.len() as u32);
        shape.iter().rev().for_each(|&len| self.count(len));
        self.number(number);
        self.count(offset);
        Ok(())
    }
}

/// llama.cpp's number for a model of floats, if that is what an expansion has left.
fn file_type(tensors: &[Stored<'_>]) -> Option<Plain> {
    let has = |wanted: DType| tensors.iter().any(|tensor| tensor.dtype == wanted);
    let number = [(DType::BF16, 32), (DType::F16, 1)].into_iter().find(|&(dtype, _)| has(dtype));
    let is_expanded = !tensors.iter().any(|tensor| tensor.dtype.is_quantized());
    is_expanded.then(|| Plain::Int(number.map_or(0, |(_, number)| number)))
}

/// The kind of `value` itself, given that of its innermost items.
fn outer(value: &Plain, innermost: Kind) -> Kind {
    if matches!(value, Plain::Seq(_)) { Kind::Array } else { innermost }
}
