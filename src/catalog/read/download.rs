//! Choosing between a file's ranges and all of it, for a file that has a place in a cache.

use std::cell::Cell;

use super::Job;
use crate::catalog::Catalog;
use crate::engine::Observer;
use crate::error::Result;

/// Downloads the files that `jobs` need three quarters of, or more. That is the first part of the
/// progress, and the observer that it returns is for the `rest`.
pub(crate) fn download<'a>(
    catalog: &Catalog,
    jobs: impl IntoIterator<Item = &'a Job<'a>>,
    (observer, rest): (&Observer, u64),
) -> Result<Observer> {
    if catalog.inputs.iter().all(|input| input.download_len().is_none()) {
        return Ok(observer.clone());
    }
    let mut needed = vec![0_u64; catalog.inputs.len()];
    for view in jobs.into_iter().flat_map(|job| job.recipe.views()) {
        let (blob, elements) = (&catalog.blobs[view.blob], view.shape.iter().product());
        // A checksum needs all of its blob.
        let is_whole = blob.crc.is_some() && view.offset == 0;
        let bytes = if is_whole { blob.len } else { view.dtype.block().bytes_of(elements) as u64 };
        needed[blob.input] = needed[blob.input].saturating_add(bytes);
    }
    let wanted: Vec<_> = (catalog.inputs.iter().zip(needed))
        .filter_map(|(input, needed)| Some((input, input.download_len()?, needed)))
        // Headers are most of a small file.
        .filter(|&(_, len, needed)| needed > 0 && (needed >= len / 4 * 3 || len < 1 << 20))
        .collect();
    let (done, total) =
        (Cell::new(0), wanted.iter().map(|&(_, len, _)| len).fold(rest, u64::saturating_add));
    for (input, len, _) in wanted {
        input.download(&|part| observer.report(done.get() + part, total))?;
        done.update(|done| done + len);
    }
    Ok(observer.part(done.get(), total))
}
