//! NumPy's `.npy` files, and the `.npz` archives of them that Chainer writes too.

mod descr;
mod header;
mod pickled;
pub(super) mod write;

use self::descr::Descr;
use self::header::Header;
use self::pickled::Objects;
pub(super) use self::pickled::{is_array, unpickle};
use super::sniff::NPY_MAGIC;
use super::zip::{self, Member, Prefix};
use super::{Budget, records};
use crate::catalog::{Blob, Catalog, Skipped, View};
use crate::dtype::{Shape, byte_len};
use crate::error::{Quoted, Result, bail, err};
use crate::store::Input;
use crate::value::Plain;

/// What one `.npy` file holds.
enum Array {
    Tensor(View),
    /// A single string, or `None`.
    Value(Plain),
    /// What its elements are, and whether they may be numbers.
    Unreadable(String, bool),
}

pub(super) fn read_npy(input: &Input, budget: &Budget) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    let blob = Blob::stored(0, input.len());
    match read_array(input, &blob, budget)? {
        Array::Unreadable(kind, _) => bail!(
            Format,
            "this is a {kind}, and only arrays of real numbers and bools can be read; load it in \
             Python and save those with `numpy.savez`"
        ),
        array => list(&mut catalog, String::new(), array, blob),
    }
    // `numpy.save` can be called on one open file many times.
    let end = catalog.views().next().map(|(_, view)| view.bytes().end);
    if let Some(end) = end
        && input.read_up_to(end, NPY_MAGIC.len() as u64)? == NPY_MAGIC
    {
        catalog.skipped.push(Skipped::appended("NumPy array"));
    }
    Ok(catalog)
}

pub(super) fn read_npz(input: &Input, members: Vec<Member>, budget: &Budget) -> Result<Catalog> {
    let is_array = |member: &Member| {
        // NumPy goes by the content, and some writers leave the extension out.
        let has_magic = || {
            let mut prefix = Prefix::new(input, &member.blob, budget);
            prefix.first(NPY_MAGIC.len() as u64).is_ok_and(|first| first == NPY_MAGIC)
        };
        !member.is_macos_metadata() && (member.name.ends_with(".npy") || has_magic())
    };
    let are_arrays: Vec<_> = members.iter().map(is_array).collect();
    if let Some(first) = members.first()
        && !are_arrays.contains(&true)
    {
        bail!(
            Format,
            "this zip archive is neither PyTorch's nor NumPy's; if it holds a checkpoint, unpack \
             it (its first file is {})",
            Quoted(&first.name)
        );
    }
    let mut catalog = Catalog::default();
    if let Some(text) = zip::comment(input)?.strip_prefix(records::SETTINGS_NAME) {
        catalog.metadata.insert(records::SETTINGS_NAME.into(), text.into());
    }
    for (member, is_array) in members.into_iter().zip(are_arrays) {
        if !is_array {
            let nested = member.as_nested_checkpoint();
            let other = Skipped { key: member.name, kind: "file".into(), is_tensor: false };
            catalog.skipped.push(nested.unwrap_or(other));
            continue;
        }
        let Member { name, blob } = member;
        let stem = name.strip_suffix(".npy").unwrap_or(&name);
        let array = read_array(input, &blob, budget).map_err(|error| error.at(&name))?;
        let key = if records::is_record(stem) { stem.into() } else { stem.replace('/', ".") };
        list(&mut catalog, key, array, blob);
    }
    Ok(catalog)
}

fn list(catalog: &mut Catalog, key: String, array: Array, blob: Blob) {
    match array {
        Array::Tensor(view) => {
            let view = View { blob: catalog.blobs.len(), ..view };
            catalog.blobs.push(blob);
            catalog.push(key, view);
        }
        Array::Value(value) => records::push_value(catalog, key, value),
        Array::Unreadable(kind, is_tensor) => {
            catalog.skipped.push(Skipped { key, kind, is_tensor })
        }
    }
}

fn read_array(input: &Input, blob: &Blob, budget: &Budget) -> Result<Array> {
    /// A longer pickle is taken to hold arrays, and not searched for them.
    const SEARCHED_BYTES: u64 = 1 << 20;

    let mut prefix = Prefix::new(input, blob, budget);
    let Header { len, descr: name, fortran_order, shape } = Header::read(&mut prefix)?;
    let unreadable =
        |kind: &str, is_tensor| Ok(Array::Unreadable(format!("NumPy array of {kind}"), is_tensor));

    match Descr::parse(&name) {
        Some(Descr::Number { dtype, big_endian }) => {
            let end = len + byte_len(dtype, &shape)? as u64;
            if end > blob.len {
                bail!(Format, "the array is truncated: it has {} bytes and needs {end}", blob.len);
            }
            // An empty view that has strides loses its offset, which marks the array's end.
            let strides = (fortran_order && end > len).then(|| fortran_strides(&shape).into());
            let view = View { strides, big_endian, ..View::dense(0, len, dtype, shape) };
            Ok(Array::Tensor(view.simplified()))
        }
        Some(descr @ (Descr::Text { .. } | Descr::Bytes { .. })) if shape.is_empty() => {
            let bytes = prefix.into_all()?;
            let value = bytes[len as usize..].get(..descr.size()).and_then(|b| descr.decode(b));
            let value = value.ok_or_else(|| err!(Format, "the string is truncated or damaged"))?;
            Ok(Array::Value(value))
        }
        Some(Descr::Text { .. } | Descr::Bytes { .. }) => unreadable("strings", false),
        Some(Descr::Object) => {
            let objects = match blob.len {
                ..=SEARCHED_BYTES => pickled::objects(&prefix.into_all()?[len as usize..], budget),
                _ => Objects::WithArrays,
            };
            match objects {
                // Chainer stores a parameter that has no shape yet as `None`.
                Objects::None if shape.is_empty() => Ok(Array::Value(Plain::Null)),
                _ => unreadable("pickled Python objects", matches!(objects, Objects::WithArrays)),
            }
        }
        None => unreadable(&format!("dtype {}", Quoted(&name)), true),
    }
}

/// The shape has passed `byte_len`, so no product overflows.
fn fortran_strides(shape: &[usize]) -> Shape {
    shape.iter().scan(1, |next, &len| Some(std::mem::replace(next, *next * len))).collect()
}

#[test]
fn an_empty_array_in_fortran_order_is_not_taken_for_two() {
    let dict = b"{'descr': '<f4', 'fortran_order': True, 'shape': (0, 3)}";
    let file = [NPY_MAGIC, &[1, 0, dict.len() as u8, 0], dict].concat();
    assert_eq!(read_npy(&Input::from_bytes(file), &Budget::default()).unwrap().skipped, []);
}
