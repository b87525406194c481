//! The bytes of a blob, stored or deflated.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use rawzip::RangeReader;

use super::{Session, checksum};
use crate::catalog::{Blob, Codec};
use crate::error::{Error, Result, err};
use crate::memory::grow_to;
use crate::store::Input;

/// Compressed bytes fetched at a time.
const FETCH: u64 = 64 << 10;

/// Reads a blob by position. A deflated one is fast only from front to back.
pub(super) struct BlobReader<'a> {
    session: Session<'a>,
    index: usize,
    inflater: Option<Box<Inflater<'a>>>,
}

impl<'a> BlobReader<'a> {
    pub fn new(session: Session<'a>, index: usize) -> Self {
        Self { session, index, inflater: None }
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
        match blob.codec {
            Codec::Plain => {
                input.read_at(blob.start + offset, out)?;
                self.session.note(self.index, offset, out)
            }
            Codec::Deflate(_) => {
                self.inflater.take_if(|inflater| inflater.position > offset);
                let start = || Box::new(Inflater::new(input, blob.start..blob.end()));
                let inflated = self.inflater.get_or_insert_with(start).read_at(offset, out);
                inflated.map_err(|error| damaged(input, blob, error))
            }
        }
    }

    /// Ends the reading of a view: verifies the blob, which takes the rest of it, and frees the
    /// inflater.
    pub fn finish(&mut self) -> Result<()> {
        let (input, blob, verified) = (self.input(), self.blob(), &self.session.catalog.verified);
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

/// Tells a failure of the input, which is one of our errors already, from one of the stream.
fn damaged(input: &Input, blob: &Blob, error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        let start = blob.start;
        err!(Format, "{input} is damaged: the data at byte {start} does not inflate ({error})")
    })
}

struct Inflater<'a> {
    stream: CrcReader<DeflateDecoder<BufReader<RangeReader<&'a Input>>>>,
    position: u64,
}

impl<'a> Inflater<'a> {
    fn new(input: &'a Input, range: Range<u64>) -> Self {
        let capacity = (range.end - range.start).min(FETCH) as usize;
        let compressed = BufReader::with_capacity(capacity, RangeReader::new(input, range));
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
