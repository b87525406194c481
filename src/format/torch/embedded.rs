//! Tensor data that lies inside the pickle itself: NumPy's arrays, and the storages of tensors that
//! `pickle.dump` wrote.

use std::ops::Range;

use super::legacy;
use super::storage::Storages;
use crate::catalog::{Blob, View};
use crate::error::{Result, err};
use crate::format::numpy;
use crate::format::pickle::{Name, Pickle};

/// A NumPy vector of at most this many elements may be a list of settings rather than a weight.
const SHORT_ARRAY: usize = 4096;

/// The bytes that a pickle was parsed from.
#[derive(Clone, Copy)]
pub(in crate::format) struct Origin<'a> {
    pub bytes: &'a [u8],
    /// Where they lie in the file, unless they are compressed there.
    pub start: Option<u64>,
}

impl<'a> Origin<'a> {
    /// For `bytes` that are all of `blob`.
    pub fn of(blob: &Blob, bytes: &'a [u8]) -> Self {
        Self { bytes, start: blob.is_plain().then_some(blob.start) }
    }

    /// Where `part` lies in the file, if it is a part of the bytes that is there as it is.
    fn place_of(self, part: &[u8]) -> Option<u64> {
        Some(self.start? + self.bytes.element_offset(part.first()?)? as u64)
    }
}

/// Adds all the data inside `pickle` to `storages`.
///
/// Where the file has the bytes as they are, they are read from there. The others are returned, to
/// become input 1: protocol 2 spells bytes as text, and a pickle may be compressed.
pub(super) fn find<'a>(
    pickle: &Pickle<'a>,
    origin: Origin<'a>,
    storages: &mut Storages<'_>,
) -> Result<Vec<u8>> {
    let (mut decoded, has_tensors) = (Vec::new(), !storages.blobs.is_empty());
    let mut blob_of = |data: &[u8], range: Range<usize>| -> Result<Blob> {
        let (data, len) = (&data[range.clone()], range.len() as u64);
        if let Some(start) = origin.place_of(data) {
            return Ok(Blob::stored(start, len));
        }
        pickle.spend(data.len())?;
        let start = decoded.len();
        (decoded.try_reserve(data.len()))
            .map_err(|_| err!(OutOfMemory, "the host has no room for the pickle's arrays"))?;
        decoded.extend_from_slice(data);
        Ok(Blob { input: 1, ..Blob::stored(start as u64, len) })
    };
    for (node, value) in pickle.objects().enumerate() {
        let blob = storages.blobs.len();
        if let Some((Name("torch.storage", "_load_from_bytes"), &[file])) = pickle.call(value)
            && let Some(file) = pickle.bytes(file)
        {
            pickle.spend(file.len() + size_of::<Blob>())?;
            let (range, element) = legacy::only_storage(&file, pickle.budget)
                .map_err(|error| error.context("a storage inside the pickle"))?;
            storages.blobs.push(blob_of(&file, range)?);
            storages.embedded.insert(node, (blob, element));
        } else if let Some(array) = numpy::numbers(pickle, value) {
            pickle.spend(size_of::<Blob>() + 2 * size_of::<View>())?;
            let view = match array {
                Ok((view, data)) => {
                    let is_short_array = matches!(view.shape[..], [] | [..=SHORT_ARRAY]);
                    storages.blobs.push(Blob { is_short_array, ..blob_of(&data, 0..data.len())? });
                    Ok(View { blob, ..view })
                }
                Err(kind) => Err(kind),
            };
            storages.arrays.insert(node, view);
        }
    }
    // Where the matrices are NumPy's and not PyTorch's, the vectors of floats are weights too.
    let arrays = || storages.arrays.values().flatten();
    if !has_tensors && storages.embedded.is_empty() && arrays().any(|view| view.shape.len() > 1) {
        for view in arrays().filter(|view| view.dtype.is_float() && view.shape.len() == 1) {
            storages.blobs[view.blob].is_short_array = false;
        }
    }
    decoded.shrink_to_fit();
    Ok(decoded)
}
