//! NumPy's scalars and arrays as they appear inside a pickle.

use std::borrow::Cow;

use super::descr::Descr;
use super::fortran_strides;
use crate::catalog::View;
use crate::catalog::read::Recipe;
use crate::dtype::{DType, byte_len};
use crate::error::Quoted;
use crate::format::pickle::{Name, Pickle, Value};
use crate::value::Plain;

/// A longer vector of strings is data rather than a setting, and is passed over.
const LONGEST: usize = 4096;

/// The parts of a pickled array.
struct Array<'a> {
    dtype: Value<'a>,
    shape: Value<'a>,
    is_fortran: bool,
    /// The order that the axes are put in after the data has been given its shape.
    transpose: Option<Value<'a>>,
    /// Bytes, or a list of objects.
    data: Value<'a>,
}

impl<'a> Array<'a> {
    fn parse(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Self> {
        let (Name(module, function), arguments) = pickle.call(value)?;
        // The modules have moved between releases.
        let state = match (function, arguments) {
            ("_reconstruct", _) if module.starts_with("numpy.") => pickle.state(value),
            ("_reconstruct_array", &[_, _, state, ..]) if module.starts_with("jax.") => state,
            ("_frombuffer", &[data, dtype, shape, order, ref rest @ ..])
                if module.starts_with("numpy.") =>
            {
                let transpose = rest.first().copied().filter(|&axes| axes != Value::None);
                let is_fortran = order == Value::Str("F");
                return Some(Self { dtype, shape, is_fortran, transpose, data });
            }
            _ => return None,
        };
        let &[_version, shape, dtype, order, data] = pickle.tuple(state)? else { return None };
        let is_fortran = matches!(order, Value::Bool(true) | Value::Int(1));
        Some(Self { dtype, shape, is_fortran, transpose: None, data })
    }

    /// Where the elements lie in `len` bytes of data, if that is just what they take.
    fn view(&self, pickle: &Pickle<'a>, dtype: DType, len: usize) -> Option<View> {
        let shape = pickle.axes(self.shape)?;
        byte_len(dtype, &shape).ok().filter(|&bytes| bytes == len)?;
        let strides = self.is_fortran.then(|| fortran_strides(&shape).into());
        let view = View { strides, ..View::dense(0, 0, dtype, shape) };
        let Some(order) = self.transpose else { return Some(view) };
        let mut recipe = Recipe::View(view);
        recipe.permute(&pickle.axes(order)?).ok()?;
        Some(recipe.first_view().clone())
    }
}

/// An array's view of its data, and the data.
type Numbers<'a> = (View, Cow<'a, [u8]>);

/// If `value` is an array of neither strings nor objects: its numbers, or why they cannot be read.
pub(in crate::format) fn numbers<'a>(
    pickle: &Pickle<'a>,
    value: Value<'a>,
) -> Option<Result<Numbers<'a>, String>> {
    let array = Array::parse(pickle, value)?;
    let (dtype, big_endian) = match descr(pickle, array.dtype) {
        Some(Descr::Number { dtype, big_endian }) => (dtype, big_endian),
        Some(_) => return None,
        None => {
            let name = dtype_name(pickle, array.dtype).unwrap_or_default();
            return Some(Err(format!("NumPy array of dtype {}", Quoted(name))));
        }
    };
    let numbers = bytes(pickle, array.data).and_then(|data| {
        Some((View { big_endian, ..array.view(pickle, dtype, data.len())? }, data))
    });
    Some(numbers.ok_or_else(|| "NumPy array whose data does not fit its shape".into()))
}

/// The plain value of a scalar, or of a string or a short vector of strings.
pub(in crate::format) fn unpickle<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Plain> {
    if let (Name(module, "scalar"), &[dtype, data]) = pickle.call(value)?
        && module.starts_with("numpy.")
    {
        return descr(pickle, dtype)?.decode(&charged_bytes(pickle, data)?);
    }
    let array = Array::parse(pickle, value)?;
    let descr = descr(pickle, array.dtype).filter(|it| !matches!(it, Descr::Number { .. }))?;
    match pickle.axes(array.shape)?[..] {
        [] => descr.decode(&charged_bytes(pickle, array.data)?),
        [len @ ..=LONGEST] if descr.size() > 0 => {
            let bytes = charged_bytes(pickle, array.data)?;
            let elements = bytes.chunks(descr.size());
            pickle.charge(len * size_of::<Plain>());
            if elements.len() != len {
                return None;
            }
            elements.map(|bytes| descr.decode(bytes)).collect::<Option<_>>().map(Plain::Seq)
        }
        _ => None,
    }
}

/// What an array of objects holds: a list of them in C order, or the only one if it has no axes.
pub(in crate::format) fn objects_in<'a>(
    pickle: &Pickle<'a>,
    value: Value<'a>,
) -> Option<Value<'a>> {
    let array = Array::parse(pickle, value)?;
    match (descr(pickle, array.dtype)?, pickle.tuple(array.shape)?, pickle.sequence(array.data)?) {
        (Descr::Object, [], &[only]) => Some(only),
        (Descr::Object, ..) => Some(array.data),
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
    let (Name("numpy", "dtype"), &[code, ..]) = pickle.call(dtype)? else { return None };
    let &[_version, Value::Str(order), ..] = pickle.tuple(pickle.state(dtype))? else {
        return None;
    };
    if let Value::Str(code) = code {
        pickle.charge(order.len() + code.len());
        return Descr::parse(&format!("{order}{code}"));
    }
    // The floats that NumPy lacks, such as JAX's `bfloat16`, have PyTorch's names.
    let Name("ml_dtypes", name) = pickle.global(code)? else { return None };
    let dtype = *DType::ALL.iter().find(|dtype| dtype.torch_name() == Some(name))?;
    Some(Descr::Number { dtype, big_endian: order == ">" })
}

/// The name of a dtype that is not known, for people.
fn dtype_name<'a>(pickle: &Pickle<'a>, dtype: Value<'a>) -> Option<&'a str> {
    match *pickle.call(dtype)?.1.first()? {
        Value::Str(code) => Some(code),
        class => pickle.global(class).map(|Name(_, name)| name),
    }
}

fn bytes<'a>(pickle: &Pickle<'a>, data: Value<'a>) -> Option<Cow<'a, [u8]>> {
    // Python 2's bytes are its strings.
    if let Value::Str(text) = data { Some(text.as_bytes().into()) } else { pickle.bytes(data) }
}

/// The same, for a caller that makes a copy.
fn charged_bytes<'a>(pickle: &Pickle<'a>, data: Value<'a>) -> Option<Cow<'a, [u8]>> {
    bytes(pickle, data).inspect(|bytes| pickle.charge(bytes.len()))
}
