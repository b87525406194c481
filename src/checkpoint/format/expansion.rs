//! Refusing a checkpoint whose tensors would take far more memory or time than its size suggests.

use crate::checkpoint::catalog::{Catalog, Entry};
use crate::checkpoint::input::Input;
use crate::error::{Bytes, Result, bail};
use crate::limits;
use crate::tensor::byte_len;

/// A byte of a deflate stream can take as long as this many of its output, and yet give none.
const PACKED_WEIGHT: u64 = 16;

/// Checks what reading every tensor of a validated catalog would cost.
pub(super) fn check(catalog: &Catalog) -> Result<()> {
    let (mut expanded, mut inflated, mut gathered) = (0_u128, 0_u128, 0_u128);
    for Entry { view, .. } in catalog.entries.iter().filter(|entry| entry.alias_of.is_none()) {
        let (blob, bytes) = (&catalog.blobs[view.blob], byte_len(view.dtype, &view.shape)?);
        let end = view.end(bytes);
        expanded += bytes as u128;
        if view.strides.is_some() {
            expanded += bytes as u128;
            gathered += u128::from(end - view.offset);
        }
        if let Some(packed) = blob.deflated {
            // Verifying a checksum takes the rest of the blob too.
            inflated += u128::from(if blob.crc.is_some() { blob.len } else { end });
            inflated += u128::from(packed) * u128::from(PACKED_WEIGHT);
        }
    }

    let stored = catalog.inputs.iter().map(Input::len).fold(0, u64::saturating_add);
    for (cost, limit, what) in [
        (expanded, limits::EXPANSION, "compression or strides expand its tensors to"),
        (inflated, limits::INFLATING, "reading its compressed storage would inflate"),
        (gathered, limits::GATHERING, "reading its strided views would pass over"),
    ] {
        let (cost, limit) = (u64::try_from(cost).unwrap_or(u64::MAX), limit.at(stored));
        if cost > limit {
            let (cost, limit, stored) = (Bytes(cost), Bytes(limit), Bytes(stored));
            bail!(
                Limit,
                "{what} {cost}, and the limit for {stored} is {limit}; save it again with \
                 contiguous tensors and no compression"
            );
        }
    }
    Ok(())
}
