//! Putting a tensor together from boxes that cover it.
//!
//! The boxes' edges cut the first axis into slabs, those in each slab cut the second, and so on. What
//! is left at the end is a cell that each of its boxes fills.

use std::ops::Range;

use crate::catalog::read::{Job, Recipe, are_equal};
use crate::catalog::{Catalog, Entry, View};
use crate::device::Device;
use crate::dtype::{Shape, byte_len};
use crate::error::{Result, bail};
use crate::format::Budget;

/// A part of a tensor, and the place of its first element in the whole.
#[derive(Clone)]
pub(super) struct Tile {
    pub start: Shape,
    pub recipe: Recipe,
}

impl Tile {
    fn range(&self, axis: usize) -> Range<usize> {
        self.start[axis]..self.start[axis].saturating_add(self.recipe.shape()[axis])
    }
}

/// Lists the tensor that `tiles` make up. There is at least one. Without a `shape`, it ends where they do.
pub(super) fn add(
    catalog: &mut Catalog,
    key: String,
    shape: Option<Shape>,
    tiles: Vec<Tile>,
    budget: &Budget,
) -> Result<()> {
    let recipe = assemble(catalog, shape, tiles, budget).map_err(|error| error.at(&key))?;
    catalog.entries.push(Entry { key, recipe, tensor: catalog.entries.len() });
    Ok(())
}

fn assemble(
    catalog: &Catalog,
    shape: Option<Shape>,
    mut tiles: Vec<Tile>,
    budget: &Budget,
) -> Result<Recipe> {
    let first = tiles[0].recipe.clone();
    let (dtype, rank) = (first.dtype(), shape.as_ref().map_or(first.shape().len(), Shape::len));
    if tiles.iter().any(|it| {
        (it.recipe.dtype(), it.recipe.shape().len(), it.start.len()) != (dtype, rank, rank)
    }) {
        bail!(Format, "its parts differ in their dtype or in their number of axes");
    }
    let reach = |axis| tiles.iter().map(|tile| tile.range(axis).end).max().unwrap_or(0);
    let shape = shape.unwrap_or_else(|| (0..rank).map(reach).collect());
    if byte_len(dtype, &shape)? == 0 {
        return Ok(Recipe::View(View::dense(first.first_view().blob, 0, dtype, shape)));
    }
    tiles.retain(|tile| !tile.recipe.shape().contains(&0));
    if tiles.iter().any(|tile| (0..rank).any(|axis| tile.range(axis).end > shape[axis])) {
        bail!(Format, "one of its parts reaches past its shape {shape:?}");
    }
    Cutter { catalog, shape: &shape, budget }.join(0, tiles)
}

struct Cutter<'a> {
    catalog: &'a Catalog,
    shape: &'a [usize],
    budget: &'a Budget,
}

impl Cutter<'_> {
    /// `tiles` are alike along the axes before `axis`.
    fn join(&self, axis: usize, tiles: Vec<Tile>) -> Result<Recipe> {
        let Some(&len) = self.shape.get(axis) else { return self.cell(tiles) };
        let edges = tiles.iter().flat_map(|tile| [tile.range(axis).start, tile.range(axis).end]);
        let mut edges: Vec<_> = edges.chain([0, len]).collect();
        edges.sort_unstable();
        edges.dedup();
        let mut slabs = vec![Vec::new(); edges.len() - 1];
        for tile in tiles {
            let Range { start, end } = tile.range(axis);
            for n in edges.partition_point(|&edge| edge < start)
                ..edges.partition_point(|&edge| edge < end)
            {
                self.budget.spend((size_of::<Tile>() + 32 * self.shape.len()) as u64)?;
                let mut part = tile.clone();
                part.recipe.slice(axis, edges[n] - start..edges[n + 1] - start)?;
                slabs[n].push(part);
            }
        }
        let join = |(slab, &[start, end]): (Vec<Tile>, &[usize; 2])| match slab.is_empty() {
            true => bail!(
                Format,
                "a rank's part is missing: no file has all of {start}..{end} on axis {axis}"
            ),
            false => self.join(axis + 1, slab),
        };
        let mut parts: Vec<_> =
            slabs.into_iter().zip(edges.array_windows()).map(join).collect::<Result<_>>()?;
        if parts.len() == 1 { Ok(parts.remove(0)) } else { Recipe::join(axis, parts) }
    }

    /// Writers leave out most copies, so it is rare that opening reads any data here.
    fn cell(&self, mut tiles: Vec<Tile>) -> Result<Recipe> {
        let first = tiles.swap_remove(0).recipe;
        for Tile { recipe: other, .. } in &tiles {
            let pair = [&first, other].map(|recipe| Job {
                key: "",
                recipe,
                dtype: first.dtype(),
                device: Device::CPU,
            });
            self.budget.spend(pair[0].byte_len()? as u64 / 64)?;
            if !are_equal(self.catalog, &pair)? {
                let [a, b] =
                    [&first, other].map(|recipe| self.catalog.input_of(recipe.first_view()));
                bail!(
                    Format,
                    "{a} and {b} overlap, and disagree there; they may be from different saves"
                );
            }
        }
        Ok(first)
    }
}
