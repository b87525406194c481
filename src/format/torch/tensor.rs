//! Recognising the calls with which PyTorch would rebuild a tensor.

use super::Storages;
use crate::catalog::View;
use crate::dtype::{DType, Shape};
use crate::error::{Quoted, Result, bail, err};
use crate::format::pickle::{Name, Pickle, Value};

/// The storage classes, and the dtype of each that can be read.
const STORAGE_CLASSES: [(&str, Result<DType, u64>); 18] = [
    ("DoubleStorage", Ok(DType::F64)),
    ("FloatStorage", Ok(DType::F32)),
    ("HalfStorage", Ok(DType::F16)),
    ("BFloat16Storage", Ok(DType::BF16)),
    ("LongStorage", Ok(DType::I64)),
    ("IntStorage", Ok(DType::I32)),
    ("ShortStorage", Ok(DType::I16)),
    ("CharStorage", Ok(DType::I8)),
    ("ByteStorage", Ok(DType::U8)),
    ("BoolStorage", Ok(DType::Bool)),
    ("UntypedStorage", Ok(DType::U8)),
    // For the others, the size of an element: a legacy file cannot be walked without it.
    ("ComplexDoubleStorage", Err(16)),
    ("ComplexFloatStorage", Err(8)),
    ("QInt32Storage", Err(4)),
    ("QInt8Storage", Err(1)),
    ("QUInt8Storage", Err(1)),
    ("QUInt4x2Storage", Err(1)),
    ("QUInt2x4Storage", Err(1)),
];

/// The typed storage class of a dtype. Newer dtypes have none.
pub(super) fn storage_class(dtype: DType) -> Option<&'static str> {
    STORAGE_CLASSES.iter().find(|(_, element)| *element == Ok(dtype)).map(|&(name, _)| name)
}

/// A pickle's reference to a storage.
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
            &[part] => unsigned(*pickle.tuple(part)?.get(1)?)?,
            _ => return None,
        };
        pickle.charge(key.len());
        Some(Self { key, count: unsigned(count)?, class: pickle.global(class)?.1, first })
    }

    fn element(&self) -> Option<Result<DType, u64>> {
        STORAGE_CLASSES.iter().find(|(name, _)| *name == self.class).map(|&(_, element)| element)
    }

    pub fn byte_len(&self) -> Result<u64> {
        match self.element() {
            Some(Ok(dtype)) => Ok(self.count.saturating_mul(dtype.size() as u64)),
            Some(Err(size)) => Ok(self.count.saturating_mul(size)),
            None => bail!(Format, "{} is not a known class of storage", Quoted(self.class)),
        }
    }
}

pub(super) enum Tensor<'a> {
    /// Its view, with the strides as the file has them, and its reference to the storage.
    Dense(View, Value<'a>),
    /// What kind of tensor it is.
    Unreadable(String),
}

/// The tensor that `value` stands for, if it is one.
pub(super) fn recognise<'a>(
    pickle: &Pickle<'a>,
    storages: &Storages<'_>,
    value: Value<'a>,
) -> Result<Option<Tensor<'a>>> {
    let Some((Name("torch._utils", function), arguments)) = unwrapped_call(pickle, value) else {
        return Ok(None);
    };
    let kind = match function {
        "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3" => {
            return dense(pickle, storages, arguments, function.ends_with("v3")).map(Some);
        }
        "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor" => "sparse",
        "_rebuild_qtensor" => "quantized",
        "_rebuild_meta_tensor_no_storage" => "meta",
        "_rebuild_device_tensor_from_numpy" => "XLA or other NumPy-backed",
        "_rebuild_nested_tensor" => "nested",
        "_rebuild_wrapper_subclass" => {
            let class = arguments.first().and_then(|&class| pickle.global(class));
            return Ok(class.map(|class| Tensor::Unreadable(class.to_string())));
        }
        _ => return Ok(None),
    };
    Ok(Some(Tensor::Unreadable(format!("{kind} tensor"))))
}

