//! Inflating a whole checkpoint into memory, within the budget for opening.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::{DeflateDecoder, GzDecoder};
use rawzip::RangeReader;

use crate::catalog::Blob;
use crate::error::{Error, Result, bail, err};
use crate::format::Budget;
use crate::limits;
use crate::memory::grow_to;
use crate::store::Input;

/// Bytes that are fetched at a time, and the fewest that the result grows by.
const STEP: usize = 64 << 10;

/// What the gzip file `input` holds.
pub(in crate::format) fn gunzip(input: &Input, budget: &Budget) -> Result<Input> {
    let mut compressed = BufReader::with_capacity(STEP, RangeReader::new(input, 0..input.len()));
    let mut bytes = Vec::new();
    // A file may be several streams in a row, and tar pads the last one with zeros.
    while let Some(&first) = compressed.fill_buf().map_err(damaged)?.first() {
        if first == 0 {
            compressed.consume(1);
        } else {
            append(GzDecoder::new(&mut compressed), &mut bytes, budget)?;
        }
    }
    bytes.shrink_to_fit();
    Ok(Input::decoded(input.to_string(), bytes, input.stored_len()))
}

/// The length at the end of a gzip stream has only 32 bits, and need not be true.
fn append(mut stream: impl Read, bytes: &mut Vec<u8>, budget: &Budget) -> Result<()> {
    loop {
        if bytes.len() == bytes.capacity() {
            let step = STEP.max(bytes.len() / 8);
            spend(budget, step as u64)?;
            (bytes.try_reserve_exact(step))
                .map_err(|_| err!(OutOfMemory, "the host has no room to inflate it"))?;
        }
        let room = bytes.capacity() - bytes.len();
        if (&mut stream).take(room as u64).read_to_end(bytes).map_err(damaged)? < room {
            return Ok(());
        }
    }
}

/// All of a deflated member of a zip archive, verified.
pub(super) fn member(archive: &Input, blob: &Blob, budget: &Budget) -> Result<Vec<u8>> {
    spend(budget, blob.len)?;
    let mut bytes = Vec::new();
    let compressed = RangeReader::new(archive, blob.start..blob.end());
    let mut stream = DeflateDecoder::new(BufReader::with_capacity(STEP, compressed));
    let room = grow_to(&mut bytes, blob.len.try_into().unwrap_or(usize::MAX))?;
    stream.read_exact(room).map_err(damaged)?;
    if blob.crc.is_some_and(|crc| crc != crc32fast::hash(&bytes)) {
        bail!(Format, "it is damaged: its CRC-32 checksum does not match");
    }
    Ok(bytes)
}

fn spend(budget: &Budget, bytes: u64) -> Result<()> {
    budget.spend(bytes).map_err(|_| {
        err!(Limit, "it inflates past the limit on opening; unpack it or, {}", limits::HOW_TO_RAISE)
    })
}

/// Tells a failure of the input, which is one of our errors already, from one of the stream.
fn damaged(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        err!(Format, "its compressed data is truncated or damaged: {error}")
    })
}
