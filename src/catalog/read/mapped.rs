//! Tensors that point into their file.
#![allow(unsafe_code)]

use std::collections::hash_map::{Entry, HashMap};

use super::{Job, Recipe, Session, read_all, total_bytes};
use crate::catalog::{Catalog, View};
use crate::device::{Device, DeviceType};
use crate::engine::Observer;
use crate::error::Result;
use crate::memory::Buffer;
use crate::tensor::AnyTensor;

/// The user's promise that nothing changes the files while tensors point into them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MayMap(());

impl MayMap {
    /// # Safety
    ///
    /// As for [`Load::mapped`](crate::Load::mapped).
    pub unsafe fn new() -> Self {
        Self(())
    }
}

/// The view of a job whose bytes lie in the file just as its tensor needs them.
fn as_stored<'a>(catalog: &Catalog, job: &Job<'a>) -> Option<&'a View> {
    let Recipe::View(view) = job.recipe else { return None };
    let is_ordinary =
        job.device.memory() == Device::CPU && job.device.device_type() != DeviceType::Intel64;
    let is_verbatim = view.strides.is_none() && view.is_verbatim(job.dtype);
    (is_ordinary && is_verbatim && catalog.blobs[view.blob].is_plain()).then_some(view)
}

/// [`read_all`], which maps what it can. It also gives the places of the jobs that it had to read.
pub(crate) fn map_or_read(
    _: MayMap,
    catalog: &Catalog,
    jobs: &[Job<'_>],
    observer: &Observer,
) -> Result<(Vec<AnyTensor>, Vec<usize>)> {
    let (session, mut mappings) = (Session::batched(catalog, jobs)?, HashMap::new());
    let mut map = |job: &Job<'_>| -> Result<Option<AnyTensor>> {
        let Some(view) = as_stored(catalog, job) else { return Ok(None) };
        let blob = &catalog.blobs[view.blob];
        let mapping = match mappings.entry(blob.input) {
            Entry::Occupied(known) => known.into_mut(),
            // SAFETY: a `MayMap` stands for that promise.
            Entry::Vacant(new) => new.insert(unsafe { catalog.inputs[blob.input].map() }?),
        };
        let Some((mapping, start)) = mapping else { return Ok(None) };
        let (start, len) = ((*start + blob.start + view.offset) as usize, job.byte_len()?);
        // The mapping starts at a page, and an element or a block needs no more than this.
        let alignment = 1 << job.dtype.size().trailing_zeros().min(3);
        if !start.is_multiple_of(alignment) {
            return Ok(None);
        }
        session.note(view.blob, view.offset, &mapping[start..][..len])?;
        let buffer = Buffer::mapped(mapping.clone(), start..start + len);
        Ok(Some(AnyTensor::from_buffer(job.dtype, &view.shape, job.device, buffer)))
    };
    let (mut mapped, mut done, total) = (Vec::with_capacity(jobs.len()), 0, total_bytes(jobs)?);
    for job in jobs {
        observer.report(done, total)?;
        let tensor = map(job).map_err(|error| error.at(job.key))?;
        done += if tensor.is_some() { job.byte_len()? as u64 } else { 0 };
        mapped.push(tensor);
    }
    session.verify_partly_read(jobs)?;

    let unmapped: Vec<_> = (0..jobs.len()).filter(|&n| mapped[n].is_none()).collect();
    let rest: Vec<_> = unmapped.iter().map(|&n| jobs[n]).collect();
    let mut read = read_all(catalog, &rest, &observer.part(done, total))?.into_iter();
    Ok((mapped.into_iter().filter_map(|tensor| tensor.or_else(|| read.next())).collect(), unmapped))
}