/// Whether the tensor `value` is a parameter or a subclass, which can have attributes.
pub(super) fn is_wrapped<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    pickle
        .call(value)
        .is_some_and(|(Name(_, function), _)| !function.starts_with("_rebuild_tensor"))
}

/// Looks through parameters and subclasses, which add nothing to the data.
fn unwrapped_call<'p, 'a>(
    pickle: &'p Pickle<'a>,
    value: Value<'a>,
) -> Option<(Name<'a>, &'p [Value<'a>])> {
    const DEEPEST: usize = 4;
    let mut call = pickle.call(value)?;
    for _ in 0..DEEPEST {
        call = match call {
            (
                Name("torch.nn.parameter", "Parameter")
                | Name(
                    "torch._utils",
                    "_rebuild_parameter"
                    | "_rebuild_parameter_with_state"
                    | "_rebuild_device_tensor_from_cpu_tensor",
                ),
                &[data, ..],
            ) => pickle.call(data)?,
            (
                Name(
                    "torch._tensor" | "torch.tensor",
                    "_rebuild_from_type" | "_rebuild_from_type_v2",
                ),
                &[function, _class, arguments, ..],
            ) => (pickle.global(function)?, pickle.tuple(arguments)?),
            _ => break,
        };
    }
    Some(call)
}

/// `names_dtype` is for the third version of the call, whose storage is only bytes.
fn dense<'a>(
    pickle: &Pickle<'a>,
    storages: &Storages<'_>,
    arguments: &[Value<'a>],
    names_dtype: bool,
) -> Result<Tensor<'a>> {
    let damaged = |what| err!(Format, "the tensor's {what} is damaged");
    let &[reference, offset, shape, strides, ref rest @ ..] = arguments else {
        return Err(damaged("description"));
    };
    // After `requires_grad` and the hooks.
    let mut rest = rest.iter().copied().skip(2);
    let storage = Storage::parse(pickle, reference).ok_or_else(|| damaged("storage"))?;

    let (dtype, name) = if names_dtype {
        let name = rest.next().and_then(|dtype| pickle.global(dtype));
        let Name(_, name) = name.ok_or_else(|| damaged("dtype"))?;
        (DType::ALL.iter().copied().find(|dtype| dtype.torch_name() == Some(name)), name)
    } else {
        (storage.element().and_then(Result::ok), storage.class)
    };
    let Some(dtype) = dtype else { return Ok(Tensor::Unreadable(format!("{name} tensor"))) };
    // Only flags that are set are written, and each changes what the stored values mean.
    if rest.next().and_then(|flags| pickle.pairs(flags)).is_some_and(|flags| !flags.is_empty()) {
        return Ok(Tensor::Unreadable("tensor with a negative or conjugate bit".into()));
    }

    let shape = axes(pickle, shape).ok_or_else(|| damaged("shape"))?;
    let strides = axes(pickle, strides).filter(|strides| strides.len() == shape.len());
    let offset = unsigned(offset).ok_or_else(|| damaged("offset"))?;
    let Some(&blob) = storages.by_key.get(storage.key) else {
        bail!(Format, "the file lacks the tensor's storage {}", Quoted(storage.key));
    };
    let view = View {
        blob,
        offset: offset.saturating_add(storage.first).saturating_mul(dtype.size() as u64),
        dtype,
        shape,
        strides: Some(strides.ok_or_else(|| damaged("list of strides"))?.into()),
        big_endian: storages.big_endian,
    };
    Ok(Tensor::Dense(view, reference))
}

fn axes<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Shape> {
    let items = pickle.sequence(value)?;
    pickle.charge(size_of_val(items));
    items.iter().map(|&item| unsigned(item)?.try_into().ok()).collect()
}

fn unsigned(value: Value<'_>) -> Option<u64> {
    let Value::Int(number) = value else { return None };
    number.try_into().ok()
}
