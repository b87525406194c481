//! Everything that a [`Load`] offers, for those who take it all and have no model to fit.

use std::borrow::Cow;

use super::Load;
use super::mismatch::Mismatch;
use super::offers::{Offer, Offers};
use crate::catalog::read::Job;
use crate::catalog::{Catalog, Skipped};
use crate::device::Device;
use crate::error::{Quoted, Result, bail};
use crate::value::Plain;

pub(crate) struct Listing<'a> {
    pub catalog: &'a Catalog,
    /// One for each distinct tensor, to the CPU in its stored dtype and under its first key.
    pub jobs: Vec<Job<'a>>,
    offers: &'a Offers<'a>,
    job_of_id: Vec<usize>,
    pub values: Vec<(&'a str, &'a Plain)>,
    skipped: Vec<(Cow<'a, str>, &'a Skipped)>,
}

impl<'a> Listing<'a> {
    /// Every key in order, with the index of its job.
    pub fn keys(&self) -> impl Iterator<Item = (&'a str, usize)> {
        self.offers.unconsumed().map(|(key, offer)| (key, self.job_of_id[offer.id]))
    }

    pub fn settings(&self) -> impl Iterator<Item = (&'a str, &'a Plain)> {
        self.offers.settings.iter().map(|(key, setting)| (&**key, setting))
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
        let catalog = self.origin.open()?;
        let mut mismatch = Mismatch::default();
        let offers = Offers::new(self, &catalog, &mut mismatch)?;
        mismatch.into_result(format_args!("the options do not fit {catalog}"))?;
        let is_empty = catalog.entries.is_empty() && catalog.values.is_empty();
        if offers.tensors.is_empty() && offers.values.is_empty() && !is_empty {
            bail!(Mismatch, "the options leave no tensor and no whole value of {catalog}");
        }

        let values = offers.values.iter().map(|(key, &value)| (&**key, value)).collect();
        const NONE: usize = usize::MAX;
        let (mut jobs, mut job_of_id) =
            (Vec::with_capacity(offers.tensors.len()), vec![NONE; offers.ids]);
        for (key, Offer { recipe, id, .. }) in offers.unconsumed() {
            if job_of_id[*id] == NONE {
                job_of_id[*id] = jobs.len();
                jobs.push(Job { key, recipe, dtype: recipe.dtype(), device: Device::CPU });
            }
        }
        let skipped = self.skipped(&catalog);
        take(Listing { catalog: &catalog, jobs, offers: &offers, job_of_id, values, skipped })
    }
}
