//! Checking that two tensors, stored for one tied leaf, are equal.

use super::mismatch::Mismatch;
use super::origin::Opened;
use crate::checkpoint::read::{BLOCK, Job, Reader, Session, room};
use crate::error::Result;

/// Compares each pair, of one shape, as it would be loaded: bit for bit in the leaf's dtype.
pub(super) fn compare(opened: &Opened, pairs: &[[Job<'_>; 2]]) -> Result<()> {
    if pairs.is_empty() {
        return Ok(());
    }
    let (catalog, mut mismatch) = (opened.readable(), Mismatch::default());
    for pair @ [first, second] in pairs {
        opened.check_filled(pair)?;
        if !are_equal(&Session::new(&catalog, pair)?, pair)? {
            mismatch.disagree(second.key, first.key);
        }
    }
    mismatch.into_result(format_args!("{opened} does not fit the model"))
}

fn are_equal(session: &Session<'_>, pair: &[Job<'_>; 2]) -> Result<bool> {
    let len = pair[0].byte_len()?;
    let mut sides = pair.map(|job| (job.key, Reader::new(session, job.recipe, job.dtype), vec![]));
    let mut scratch = Vec::new();
    for offset in (0..len).step_by(BLOCK) {
        let len = BLOCK.min(len - offset);
        for (key, reader, block) in &mut sides {
            reader.read(offset, room(block, len)?, &mut scratch).map_err(|error| error.at(key))?;
        }
        if sides[0].2[..len] != sides[1].2[..len] {
            return Ok(false);
        }
    }
    Ok(true)
}
