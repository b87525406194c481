//! Copying tensors out of slabs that their neighbours have left, so that those slabs are freed.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Observer, copy};
use crate::device::Device;
use crate::error::Result;
use crate::memory::{ALIGNMENT, Buffer};

/// Counts what a tree has in each slab, to find the slabs that are worth leaving.
#[derive(Default)]
pub(crate) struct SlabCensus {
    /// By [`Buffer::position`], which clones share.
    regions: HashMap<(usize, usize), RegionCount>,
    slabs: HashMap<usize, SlabCount>,
}

#[derive(Default)]
struct RegionCount {
    handles: usize,
    stays: bool,
}

#[derive(Default)]
struct SlabCount {
    /// The regions that nothing outside the tree shares.
    own_regions: usize,
    staying_bytes: u64,
}

impl SlabCensus {
    /// Counts one tensor of the tree, which `stays` in its memory or is about to move.
    pub fn count(&mut self, buffer: &Buffer, stays: bool) {
        let region = self.regions.entry(buffer.position()).or_default();
        let slab = self.slabs.entry(buffer.position().0).or_default();
        region.handles += 1;
        slab.own_regions += usize::from(region.handles == buffer.handles());
        if stays && !region.stays {
            region.stays = true;
            slab.staying_bytes += buffer.len().next_multiple_of(ALIGNMENT) as u64;
        }
    }

    /// Whether the tree alone holds this buffer's slab, and what stays there is smaller than it.
    pub fn is_sparse(&self, buffer: &Buffer) -> bool {
        let slab = buffer.allocation();
        self.slabs.get(&buffer.position().0).is_some_and(|count| {
            count.own_regions == Arc::strong_count(slab)
                && count.staying_bytes < slab.charge.bytes()
        })
    }
}

/// [`copy()`], except that clones which stay in their memory share one copy. So the copies take less
/// room than the sparse slabs that they leave.
pub(crate) fn repack(items: &[(&Buffer, Device)], observer: &Observer) -> Result<Vec<Buffer>> {
    let (mut distinct, mut first_clones) = (Vec::new(), HashMap::new());
    let mut indices = Vec::with_capacity(items.len());
    for &(buffer, device) in items {
        let mut index = distinct.len();
        if buffer.memory() == device.memory() {
            index = *first_clones.entry(buffer.position()).or_insert(index);
        }
        if index == distinct.len() {
            distinct.push((buffer, device));
        }
        indices.push(index);
    }
    let copies = copy(&distinct, observer)?;
    Ok(indices.into_iter().map(|index| copies[index].clone()).collect())
}
