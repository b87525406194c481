//! Narrow floats with a scale for each tile of a matrix: FP8 and MXFP4.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::{Finder, element_count, floats, reinterpreted};
use crate::catalog::read::Recipe;
use crate::catalog::{Formula, scales_activations};
use crate::dtype::{DType, Shape, vectorised};
use crate::error::{Quoted, Result, bail};

/// `tiles` are what the config gives as the sizes of tiles: each a pair, or the width of one row's.
pub(super) fn fp8(finder: &mut Finder<'_>, tiles: &[&Value]) -> Result<()> {
    let number =
        |value: &Value| value.as_u64().and_then(|it| it.try_into().ok()).filter(|&n| n > 0);
    let pair =
        |tile: &&Value| number(&tile[0]).zip(number(&tile[1])).or(number(tile).map(|it| (1, it)));
    let tiles: Vec<_> = tiles.iter().filter_map(pair).collect();
    for (n, entry) in finder.catalog.entries.iter().enumerate() {
        let (key, codes) = (&*entry.key, &entry.recipe);
        let layer = key.strip_suffix("weight");
        let places =
            [(key, "_scale_inv"), (key, "_scale")].into_iter().chain(layer.map(|it| (it, "scale")));
        let place = places
            .clone()
            .find(|(stem, ending)| finder.by_key.contains_key(&*format!("{stem}{ending}")));
        let is_codes = codes.dtype().is_narrow() || codes.dtype().is_integer();
        let Some((stem, ending)) = place.filter(|_| is_codes) else {
            // A shard that is opened alone may lack it.
            if layer.is_some() && codes.dtype().is_narrow() && codes.shape().len() > 1 {
                bail!(Format, "{} has no scale", Quoted(key));
            } else if scales_activations(key) {
                finder.found.activation_scales.push(n);
            }
            continue;
        };
        if finder.optional(key, "_zero_point").is_some() {
            bail!(Format, "it has zero points");
        }
        let (codes, scales) =
            (finder.take(key, "", DType::F32)?, finder.take(stem, ending, DType::F32)?);
        finder.add(key.into(), Scaled::recipe(codes.0, scales.0, &tiles))?;
    }
    Ok(())
}

pub(super) fn compressed_tensors(finder: &mut Finder<'_>, config: &Value) -> Result<()> {
    let format = config["format"].as_str().unwrap_or("no `format`");
    if !["float-quantized", "naive-quantized", "dense"].contains(&format) {
        bail!(Format, "its format is {}", Quoted(format));
    } else if config["transform_config"].as_object().is_some_and(|it| !it.is_empty()) {
        bail!(Format, "it has transforms");
    } else if config["sparsity_config"]["format"].as_str().is_some_and(|it| it != "dense") {
        bail!(Format, "it has sparse storage");
    }
    let groups = config["config_groups"].as_object().into_iter().flat_map(|it| it.values());
    let tiles =
        groups.flat_map(|it| [&it["weights"]["block_structure"], &it["weights"]["group_size"]]);
    fp8(finder, &tiles.collect::<Vec<_>>())
}

/// `X_blocks` has 16 bytes of `f4` for each `f8_e8m0` in `X_scales`, and both are stored as `u8`.
pub(super) fn mxfp4(finder: &mut Finder<'_>) -> Result<()> {
    for stem in finder.stems("_blocks") {
        let codes = finder.take(stem, "_blocks", DType::U8)?.0;
        let scales = finder.take(stem, "_scales", DType::U8)?.0;
        let recipe = || {
            let [outer @ .., blocks, 16] = codes.shape() else {
                bail!(Format, "its blocks have shape {:?}", codes.shape());
            };
            let shape = outer.iter().copied().chain([blocks.saturating_mul(32)]).collect();
            let scales = reinterpreted(&scales, DType::F8E8M0, Shape::from_slice(scales.shape()))?;
            Scaled::recipe(reinterpreted(&codes, DType::F4, shape)?, scales, &[(1, 32)])
        };
        finder.add(format!("{stem}.weight"), recipe())?;
    }
    Ok(())
}

