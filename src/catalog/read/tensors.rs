//! Reading from a state dict, whose inputs are tensors on any devices.

use std::collections::BTreeSet;

use super::batch::{read_stored, refill_stored};
use super::{Job, Recipe, total_bytes};
use crate::catalog::{Blob, Catalog, View};
use crate::device::Device;
use crate::dtype::DType;
use crate::engine::{self, Observer};
use crate::error::Result;
use crate::memory::Buffer;
use crate::store::Input;
use crate::tensor::AnyTensor;

impl Catalog {
    /// Lists `tensor` itself, so that a read can share its data.
    pub fn push_tensor(&mut self, key: String, tensor: &AnyTensor) {
        self.push(key, View::dense(self.blobs.len(), 0, tensor.dtype(), tensor.shape().into()));
        self.add_input(tensor.clone());
    }

    fn add_input(&mut self, tensor: AnyTensor) {
        let input = Input::from_tensor(tensor);
        self.blobs.push(Blob { input: self.inputs.len(), ..Blob::stored(0, input.len()) });
        self.inputs.push(input);
    }

    /// Either all of its inputs are tensors, or none is.
    pub(super) fn holds_tensors(&self) -> bool {
        self.inputs.first().is_some_and(|input| input.tensor().is_some())
    }

    fn tensor(&self, view: &View) -> Option<&AnyTensor> {
        self.input_of(view).tensor()
    }
}

/// Fails if a job needs a tensor that has no data.
pub(super) fn check_filled(catalog: &Catalog, jobs: &[Job<'_>]) -> Result<()> {
    for job in jobs.iter().take_while(|_| catalog.holds_tensors()) {
        for tensor in job.recipe.views().filter_map(|view| catalog.tensor(view)) {
            tensor.buffer().map_err(|error| error.at(job.key).context(catalog))?;
        }
    }
    Ok(())
}

/// The tensor that a job wants as it is, if it does.
fn unchanged<'a>(catalog: &'a Catalog, job: &Job<'_>) -> Option<&'a AnyTensor> {
    let Recipe::View(view) = job.recipe else { return None };
    let tensor = catalog.tensor(view)?;
    let is_whole = view.strides.is_none() && *view.shape == *tensor.shape();
    (is_whole && job.dtype == view.dtype).then_some(tensor)
}

/// Copies straight between devices, unless a tensor has to be changed on the host.
pub(super) fn read_into(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    targets: &mut Vec<Buffer>,
    observer: &Observer,
) -> Result<()> {
    // A kernel may have left any byte in a `bool`, and the reader mends those.
    let as_it_is =
        |job: &Job<'_>| unchanged(catalog, job)?.buffer().ok().filter(|_| job.dtype != DType::Bool);
    match jobs.iter().map(as_it_is).collect::<Option<Vec<_>>>() {
        Some(sources) => engine::copy_into(targets, &sources, observer),
        None => refill_stored(&on_host(catalog, jobs)?, jobs, targets, observer),
    }
}

/// Shares or moves the tensors that are wanted as they are, and reads the others.
pub(super) fn read(
    catalog: &Catalog,
    jobs: &[Job<'_>],
    observer: &Observer,
) -> Result<Vec<AnyTensor>> {
    check_filled(catalog, jobs)?;
    let unchanged = |job: &Job<'_>| unchanged(catalog, job).map(|tensor| (tensor, job.device));
    let kept: Vec<_> = jobs.iter().filter_map(unchanged).collect();
    let changed: Vec<_> = jobs.iter().filter(|job| unchanged(job).is_none()).copied().collect();

    // What is copied comes first in the progress, and what is shared takes no time.
    let copied = kept.iter().filter_map(|&(tensor, device)| tensor.to_copy(device));
    let copied: u64 = copied.map(|buffer| buffer.len() as u64).sum();
    let total = copied + total_bytes(&changed)?;
    let mut kept = AnyTensor::relocate(&kept, &observer.part(0, total))?.into_iter();
    let changed = match &changed[..] {
        [] => Vec::new(),
        jobs => read_stored(&on_host(catalog, jobs)?, jobs, &observer.part(copied, total))?,
    };
    let mut changed = changed.into_iter();
    let next = |job| if unchanged(job).is_some() { kept.next() } else { changed.next() };
    Ok(jobs.iter().filter_map(next).collect())
}

/// The same blobs, with those that the jobs need on the host. A batch cannot read from a device
/// while it fills, because both may wait for the same ring buffer.
fn on_host(catalog: &Catalog, jobs: &[Job<'_>]) -> Result<Catalog> {
    let mut tensors: Vec<_> = catalog.inputs.iter().filter_map(Input::tensor).cloned().collect();
    let needed = jobs.iter().flat_map(|job| job.recipe.views()).map(|view| view.blob);
    let away: BTreeSet<_> = needed.filter(|&n| !tensors[n].device().is_host()).collect();
    let wanted: Vec<_> = away.iter().map(|&n| (&tensors[n], Device::CPU)).collect();
    for (n, copy) in away.into_iter().zip(AnyTensor::relocate(&wanted, &Observer::default())?) {
        tensors[n] = copy;
    }
    let mut copy = Catalog::default();
    tensors.into_iter().for_each(|tensor| copy.add_input(tensor));
    Ok(copy)
}
