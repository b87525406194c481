//! Checking that two tensors, stored for one tied leaf, are equal.

use super::mismatch::Mismatch;
use crate::catalog::Catalog;
use crate::catalog::read::{Job, Reader, Session};
use crate::error::Result;
use crate::memory::grow_to;
use crate::store::BLOCK;

/// Compares each pair, of one shape, as it would be loaded: bit for bit in the leaf's dtype.
pub(super) fn compare(catalog: &Catalog, pairs: &[[Job<'_>; 2]]) -> Result<()> {
    let mut mismatch = Mismatch::default();
    for pair @ [first, second] in pairs {
        if !are_equal(&Session::new(catalog, pair)?, pair)? {
            mismatch.disagree(second.key, first.key);
        }
    }
    mismatch.into_result(format_args!("{catalog} does not fit the model"))
}

fn are_equal(session: &Session<'_>, pair: &[Job<'_>; 2]) -> Result<bool> {
    let len = pair[0].byte_len()?;
    let mut sides = pair.map(|job| (job.key, Reader::new(session, job.recipe, job.dtype), vec![]));
    let mut scratch = Vec::new();
    for offset in (0..len).step_by(BLOCK) {
        let len = BLOCK.min(len - offset);
        for (key, reader, block) in &mut sides {
            reader
                .read(offset, grow_to(block, len)?, &mut scratch)
                .map_err(|error| error.at(key))?;
        }
        if sides[0].2[..len] != sides[1].2[..len] {
            return Ok(false);
        }
    }
    Ok(true)
}