/// A stack of matrices, each times the scales of its tiles. Tiles at an edge may be cut short.
#[derive(Debug)]
struct Scaled {
    rows: usize,
    columns: usize,
    tile: (usize, usize),
}

impl Scaled {
    /// Besides the `tiles` that the config names, a row, a matrix or the stack may have one scale.
    fn recipe(codes: Recipe, scales: Recipe, tiles: &[(usize, usize)]) -> Result<Recipe> {
        let (shape, count) = (Shape::from_slice(codes.shape()), element_count(&scales));
        let from_end = |n: usize| shape.iter().rev().nth(n).map_or(1, |&len| len.max(1));
        let (rows, columns) = (from_end(1), from_end(0));
        let all_rows = element_count(&codes) / columns;
        let named = tiles.iter().map(|&tile| Self { rows, columns, tile });
        let named = named.filter(|it| scales.shape().last() == Some(&it.across()));
        let whole = [(rows, 1), (rows, rows), (all_rows.max(1), all_rows.max(1))];
        let whole = whole.map(|(rows, down)| Self { rows, columns, tile: (down, columns) });
        // One scale for each column of a square matrix is as many as one for each row.
        let whole =
            whole.into_iter().filter(|_| !matches!(scales.shape(), [.., 1, 2..=usize::MAX]));
        let Some(formula) = named.chain(whole).find(|it| it.first_scale(all_rows) == count) else {
            bail!(Format, "scales of shape {:?} do not fit shape {shape:?}", scales.shape());
        };
        let inputs = vec![(codes, DType::F32), (scales, DType::F32)];
        Recipe::computed(DType::F32, &shape, inputs, Arc::new(formula))
    }

    /// The tiles that one row passes through.
    fn across(&self) -> usize {
        self.columns.div_ceil(self.tile.1)
    }

    /// The place of the first scale of a row, which is counted through the whole stack.
    fn first_scale(&self, row: usize) -> usize {
        let above =
            row / self.rows * self.rows.div_ceil(self.tile.0) + row % self.rows / self.tile.0;
        above * self.across()
    }

    fn scale_of(&self, element: usize) -> usize {
        self.first_scale(element / self.columns) + element % self.columns / self.tile.1
    }
}

impl Formula for Scaled {
    fn needs(&self, input: usize, made: Range<usize>) -> Range<usize> {
        let [first, last] =
            [made.start, made.end - 1].map(|it| self.first_scale(it / self.columns));
        match input {
            0 => made,
            _ if self.tile.0 == 1 => self.scale_of(made.start)..self.scale_of(made.end - 1) + 1,
            _ => first..last + self.across(),
        }
    }

    fn make(&self, made: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        let (codes, scales, out) = (floats(inputs[0]), floats(inputs[1]), out.as_chunks_mut().0);
        let (skipped, mut at) = (self.needs(1, made.clone()).start, 0);
        vectorised(
            #[inline(always)]
            || {
                while at < out.len() {
                    let (element, row_end) =
                        (made.start + at, self.columns - (made.start + at) % self.columns);
                    let row_end = out.len().min(at + row_end);
                    let mut len = self.tile.1 - element % self.columns % self.tile.1;
                    for &scale in &scales[self.scale_of(element) - skipped..] {
                        let (tile, scale) =
                            (at..row_end.min(at.saturating_add(len)), f32::from_le_bytes(scale));
                        (at, len) = (tile.end, self.tile.1);
                        for (out, &code) in out[tile.clone()].iter_mut().zip(&codes[tile]) {
                            *out = (f32::from_le_bytes(code) * scale).to_le_bytes();
                        }
                        if at == row_end {
                            break;
                        }
                    }
                }
            },
        );
        Ok(())
    }
}
