//! Gathering a strided view into dense C order.
//!
//! The view is cut into windows that each fit the cache. They are read in the order of the file
//! and spread over the result, so a transpose costs one pass over each.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::BLOCK;
use super::reader::Bytes;
use crate::catalog::View;
use crate::catalog::recipe::dense_strides;
use crate::dtype::transpose::{TILE, Transpose};
use crate::dtype::{DType, Shape};
use crate::error::Result;
use crate::memory::grow_to;
use crate::store::Input;

/// The most bytes read at once. A transposed window holds whole rows, and it takes some dozens of
/// them to fill the cache lines that are written.
const WINDOW: usize = 4 * BLOCK;

/// Unwanted bytes between two rows, from which on the rows are read one by one.
const GAP: usize = 2 << 10;

/// The size of the elements that are moved. Those of any other size are moved as rows of bytes.
#[derive(Clone, Copy)]
pub(super) enum Width {
    One = 1,
    Two = 2,
    Four = 4,
    Eight = 8,
}

impl Width {
    fn of(dtype: DType) -> Option<Self> {
        [Self::One, Self::Two, Self::Four, Self::Eight]
            .into_iter()
            .find(|&it| it as usize == dtype.size())
    }
}

/// An axis, with the elements between neighbours in the blob and in the result.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

type Axes = SmallVec<[Axis; 4]>;

/// A strided view in memory.
pub(super) enum Strided {
    /// Its elements in C order.
    Gathered(Vec<u8>),
    /// Its elements as they are stored, from `start` on. This is for a blob that is held anyway,
    /// and for a view that repeats elements and would take more room gathered.
    Stored { bytes: Arc<Vec<u8>>, start: usize, axes: Axes, width: Width },
}

impl Strided {
    /// Reads `view`, which has some elements and steps by `strides`.
    pub fn read(
        (blob, input): (&mut Bytes<'_>, &Input),
        view: &View,
        strides: &[usize],
    ) -> Result<Self> {
        let (mut shape, mut strides) = (view.blocks(), Shape::from_slice(strides));
        let width = Width::of(view.dtype).unwrap_or_else(|| {
            let bytes = view.dtype.size();
            strides.iter_mut().for_each(|stride| *stride = stride.saturating_mul(bytes));
            shape.push(bytes);
            strides.push(1);
            Width::One
        });
        let (axes, size) = (merged_axes(&shape, &strides), width as usize);
        if let Some(bytes) = blob.held()? {
            return Ok(Self::Stored { bytes, start: view.offset as usize, axes, width });
        }
        let (mut bytes, len) = (Vec::new(), shape.iter().product::<usize>());
        if span(&axes) < len {
            blob.read_at(view.offset, grow_to(&mut bytes, span(&axes) * size)?)?;
            return Ok(Self::Stored { bytes: bytes.into(), start: 0, axes, width });
        }
        let read =
            |first, window: &mut [u8]| blob.read_at(view.offset + (first * size) as u64, window);
        gather(axes, width, input, read, grow_to(&mut bytes, len * size)?)?;
        Ok(Self::Gathered(bytes))
    }

    /// Fills `out` with the view's bytes in C order, from `offset` on.
    pub fn copy(&self, offset: usize, out: &mut [u8]) {
        match self {
            Self::Gathered(bytes) => out.copy_from_slice(&bytes[offset..][..out.len()]),
            Self::Stored { bytes, start, axes, width } => {
                let spread = match width {
                    Width::One => spread_bytes::<1>,
                    Width::Two => spread_bytes::<2>,
                    Width::Four => spread_bytes::<4>,
                    Width::Eight => spread_bytes::<8>,
                };
                spread(axes, offset, &bytes[*start..], out);
            }
        }
    }
}

/// A strided view that can go from its windows straight to its result, and so is never held twice.
pub(super) struct Direct {
    axes: Axes,
    width: Width,
}

impl Direct {
    pub fn of(view: &View, dtype: DType) -> Option<Self> {
        let strides = view.strides.as_ref()?;
        let len: usize = view.shape.iter().product();
        if len == 0 || view.dtype.block_len() > 1 || dtype.block_len() > 1 {
            return None;
        }
        let axes = merged_axes(&view.shape, strides);
        // Whole windows are cast, and an element that the view leaves out must not fail that.
        let can_cast = view.is_verbatim(dtype) || span(&axes) == len;
        (can_cast && !interleaves(&axes) && axes.iter().all(|axis| axis.from > 0))
            .then_some(Self { axes, width: Width::of(dtype)? })
    }

