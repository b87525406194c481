//! What a load reads from. A [`StateDict`] poses as a catalog, so that one plan serves both.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::checkpoint::catalog::{Blob, Catalog, Entry, View};
use crate::checkpoint::format::index_of_shard;
use crate::checkpoint::input::Input;
use crate::checkpoint::plain::{self, Plain};
use crate::checkpoint::read::{Job, Recipe, read_all, total_bytes};
use crate::checkpoint::{Checkpoint, Format, StateDict};
use crate::device::Device;
use crate::error::Result;
use crate::memory::Observer;
use crate::tensor::AnyTensor;

#[derive(Clone, Debug)]
pub(super) enum Origin {
    Path(PathBuf),
    Opened(Opened),
}

impl Origin {
    pub fn open(&self) -> Result<Opened> {
        match self {
            Self::Path(path) => Ok((&Checkpoint::open(path)?).into()),
            Self::Opened(opened) => Ok(opened.clone()),
        }
    }
}

/// A checkpoint whose keys are known. It prints as its name.
#[derive(Clone)]
pub(crate) struct Opened {
    name: Arc<str>,
    pub catalog: Arc<Catalog>,
    /// Of a state dict, the tensor that each blob stands for. Its catalog has no inputs.
    tensors: Option<Arc<[AnyTensor]>>,
    /// Its values come from Python, whose checkpoints hold many that no model wants.
    pub foreign_values: bool,
}

impl From<&Checkpoint> for Opened {
    fn from(checkpoint: &Checkpoint) -> Self {
        Self {
            name: checkpoint.name.clone(),
            catalog: checkpoint.catalog.clone(),
            tensors: None,
            foreign_values: checkpoint.format() != Format::Safetensors,
        }
    }
}

impl From<&StateDict> for Opened {
    fn from(dict: &StateDict) -> Self {
        let mut catalog = Catalog::new(Format::Safetensors);
        let mut tensors = Vec::new();
        for (key, tensor, alias_of) in dict.entries() {
            let blob = alias_of.map_or(tensors.len(), |first| catalog.entries[first].view.blob);
            tensors.extend(alias_of.is_none().then(|| tensor.clone()));
            catalog.entries.push(Entry { key: key.into(), view: whole(blob, tensor), alias_of });
        }
        catalog.values.extend(dict.values.clone());
        (catalog.settings, catalog.metadata) = (dict.settings.clone(), dict.metadata().clone());
        Self {
            name: "the state dict".into(),
            catalog: catalog.into(),
            tensors: Some(tensors.into()),
            foreign_values: dict.foreign_values,
        }
    }
}

fn whole(blob: usize, tensor: &AnyTensor) -> View {
    let (dtype, shape) = (tensor.dtype(), tensor.shape().into());
    View { blob, offset: 0, dtype, shape, strides: None, big_endian: false }
}

impl Opened {
    /// The name of its set's index, if it is a single file that is named as a shard.
    pub fn index(&self) -> Option<String> {
        let path = Path::new(&*self.name);
        let index = index_of_shard(path.file_name()?.to_str()?)?;
        (self.catalog.inputs.len() == 1 && path.is_file()).then(|| index.display().to_string())
    }

    /// The folder that holds it, unless it is in memory.
    pub fn folder(&self) -> Option<&Path> {
        let path = Path::new(&*self.name);
        if path.is_dir() { Some(path) } else { path.parent().filter(|_| path.is_file()) }
    }

