//! Matching a tree with what a checkpoint offers, before any tensor is read.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;

use super::mismatch::{Key, Mismatch};
use super::selection::Selection;
use super::values::{Values, check_types};
use super::{Load, LoadReport};
use crate::catalog::Catalog;
use crate::catalog::read::{Job, total_bytes};
use crate::dtype::{Shape, can_cast};
use crate::error::{Result, bail};
use crate::format::index_of_shard;
use crate::tensor::AnyTensor;
use crate::tree::{DeviceResident, Inventory, Item, LeafId, Names, saved_keys};
use crate::value::Plain;

/// All that a load will do. It holds none of the tree's data.
#[derive(Default)]
pub(super) struct Plan<'a> {
    pub jobs: Vec<Job<'a>>,
    /// The leaf of each job.
    pub ids: Vec<LeafId>,
    /// Tensors that are stored apart and tied in the model.
    pub must_agree: Vec<[Job<'a>; 2]>,
    /// The leaves on `disk`, which are read later.
    pub deferred: Vec<(LeafId, Job<'a>)>,
    /// By the first path of their field.
    pub values: HashMap<String, Plain>,
    pub report: LoadReport,
}

impl<'a> Plan<'a> {
    /// Fails with everything that does not fit, and what `mismatch` holds already.
    pub fn new(
        load: &'a Load,
        catalog: &'a Catalog,
        selection: &'a Selection<'a>,
        mismatch: Mismatch,
        tree: &(impl DeviceResident + ?Sized),
        inventory: Inventory<()>,
    ) -> Result<Self> {
        let leaves = inventory.leaves.len();
        let mut planner = Planner {
            load,
            catalog,
            selection,
            mismatch,
            used: vec![false; selection.tensor_count()],
            fields: BTreeSet::new(),
            plan: Self {
                jobs: Vec::with_capacity(leaves),
                ids: Vec::with_capacity(leaves),
                ..Self::default()
            },
        };
        planner.plan.report.loaded = Vec::with_capacity(leaves);
        inventory.leaves.into_iter().try_for_each(|item| planner.match_leaf(item))?;
        let values = Values::new(load, catalog, selection);
        for (key, own) in inventory.declared.settings {
            planner.check_setting(&values, key, own)?;
        }
        if !inventory.values.is_empty() {
            let mut fields = inventory.values.into_iter();
            fields.try_for_each(|(names, ())| planner.match_field(&values, names))?;
            check_types(tree, &planner.plan.values, &mut planner.mismatch)?;
        }
        planner.find_unused();
        planner.finish()
    }
}

struct Planner<'a> {
    load: &'a Load,
    catalog: &'a Catalog,
    selection: &'a Selection<'a>,
    mismatch: Mismatch,
    /// By tensor, so that using one key of a stored tie uses all.
    used: Vec<bool>,
    /// The keys of the `persistent` fields, and of the settings that a plain value answers.
    fields: BTreeSet<String>,
    plan: Plan<'a>,
}

impl<'a> Planner<'a> {
    fn match_leaf(&mut self, item: Item) -> Result<()> {
        let (dtype, device) = (item.tensor.dtype(), item.device_to_fill());
        let Item { id, mut names, tensor, .. } = item;
        let mut first = None::<Job<'a>>;
        let mut fits = true;
        for key in saved_keys(&names) {
            let Some((key, stored)) = self.selection.tensor(key) else { continue };
            self.used[stored] = true;
            let recipe = self.selection.recipe(stored);
            let dtype = if tensor.takes_any_dtype() {
                first.map_or(recipe.dtype(), |it| it.dtype)
            } else {
                dtype
            };
            let job = Job { key, recipe, dtype, device };
            // The first key of a tie settles the shape of a leaf that has none.
            let shape = first.map(|first| first.recipe.shape()).filter(|_| !tensor.has_shape());
            fits &= self.check(job, &tensor, shape);
            match first {
                Some(first) if first.recipe != job.recipe => {
                    self.plan.must_agree.push([first, job]);
                }
                _ => first = first.or(Some(job)),
            }
        }
        let Some(job) = first else {
            let transient = names.iter().filter(|name| name.transient).map(|name| &*name.path);
            let stored = transient.filter(|key| self.selection.tensors.contains_key(*key));
            self.mismatch.transient.extend(stored.map(String::from));
            self.miss(&names, tensor.has_shape().then(|| tensor.shape().into()));
            return Ok(());
        };
        if !fits {
            return Ok(());
        }

        let Plan { jobs, ids, deferred, report, .. } = &mut self.plan;
        // Where the leaf's own path is the key, it saves a copy.
        let own = names.iter_mut().find(|name| name.path == job.key);
        let path = own.map_or_else(|| job.key.into(), |name| std::mem::take(&mut name.path));
        if tensor.is_offloaded() {
            report.offloaded.push(path);
            deferred.push((id, job));
            return Ok(());
        }
        if job.recipe.dtype() != job.dtype {
            report.casts.push((report.loaded.len(), job.recipe.dtype(), job.dtype));
        }
        report.loaded.push(path);
        jobs.push(job);
        ids.push(id);
        Ok(())
    }

