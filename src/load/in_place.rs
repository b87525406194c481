//! Reading into the memory that the leaves have.

use std::panic::{self, AssertUnwindSafe};

use crate::catalog::Catalog;
use crate::catalog::read::{Job, check_all, read_all, read_into, total_bytes};
use crate::engine::{self, Observer};
use crate::error::Result;
use crate::tensor::AnyTensor;
use crate::tree::{DeviceResident, LeafId, Patch, change_leaves};

/// Reads each job for the leaf of a held tree that has its id. The leaves are lazy until the patch
/// is applied. A leaf that was lazy, or that a clone shares, gets new memory.
pub(super) fn read(
    tree: &mut (impl DeviceResident + ?Sized),
    catalog: &Catalog,
    (jobs, ids): (&[Job<'_>], &[LeafId]),
    observer: &Observer,
) -> Result<Patch> {
    check_all(catalog, jobs)?;
    let total = total_bytes(jobs)?;
    let (mut kept, mut others) = (Vec::new(), Vec::new());
    let taken = change_leaves(tree, ids, |n, mut leaf| {
        let value = leaf.value_and_grad().0.0;
        let stays = value.device() == jobs[n].device;
        match stays.then(|| value.take_exclusive()).flatten() {
            Some(buffer) => kept.push((n, buffer)),
            None => others.push(n),
        }
    });
    // A cold disk is read from front to back.
    kept.sort_by_key(|&(n, _)| jobs[n].position(catalog));
    let (kept, mut targets): (Vec<_>, Vec<_>) = kept.into_iter().unzip();
    let jobs_of = |places: &[usize]| places.iter().map(|&n| jobs[n]).collect::<Vec<_>>();
    let mut has_begun = false;
    let made = panic::catch_unwind(AssertUnwindSafe(|| {
        taken?;
        // What may run out of memory, or be refused, comes before anything is overwritten.
        let others = jobs_of(&others);
        let made = read_all(catalog, &others, &observer.part(0, total))?;
        let rest = observer.part(total_bytes(&others)?, total);
        engine::wait_for_users(&targets)?;
        has_begun = true;
        read_into(catalog, &jobs_of(&kept), &mut targets, &rest).map(|()| made)
    }));

    let (mut patch, is_mixed) = (Patch::default(), has_begun && !matches!(made, Ok(Ok(_))));
    for (n, buffer) in kept.into_iter().zip(targets) {
        // A mix of old and new values stays only where the address has to.
        if !is_mixed || buffer.is_packed() {
            let Job { dtype, recipe, device, .. } = jobs[n];
            patch.set(ids[n], AnyTensor::from_buffer(dtype, recipe.shape(), device, buffer));
        }
    }
    match made {
        Ok(Ok(made)) => {
            others.into_iter().zip(made).for_each(|(n, tensor)| patch.set(ids[n], tensor));
            Ok(patch)
        }
        Ok(Err(error)) => patch.apply(tree).and(Err(error)),
        Err(payload) => {
            drop(patch.apply(tree));
            panic::resume_unwind(payload)
        }
    }
}