    /// Fails if a job needs a tensor that has no data.
    pub fn check_filled(&self, jobs: &[Job<'_>]) -> Result<()> {
        let Some(tensors) = &self.tensors else { return Ok(()) };
        jobs.iter().try_for_each(|job| {
            let mut filled = job.recipe.views().map(|view| tensors[view.blob].buffer());
            filled.try_for_each(|buffer| buffer.map(drop).map_err(|e| e.at(job.key).context(self)))
        })
    }

    /// A catalog for readers that go a piece at a time. A state dict's tensors stay where they are.
    pub fn readable(&self) -> Arc<Catalog> {
        match &self.tensors {
            Some(tensors) => Arc::new(catalog_of(tensors)),
            None => self.catalog.clone(),
        }
    }

    /// The one element of each tensor, all of which have no axes. Of a tie, it is read once.
    pub fn read_scalars(&self, tensors: &[(&str, &Recipe<'_>)]) -> Result<Vec<Plain>> {
        let (mut jobs, mut job_of_view) = (Vec::new(), HashMap::new());
        let mut places = Vec::with_capacity(tensors.len());
        for &(key, recipe) in tensors {
            places.push(*job_of_view.entry(recipe.first_view()).or_insert_with(|| {
                jobs.push(Job { key, recipe, dtype: recipe.dtype(), device: Device::CPU });
                jobs.len() - 1
            }));
        }
        self.check_filled(&jobs)?;
        let read = self.read(&jobs, &Observer::default())?;
        places.into_iter().map(|job| plain::from_scalar(&read[job])).collect()
    }

    /// The tensor of each job, in order.
    pub fn read(&self, jobs: &[Job<'_>], observer: &Observer) -> Result<Vec<AnyTensor>> {
        let Some(tensors) = &self.tensors else { return read_all(&self.catalog, jobs, observer) };
        let unchanged = |job: &Job<'_>| {
            let Recipe::View(view) = job.recipe else { return None };
            let tensor = &tensors[view.blob];
            (job.dtype == view.dtype && **view == whole(view.blob, tensor))
                .then_some((tensor, job.device))
        };
        let kept: Vec<_> = jobs.iter().filter_map(unchanged).collect();
        let changed: Vec<_> = jobs.iter().filter(|job| unchanged(job).is_none()).copied().collect();

        // What is copied comes first in the progress, and what is shared takes no time.
        let copied = kept.iter().filter_map(|&(tensor, device)| tensor.to_copy(device));
        let copied: u64 = copied.map(|buffer| buffer.len() as u64).sum();
        let total = copied + total_bytes(&changed)?;
        let mut kept = AnyTensor::relocate(&kept, &observer.part(0, total))?.into_iter();
        let mut changed = match &changed[..] {
            [] => Vec::new().into_iter(),
            jobs => {
                let catalog = catalog_of(&on_host(tensors, jobs)?);
                read_all(&catalog, jobs, &observer.part(copied, total))?.into_iter()
            }
        };
        let next = |job| if unchanged(job).is_some() { kept.next() } else { changed.next() };
        Ok(jobs.iter().filter_map(next).collect())
    }
}

/// A catalog with one blob for each tensor. That of a lazy tensor is empty.
fn catalog_of(tensors: &[AnyTensor]) -> Catalog {
    let mut catalog = Catalog::new(Format::Safetensors);
    for (n, tensor) in tensors.iter().enumerate() {
        let input = match tensor.buffer() {
            Ok(buffer) => Input::from_buffer(buffer.clone()),
            Err(_) => Input::from_bytes(Arc::new([])),
        };
        catalog.blobs.push(Blob { input: n, ..Blob::stored(0, input.len()) });
        catalog.inputs.push(input);
    }
    catalog
}

/// `tensors`, with those that the jobs need on the host: [`read_all`] cannot read from a device.
fn on_host(tensors: &[AnyTensor], jobs: &[Job<'_>]) -> Result<Vec<AnyTensor>> {
    let needed = jobs.iter().flat_map(|job| job.recipe.views()).map(|view| view.blob);
    let away: BTreeSet<_> = needed.filter(|&n| !tensors[n].device().is_host()).collect();
    let wanted: Vec<_> = away.iter().map(|&n| (&tensors[n], Device::CPU)).collect();
    let mut tensors = tensors.to_vec();
    for (n, copy) in away.into_iter().zip(AnyTensor::relocate(&wanted, &Observer::default())?) {
        tensors[n] = copy;
    }
    Ok(tensors)
}

impl fmt::Display for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({} keys)", self.catalog.entries.len())
    }
}