    /// Whether the job fits `leaf`, which must have `settled` for its shape if that is given.
    fn check(
        &mut self,
        Job { key, recipe, dtype: to, .. }: Job<'_>,
        leaf: &AnyTensor,
        settled: Option<&[usize]>,
    ) -> bool {
        let (shape, from) = (recipe.shape(), recipe.dtype());
        let mut reasons = Vec::new();
        if !settled.map_or_else(|| leaf.accepts(shape), |settled| settled == shape) {
            let own = match (settled, leaf.rank()) {
                (None, Some(rank)) if !leaf.has_shape() => format!("rank {rank}"),
                _ => format!("{:?}", settled.unwrap_or(leaf.shape())),
            };
            reasons.push(format!("stored with shape {shape:?}, and the model has {own}"));
            if let ([outer @ .., a, b], [own @ .., c, d]) = (shape, leaf.shape())
                && (outer, a, b) == (own, d, c)
                && !self.load.transpose.matches(key)
            {
                self.mismatch.transposed.push(key.into());
            }
        }
        if !can_cast(from, to) {
            reasons.push(format!("stored as {from}, which cannot be cast to the model's {to}"));
        } else if from != to && self.load.exact {
            reasons.push(format!("stored as {from}, and the model has {to}"));
            self.mismatch.inexact = true;
        }
        if !reasons.is_empty() {
            self.mismatch.unfit(key, reasons.join("; "));
        }
        reasons.is_empty()
    }

    /// Takes note that the checkpoint has none of `names`.
    fn miss(&mut self, names: &Names, shape: Option<Shape>) {
        let Some(key) = saved_keys(names).next().map(String::from) else { return };
        if names.len() > 1 {
            let others = saved_keys(names).skip(1).map(String::from);
            self.mismatch.ties.insert(key.clone(), others.collect());
        }
        if saved_keys(names).any(|key| self.load.allow_missing.matches(key)) {
            self.plan.report.missing.push(key);
        } else {
            self.mismatch.missing.push(Key { name: key, shape });
        }
    }

    fn match_field(&mut self, values: &Values<'_>, names: Names) -> Result<()> {
        let mut found = None::<(&str, Plain)>;
        for key in saved_keys(&names) {
            self.fields.insert(key.to_string());
            if let Some(selected) = self.selection.tensors.get(key) {
                self.used[selected.tensor] = true;
                let recipe = self.selection.recipe(selected.tensor);
                if !self.catalog.is_value(recipe) {
                    let shape = recipe.shape();
                    let reason = format!("stored with shape {shape:?}, and the model has a value");
                    self.mismatch.unfit(key, reason);
                }
            }
            match (values.find(key, &mut self.used)?, &found) {
                (Some(value), None) => found = Some((key, value)),
                // Text compares floats by their bits.
                (Some(value), Some((first, kept))) if value.to_text() != kept.to_text() => {
                    self.mismatch.disagree(key, first);
                }
                _ => {}
            }
        }
        match found {
            Some((key, value)) => {
                self.plan.report.loaded.push(key.into());
                self.plan.values.insert(names[0].path.clone(), value);
            }
            None => self.miss(&names, None),
        }
        Ok(())
    }

