//! Everything that a [`Load`] offers, for those who take it all and have no model to fit.

use std::borrow::Cow;

use super::Load;
use super::expansion::Expanded;
use super::mismatch::Mismatch;
use super::selection::Selection;
use crate::catalog::read::{Job, Recipe, download, total_bytes};
use crate::catalog::{Catalog, Skipped};
use crate::device::Device;
use crate::dtype::DType;
use crate::engine::Observer;
use crate::error::{Quoted, Result, bail};
use crate::value::{Nesting, Plain};

pub(crate) struct Listing<'a> {
    pub catalog: &'a Catalog,
    /// One for each distinct tensor, to the CPU in its stored dtype and under its first key.
    pub jobs: Vec<Job<'a>>,
    load: &'a Load,
    selection: &'a Selection<'a>,
    job_of_tensor: Vec<usize>,
    pub values: Vec<(&'a str, &'a Plain)>,
    skipped: Vec<(Cow<'a, str>, &'a Skipped)>,
}

impl<'a> Listing<'a> {
    /// Every key in order, with the index of its job.
    pub fn keys(&self) -> impl Iterator<Item = (&'a str, usize)> {
        self.selection.unconsumed().map(|(key, tensor)| (key, self.job_of_tensor[tensor]))
    }

    pub fn settings(&self) -> impl Iterator<Item = (&'a str, &'a Plain)> {
        self.selection.settings.iter().map(|(key, setting)| (&**key, setting))
    }

    pub fn nesting(&self) -> Nesting {
        self.catalog.nesting.renamed(|key| self.load.renamed(key).map(Cow::into_owned))
    }

    /// Downloads what is worth it, and gives the observer of the reading that follows.
    pub fn download(&self, observer: &Observer) -> Result<Observer> {
        download(self.catalog, &self.jobs, (observer, total_bytes(&self.jobs)?))
    }

    /// Whether each weight that is stored as codes and scales is listed by its real values.
    pub fn is_expanded(&self) -> bool {
        let weights = &self.catalog.quantized.weights;
        let is_computed = |job: &&Job<'_>| matches!(job.recipe, Recipe::Computed(_));
        !weights.is_empty() && self.jobs.iter().filter(is_computed).count() >= weights.len()
    }

    /// Fails if a copy of the listing would lack tensor data, and warns of other objects.
    pub fn expect_readable(&self) -> Result<()> {
        let mut lost = self.skipped.iter().filter(|(_, skipped)| skipped.is_tensor);
        if let Some((key, Skipped { kind, .. })) = lost.next() {
            let (catalog, key, kind) = (self.catalog, Quoted(key), Quoted(kind));
            let others = match lost.count() {
                0 => String::new(),
                more => format!(", nor can {more} more"),
            };
            bail!(
                Format,
                "{catalog}: {key} cannot be read, being a {kind}{others}; `ignore` it to do without"
            );
        }
        for (key, Skipped { kind, .. }) in &self.skipped {
            log::warn!("{}: passing over {}, a {}", self.catalog, Quoted(key), Quoted(kind));
        }
        Ok(())
    }
}

impl Load {
    /// Opens the checkpoint and lends `take` its contents, less the keys that a source consumed.
    pub(crate) fn list<T>(&self, take: impl FnOnce(Listing<'_>) -> Result<T>) -> Result<T> {
        self.observer.watch(|| self.list_in(&*self.open()?, take))
    }

    fn list_in<T>(
        &self,
        catalog: &Catalog,
        take: impl FnOnce(Listing<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut mismatch = Mismatch::default();
        if let Some(refusal) = catalog.quantized.refusal().filter(|_| !self.expand.is_empty()) {
            return Err(refusal.context(catalog));
        }
        let expanded = Expanded::for_listing(self, catalog);
        let mut selection = Selection::new(self, catalog, expanded, &mut mismatch)?;
        selection.shard(self, &[])?;
        mismatch.into_result(format_args!("the options do not fit {catalog}"))?;
        let is_empty = catalog.entries.is_empty() && catalog.values.is_empty();
        if selection.tensors.is_empty() && selection.values.is_empty() && !is_empty {
            bail!(Mismatch, "the options leave no tensor and no whole value of {catalog}");
        }

        let values = selection.values.iter().map(|(key, &value)| (&**key, value)).collect();
        const NONE: usize = usize::MAX;
        let (mut jobs, mut job_of_tensor) =
            (Vec::with_capacity(selection.tensors.len()), vec![NONE; selection.tensor_count()]);
        for (key, tensor) in selection.unconsumed() {
            if job_of_tensor[tensor] == NONE {
                job_of_tensor[tensor] = jobs.len();
                let recipe = selection.recipe(tensor);
                let expands = recipe.dtype().block_len() > 1 && self.expand.matches(key);
                let dtype = if expands { DType::F32 } else { recipe.dtype() };
                jobs.push(Job { key, recipe, dtype, device: Device::CPU });
            }
        }
        catalog.check_scaled(jobs.iter())?;
        let skipped = self.skipped(catalog);
        take(Listing {
            catalog,
            jobs,
            load: self,
            selection: &selection,
            job_of_tensor,
            values,
            skipped,
        })
    }
}
