//! Recognising the calls with which PyTorch would rebuild a tensor.

use super::formulas;
use super::storage::{Element, Located, Storages};
use crate::catalog::View;
use crate::catalog::read::Recipe;
use crate::dtype::{DType, byte_len};
use crate::error::{Error, Result, err};
use crate::format::pickle::{Name, Pickle, Value};

pub(super) enum Tensor<'a> {
    /// Its view, with the strides as the file has them, and its reference to the storage.
    Dense(View, Value<'a>),
    /// Its values are not the stored ones: it is quantised, negated or conjugated.
    Computed(Recipe),
    /// What kind of tensor it is.
    Unreadable(String),
}

fn unreadable<'a>(kind: &str) -> Tensor<'a> {
    Tensor::Unreadable(format!("{kind} tensor"))
}

fn damaged(what: &str) -> Error {
    err!(Format, "the tensor's {what} is damaged")
}

/// The tensor or the NumPy array that `value` stands for, if it is one.
pub(super) fn recognise<'a>(
    pickle: &Pickle<'a>,
    storages: &Storages<'_>,
    value: Value<'a>,
) -> Result<Option<Tensor<'a>>> {
    let Some((Name("torch._utils", function), arguments)) = unwrapped_call(pickle, value) else {
        let array = pickle.node(value).and_then(|node| storages.arrays.get(&node)).cloned();
        return Ok(
            array.map(|it| it.map_or_else(Tensor::Unreadable, |it| Tensor::Dense(it, value)))
        );
    };
    Ok(Some(match function {
        "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3" => {
            dense(pickle, storages, arguments, function.ends_with("v3"))?
        }
        "_rebuild_qtensor" => quantized(pickle, storages, arguments)?,
        "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor" => unreadable("sparse"),
        "_rebuild_meta_tensor_no_storage" => unreadable("meta"),
        "_rebuild_device_tensor_from_numpy" => unreadable("XLA or other NumPy-backed"),
        "_rebuild_nested_tensor" => unreadable("nested"),
        "_rebuild_wrapper_subclass" => {
            let class = arguments.first().and_then(|&class| pickle.global(class));
            return Ok(class.map(|class| Tensor::Unreadable(class.to_string())));
        }
        _ => return Ok(None),
    }))
}

/// Whether `value` is a PyTorch tensor, readable or not.
pub(super) fn is_tensor<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    matches!(unwrapped_call(pickle, value), Some((Name("torch._utils", _), _)))
}

/// Whether the tensor `value` is a parameter or a subclass, which can have attributes.
pub(super) fn is_wrapped<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    pickle.call(value).is_some_and(|(Name(module, function), _)| {
        let is_bare = function.starts_with("_rebuild_tensor") || function == "_rebuild_qtensor";
        module.starts_with("torch") && !is_bare
    })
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

/// The four arguments with which every call starts: the storage, and a tensor's place in it.
struct Placed<'a> {
    storage: Located<'a>,
    /// In bytes, until [`view`](Self::view) gives it its dtype.
    view: View,
}

impl<'a> Placed<'a> {
    fn parse(
        pickle: &Pickle<'a>,
        storages: &Storages<'_>,
        arguments: &[Value<'a>],
    ) -> Result<Self> {
        let &[reference, offset, shape, strides, ..] = arguments else {
            return Err(damaged("description"));
        };
        let storage = storages.locate(pickle, reference)?.ok_or_else(|| damaged("storage"))?;
        let shape = pickle.axes(shape).ok_or_else(|| damaged("shape"))?;
        let strides = pickle.axes(strides).filter(|strides| strides.len() == shape.len());
        let offset = offset.unsigned().ok_or_else(|| damaged("offset"))?;
        let view = View {
            strides: Some(strides.ok_or_else(|| damaged("list of strides"))?.into()),
            big_endian: storages.big_endian,
            ..View::dense(storage.blob, offset.saturating_add(storage.first), DType::U8, shape)
        };
        Ok(Self { storage, view })
    }

    fn view(self, dtype: DType) -> View {
        View { dtype, offset: self.view.offset.saturating_mul(dtype.size() as u64), ..self.view }
    }
}

/// `names_dtype` is for the third version of the call, whose storage is only bytes.
fn dense<'a>(
    pickle: &Pickle<'a>,
    storages: &Storages<'_>,
    arguments: &[Value<'a>],
    names_dtype: bool,
) -> Result<Tensor<'a>> {
    let placed = Placed::parse(pickle, storages, arguments)?;
    // After `requires_grad` and the hooks.
    let mut rest = arguments.iter().copied().skip(6);
    let view = if names_dtype {
        let name = rest.next().and_then(|dtype| pickle.global(dtype));
        let Name(_, name) = name.ok_or_else(|| damaged("dtype"))?;
        match DType::ALL.iter().find(|dtype| dtype.torch_name() == Some(name)) {
            Some(&dtype) => placed.view(dtype),
            None if name == "float4_e2m1fn_x2" => match unpaired(placed.view(DType::F4)) {
                Some(view) => view,
                None => return Ok(unreadable("transposed float4_e2m1fn_x2")),
            },
            None => return Ok(unreadable(name)),
        }
    } else {
        match placed.storage.element {
            Ok(Element::Number(dtype)) => placed.view(dtype),
            Ok(_) => return Err(damaged("storage")),
            Err(class) => return Ok(unreadable(class)),
        }
    };