    /// A load leaves a setting as it is, so it has to be what it was at the save.
    fn check_setting(&mut self, values: &Values<'_>, key: String, own: Plain) -> Result<()> {
        let value = match self.selection.tensors.contains_key(&*key) {
            true => values.find(&key, &mut self.used)?,
            false => values.plain(&key),
        };
        let value = value.filter(Plain::is_setting);
        let stored = self.selection.settings.get(&*key).or(value.as_ref());
        if let Some(stored) = stored.filter(|stored| !own.agrees_with(stored)) {
            let (stored, own) = (stored.in_digits_of(&own), own.in_digits_of(&own));
            self.mismatch.unfit(&key, format!("saved as {stored}, and the model has {own}"));
            self.mismatch.settings.push(key.clone());
        }
        self.fields.extend(value.map(|_| key));
        Ok(())
    }

    fn find_unused(&mut self) {
        let (load, selection) = (self.load, self.selection);
        for selected in selection.tensors.values().filter(|selected| selected.consumed) {
            self.used[selected.tensor] = true;
        }
        let tensors = selection.tensors.iter().filter(|(_, selected)| !self.used[selected.tensor]);
        let tensors = tensors.map(|(key, selected)| {
            let recipe = selection.recipe(selected.tensor);
            (key, (!self.catalog.is_short_array(recipe)).then(|| recipe.shape().into()))
        });
        let values = selection.values.keys().filter(|key| !overlaps(&self.fields, key));
        for (key, shape) in tensors.chain(values.map(|key| (key, None))) {
            if (shape.is_none() && self.catalog.has_python_values) || load.allow_unused.matches(key)
            {
                self.plan.report.unused.push(key.to_string());
            } else {
                self.mismatch.unused.push(Key { name: key.to_string(), shape });
            }
        }
    }

    fn finish(self) -> Result<Plan<'a>> {
        let Self { load, catalog, selection, mut mismatch, used, mut plan, .. } = self;
        let ignored = selection.ignored.iter();
        plan.report.ignored = ignored.map(|key| key.to_string()).collect();
        plan.report.skipped = catalog.skipped.clone();
        let skipped = load.skipped(catalog);
        let lost =
            skipped.iter().filter(|(key, it)| it.is_tensor && !load.allow_unused.matches(key));
        mismatch.lost = lost.map(|(key, it)| (key.to_string(), it.kind.clone())).collect();
        if !mismatch.is_empty() {
            mismatch.explain_missing(&skipped);
            let used = selection.tensors.iter().filter(|(_, selected)| used[selected.tensor]);
            mismatch.used = used.map(|(key, _)| key.to_string()).collect();
            mismatch.used.extend(plan.values.keys().cloned());
            mismatch.optional = std::mem::take(&mut plan.report.missing);
            mismatch.index = index_beside(catalog);
            mismatch.ignored = std::mem::take(&mut plan.report.ignored);
        }
        let fitted = mismatch.into_result(format_args!("{catalog} does not fit the model"));
        if let (Err(misfit), Some(refusal)) = (&fitted, catalog.quantized.refusal()) {
            bail!(Format, "{catalog}: {refusal}\n{misfit}");
        }
        fitted?;
        catalog.check_scaled(plan.jobs.iter().chain(plan.deferred.iter().map(|(_, job)| job)))?;
        plan.report.bytes = total_bytes(&plan.jobs)?;
        Ok(plan)
    }
}

/// The name of its set's index, if the catalog is of a single file that is named as a shard.
fn index_beside(catalog: &Catalog) -> Option<String> {
    let path =
        catalog.path.as_ref().filter(|path| catalog.inputs.len() == 1 && !path.is_folder())?;
    Some(index_of_shard(&path.name())?.display().to_string())
}

/// Whether the value at `key` is one of `fields`, holds one, or is a part of one.
fn overlaps(fields: &BTreeSet<String>, key: &str) -> bool {
    let inner = if key.is_empty() { String::new() } else { format!("{key}.") };
    let mut after = fields.range::<str, _>((Bound::Included(&*inner), Bound::Unbounded));
    let mut outer = key.match_indices('.').map(|(dot, _)| &key[..dot]).chain([key, ""]);
    outer.any(|key| fields.contains(key)) || after.next().is_some_and(|f| f.starts_with(&inner))
}
