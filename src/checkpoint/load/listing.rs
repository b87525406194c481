//! Everything that a [`Load`] offers, for those who take it all and have no model to fit.

use std::borrow::Cow;

use super::Load;
use super::mismatch::Mismatch;
use super::offers::{Offer, Offers};
use super::origin::Opened;
use crate::checkpoint::catalog::Skipped;
use crate::checkpoint::plain::Plain;
use crate::checkpoint::read::Job;
use crate::device::Device;
use crate::error::{Quoted, Result, bail};
use crate::memory::list_of;
use crate::tree::Setting;

pub(crate) struct Listing<'a> {
    pub opened: &'a Opened,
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

    pub fn settings(&self) -> impl Iterator<Item = (&'a str, Setting)> {
        self.offers.settings.iter().map(|(key, &setting)| (&**key, setting))
    }

    /// Fails if a copy of the listing would lack tensor data, and warns of other objects.
    pub fn expect_readable(&self) -> Result<()> {
        let mut lost = self.skipped.iter().filter(|(_, skipped)| skipped.is_tensor);
        if let Some((key, Skipped { kind, .. })) = lost.next() {
            let (opened, key, kind) = (self.opened, Quoted(key), Quoted(kind));
            let others = match lost.count() {
                0 => String::new(),
                more => format!(", nor can {more} more"),
            };
            bail!(
                Format,
                "{opened}: {key} cannot be read, being a {kind}{others}; `ignore` it to do without"
            );
        }
        for (key, Skipped { kind, .. }) in &self.skipped {
            log::warn!("{}: passing over {}, a {}", self.opened, Quoted(key), Quoted(kind));
        }
        Ok(())
    }
}

impl Load {
    /// Opens the checkpoint and lends `take` its contents, less the keys that a source consumed.
    pub(in crate::checkpoint) fn list<T>(
        &self,
        take: impl FnOnce(Listing<'_>) -> Result<T>,
    ) -> Result<T> {
        let opened = self.origin.open()?;
        let mut mismatch = Mismatch::default();
        let offers = Offers::new(self, &opened, &mut mismatch)?;
        mismatch.into_result(format_args!("the options do not fit {opened}"))?;
        let is_empty = opened.catalog.entries.is_empty() && opened.catalog.values.is_empty();
        if offers.tensors.is_empty() && offers.values.is_empty() && !is_empty {
            bail!(Mismatch, "the options leave no tensor and no whole value of {opened}");
        }

        let values = offers.values.iter().map(|(key, &value)| (&**key, value)).collect();
        const NONE: usize = usize::MAX;
        let (mut jobs, mut job_of_id) = (list_of(offers.tensors.len()), vec![NONE; offers.ids]);
        for (key, Offer { recipe, id, .. }) in offers.unconsumed() {
            if job_of_id[*id] == NONE {
                job_of_id[*id] = jobs.len();
                jobs.push(Job { key, recipe, dtype: recipe.dtype(), device: Device::CPU });
            }
        }
        let skipped = self.skipped(&opened.catalog);
        take(Listing { opened: &opened, jobs, offers: &offers, job_of_id, values, skipped })
    }
}
