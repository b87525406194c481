//! Where in a pickle a Python object keeps what it holds.

use std::borrow::Cow;
use std::collections::HashSet;

use crate::format::numpy;
use crate::format::pickle::{Name, Pickle, Value};

/// An object's attributes, each after its name, unless its class saves them in a form of its own.
pub(super) fn attributes<'p, 'a>(
    pickle: &'p Pickle<'a>,
    value: Value<'a>,
) -> Option<Cow<'p, [[Value<'a>; 2]]>> {
    let state = match pickle.call(value) {
        Some((Name("torch.fx.graph_module", "reduce_graph_module"), &[state, ..]))
        | Some((Name("torch._utils", "_rebuild_parameter_with_state"), &[_, _, _, state]))
        | Some((Name(_, "_rebuild_from_type" | "_rebuild_from_type_v2"), &[_, _, _, state])) => {
            state
        }
        _ => pickle.state(value),
    };
    let Some(&[own, slots]) = pickle.tuple(state) else { return pickle.pairs(state) };
    // A class with `__slots__` saves those apart. No name is in both, as it may be in other pairs.
    let own = if own == Value::None { Cow::default() } else { pickle.pairs(own)? };
    let all = [&own[..], &pickle.pairs(slots)?].concat();
    let mut names = HashSet::new();
    let is_new = |&[name, _]: &[Value<'a>; 2]| match name {
        Value::Str(name) => pickle.spend(name.len()).is_ok() && names.insert(name),
        _ => false,
    };
    all.iter().all(is_new).then_some(all.into())
}

/// What `value` wraps, if Python code reaches that by indexing `value` itself.
pub(super) fn wrapped<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Value<'a>> {
    let item = |dict, name| {
        pickle.pairs(dict)?.iter().find(|[key, _]| *key == Value::Str(name)).map(|&[_, item]| item)
    };
    let wraps_data = match pickle.class(value)? {
        // Protocols 1 and 2 use Python 2's modules.
        Name("collections", "UserDict" | "UserList") | Name("UserDict" | "UserList", _) => true,
        Name(module, "BatchEncoding" | "BatchFeature") => module.starts_with("transformers."),
        _ => false,
    };
    match pickle.call(value)? {
        _ if wraps_data => item(pickle.state(value), "data"),
        (Name("tensordict._reductions", "_make_td"), &[_, state]) => item(state, "_tensordict"),
        // Protocol 1 makes a subclass of a dict, a list or a tuple from a plain one.
        (Name("copy_reg" | "copyreg", "_reconstructor"), &[_, _, base]) if base != Value::None => {
            Some(base)
        }
        // TorchScript's typed lists and dicts, and what functions such as `topk` return.
        (Name("torch.jit._pickle" | "torch.return_types", _), &[items, ..]) => Some(items),
        _ => numpy::objects_in(pickle, value),
    }
}

/// Whether `value` is one of PyTorch's quantised layers, whose `state_dict()` only their code gives.
pub(super) fn is_quantized_layer<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    let packages = ["torch.ao.nn.", "torch.nn.quantized.", "torch.nn.intrinsic."];
    pickle
        .class(value)
        .is_some_and(|Name(module, _)| packages.iter().any(|it| module.starts_with(it)))
}
