//! Refusing a read that would take far more memory or time than the files' size suggests.

use std::collections::HashSet;

use super::{Job, total_bytes};
use crate::catalog::Catalog;
use crate::error::{Bytes, Quoted, Result, bail};
use crate::limits;

/// Checks the bytes that `jobs` make, and those that must be inflated to make them.
pub(super) fn check(catalog: &Catalog, jobs: &[Job<'_>]) -> Result<()> {
    let (mut deflated, mut inflated) = (HashSet::new(), 0_u64);
    for view in jobs.iter().flat_map(|job| job.recipe.views()) {
        let blob = &catalog.blobs[view.blob];
        if !blob.is_plain() && deflated.insert(view.blob) {
            inflated = inflated.saturating_add(blob.decoded_len());
        }
    }
    let cost = total_bytes(jobs)?.max(inflated);
    // Most reads are far below the limit, and need not add up the files' lengths.
    if cost <= catalog.limit.unwrap_or(limits::EXPANSION.at(0)) || cost <= catalog.read_limit() {
        return Ok(());
    }
    let Some(largest) = jobs.iter().max_by_key(|job| job.byte_len().unwrap_or(0)) else {
        return Ok(());
    };
    let input = catalog.input_of(largest.recipe.first_view());
    let (key, limit) = (Quoted(largest.key), Bytes(catalog.read_limit()));
    bail!(
        Limit,
        "{input}: the tensors to read expand to {}, of which {key} is the largest, and the limit \
         is {limit}; {}",
        Bytes(cost),
        limits::HOW_TO_RAISE
    )
}
