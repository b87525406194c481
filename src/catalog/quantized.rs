//! The weights that a checkpoint stores as several tensors, such as codes and their scales.

use std::collections::BTreeMap;

use super::recipe::Recipe;
use crate::error::{Error, Quoted, err};

#[derive(Default)]
pub(crate) struct Quantized {
    /// By the key of the weight, which a stored tensor may have too.
    pub weights: BTreeMap<String, Weight>,
    /// The scheme that the checkpoint says it has, if some of it cannot be expanded.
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
        self.unknown.as_deref().map(|scheme| {
            err!(Format, "it is quantised as {}, which cannot be expanded; only its stored tensors can be read", Quoted(scheme))
        })
    }
}
