//! Checking that two tensors, stored for one tied leaf, are equal.

use super::mismatch::Mismatch;
use crate::catalog::Catalog;
use crate::catalog::read::{Job, are_equal};
use crate::error::Result;

/// Compares each pair, of one shape, as it would be loaded: bit for bit in the leaf's dtype.
pub(super) fn compare(catalog: &Catalog, pairs: &[[Job<'_>; 2]]) -> Result<()> {
    let mut mismatch = Mismatch::default();
    for pair @ [first, second] in pairs {
        if !are_equal(catalog, pair)? {
            mismatch.disagree(second.key, first.key);
        }
    }
    mismatch.into_result(format_args!("{catalog} does not fit the model"))
}
