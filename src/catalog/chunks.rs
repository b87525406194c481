//! An array that is stored as a grid of equal boxes, each compressed by itself, as HDF5 has them.

use crate::dtype::Shape;

/// How to put a blob together from chunks. Both shapes have the same rank, of at least 1, and have
/// passed `byte_len`. No axis of a chunk is empty.
#[derive(Debug, PartialEq)]
pub(crate) struct Chunked {
    pub shape: Shape,
    /// A chunk at the array's edge is stored whole too.
    pub chunk_shape: Shape,
    /// One element, which stands wherever no chunk was written.
    pub fill: Vec<u8>,
    /// In the order in which the writer applied them, and each kind at most once.
    pub filters: Vec<Filter>,
    /// Sorted by index, with no index twice.
    pub chunks: Vec<Chunk>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Chunk {
    /// Its place in the grid, in C order.
    pub index: usize,
    /// Where it lies in the blob's input.
    pub start: u64,
    pub len: u64,
    /// Bit `n` is set if filter `n` was not applied to it.
    pub skipped_filters: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Filter {
    /// A zlib stream.
    Deflate,
    /// The first bytes of all elements of this size, then the second bytes, and so on.
    Shuffle(usize),
    /// A checksum after the data.
    Fletcher32,
}

impl Chunked {
    /// The number of chunks along each axis.
    pub fn grid(&self) -> Shape {
        self.shape.iter().zip(&self.chunk_shape).map(|(len, chunk)| len.div_ceil(*chunk)).collect()
    }

    /// The bytes of one chunk, once it is decoded.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_shape.iter().product::<usize>() * self.fill.len()
    }

    /// The first axis along which a chunk holds more than one element of the array.
    ///
    /// A band is the chunks that differ only in their places along later axes. It is the least set
    /// of whole chunks whose elements follow one another in C order.
    pub fn band_axis(&self) -> usize {
        let mut lens = self.shape.iter().zip(&self.chunk_shape);
        lens.position(|(&len, &chunk)| len.min(chunk) > 1).unwrap_or(self.shape.len() - 1)
    }

    pub fn chunks_in_band(&self) -> usize {
        self.grid()[self.band_axis() + 1..].iter().product()
    }

    /// The filters that were applied to `chunk`, in that order.
    pub fn filters_of(&self, chunk: &Chunk) -> impl DoubleEndedIterator<Item = Filter> {
        let filters = self.filters.iter().enumerate();
        filters.filter(|(n, _)| chunk.skipped_filters >> n & 1 == 0).map(|(_, &filter)| filter)
    }
}
