//! Recognising a whole `nn.Module` in a pickle.

use std::collections::HashSet;

use crate::format::pickle::{Name, Pickle, Value};

/// The wrapper for activation checkpointing leaves this name of its child out of the keys.
pub(super) const UNNAMED: &str = "_checkpoint_wrapped_module";

/// Whether `value` is an object of TorchScript, whose attributes are its parameters, its buffers and
/// its submodules. Only the archive's code tells which is which.
pub(super) fn is_scripted<'a>(pickle: &Pickle<'a>, value: Value<'a>) -> bool {
    let class = pickle.call(value).map_or("", |(Name(module, _), _)| module);
    class == "__torch__" || class.starts_with("__torch__.")
}

/// A module's parameters, buffers and submodules, each after its name.
pub(super) struct Module<'a> {
    /// Those that `state_dict()` walks.
    pub saved: Vec<[Value<'a>; 2]>,
    /// The buffers that are not persistent.
    pub unsaved: Vec<[Value<'a>; 2]>,
}

impl<'a> Module<'a> {
    pub fn recognise(
        pickle: &Pickle<'a>,
        value: Value<'a>,
        attributes: &[[Value<'a>; 2]],
    ) -> Option<Self> {
        // What `torch.compile` returns is pickled as the call that wraps the original again.
        if let Some((Name("torch._dynamo.eval_frame", "OptimizedModule"), &[original, ..])) =
            pickle.call(value)
        {
            let saved = vec![[Value::Str("_orig_mod"), original]];
            return Some(Self { saved, unsaved: Vec::new() });
        }
        let attribute = |name| {
            attributes.iter().find(|[key, _]| *key == Value::Str(name)).map(|&[_, value]| value)
        };
        // Past the limit no more names are hashed, and the walk goes on to fail.
        let text = |value| {
            let Value::Str(text) = value else { return None };
            pickle.spend(text.len()).is_ok().then_some(text)
        };
        let mut items = Vec::new();
        for group in ["_parameters", "_buffers", "_modules"] {
            items.extend_from_slice(&pickle.pairs(attribute(group)?)?);
        }
        items.retain(|&[_, item]| item != Value::None);

        let names = attribute("_non_persistent_buffers_set").and_then(|set| pickle.sequence(set));
        let names = names.unwrap_or_default();
        pickle.charge(size_of_val(names));
        let names: HashSet<_> = names.iter().filter_map(|&name| text(name)).collect();
        let is_saved = |&[name, _]: &[_; 2]| text(name).is_none_or(|name| !names.contains(name));
        let (saved, unsaved) = items.into_iter().partition(is_saved);
        Some(Self { saved, unsaved })
    }
}
