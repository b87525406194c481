//! Comparing two tensors of one shape as they would be read, a block at a time.

use super::{BLOCK, Job, Reader, Session};
use crate::catalog::Catalog;
use crate::error::Result;
use crate::memory::grow_to;

pub(crate) fn are_equal(catalog: &Catalog, pair: &[Job<'_>; 2]) -> Result<bool> {
    let session = &Session::new(catalog, pair)?;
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
