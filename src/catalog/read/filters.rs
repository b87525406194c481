//! Undoing the filters of one chunk.

use std::mem;

use flate2::{Decompress, FlushDecompress, Status};

use crate::catalog::{Chunk, Chunked, Filter};
use crate::error::{Result, err};
use crate::memory::grow_to;
use crate::store::Input;

const CHECKSUM_BYTES: usize = 4;

/// Decodes the chunks of one array, and keeps its buffers from one to the next.
pub(super) struct Decoder<'a> {
    input: &'a Input,
    array: &'a Chunked,
    inflater: Option<Decompress>,
    /// Each filter reads `bytes` and writes `spare`, and then the two change places.
    bytes: Vec<u8>,
    spare: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub fn new(input: &'a Input, array: &'a Chunked) -> Self {
        Self { input, array, inflater: None, bytes: Vec::new(), spare: Vec::new() }
    }

    pub fn decode(&mut self, chunk: &Chunk) -> Result<&[u8]> {
        let Self { input, array, inflater, bytes, spare } = self;
        let damaged = |fault: &str| {
            err!(Format, "{input} is damaged: the chunk at byte {} {fault}", chunk.start)
        };
        let mut len = usize::try_from(chunk.len).unwrap_or(usize::MAX);
        input.read_at(chunk.start, grow_to(bytes, len)?)?;
        for filter in array.filters_of(chunk).rev() {
            let stored = &bytes[..len];
            match filter {
                Filter::Fletcher32 => {
                    len = verified_len(stored).ok_or_else(|| damaged("fails its checksum"))?;
                    continue;
                }
                Filter::Shuffle(size) => unshuffle(stored, size, grow_to(spare, len)?),
                Filter::Deflate => {
                    // A checksum may lie inside the stream too.
                    let most = array.chunk_bytes() + CHECKSUM_BYTES;
                    let inflater = inflater.get_or_insert_with(|| Decompress::new(true));
                    len = inflate(inflater, stored, grow_to(spare, most)?)
                        .ok_or_else(|| damaged("does not inflate to the size of a chunk"))?;
                }
            }
            mem::swap(bytes, spare);
        }
        match array.chunk_bytes() {
            needed if needed == len => Ok(&bytes[..len]),
            needed => Err(damaged(&format!("holds {len} bytes and should hold {needed}"))),
        }
    }
}

/// The length of what `stream` holds, if it is sound and fits `out`.
fn inflate(inflater: &mut Decompress, stream: &[u8], out: &mut [u8]) -> Option<usize> {
    inflater.reset(true);
    // One call handles no more than 4 GiB.
    loop {
        let (read, written) = (inflater.total_in() as usize, inflater.total_out() as usize);
        match inflater.decompress(&stream[read..], &mut out[written..], FlushDecompress::None) {
            Ok(Status::StreamEnd) => return Some(inflater.total_out() as usize),
            Ok(Status::Ok) => {}
            Ok(Status::BufError) | Err(_) => return None,
        }
    }
}

/// Bytes after the last whole element were left where they are.
fn unshuffle(shuffled: &[u8], size: usize, out: &mut [u8]) {
    /// With the size known, the compiler turns this into vector instructions.
    fn interleave<const N: usize>(planes: &[u8], out: &mut [u8]) {
        let out = out.as_chunks_mut::<N>().0;
        let planes: [_; N] = std::array::from_fn(|byte| &planes[byte * out.len()..][..out.len()]);
        out.iter_mut().enumerate().for_each(|(n, element)| *element = planes.map(|plane| plane[n]));
    }
    let count = shuffled.len() / size;
    let (planes, rest) = shuffled.split_at(count * size);
    let (elements, out_rest) = out.split_at_mut(planes.len());
    out_rest.copy_from_slice(rest);
    match size {
        2 => interleave::<2>(planes, elements),
        4 => interleave::<4>(planes, elements),
        8 => interleave::<8>(planes, elements),
        _ => (elements.iter_mut().enumerate())
            .for_each(|(n, byte)| *byte = planes[n % size * count + n / size]),
    }
}

/// The length of `bytes` without the checksum at their end, if that is right.
fn verified_len(bytes: &[u8]) -> Option<usize> {
    let (data, &recorded) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    (fletcher32(data) == u32::from_le_bytes(recorded)).then_some(data.len())
}

/// HDF5's variant: the words are big-endian, and a sum is 0 only if all its words are.
fn fletcher32(data: &[u8]) -> u32 {
    let reduced = |sum: u64| sum.checked_sub(1).map_or(0, |sum| sum % 0xffff + 1);
    let (mut low, mut high) = (0, 0);
    // Neither sum can overflow within a block of this size.
    for block in data.chunks(1 << 16) {
        let (words, odd) = block.as_chunks();
        for word in words.iter().copied().chain(odd.iter().map(|&byte| [byte, 0])) {
            low += u64::from(u16::from_be_bytes(word));
            high += low;
        }
        (low, high) = (reduced(low), reduced(high));
    }
    (high << 16 | low) as u32
}
