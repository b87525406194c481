//! Hugging Face's quantised checkpoints: ordinary tensors, which `config.json` says how to combine.

mod bitsandbytes;
mod grouped;
mod scaled;

use foldhash::HashMap;
use serde_json::Value;

use super::folder;
use crate::catalog::read::Recipe;
use crate::catalog::{Catalog, Entry, Quantized, View, Weight};
use crate::dtype::{DType, Shape};
use crate::error::{Quoted, Result, bail, err};
use crate::store::StorePath;

/// Finds the quantised weights of the checkpoint at `path`. A scheme that is not known, or that the
/// tensors do not fit, is only noted, since the stored tensors can still be read.
pub(super) fn describe(catalog: &mut Catalog, path: &StorePath) -> Result<()> {
    let may_be_codes = |Entry { key, recipe, .. }: &Entry| {
        let is_small = recipe.dtype().is_narrow() || recipe.dtype().is_integer();
        is_small && (recipe.shape().len() > 1 || key.contains(".quant_state."))
    };
    if !catalog.entries.iter().any(may_be_codes) {
        return Ok(());
    }
    let config = folder::quantization_config(&path.parent())?;
    if config.is_null() {
        return Ok(());
    }
    let by_key = catalog.entries.iter().map(|entry| &*entry.key).zip(0..).collect();
    let mut finder = Finder { catalog, by_key, found: Quantized::default(), used: Vec::new() };
    let method = config["quant_method"].as_str().unwrap_or("no quant_method");
    let unknown = match finder.find(method, &config) {
        Some(Ok(())) => None,
        Some(Err(cause)) => Some(format!("{}, but cannot be expanded ({cause})", Quoted(method))),
        None => Some(format!("{}, which is not known", Quoted(method))),
    };
    finder.add_aliases();
    catalog.quantized = Quantized { unknown, ..finder.found };
    Ok(())
}

/// Gathers the weights of one checkpoint.
struct Finder<'a> {
    catalog: &'a Catalog,
    by_key: HashMap<&'a str, usize>,
    found: Quantized,
    /// The entries that were taken for the weight that is under way.
    used: Vec<usize>,
}

impl<'a> Finder<'a> {
    /// `None` if the method is not known. An error names the variant, or what does not fit it.
    fn find(&mut self, method: &str, config: &Value) -> Option<Result<()>> {
        Some(match method {
            "fp8" | "fbgemm_fp8" => scaled::fp8(self, &[&config["weight_block_size"]]),
            "compressed-tensors" => scaled::compressed_tensors(self, config),
            "mxfp4" => scaled::mxfp4(self),
            "gptq" => grouped::gptq(self, config),
            "awq" => grouped::awq(self, config),
            "bitsandbytes" => bitsandbytes::four_bit(self, config),
            _ => return None,
        })
    }

    /// What comes before `ending` in each key that has it.
    fn stems(&self, ending: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.catalog.entries.iter().filter_map(move |entry| entry.key.strip_suffix(ending))
    }

    /// The tensor at `stem` and `ending`, which now counts as a part of the weight under way.
    fn optional(&mut self, stem: &str, ending: &str) -> Option<&'a Recipe> {
        let &entry = self.by_key.get(&*format!("{stem}{ending}"))?;
        self.used.push(entry);
        Some(&self.catalog.entries[entry].recipe)
    }

    /// The same for one that must be there, with `dtype` or a float that casts to it.
    fn take(&mut self, stem: &str, ending: &str, dtype: DType) -> Result<(Recipe, DType)> {
        let key = || format!("{stem}{ending}");
        let recipe = self
            .optional(stem, ending)
            .ok_or_else(|| err!(Format, "{} is missing", Quoted(&key())))?;
        if recipe.dtype() != dtype && !(recipe.dtype().is_real() && dtype.is_float()) {
            bail!(Format, "{} is {}, not {dtype}", Quoted(&key()), recipe.dtype());
        }
        Ok((recipe.clone(), dtype))
    }

    /// Lists the weight that the tensors taken since the last one stand for.
    fn add(&mut self, key: String, recipe: Result<Recipe>) -> Result<()> {
        let (recipe, stored) =
            (recipe.map_err(|error| error.at(&key))?, std::mem::take(&mut self.used));
        if self.by_key.get(&*key).is_some_and(|entry| !stored.contains(entry)) {
            bail!(Format, "{} is stored both plain and quantised", Quoted(&key));
        }
        self.found.weights.insert(key, Weight { recipe, stored });
        Ok(())
    }

    /// A key that is tied to a weight's codes has the same scales.
    fn add_aliases(&mut self) {
        let (entries, weights) = (&self.catalog.entries, &mut self.found.weights);
        let owners = weights.keys().filter_map(|key| self.by_key.get(&**key));
        let owners: HashMap<_, _> = owners.map(|&entry| (entries[entry].tensor, entry)).collect();
        for (alias, Entry { key, tensor, .. }) in entries.iter().enumerate() {
            if let Some(&owner) = owners.get(tensor).filter(|_| !weights.contains_key(key)) {
                let Weight { recipe, stored } = &weights[&entries[owner].key];
                let stored =
                    stored.iter().map(|&it| if it == owner { alias } else { it }).collect();
                weights.insert(key.clone(), Weight { recipe: recipe.clone(), stored });
            }
        }
    }
}

/// The bytes of a stored tensor, as one of another dtype and shape that takes as many.
fn reinterpreted(recipe: &Recipe, dtype: DType, shape: Shape) -> Result<Recipe> {
    match recipe {
        Recipe::View(view) if view.strides.is_none() && !view.big_endian => {
            Ok(Recipe::View(View::dense(view.blob, view.offset, dtype, shape)))
        }
        _ => bail!(Format, "its codes are not stored in order"),
    }
}

fn element_count(recipe: &Recipe) -> usize {
    recipe.shape().iter().product()
}

/// The little-endian `f32`s in `bytes`.
fn floats(bytes: &[u8]) -> &[[u8; 4]] {
    bytes.as_chunks().0
}
