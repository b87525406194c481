//! NumPy's scalars and arrays as they appear inside a pickle.

use super::descr::Descr;
use crate::format::Budget;
use crate::format::pickle::{Name, Pickle, Value};
use crate::value::Plain;

/// A longer array is data rather than a setting, and is named as unreadable.
const LONGEST: i64 = 4096;

/// The plain value of a scalar or of a short vector.
pub(in crate::format) fn unpickle<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Plain> {
    let (Name(module, function), arguments) = pickle.call(value)?;
    // The modules have moved between releases.
    if !module.starts_with("numpy.") {
        return None;
    }
    let (dtype, shape, data) = match (function, arguments, pickle.tuple(pickle.state(value))) {
        ("scalar", &[dtype, data], _) => (dtype, &[][..], data),
        ("_reconstruct", _, Some(&[_, shape, dtype, _, data]))
        | ("_frombuffer", &[data, dtype, shape, ..], _) => (dtype, pickle.tuple(shape)?, data),
        _ => return None,
    };
    let descr = descr(pickle, dtype)?;
    // Python 2's bytes are its strings.
    let data = if let Value::Str(text) = data { Value::Bytes(text.as_bytes()) } else { data };
    match *shape {
        [] => descr.decode(&pickle.bytes(data)?),
        [Value::Int(len @ 0..=LONGEST)] if descr.size() > 0 => {
            let bytes = pickle.bytes(data)?;
            let elements = bytes.chunks(descr.size());
            pickle.charge(len as usize * size_of::<Plain>());
            if elements.len() != len as usize {
                return None;
            }
            elements.map(|bytes| descr.decode(bytes)).collect::<Option<_>>().map(Plain::Seq)
        }
        _ => None,
    }
}

/// Whether `value` is an array whose numbers lie in the pickle itself, whoever's array it is.
pub(in crate::format) fn is_array<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    let Some((Name(module, function), arguments)) = pickle.call(value) else { return false };
    let package = ["numpy", "array", "jax", "torch"].into_iter().find(|it| module.starts_with(it));
    let dtype = match (package.unwrap_or_default(), function) {
        ("numpy", "_reconstruct" | "_mareconstruct") => {
            pickle.tuple(pickle.state(value)).and_then(|state| state.get(2))
        }
        ("numpy", "_frombuffer") => arguments.get(1),
        ("array", "array" | "_array_reconstructor")
        | ("jax", "_reconstruct_array")
        | ("torch", "_load_from_bytes") => return true,
        _ => return false,
    };
    let descr = dtype.and_then(|&dtype| descr(pickle, dtype));
    !matches!(descr, Some(Descr::Text { .. } | Descr::Bytes { .. } | Descr::Object))
}

fn descr<'a>(pickle: &Pickle<'a>, dtype: Value<'a>) -> Option<Descr> {
    match (pickle.call(dtype)?, pickle.tuple(pickle.state(dtype))?) {
        ((Name("numpy", "dtype"), [Value::Str(code), ..]), [_version, Value::Str(order), ..]) => {
            pickle.charge(order.len() + code.len());
            Descr::parse(&format!("{order}{code}"))
        }
        _ => None,
    }
}

/// What the pickle of an object array holds.
pub(super) enum Objects {
    /// One element, which is `None`.
    None,
    WithoutArrays,
    /// Arrays or tensors, or what cannot be told from them.
    WithArrays,
}

pub(super) fn objects(bytes: &[u8], budget: &Budget) -> Objects {
    let Ok(Some(pickle)) = Pickle::parse(bytes, budget) else { return Objects::WithArrays };
    let elements = pickle.tuple(pickle.state(pickle.root)).and_then(<[_]>::last);
    if elements.and_then(|&elements| pickle.sequence(elements)) == Some(&[Value::None]) {
        return Objects::None;
    }
    let may_be_array = |object| pickle.check_charges().is_err() || is_array(&pickle, object);
    if pickle.objects().any(may_be_array) { Objects::WithArrays } else { Objects::WithoutArrays }
}
