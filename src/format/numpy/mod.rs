//! NumPy's `.npy` files, and the `.npz` archives of them that Chainer writes too.

mod descr;
mod header;
mod pickled;
pub(super) mod write;

use self::descr::Descr;
use self::header::Header;
pub(super) use self::pickled::{is_array, numbers, objects_in, unpickle};
use super::pickle::{Pickle, Value};
use super::sniff::NPY_MAGIC;
use super::torch::{self, Origin};
use super::zip::{self, Member, Prefix};
use super::{Budget, records};
use crate::catalog::{Blob, Catalog, Skipped, View};
use crate::dtype::{Shape, byte_len};
use crate::error::{Quoted, Result, bail, err};
use crate::store::Input;
use crate::value::Plain;

const OBJECTS: &str = "NumPy array of pickled Python objects";

/// What one `.npy` file holds.
enum Array {
    Tensor(View),
    /// A single string.
    Value(Plain),
    /// The whole file of an array of objects, and where their pickle starts in it.
    Objects(Vec<u8>, usize),
    /// What its elements are, and whether they may be numbers.
    Unreadable(String, bool),
}

pub(super) fn read_npy(input: &Input, budget: &Budget) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    let blob = Blob::stored(0, input.len());
    let array = read_array(input, &blob, budget)?;
    // Chainer stores a parameter that has no shape yet as `None`. Other objects are refused, as
    // NumPy itself refuses them.
    let refused = match &array {
        Array::Unreadable(kind, _) => Some(&**kind),
        Array::Objects(file, start) if !holds_none(&file[*start..], budget) => Some(OBJECTS),
        _ => None,
    };
    if let Some(kind) = refused {
        bail!(
            Format,
            "this is a {kind}, and only arrays of numbers and bools can be read; load it in \
             Python and save those with `numpy.savez`"
        );
    }
    list(&mut catalog, String::new(), array, input, blob, budget)?;
    // `numpy.save` can be called on one open file many times.
    let end = catalog.views().next().map(|(_, view)| view.bytes().end);
    if let Some(end) = end
        && input.read_up_to(end, NPY_MAGIC.len() as u64)? == NPY_MAGIC
    {
        catalog.skipped.push(Skipped::appended("NumPy array"));
    }
    Ok(catalog)
}

/// Whether an archive is NumPy's: it has an array, or nothing at all.
pub(super) fn is_npz(input: &Input, members: &[Member], budget: &Budget) -> bool {
    members.is_empty() || members.iter().any(|member| is_npy(input, member, budget))
}

fn is_npy(input: &Input, member: &Member, budget: &Budget) -> bool {
    // NumPy goes by the content, and some writers leave the extension out.
    let has_magic = || {
        let mut prefix = Prefix::new(input, &member.blob, budget);
        prefix.first(NPY_MAGIC.len() as u64).is_ok_and(|first| first == NPY_MAGIC)
    };
    !member.is_macos_metadata() && (member.name.ends_with(".npy") || has_magic())
}

pub(super) fn read_npz(input: &Input, members: Vec<Member>, budget: &Budget) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    if let Some(text) = zip::comment(input)?.strip_prefix(records::SETTINGS_NAME) {
        catalog.metadata.insert(records::SETTINGS_NAME.into(), text.into());
    }
    for member in members {
        if !is_npy(input, &member, budget) {
            let nested = member.as_nested_checkpoint();
            let other = Skipped { key: member.name, kind: "file".into(), is_tensor: false };
            catalog.skipped.push(nested.unwrap_or(other));
            continue;
        }
        let Member { name, blob } = member;
        let stem = name.strip_suffix(".npy").unwrap_or(&name);
        let array = read_array(input, &blob, budget).map_err(|error| error.at(&name))?;
        let key = if records::is_record(stem) { stem.into() } else { stem.replace('/', ".") };
        list(&mut catalog, key, array, input, blob, budget).map_err(|error| error.at(&name))?;
    }
    Ok(catalog)
}

fn list(
    catalog: &mut Catalog,
    key: String,
    array: Array,
    input: &Input,
    blob: Blob,
    budget: &Budget,
) -> Result<()> {
    match array {
        Array::Tensor(view) => {
            let view = View { blob: catalog.blobs.len(), ..view };
            catalog.blobs.push(blob);
            catalog.push(key, view);
        }
        Array::Value(value) => records::push_value(catalog, key, value),
        Array::Objects(file, start) if holds_none(&file[start..], budget) => {
            catalog.values.push((key, Plain::Null))
        }
        Array::Objects(file, start) => match Pickle::parse(&file[start..], budget) {
            Ok(Some(pickle)) if holds_arrays(&pickle) => {
                torch::add_pickle(catalog, &key, input, &pickle, Origin::of(&blob, &file))?
            }
            // A pickle that cannot be parsed may hold anything.
            parsed => {
                let is_tensor = !matches!(parsed, Ok(Some(_)));
                catalog.skipped.push(Skipped { key, kind: OBJECTS.into(), is_tensor })
            }
        },
        Array::Unreadable(kind, is_tensor) => {
            catalog.skipped.push(Skipped { key, kind, is_tensor })
        }
    }
    Ok(())
}

/// Whether `bytes` are the pickle of an array that has no axes and holds `None`.
fn holds_none(bytes: &[u8], budget: &Budget) -> bool {
    /// Such a pickle takes about 150 bytes.
    const LONGEST: usize = 1024;
    bytes.len() <= LONGEST
        && matches!(Pickle::parse(bytes, budget), Ok(Some(it)) if objects_in(&it, it.root) == Some(Value::None))
}

fn holds_arrays(pickle: &Pickle<'_>) -> bool {
    // Past the limit nothing more is searched, and listing the pickle goes on to fail.
    pickle.objects().any(|object| pickle.check_charges().is_err() || is_array(pickle, object))
}

fn read_array(input: &Input, blob: &Blob, budget: &Budget) -> Result<Array> {
    /// More than parsing takes for each byte of a pickle.
    const PARSED_BYTES: u64 = 64;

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
        // The arrays beside it can still be read.
        Some(Descr::Object) if blob.len > prefix.limit().min(budget.left() / PARSED_BYTES) => {
            unreadable("pickled Python objects, longer than the limit on a pickle", true)
        }
        Some(Descr::Object) => Ok(Array::Objects(prefix.into_all()?, len as usize)),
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
