//! The weights that a checkpoint stores as several tensors, such as codes and their scales.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::read::Job;
use super::recipe::Recipe;
use super::{Catalog, Entry};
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

impl Quantized {
    /// The error for whoever wants real values, if some cannot be had.
    pub fn refusal(&self) -> Option<Error> {
        let scheme = self.unknown.as_deref()?;
        Some(err!(Format, "it is quantised as {scheme}, so only its stored tensors can be read"))
    }
}

impl Catalog {
    /// Fails if the jobs widen codes and leave their scales behind. Those would pass for weights.
    pub fn check_scaled<'a>(&self, jobs: impl Iterator<Item = &'a Job<'a>>) -> Result<()> {
        let Quantized { weights, unknown, .. } = &self.quantized;
        if weights.is_empty() && unknown.is_none() {
            return Ok(());
        }
        // Where the views that are read start, and those among them whose codes get a wider type.
        let (mut read, mut widened) = (BTreeSet::new(), BTreeSet::new());
        // A weight's own formula has its scales.
        for job in jobs.filter(|job| weights.get(job.key).is_none_or(|it| it.recipe != *job.recipe))
        {
            for view in job.recipe.views() {
                read.insert((view.blob, view.offset));
                let is_widened = view.dtype.is_narrow() && view.dtype != job.dtype;
                widened.extend(is_widened.then_some((view.blob, view.offset)));
            }
        }
        if widened.is_empty() {
            return Ok(());
        }
        let is_among = |starts: &BTreeSet<_>, entry: &Entry| {
            let view = entry.recipe.first_view();
            starts.range((view.blob, view.offset)..(view.blob, view.bytes().end)).next().is_some()
        };
        let is_codes = |it: &&Entry| it.recipe.dtype().is_narrow() && it.recipe.shape().len() > 1;
        let mut codes =
            self.entries.iter().filter(is_codes).filter(|it| is_among(&widened, it)).peekable();

        // In a scheme that is not known, any other tensor of the layer may be a scale.
        let mut layers = HashMap::<&str, Vec<usize>>::default();
        if unknown.is_some() && codes.peek().is_some() {
            for (n, entry) in self.entries.iter().enumerate() {
                layers.entry(parent_and_name(&entry.key).0).or_default().push(n);
            }
        }
        for entry in codes {
            let known = weights.get(&entry.key).map(|weight| &weight.stored);
            let Some(parts) = known.or_else(|| layers.get(parent_and_name(&entry.key).0)) else {
                continue;
            };
            let is_bias = |part: &&Entry| parent_and_name(&part.key).1 == "bias";
            let others = parts.iter().map(|&n| &self.entries[n]).filter(|it| it.key != entry.key);
            let mut scales = others.filter(|part| !is_bias(part)).peekable();
            if scales.peek().is_none() || !scales.all(|scale| is_among(&read, scale)) {
                let key = Quoted(&entry.key);
                let cause = self.quantized.refusal().filter(|_| known.is_none());
                let unscaled = || {
                    err!(
                        Mismatch,
                        "{key} would be read without its scales; read those too, or leave them out of the sources"
                    )
                };
                return Err(cause.map_or_else(unscaled, |it| it.at(&entry.key)).context(self));
            }
        }
        Ok(())
    }
}
