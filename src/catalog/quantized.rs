//! The weights that a checkpoint stores as several tensors, such as codes and their scales.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::read::Job;
use super::recipe::Recipe;
use super::{Catalog, Entry, View};
use crate::dtype::DType;
use crate::error::{Error, Quoted, Result, err};
use crate::path::parent_and_name;

#[derive(Default)]
pub(crate) struct Quantized {
    /// By the key of the weight, which its codes may have too.
    pub weights: BTreeMap<String, Weight>,
    /// The entries that scale activations, which a model of real values does not round.
    pub activation_scales: Vec<usize>,
    /// The scheme that the checkpoint says it has, if some of it cannot be expanded, and why.
    pub unknown: Option<String>,
}

pub(crate) struct Weight {
    /// Its real values, as `f32`.
    pub recipe: Recipe,
    /// The entries that stand for it.
    pub stored: Vec<usize>,
}

pub(crate) fn scales_activations(key: &str) -> bool {
    const NAMES: [&str; 8] = [
        "input_scale",
        "activation_scale",
        "act_scale",
        "output_scale",
        "q_scale",
        "k_scale",
        "v_scale",
        "kv_scale",
    ];
    NAMES.contains(&parent_and_name(key).1)
}

impl Quantized {
    /// The error for whoever wants real values, if some cannot be had.
    pub fn refusal(&self) -> Option<Error> {
        let scheme = self.unknown.as_deref()?;
        Some(err!(Format, "it is quantised as {scheme}, so only its stored tensors can be read"))
    }
}

impl Catalog {
    /// Fails if the jobs widen codes and leave their scales behind. Those would pass for weights.
    pub fn check_scaled<'a>(&self, jobs: impl Iterator<Item = &'a Job<'a>> + Clone) -> Result<()> {
        let Quantized { weights, unknown, .. } = &self.quantized;
        // A weight's own formula has its scales.
        let jobs =
            jobs.filter(|job| weights.get(job.key).is_none_or(|it| it.recipe != *job.recipe));
        let views = jobs.flat_map(|job| job.recipe.views().map(|view| (view, job.dtype)));
        let start = |(view, _): (&View, DType)| (view.blob, view.offset);
        let is_widened = |&(view, to): &(&View, DType)| view.dtype.is_narrow() && view.dtype != to;
        let widened: BTreeSet<_> = views.clone().filter(is_widened).map(start).collect();
        if widened.is_empty() {
            return Ok(());
        }
        let read: BTreeSet<_> = views.map(start).collect();
        let is_among = |starts: &BTreeSet<_>, entry: &Entry| {
            let view = entry.recipe.first_view();
            starts.range((view.blob, view.offset)..(view.blob, view.bytes().end)).next().is_some()
        };
        let is_codes = |it: &&Entry| it.recipe.dtype().is_narrow() && it.recipe.shape().len() > 1;
        let codes = self.entries.iter().filter(is_codes).filter(|it| is_among(&widened, it));

        let mut layers = HashMap::<&str, Vec<usize>>::default();
        for (n, entry) in self.entries.iter().enumerate() {
            layers.entry(parent_and_name(&entry.key).0).or_default().push(n);
        }
        for Entry { key, .. } in codes {
            let known = weights.get(key).map(|weight| &weight.stored);
            let may_scale = |other: &str| match (known, unknown) {
                (Some(_), _) => true,
                // In a scheme that is not known, so may any other tensor of the layer.
                (None, Some(_)) => parent_and_name(other).1 != "bias" && !scales_activations(other),
                (None, None) => {
                    other.strip_prefix(&**key).is_some_and(|it| it.starts_with("_scale"))
                }
            };
            let parts = known.unwrap_or(&layers[parent_and_name(key).0]).iter();
            let others = parts.map(|&n| &self.entries[n]).filter(|other| other.key != *key);
            let scales: Vec<_> = others.filter(|other| may_scale(&other.key)).collect();
            let unread = scales.iter().find(|scale| !is_among(&read, scale));
            let error = match (unread, self.quantized.refusal().filter(|_| known.is_none())) {
                (None, Some(refusal)) if scales.is_empty() => refusal.at(key),
                (None, _) => continue,
                (Some(_), Some(refusal)) => refusal.at(key),
                (Some(scale), None) => {
                    let cure = match known {
                        Some(_) => "read both, or let no source name the scale",
                        None => "read both, or open the checkpoint beside its `config.json`",
                    };
                    err!(
                        Mismatch,
                        "{} would be read without its scale {}; {cure}",
                        Quoted(key),
                        Quoted(&scale.key)
                    )
                }
            };
            return Err(error.context(self));
        }
        Ok(())
    }
}
