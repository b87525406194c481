//! Keeping in memory the blobs that many views share, such as the columns of one matrix.
//!
//! Each such view would pass over most of its blob, or inflate it from the start. Reading the blob
//! once keeps the time of all reads within a fixed multiple of its length.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use crate::catalog::Catalog;
use crate::error::Result;
use crate::memory::lock;

/// The most passes over a stored blob, and over a deflated one, that are better than holding it.
const STORED_PASSES: u64 = 64;
const DEFLATED_PASSES: u64 = 8;

type Cached = Mutex<Option<Arc<Vec<u8>>>>;

/// A place for each blob that is worth holding. They last as long as the checkpoint is open, because
/// its tensors may be read one call at a time.
#[derive(Default)]
pub(crate) struct Held(OnceLock<HashMap<usize, Cached>>);

impl Held {
    /// All of a blob that is worth holding. The first call gets it from `read`.
    pub(super) fn get(
        &self,
        catalog: &Catalog,
        blob: usize,
        read: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Option<Arc<Vec<u8>>>> {
        let Some(cached) = self.0.get_or_init(|| worth_holding(catalog)).get(&blob) else {
            return Ok(None);
        };
        let mut cached = lock(cached);
        if cached.is_none() {
            *cached = Some(Arc::new(read()?));
        }
        Ok(cached.clone())
    }
}

fn worth_holding(catalog: &Catalog) -> HashMap<usize, Cached> {
    let mut passed = HashMap::<usize, u64>::new();
    for (_, view) in catalog.views() {
        let blob = &catalog.blobs[view.blob];
        let bytes = match (blob.is_plain(), &view.strides) {
            (false, _) => blob.len,
            (_, Some(_)) => view.span(),
            _ => continue,
        };
        let sum = passed.entry(view.blob).or_default();
        *sum = sum.saturating_add(bytes);
    }
    let is_worth_holding = |&(index, bytes): &(usize, u64)| {
        let blob = &catalog.blobs[index];
        let passes = if blob.is_plain() { STORED_PASSES } else { DEFLATED_PASSES };
        bytes > blob.len.saturating_mul(passes)
    };
    passed.into_iter().filter(is_worth_holding).map(|(blob, _)| (blob, Cached::default())).collect()
}
