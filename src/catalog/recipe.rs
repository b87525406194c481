//! Where the elements of a tensor lie: in one view, in several that are boxes of the whole, or in
//! the result of a formula.
//!
//! Slicing, permuting and joining make one recipe from others, before any data is read.

use std::ops::Range;

use smallvec::SmallVec;

use super::View;
use super::computed::Computed;
use crate::dtype::{DType, Shape, byte_len};
use crate::error::{Result, bail};

/// Where the elements of one tensor come from. Its shape is always one that `byte_len` accepts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Recipe {
    View(View),
    Join(Box<Join>),
    Computed(Box<Computed>),
}

/// At least one part, all of one dtype.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Join {
    pub axis: usize,
    shape: Shape,
    pub parts: Vec<Recipe>,
}

impl Recipe {
    /// The first view that is read.
    pub fn first_view(&self) -> &View {
        match self {
            Self::View(view) => view,
            Self::Join(join) => join.parts[0].first_view(),
            Self::Computed(computed) => computed.inputs[0].0.first_view(),
        }
    }

    /// Every view that is read, in no particular order.
    pub fn views(&self) -> impl Iterator<Item = &View> + Clone {
        let mut pending = SmallVec::<[&Self; 4]>::from_slice(&[self]);
        std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    Self::View(view) => return Some(view),
                    Self::Join(join) => pending.extend(&join.parts),
                    Self::Computed(it) => pending.extend(it.inputs.iter().map(|input| &input.0)),
                }
            }
        })
    }

    /// For a catalog whose blobs now come after `others`.
    pub fn renumber_blobs(&mut self, others: usize) {
        match self {
            Self::View(view) => view.blob += others,
            Self::Join(join) => join.parts.iter_mut().for_each(|part| part.renumber_blobs(others)),
            Self::Computed(computed) => {
                computed.inputs.iter_mut().for_each(|(input, _)| input.renumber_blobs(others))
            }
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::View(view) => view.dtype,
            Self::Join(join) => join.parts[0].dtype(),
            Self::Computed(computed) => computed.view.dtype,
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::View(view) => &view.shape,
            Self::Join(join) => &join.shape,
            Self::Computed(computed) => &computed.view.shape,
        }
    }

    pub fn join(axis: usize, mut parts: Vec<Self>) -> Result<Self> {
        // A quantised model has another block type for each matrix.
        let differ = parts.array_windows().any(|[a, b]| a.dtype() != b.dtype());
        if differ
            && parts.iter().any(|part| part.dtype().is_quantized())
            && parts.iter().all(|part| part.dtype().is_real())
        {
            parts = parts.iter().map(Self::expanded).collect::<Result<_>>()?;
        }
        let Some((first, others)) = parts.split_first() else {
            bail!(InvalidInput, "a join needs at least one part");
        };
        first.check_axis(axis)?;
        let mut shape = Shape::from_slice(first.shape());
        for part in others {
            let (a, b) = (first.shape(), part.shape());
            if a.len() != b.len() || (0..a.len()).any(|n| n != axis && a[n] != b[n]) {
                bail!(Mismatch, "cannot join shapes {a:?} and {b:?} along axis {axis}");
            }
            if part.dtype() != first.dtype() {
                bail!(Mismatch, "cannot join {} and {} tensors", first.dtype(), part.dtype());
            }
            shape[axis] = shape[axis].saturating_add(b[axis]);
        }
        parts
            .iter()
            .try_for_each(|part| byte_len(part.dtype(), &part.shape()[axis..]).map(drop))?;
        byte_len(first.dtype(), &shape)?;
        Ok(Self::Join(Box::new(Join { axis, shape, parts })))
    }

    /// Keeps `range` of `axis`.
    pub fn slice(&mut self, axis: usize, range: Range<usize>) -> Result<()> {
        self.check_axis(axis)?;
        if range.start > range.end || range.end > self.shape()[axis] {
            bail!(Mismatch, "{range:?} is no range of axis {axis} of shape {:?}", self.shape());
        }
        match self {
            Self::View(view) => view.slice(axis, range)?,
            Self::Computed(computed) => computed.view.slice(axis, range)?,
            Self::Join(join) => {
                let Join { axis: joined, shape, parts } = &mut **join;
                shape[axis] = range.len();
                let mut start = 0;
                for part in &mut *parts {
                    let len = part.shape()[axis];
                    let within = |index: usize| index.saturating_sub(start).min(len);
                    part.slice(axis, within(range.start)..within(range.end))?;
                    start += if axis == *joined { len } else { 0 };
                }
                if !range.is_empty() && axis == *joined {
                    parts.retain(|part| part.shape()[axis] > 0);
                }
                if parts.len() == 1 {
                    *self = parts.remove(0);
                }
            }
        }
        Ok(())
    }

    /// Reorders the axes, so that axis `n` is the former `order[n]`.
    pub fn permute(&mut self, order: &[usize]) -> Result<()> {
        let rank = self.shape().len();
        if order.len() != rank || (0..rank).any(|axis| !order.contains(&axis)) {
            bail!(Mismatch, "{order:?} is no order of the axes of shape {:?}", self.shape());
        }
        if order.is_sorted() {
            return Ok(());
        }
        // Blocks lie along the last axis, so that one cannot move.
        let block_len = self.dtype().block_len();
        if block_len > 1
            && (order[rank - 1] != rank - 1 || !self.shape()[rank - 1].is_multiple_of(block_len))
        {
            *self = self.expanded()?;
        }
        match self {
            Self::View(view) => view.permute(order),
            Self::Computed(computed) => computed.view.permute(order),
            Self::Join(join) => {
                let Join { axis, shape, parts } = &mut **join;
                *axis = order.iter().take_while(|&old| old != axis).count();
                *shape = reordered(shape, order);
                parts.iter_mut().try_for_each(|part| part.permute(order))?;
            }
        }
        Ok(())
    }

    /// Swaps the last two axes. With fewer than two, nothing changes.
    pub fn transpose(&mut self) -> Result<()> {
        let mut order: Shape = (0..self.shape().len()).collect();
        if let [.., rows, columns] = &mut order[..] {
            std::mem::swap(rows, columns);
        }
        self.permute(&order)
    }

    fn check_axis(&self, axis: usize) -> Result<()> {
        if axis >= self.shape().len() {
            bail!(Mismatch, "shape {:?} has no axis {axis}", self.shape());
        }
        Ok(())
    }
}

