//! Where the elements of a tensor lie: in one view, or in several that are boxes of the whole.
//!
//! Slicing, permuting and joining make one recipe from others, before any data is read.

use std::ops::Range;

use smallvec::SmallVec;

use super::View;
use crate::dtype::{DType, Shape, byte_len};
use crate::error::{Result, bail};

/// Where the elements of one tensor come from. Its shape is always one that `byte_len` accepts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Recipe {
    View(View),
    Join(Box<Join>),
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
        }
    }

    /// Every view that is read, in no particular order.
    pub fn views(&self) -> impl Iterator<Item = &View> {
        let mut pending = SmallVec::<[&Self; 4]>::from_slice(&[self]);
        std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    Self::View(view) => return Some(view),
                    Self::Join(join) => pending.extend(&join.parts),
                }
            }
        })
    }

    /// For a catalog whose blobs now come after `others`.
    pub fn renumber_blobs(&mut self, others: usize) {
        match self {
            Self::View(view) => view.blob += others,
            Self::Join(join) => join.parts.iter_mut().for_each(|part| part.renumber_blobs(others)),
        }
    }

    pub fn dtype(&self) -> DType {
        self.first_view().dtype
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::View(view) => &view.shape,
            Self::Join(join) => &join.shape,
        }
    }

    pub fn join(axis: usize, parts: Vec<Self>) -> Result<Self> {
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
            Self::View(view) => {
                let strides = view.element_strides();
                view.shape[axis] = range.len();
                // An empty view has no first element, and its strides were never checked.
                if !view.shape.contains(&0) {
                    let skipped = range.start as u64 * strides[axis] as u64;
                    view.offset += skipped * view.dtype.block().width()? as u64;
                }
                view.set_strides(strides);
            }
            Self::Join(join) => {
                let Join { axis: joined, shape, parts } = &mut **join;
                shape[axis] = range.len();
                let mut start = 0;
                for part in parts {
                    let len = part.shape()[axis];
                    let within = |index: usize| index.saturating_sub(start).min(len);
                    part.slice(axis, within(range.start)..within(range.end))?;
                    start += if axis == *joined { len } else { 0 };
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
        let reordered = |old: &[usize]| order.iter().map(|&axis| old[axis]).collect::<Shape>();
        match self {
            Self::View(view) => {
                let strides = reordered(&view.element_strides());
                view.shape = reordered(&view.shape);
                view.set_strides(strides);
            }
            Self::Join(join) => {
                let Join { axis, shape, parts } = &mut **join;
                *axis = order.iter().take_while(|&old| old != axis).count();
                *shape = reordered(shape);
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
    fn element_strides(&self) -> Shape {
        self.strides.as_deref().cloned().unwrap_or_else(|| dense_strides(&self.shape))
    }

    /// Sets the strides, and notices when they are those of dense C order after all.
    fn set_strides(&mut self, strides: Shape) {
        *self = Self { strides: Some(strides.into()), ..self.clone() }.simplified();
    }
}

pub(super) fn dense_strides(shape: &[usize]) -> Shape {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
}