    // Only flags that are set are written, and each changes what the stored values mean.
    let flags = rest.next().and_then(|flags| pickle.pairs(flags)).unwrap_or_default();
    if flags.is_empty() {
        return Ok(Tensor::Dense(view, arguments[0]));
    }
    let is_set = |name| flags.iter().any(|&[flag, _]| flag == Value::Str(name));
    let (negative, conjugate) = (is_set("neg"), is_set("conj"));
    if flags.len() != usize::from(negative) + usize::from(conjugate) {
        return Ok(Tensor::Unreadable("tensor with an unknown flag".into()));
    }
    let dtype = view.dtype;
    let recipe = formulas::with_signs(recipe_of(view)?, negative, conjugate)?;
    Ok(recipe.map_or_else(|| unreadable(&format!("negated {dtype}")), Tensor::Computed))
}

/// PyTorch counts the bytes of an FP4 tensor, and we count its elements, as safetensors does. Gives
/// `None` if the two in a byte are not neighbours along the last axis.
fn unpaired(mut view: View) -> Option<View> {
    match (view.shape.last_mut(), view.strides.as_ref().and_then(|strides| strides.last())) {
        (Some(2..), Some(0 | 2..)) => return None,
        (Some(len), _) => *len = len.saturating_mul(2),
        (None, _) => (view.shape, view.strides) = ([2][..].into(), None),
    }
    Some(view)
}

/// A tensor such as `qint8`, which reads as its real values.
fn quantized<'a>(
    pickle: &Pickle<'a>,
    storages: &Storages<'_>,
    arguments: &[Value<'a>],
) -> Result<Tensor<'a>> {
    let placed = Placed::parse(pickle, storages, arguments)?;
    let integers = match placed.storage.element {
        Ok(Element::Quantized(dtype)) => recipe_of(placed.view(dtype))?,
        Ok(Element::Packed) => return Ok(unreadable("4-bit or 2-bit quantized")),
        Ok(Element::Number(_)) => return Err(damaged("storage")),
        Err(class) => return Ok(unreadable(class)),
    };
    // Not through `recognise`, for a quantised tensor could be given as its own scales.
    let vector = |value| match pickle.call(value) {
        Some((Name("torch._utils", "_rebuild_tensor_v2"), arguments)) => {
            match dense(pickle, storages, arguments, false)? {
                Tensor::Dense(view, _) => recipe_of(view),
                _ => Err(damaged("quantization")),
            }
        }
        _ => Err(damaged("quantization")),
    };
    let parameters = arguments.get(4).and_then(|&it| pickle.tuple(it)?.split_first());
    let (&scheme, parameters) = parameters.ok_or_else(|| damaged("quantization"))?;
    let Name(_, scheme) = pickle.global(scheme).ok_or_else(|| damaged("quantization"))?;
    let recipe = match (scheme, parameters) {
        ("per_tensor_affine", &[Value::Float(scale), Value::Int(zero_point)]) => {
            formulas::per_tensor(integers, scale, zero_point)?
        }
        // Early releases wrote lists in place of these tensors.
        (
            "per_channel_affine" | "per_channel_affine_float_qparams",
            &[scales, zero_points, Value::Int(axis @ 0..)],
        ) if pickle.sequence(scales).is_none() => {
            formulas::per_channel(integers, [vector(scales)?, vector(zero_points)?], axis as usize)?
                .ok_or_else(|| damaged("quantization"))?
        }
        _ => return Ok(unreadable(&format!("{scheme} quantized"))),
    };
    Ok(Tensor::Computed(recipe))
}

fn recipe_of(view: View) -> Result<Recipe> {
    byte_len(view.dtype, &view.shape)?;
    Ok(Recipe::View(view.simplified()))
}
