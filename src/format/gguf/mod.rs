//! llama.cpp's GGUF: typed values, a list of tensors, and then their data.

mod header;
mod split;
mod types;
pub(super) mod write;

use self::header::Header;
pub(super) use self::split::is_later_part;
use self::types::Kind;
use super::{Budget, records};
use crate::catalog::{Blob, Catalog, Entry, Skipped, View};
use crate::dtype::{DType, Shape, stored_len};
use crate::error::{Result, bail};
use crate::limits;
use crate::store::{Input, StorePath};
use crate::value::Plain;

const MAGIC: u32 = u32::from_le_bytes(*b"GGUF");

/// The value that says where tensors may start.
const ALIGNMENT_KEY: &str = "general.alignment";

/// Followed by a key, names the metadata that keeps a value's type if that is not the
/// [usual](Kind::usual) one. A [`Plain`] integer has no width, and llama.cpp insists on the right one.
const TYPE_PREFIX: &str = "gguf.type.";

/// Lists a file, or the split set that it is a part of.
pub(super) fn read(input: &Input, path: Option<&StorePath>, budget: &Budget) -> Result<Catalog> {
    split::complete(read_part(input, budget)?, path, budget)
}

fn read_part(input: &Input, budget: &Budget) -> Result<Catalog> {
    let mut header = Header::new(input, budget);
    match (header.u32()?, header.u32()?) {
        (MAGIC, 2 | 3) => {}
        (MAGIC, version) if (1..=3).contains(&version.swap_bytes()) => {
            bail!(Format, "this GGUF file is big-endian; convert it with `gguf-convert-endian`")
        }
        (MAGIC, version) => bail!(Format, "this is GGUF version {version}, and 2 and 3 are read"),
        _ => bail!(Format, "this is not a GGUF file"),
    }
    let tensors = header.count(24, size_of::<Entry>())?;
    let values = header.count(13, size_of::<(String, Plain)>())?;
    if tensors > limits::TENSORS {
        bail!(Limit, "it has {tensors} tensors, and the limit is {}", limits::TENSORS);
    }

    let mut catalog = Catalog::default();
    for _ in 0..values {
        let key = header.key()?;
        let (value, kind) = header.value().map_err(|error| error.at(&key))?;
        if Kind::usual(&value) != Some(kind) {
            catalog.metadata.insert(format!("{TYPE_PREFIX}{key}"), kind.to_string());
        }
        records::push_value(&mut catalog, key, value);
    }
    for _ in 0..tensors {
        let key = header.key()?;
        match read_view(&mut header).map_err(|error| error.at(&key))? {
            Ok(view) => catalog.push(key, view),
            Err(name) => {
                let kind = format!("tensor of the GGUF type {name}");
                catalog.skipped.push(Skipped { key, kind, is_tensor: true });
            }
        }
    }
    let alignment = alignment(catalog.values.iter().map(|(key, value)| (&**key, value)))?;
    let start = header.position.next_multiple_of(alignment as u64).min(input.len());
    catalog.blobs.push(Blob::stored(start, input.len() - start));
    Ok(catalog)
}

/// A tensor's place among the data, or the name of its type if that is not known.
fn read_view(header: &mut Header<'_>) -> Result<Result<View, String>> {
    let rank = header.u32()? as usize;
    if rank > limits::RANK {
        bail!(Limit, "it has {rank} axes, and the limit is {}", limits::RANK);
    }
    let axes = (0..rank).map(|_| Ok(header.u64()?.try_into().unwrap_or(usize::MAX)));
    let mut shape = axes.collect::<Result<Shape>>()?;
    // ggml names the innermost axis first.
    shape.reverse();
    let (dtype, offset) = (types::dtype_of(header.u32()?), header.u64()?);
    if let Ok(dtype) = dtype {
        check_rows(dtype, &shape)?;
    }
    Ok(dtype.map(|dtype| View::dense(0, offset, dtype, shape)))
}

/// No block may span two rows.
fn check_rows(dtype: DType, shape: &[usize]) -> Result<()> {
    stored_len(dtype, &shape[shape.len().saturating_sub(1)..]).map(drop)
}

fn alignment<'a>(mut values: impl Iterator<Item = (&'a str, &'a Plain)>) -> Result<usize> {
    const LARGEST: i128 = 1 << 20;
    match values.find(|&(key, _)| key == ALIGNMENT_KEY) {
        None => Ok(32),
        Some((_, &Plain::Int(bytes @ 1..=LARGEST))) if bytes.count_ones() == 1 => {
            Ok(bytes as usize)
        }
        Some(_) => bail!(Format, "`{ALIGNMENT_KEY}` is not a power of two up to {LARGEST}"),
    }
}
