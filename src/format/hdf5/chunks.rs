//! Listing a dataset's chunks, from whichever of the six kinds of index it has.

use super::block::Block;
use super::file::File;
use super::layout::{ChunkIndex, ChunkLayout};
use super::{arrays, btree};
use crate::catalog::{Chunk, Chunked, Filter};
use crate::dtype::Shape;
use crate::error::{Result, bail};
use crate::limits;

/// The chunks of `array`, in its order. `limits` says how long each axis may grow.
pub(super) fn list(
    file: &File<'_>,
    array: &Chunked,
    layout: &ChunkLayout,
    limits: &[Option<u64>],
) -> Result<Vec<Chunk>> {
    let Some(address) = layout.address else { return Ok(Vec::new()) };
    let has_plain_edges = layout.has_plain_edges;
    let mut list = List { file, array, grid: array.grid(), has_plain_edges, chunks: Vec::new() };
    let numbering = Numbering::new(array, limits);
    let (rank, chunk_bytes) = (array.shape.len(), array.chunk_bytes() as u64);

    let add_element = |number, element| list.add_record(&numbering.place_of(number), element);
    match layout.index {
        ChunkIndex::FixedArray => arrays::visit_fixed(file, address, add_element)?,
        ChunkIndex::ExtensibleArray => arrays::visit_extensible(file, address, add_element)?,
        ChunkIndex::BTreeV1 => btree::visit_v1(file, address, 16 + 8 * rank, |mut key, start| {
            let (len, skipped_filters) = (key.number(4)?, key.number(4)? as u32);
            let place = array.chunk_shape.iter().map(|&chunk_len| match key.count(8)? {
                first if first % chunk_len == 0 => Ok(first / chunk_len),
                _ => Err(key.damaged("has a chunk that lies off the grid")),
            });
            list.add(&place.collect::<Result<Shape>>()?, start, len, skipped_filters)
        })?,
        ChunkIndex::BTreeV2 => btree::visit_v2(file, address, |mut record| {
            let location = record.part("B-tree record", record.left().saturating_sub(8 * rank))?;
            let place: Shape = (0..rank).map(|_| record.count(8)).collect::<Result<_>>()?;
            list.add_record(&place, location)
        })?,
        ChunkIndex::Single(filtered) => {
            let (len, skipped_filters) = filtered.unwrap_or((chunk_bytes, 0));
            list.add(&Shape::from_elem(0, rank), address, len, skipped_filters)?;
        }
        ChunkIndex::Implicit => {
            let count = numbering.count();
            file.input.require(count.saturating_mul(chunk_bytes).saturating_add(address))?;
            for number in 0..count {
                list.add(
                    &numbering.place_of(number),
                    address + number * chunk_bytes,
                    chunk_bytes,
                    0,
                )?;
            }
        }
    }

    let mut chunks = list.chunks;
    chunks.sort_unstable_by_key(|chunk| chunk.index);
    if let Some([chunk, _]) = chunks.array_windows().find(|[a, b]| a.index == b.index) {
        bail!(Format, "the file is damaged: chunk {} is listed twice", chunk.index);
    }
    chunks.shrink_to_fit();
    Ok(chunks)
}

struct List<'a> {
    file: &'a File<'a>,
    array: &'a Chunked,
    grid: Shape,
    has_plain_edges: bool,
    chunks: Vec<Chunk>,
}

impl List<'_> {
    /// One that gives no chunk counts too, for the time that it takes.
    fn count_record(&self) -> Result<()> {
        self.file.budget.spend(size_of::<Chunk>() as u64)
    }

    /// Adds the chunk of a record: its address and, if there are filters, its length and their mask.
    fn add_record(&mut self, place: &[usize], mut record: Block) -> Result<()> {
        let Some(start) = record.optional_address()? else { return self.count_record() };
        match record.left().checked_sub(4) {
            Some(len_bytes) => {
                self.add(place, start, record.number(len_bytes)?, record.number(4)? as u32)
            }
            None => self.add(place, start, self.array.chunk_bytes() as u64, 0),
        }
    }

    fn add(&mut self, place: &[usize], start: u64, len: u64, skipped_filters: u32) -> Result<()> {
        let Self { file, array, .. } = *self;
        self.count_record()?;
        // A dataset that has shrunk may keep chunks that now lie outside it.
        if place.iter().zip(&self.grid).any(|(n, count)| n >= count) {
            return Ok(());
        }
        let index = place.iter().zip(&self.grid).fold(0, |index, (n, count)| index * count + n);
        let is_plain = self.has_plain_edges
            && (0..place.len()).any(|n| place[n] >= array.shape[n] / array.chunk_shape[n]);
        let skipped_filters = if is_plain { u32::MAX } else { skipped_filters };
        let chunk = Chunk { index, start, len, skipped_filters };

        let is_deflated = array.filters_of(&chunk).any(|filter| filter == Filter::Deflate);
        let most = if is_deflated { len.saturating_mul(limits::DEFLATE_RATIO) } else { len };
        let needed = array.chunk_bytes() as u64;
        if needed > most {
            bail!(Format, "the file is damaged: a chunk of {len} bytes cannot hold {needed}");
        }
        file.claim_chunk(start, len)?;
        self.chunks.push(chunk);
        Ok(())
    }
}

/// How an array numbers chunks: in C order over the largest grid that the dataset may grow to, with
/// the axis that has no limit moved to the front.
struct Numbering {
    /// Each axis with its number of chunks, from the one that changes fastest.
    axes: Vec<(usize, u64)>,
}

impl Numbering {
    fn new(array: &Chunked, limits: &[Option<u64>]) -> Self {
        let count = |axis: usize| match limits[axis] {
            Some(limit) => limit.div_ceil(array.chunk_shape[axis] as u64),
            None => u64::MAX,
        };
        let mut axes: Vec<_> = (0..limits.len()).rev().map(|axis| (axis, count(axis))).collect();
        axes.sort_by_key(|&(axis, _)| limits[axis].is_none());
        Self { axes }
    }

    fn count(&self) -> u64 {
        self.axes.iter().fold(1, |product, &(_, count)| product.saturating_mul(count))
    }

    fn place_of(&self, mut number: u64) -> Shape {
        let mut place = Shape::from_elem(0, self.axes.len());
        for &(axis, count) in &self.axes {
            place[axis] = (number % count.max(1)).try_into().unwrap_or(usize::MAX);
            number /= count.max(1);
        }
        place
    }
}