    /// `read` fills a window with the blob's elements from that one on, as the result has them.
    pub fn gather(
        self,
        input: &Input,
        read: impl FnMut(usize, &mut [u8]) -> Result<()>,
        out: &mut [u8],
    ) -> Result<()> {
        gather(self.axes, self.width, input, read, out)
    }
}

/// The axes of a view, less those of length 1, and with neighbours that step as one joined.
fn merged_axes(shape: &[usize], strides: &[usize]) -> Axes {
    let mut axes = Axes::new();
    for ((&len, &from), to) in shape.iter().zip(strides).zip(dense_strides(shape)) {
        match axes.last_mut() {
            _ if len == 1 => {}
            Some(outer) if from.checked_mul(len) == Some(outer.from) => {
                *outer = Axis { len: outer.len * len, from, to };
            }
            _ => axes.push(Axis { len, from, to }),
        }
    }
    axes
}

/// Elements from the first to the last of `axes`, both included.
fn span(axes: &[Axis]) -> usize {
    1 + axes.iter().map(|axis| (axis.len - 1) * axis.from).sum::<usize>()
}

fn interleaves(axes: &[Axis]) -> bool {
    let mut axes: Axes = axes.iter().copied().filter(|axis| axis.from > 0).collect();
    axes.sort_unstable_by_key(|axis| Reverse(axis.from));
    (0..axes.len()).any(|n| axes[n].from < span(&axes[n + 1..]))
}

fn gather(
    axes: Axes,
    width: Width,
    input: &Input,
    read: impl FnMut(usize, &mut [u8]) -> Result<()>,
    out: &mut [u8],
) -> Result<()> {
    let gap = GAP.max(input.gap_bytes().try_into().unwrap_or(usize::MAX));
    // Windows of a view whose rows interleave would read the same bytes over and over.
    let in_windows = !interleaves(&axes);
    Gather { read, gap, width, in_windows, window: Vec::new() }.run(axes, 0, out)
}

struct Gather<R> {
    read: R,
    gap: usize,
    width: Width,
    in_windows: bool,
    window: Vec<u8>,
}

impl<R: FnMut(usize, &mut [u8]) -> Result<()>> Gather<R> {
    /// Each level halves an axis, so the depth is about the logarithm of the number of elements.
    fn run(&mut self, mut axes: Axes, first: usize, out: &mut [u8]) -> Result<()> {
        if let Some(n) = self.axis_to_halve(&axes) {
            let Axis { len, from, to } = axes[n];
            // Whole tiles, where there are enough.
            let half = if len > TILE { (len / 2).next_multiple_of(TILE) } else { len / 2 };
            axes[n].len = half;
            self.run(axes.clone(), first, out)?;
            axes[n].len = len - half;
            return self.run(
                axes,
                first + half * from,
                &mut out[half * to * self.width as usize..],
            );
        }
        let window = grow_to(&mut self.window, span(&axes) * self.width as usize)?;
        (self.read)(first, window)?;
        // The axis along which the window is dense goes next to the one along which the result is.
        if let Some((_, outer)) = axes.split_last_mut()
            && let Some(dense) = outer.iter().position(|axis| axis.from == 1)
        {
            outer[dense..].rotate_left(1);
        }
        match self.width {
            Width::One => spread::<1>(&axes, window.as_chunks().0, out.as_chunks_mut().0),
            Width::Two => spread::<2>(&axes, window.as_chunks().0, out.as_chunks_mut().0),
            Width::Four => spread::<4>(&axes, window.as_chunks().0, out.as_chunks_mut().0),
            Width::Eight => spread::<8>(&axes, window.as_chunks().0, out.as_chunks_mut().0),
        }
        Ok(())
    }

    /// The axis with the longest steps, if the window is too large or too sparse.
    fn axis_to_halve(&self, axes: &[Axis]) -> Option<usize> {
        let steps = axes.iter().enumerate().filter(|(_, axis)| axis.len > 1);
        let (n, outer) = steps.max_by_key(|(_, axis)| axis.from).filter(|_| self.in_windows)?;
        let row = span(axes) - (outer.len - 1) * outer.from;
        let sparse = outer.from.saturating_sub(row) * self.width as usize >= self.gap;
        (sparse || span(axes) * self.width as usize > WINDOW).then_some(n)
    }
}

/// Copies elements of `N` bytes, writing in the order of the result.
fn spread<const N: usize>(axes: &[Axis], window: &[[u8; N]], out: &mut [[u8; N]]) {
    match *axes {
        [] => out[0] = window[0],
        [Axis { len, from: 0, .. }] => out[..len].fill(window[0]),
        [Axis { len, from: 1, .. }] => out[..len].copy_from_slice(&window[..len]),
        [Axis { len, from, .. }] => {
            out[..len].iter_mut().zip(window.chunks(from)).for_each(|(out, step)| *out = step[0]);
        }
        [rows @ Axis { from: 1, .. }, columns] if rows.len.min(columns.len) >= TILE => {
            let (from, to) = (columns.from, rows.to);
            Transpose { rows: rows.len, columns: columns.len, from, to }.run(window, out);
        }
        [Axis { len, from, to }, ref inner @ ..] => {
            (0..len).for_each(|n| spread(inner, &window[n * from..], &mut out[n * to..]));
        }
    }
}

fn spread_bytes<const N: usize>(axes: &[Axis], offset: usize, stored: &[u8], out: &mut [u8]) {
    spread_from::<N>(axes, offset / N, stored.as_chunks().0, out.as_chunks_mut().0);
}

/// Like [`spread`], for as much of the result as `out` holds from its element `first` on.
fn spread_from<const N: usize>(
    axes: &[Axis],
    mut first: usize,
    stored: &[[u8; N]],
    mut out: &mut [[u8; N]],
) {
    match *axes {
        [] => spread(axes, stored, out),
        [axis] => spread(&[Axis { len: out.len(), ..axis }], &stored[first * axis.from..], out),
        [Axis { from, to, .. }, ref inner @ ..] => {
            while !out.is_empty() {
                let row;
                (row, out) = out.split_at_mut(out.len().min(to - first % to));
                spread_from(inner, first % to, &stored[first / to * from..], row);
                first += row.len();
            }
        }
    }
}
