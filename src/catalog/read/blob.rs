//! The bytes of a blob, stored or encoded.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use rawzip::RangeReader;

use super::chunks::{self, ChunkReader};
use super::varints::Varints;
use super::{Session, checksum};
use crate::catalog::{Blob, Codec};
use crate::error::{Error, Result, err};
use crate::memory::grow_to;
use crate::store::Input;

/// Encoded bytes fetched at a time.
const FETCH: u64 = 64 << 10;

type Stream<'a> = BufReader<RangeReader<&'a Input>>;

/// Whether one reader should read all of `blob`, because a second would decode much of it again.
pub(super) fn needs_order(blob: &Blob) -> bool {
    match &blob.codec {
        Codec::Plain => false,
        Codec::Deflate(_) | Codec::Varints { .. } => true,
        Codec::Chunks(array) => !chunks::has_small_bands(array),
    }
}

/// Reads a blob by position. An encoded one is fast only from front to back.
pub(super) struct BlobReader<'a> {
    session: Session<'a>,
    index: usize,
    /// The state of the blob's codec, from a view's first read to its last.
    inflater: Option<Box<Inflater<'a>>>,
    varints: Option<Box<Varints<Stream<'a>>>>,
    chunks: Option<Box<ChunkReader<'a>>>,
}

impl<'a> BlobReader<'a> {
    pub fn new(session: Session<'a>, index: usize) -> Self {
        Self { session, index, inflater: None, varints: None, chunks: None }
    }

    fn input(&self) -> &'a Input {
        &self.session.catalog.inputs[self.blob().input]
    }

    fn blob(&self) -> &'a Blob {
        &self.session.catalog.blobs[self.index]
    }

    /// All of the blob, verified, if so many views share it that it is held in memory.
    pub fn held(&mut self) -> Result<Option<Arc<Vec<u8>>>> {
        let (catalog, len) = (self.session.catalog, self.blob().len);
        catalog.held.get(catalog, self.index, || {
            let mut bytes = Vec::new();
            self.fetch(0, grow_to(&mut bytes, len.try_into().unwrap_or(usize::MAX))?)?;
            self.finish()?;
            catalog.verified.insert(self.index);
            Ok(bytes)
        })
    }

    pub fn read_at(&mut self, offset: u64, out: &mut [u8]) -> Result<()> {
        if !self.blob().is_plain()
            && let Some(bytes) = self.held()?
        {
            out.copy_from_slice(&bytes[offset as usize..][..out.len()]);
            return Ok(());
        }
        self.fetch(offset, out)
    }

    fn fetch(&mut self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (input, blob) = (self.input(), self.blob());
        match &blob.codec {
            Codec::Plain => {
                input.read_at(blob.start + offset, out)?;
                self.session.note(self.index, offset, out)
            }
            Codec::Deflate(_) => {
                self.inflater.take_if(|inflater| inflater.position > offset);
                let start = || Box::new(Inflater::new(stream(input, blob)));
                let inflated = self.inflater.get_or_insert_with(start).read_at(offset, out);
                inflated.map_err(|error| damaged(input, blob, error))
            }
            &Codec::Varints { width, .. } => {
                self.varints.take_if(|varints| varints.is_past(offset));
                let count = blob.len / width as u64;
                let start = || Box::new(Varints::new(stream(input, blob), width, count));
                let decoded = self.varints.get_or_insert_with(start).read_at(offset, out);
                decoded.map_err(|error| error.context(input))
            }
            Codec::Chunks(array) => {
                let start = || Box::new(ChunkReader::new(input, array));
                self.chunks.get_or_insert_with(start).read_at(offset as usize, out)
            }
        }
    }

    /// Ends the reading of a view: verifies the blob, which takes the rest of it, and frees the
    /// codec's state.
    pub fn finish(&mut self) -> Result<()> {
        let (input, blob, verified) = (self.input(), self.blob(), &self.session.catalog.verified);
        (self.varints, self.chunks) = (None, None);
        let Some(mut inflater) = self.inflater.take() else {
            return self.session.end_view(self.index);
        };
        if blob.crc.is_some() && !verified.contains(self.index) {
            inflater.skip_to(blob.len).map_err(|error| damaged(input, blob, error))?;
            checksum::compare(input, blob, inflater.stream.crc().sum())?;
            verified.insert(self.index);
        }
        Ok(())
    }
}

fn stream<'a>(input: &'a Input, blob: &Blob) -> Stream<'a> {
    let capacity = (blob.end() - blob.start).min(FETCH) as usize;
    BufReader::with_capacity(capacity, RangeReader::new(input, blob.start..blob.end()))
}

/// Tells a failure of the input, which is one of our errors already, from one of the stream.
fn damaged(input: &Input, blob: &Blob, error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        let start = blob.start;
        err!(Format, "{input} is damaged: the data at byte {start} does not inflate ({error})")
    })
}

struct Inflater<'a> {
    stream: CrcReader<DeflateDecoder<Stream<'a>>>,
    position: u64,
}

impl<'a> Inflater<'a> {
    fn new(compressed: Stream<'a>) -> Self {
        Self { stream: CrcReader::new(DeflateDecoder::new(compressed)), position: 0 }
    }

    fn read_at(&mut self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.skip_to(offset)?;
        self.stream.read_exact(out)?;
        self.position += out.len() as u64;
        Ok(())
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        let mut skipped = (&mut self.stream).take(offset - self.position);
        self.position += io::copy(&mut skipped, &mut io::sink())?;
        if self.position < offset { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
