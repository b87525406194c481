//! Any range of a chunked array in C order, with one band of chunks in memory at a time.

use std::ops::Range;

use smallvec::SmallVec;

use super::BLOCK;
use super::filters::Decoder;
use crate::catalog::recipe::dense_strides;
use crate::catalog::{Chunk, Chunked};
use crate::dtype::Shape;
use crate::error::Result;
use crate::memory::grow_to;
use crate::store::Input;

/// Whether threads can share the array. Two of them decode the band in which their parts meet, and
/// that pays only if a band is small beside a part.
pub(super) fn has_small_bands(array: &Chunked) -> bool {
    array.chunk_bytes().saturating_mul(array.chunks_in_band()) <= 2 * BLOCK
}

pub(super) struct ChunkReader<'a> {
    array: &'a Chunked,
    decoder: Decoder<'a>,
    /// The array's [band axis](Chunked::band_axis). A row is one step along it.
    axis: usize,
    chunks_in_band: usize,
    grid: Shape,
    /// Bytes between neighbours along each axis, in the array and in a chunk.
    strides: Shape,
    chunk_strides: Shape,
    /// The bytes of the array that `band` starts with.
    held: Range<usize>,
    band: Vec<u8>,
}

/// The part of a chunk that lies inside the array, as runs of bytes to copy into its band.
struct Placement {
    /// Where the first run goes.
    corner: usize,
    run: usize,
    /// The innermost comes first.
    axes: SmallVec<[Axis; 4]>,
}

/// An axis along which runs repeat, with the bytes between them in the chunk and in the band.
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

impl<'a> ChunkReader<'a> {
    pub fn new(input: &'a Input, array: &'a Chunked) -> Self {
        let strides = |shape| dense_strides(shape).iter().map(|n| n * array.fill.len()).collect();
        Self {
            array,
            decoder: Decoder::new(input, array),
            axis: array.band_axis(),
            chunks_in_band: array.chunks_in_band(),
            grid: array.grid(),
            strides: strides(&array.shape),
            chunk_strides: strides(&array.chunk_shape),
            held: 0..0,
            band: Vec::new(),
        }
    }

    pub fn read_at(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        let mut done = 0;
        while done < out.len() {
            done += self.read_some(offset + done, &mut out[done..])?;
        }
        Ok(())
    }

    /// Fills the front of `out` from one band, or from a stretch of bands that have no chunk.
    /// Returns how many bytes that was.
    fn read_some(&mut self, offset: usize, out: &mut [u8]) -> Result<usize> {
        if !self.held.contains(&offset) {
            let Self { array, chunks_in_band, .. } = *self;
            let band = self.band_at(offset);
            let before = |band| array.chunks.partition_point(|it| it.index / chunks_in_band < band);
            let chunks = before(band)..before(band + 1);
            if chunks.is_empty() {
                let next = array.chunks.get(chunks.end).map(|chunk| chunk.index / chunks_in_band);
                let end = next.map_or(usize::MAX, |band| self.bytes_of(band).start);
                let len = out.len().min(end - offset);
                repeat(&array.fill, offset, &mut out[..len]);
                return Ok(len);
            }
            self.decode_band(self.bytes_of(band), &array.chunks[chunks])?;
        }
        let len = out.len().min(self.held.end - offset);
        out[..len].copy_from_slice(&self.band[offset - self.held.start..][..len]);
        Ok(len)
    }

    /// The number of the band that holds the byte at `offset`.
    fn band_at(&self, offset: usize) -> usize {
        let Self { array, axis, .. } = *self;
        let (row, len) = (offset / self.strides[axis], array.shape[axis]);
        row / len * self.grid[axis] + row % len / array.chunk_shape[axis]
    }

    /// The bytes of the array that a band holds.
    fn bytes_of(&self, band: usize) -> Range<usize> {
        let Self { array, axis, .. } = *self;
        let (len, rows) = (array.shape[axis], array.chunk_shape[axis]);
        let (earlier_rows, first) = (band / self.grid[axis] * len, band % self.grid[axis] * rows);
        let start_of = |row| (earlier_rows + row) * self.strides[axis];
        start_of(first)..start_of(len.min(first + rows))
    }

    fn decode_band(&mut self, bytes: Range<usize>, chunks: &[Chunk]) -> Result<()> {
        self.held = 0..0;
        let band = grow_to(&mut self.band, bytes.len())?;
        if chunks.len() < self.chunks_in_band {
            repeat(&self.array.fill, 0, band);
        }
        for chunk in chunks {
            let Placement { corner, run, axes } = self.place(chunk, bytes.len());
            copy_runs(run, &axes, self.decoder.decode(chunk)?, &mut self.band[corner..]);
        }
        self.held = bytes;
        Ok(())
    }

    fn place(&self, chunk: &Chunk, band_bytes: usize) -> Placement {
        let (array, mut index) = (self.array, chunk.index);
        let mut placement = Placement { corner: 0, run: array.fill.len(), axes: SmallVec::new() };
        for n in (self.axis + 1..array.shape.len()).rev() {
            let first = index % self.grid[n] * array.chunk_shape[n];
            index /= self.grid[n];
            placement.corner += first * self.strides[n];
            let len = array.chunk_shape[n].min(array.shape[n] - first);
            placement.repeat_along(Axis { len, from: self.chunk_strides[n], to: self.strides[n] });
        }
        let (from, to) = (self.chunk_strides[self.axis], self.strides[self.axis]);
        placement.repeat_along(Axis { len: band_bytes / to, from, to });
        placement
    }
}

impl Placement {
    /// Runs that touch in both the chunk and the band become one.
    fn repeat_along(&mut self, axis: Axis) {
        if self.axes.is_empty() && [axis.from, axis.to] == [self.run; 2] {
            self.run *= axis.len;
        } else if axis.len > 1 {
            self.axes.push(axis);
        }
    }
}

fn copy_runs(run: usize, axes: &[Axis], chunk: &[u8], band: &mut [u8]) {
    match *axes {
        [] => band[..run].copy_from_slice(&chunk[..run]),
        [ref inner @ .., Axis { len, from, to }] => {
            (0..len).for_each(|n| copy_runs(run, inner, &chunk[n * from..], &mut band[n * to..]));
        }
    }
}

/// Fills `out` with the bytes from `offset` on of an endless row of `element`.
fn repeat(element: &[u8], offset: usize, out: &mut [u8]) {
    let mut done = element.len().min(out.len());
    let first = element.iter().cycle().skip(offset % element.len());
    out[..done].iter_mut().zip(first).for_each(|(out, &byte)| *out = byte);
    while done < out.len() {
        out.copy_within(..done.min(out.len() - done), done);
        done *= 2;
    }
}
