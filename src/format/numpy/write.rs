//! NumPy's `.npz`: a zip archive with one `.npy` array for each key.

use super::descr::type_code;
use crate::catalog::Contents;
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail};
use crate::format::layout::{
    ALIGNMENT, Layout, check_header_len, inline_records, settings_record, value_record,
};
use crate::format::zip::write::Member;

/// With `slashes`, tensors are named as Chainer names them: `l1/W` for `l1.W`.
pub fn lay_out(contents: &Contents<'_>, slashes: bool) -> Result<Layout> {
    let mut members = Vec::new();
    for (n, tensor) in contents.tensors.iter().enumerate() {
        let descr = descr(tensor.dtype).map_err(|error| error.at(tensor.key))?;
        for key in tensor.keys() {
            let name = member_name(key, slashes)?;
            members.push(Member::new(name, header(&descr, tensor.shape), Some(n))?);
        }
    }
    let values = contents.values.iter().map(|&(key, value)| value_record(key, value));
    let mut records: Vec<_> = values.collect();
    // NumPy lists every member as an array, but not the archive's comment, which holds 64 KiB.
    let mut comment = String::new();
    match settings_record(contents) {
        Some((name, text)) if name.len() + text.len() <= u16::MAX.into() => comment = name + &text,
        record => records.extend(record),
    }
    for (name, text) in inline_records(contents, records)? {
        let array = string_array(&text).map_err(|error| error.at(&name))?;
        members.push(Member::new(member_name(&name, false)?, array, None)?);
    }
    Ok(Layout::Zip { members, comment })
}

fn member_name(key: &str, slashes: bool) -> Result<String> {
    if key.contains('/') {
        bail!(InvalidInput, "{} would be read back from .npz with `.` for `/`", Quoted(key));
    }
    Ok(if slashes { key.replace('.', "/") } else { key.into() } + ".npy")
}

fn descr(dtype: DType) -> Result<String> {
    let Some(code) = type_code(dtype) else {
        bail!(Format, "NumPy has no {dtype}; cast it to f32, or use .safetensors or .pt");
    };
    let order = if dtype.size() == 1 { '|' } else { '<' };
    Ok(format!("{order}{code}"))
}

/// An array of rank 0 that holds one string.
fn string_array(text: &str) -> Result<Vec<u8>> {
    // NumPy pads strings with NULs, and has none of length 0.
    if text.ends_with('\0') {
        bail!(InvalidInput, "a NumPy string cannot end with a NUL character");
    }
    let text = if text.is_empty() { "\0" } else { text };
    let mut array = header(&format!("<U{}", text.chars().count()), &[]);
    array.extend(text.chars().flat_map(|c| u32::from(c).to_le_bytes()));
    check_header_len(array.len())?;
    Ok(array)
}

/// The header of version 1.0, whose 16-bit length is ample for the highest rank.
fn header(descr: &str, shape: &[usize]) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    const START: usize = MAGIC.len() + 2;
    let axes: Vec<_> = shape.iter().map(usize::to_string).collect();
    let axes = axes.join(", ") + if shape.len() == 1 { "," } else { "" };
    let dict = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({axes}), }}");
    let len = (START + dict.len() + 1).next_multiple_of(ALIGNMENT) - START;
    let padded = format!("{dict:0$}\n", len - 1);
    [MAGIC, &(len as u16).to_le_bytes(), padded.as_bytes()].concat()
}