impl View {
    fn slice(&mut self, axis: usize, range: Range<usize>) -> Result<()> {
        let (dtype, last) = (self.dtype, self.shape.len() - 1);
        let step = if axis == last { dtype.block_len() } else { 1 };
        if range.len() == self.shape[axis] {
            return Ok(());
        }
        if !range.start.is_multiple_of(step)
            || !range.end.is_multiple_of(step)
            || !self.shape[last].is_multiple_of(dtype.block_len())
        {
            let (len, shape) = (dtype.block_len(), &self.shape);
            bail!(
                Mismatch,
                "{range:?} of axis {axis} of shape {shape:?} cuts a {dtype} block of {len} elements"
            );
        }
        let strides = self.block_strides();
        self.shape[axis] = range.len();
        // An empty view has no first element, and its strides were never checked.
        if !self.shape.contains(&0) {
            self.offset += (range.start / step) as u64 * strides[axis] as u64 * dtype.size() as u64;
        }
        self.set_strides(strides);
        Ok(())
    }

    fn permute(&mut self, order: &[usize]) {
        let strides = reordered(&self.block_strides(), order);
        self.shape = reordered(&self.shape, order);
        self.set_strides(strides);
    }

    fn block_strides(&self) -> Shape {
        self.strides.as_deref().cloned().unwrap_or_else(|| dense_strides(&self.blocks()))
    }

    /// Sets the strides, and notices when they are those of dense C order after all.
    fn set_strides(&mut self, strides: Shape) {
        *self = Self { strides: Some(strides.into()), ..self.clone() }.simplified();
    }
}

fn reordered(old: &[usize], order: &[usize]) -> Shape {
    order.iter().map(|&axis| old[axis]).collect()
}

pub(super) fn dense_strides(shape: &[usize]) -> Shape {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
}
