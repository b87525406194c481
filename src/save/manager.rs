//! The checkpoints of one run.
//!
//! Each says in its own metadata that it is the manager's, and what its metric was. So there is no
//! list beside them that a kill could leave out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use super::{Save, SaveHandle};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::format::TooNew;
use crate::load::{Checkpoint, Load, Resize};
use crate::memory::lock;
use crate::path::index;
use crate::store::{GivenPath, Index};
use crate::tree::DeviceResident;

/// The name of that metadata. Its value is `metric=` and a number, or `metric=none`.
const MARK: &str = "checkpoint_manager";

/// Which way a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Better {
    /// As for a loss.
    Lower,
    /// As for an accuracy.
    Higher,
}

/// Saves a run in the background, as `step-N.safetensors` in a folder or a bucket, and resumes it.
///
/// It removes an old checkpoint only once a new one is safe, and only if a manager wrote it. One
/// manager at a time may save to a folder.
///
/// ```
/// use paramtree::{Better, CheckpointManager, Param, ndarray::array};
///
/// # let folder = tempfile::tempdir()?;
/// let mut model = Param::from(array![0.0_f32]);
/// let mut saves = CheckpointManager::new(&folder).keep_last(2).keep_best(1, Better::Lower);
/// let start = saves.resume(&mut model)?.unwrap_or(0);
/// for (step, loss) in (start + 1..).zip([0.9, 0.2, 0.4, 0.5, 0.6]) {
///     saves.save(&model, step, loss)?;
/// }
/// assert_eq!(saves.steps()?, [2, 4, 5]);
/// assert_eq!(saves.best()?, Some(2));
/// # Ok::<(), paramtree::Error>(())
/// ```
#[must_use]
pub struct CheckpointManager {
    run: Run,
    options: Box<dyn Fn(Save) -> Save + Send + Sync>,
    saving: Option<SaveHandle>,
}

#[derive(Clone)]
struct Run {
    folder: PathBuf,
    last: usize,
    best: Option<(usize, Better)>,
    /// The metric of each whole checkpoint that has been opened so far.
    known: Arc<Mutex<BTreeMap<u64, Option<f64>>>>,
}

impl CheckpointManager {
    /// A manager for a folder or a URL. It keeps every checkpoint unless it is told otherwise.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        let run = Run {
            folder: folder.as_ref().into(),
            last: usize::MAX,
            best: None,
            known: Arc::default(),
        };
        Self { run, options: Box::new(|save| save), saving: None }
    }

    /// Keeps this many of the newest checkpoints, and always one.
    pub fn keep_last(mut self, count: usize) -> Self {
        self.run.last = count.max(1);
        self
    }

    /// Keeps this many of those with the best metric too. A NaN is never the best.
    pub fn keep_best(mut self, count: usize, better: Better) -> Self {
        self.run.best = Some((count, better));
        self
    }

    /// Has `options` change each [`Save`], to shard it, say.
    pub fn options(mut self, options: impl Fn(Save) -> Save + Send + Sync + 'static) -> Self {
        self.options = Box::new(options);
        self
    }

    /// Starts to save `tree` as it is now. `metric` is a number or `None`.
    ///
    /// It first waits for the save before, and returns the error of that. A step below the newest is
    /// an error too: the folder then belongs to a run that was not resumed.
    pub fn save(
        &mut self,
        tree: &impl DeviceResident,
        step: u64,
        metric: impl Into<Option<f64>>,
    ) -> Result<()> {
        self.wait()?;
        let (run, found) = (self.run.clone(), self.run.scan()?);
        if let Some((newest, _)) =
            found.whole.last_key_value().filter(|&(&newest, _)| newest > step)
        {
            let folder = GivenPath::new(&run.folder);
            bail!(
                InvalidInput,
                "{folder} has step {newest} already; resume from it, or save step {step} to another folder"
            );
        }
        let metric = metric.into().map_or("none".into(), |metric| metric.to_string());
        let is_ours = found.whole.contains_key(&step) || found.damaged.contains_key(&step);
        let save = (self.options)(Save::new(run.path(step))).overwrite(is_ours);
        lock(&run.known).remove(&step);
        self.saving = Some(
            save.metadata(MARK, format!("metric={metric}"))
                .in_background(tree, move || run.prune())?,
        );
        Ok(())
    }

    /// Waits for the last save, and gives its result. Dropping the manager waits too.
    pub fn wait(&mut self) -> Result<()> {
        self.saving.take().map_or(Ok(()), SaveHandle::wait)
    }

    /// Loads the newest whole checkpoint and gives its step, or `None` if the run is new.
    ///
    /// Containers [grow](Load::grow) for what the checkpoint has, such as state that is made on first
    /// use, but lose nothing. A damaged checkpoint is passed over with a warning, unless all are.
    pub fn resume(&mut self, tree: &mut impl DeviceResident) -> Result<Option<u64>> {
        self.wait()?;
        let Found { whole, mut damaged, .. } = self.run.scan()?;
        let Some((&step, _)) = whole.last_key_value() else {
            return damaged.pop_last().map_or(Ok(None), |(_, error)| Err(error));
        };
        damaged
            .range(step..)
            .for_each(|(_, error)| log::warn!("resuming from step {step}: {error}"));
        let mut load = Load::new(self.path(step));
        load.resize = Some(Resize::Add);
        tree.load(load).map(|_| Some(step))
    }

    /// The steps of the whole checkpoints, in order.
    pub fn steps(&mut self) -> Result<Vec<u64>> {
        self.wait()?;
        Ok(self.run.scan()?.whole.into_keys().collect())
    }

    /// The step with the best metric, as [`keep_best`](Self::keep_best) has it. Without that, `None`.
    pub fn best(&mut self) -> Result<Option<u64>> {
        self.wait()?;
        Ok(self.run.by_merit(&self.run.scan()?).first().copied())
    }

    /// Where the checkpoint of `step` is, to load it.
    pub fn path(&self, step: u64) -> PathBuf {
        self.run.path(step)
    }
}

#[derive(Default)]
struct Found {
    whole: BTreeMap<u64, Option<f64>>,
    damaged: BTreeMap<u64, Error>,
    /// The shards that have no index, because their removal was interrupted.
    orphans: Vec<String>,
}

impl Run {
    fn path(&self, step: u64) -> PathBuf {
        self.folder.join(format!("step-{step}.safetensors"))
    }

    fn scan(&self) -> Result<Found> {
        let is_absent = |error: &Error| {
            error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::NotFound)
        };
        let given = GivenPath::new(&self.folder);
        let files = match given.connect().and_then(|folder| folder.list()) {
            Err(error) if is_absent(&error) => Vec::new(),
            listed => listed.map_err(|error| error.context(format_args!("cannot list {given}")))?,
        };
        let (mut steps, mut shards) = (BTreeSet::new(), Vec::new());
        for name in files.iter().map(|file| file.name()) {
            let rest = name.strip_prefix("step-").unwrap_or_default();
            let (digits, ending) = rest.split_at(rest.find(['.', '-']).unwrap_or(0));
            match (index(digits), ending) {
                (Some(step), ".safetensors" | ".safetensors.index.json") => _ = steps.insert(step),
                (Some(step), _) if ending.contains("-of-") => shards.push((step, name)),
                _ => {}
            }
        }
        let orphans = shards.into_iter().filter(|(step, _)| !steps.contains(step));
        let mut found =
            Found { orphans: orphans.map(|(_, name)| name).collect(), ..Found::default() };
        for step in steps {
            let known = lock(&self.known).get(&step).copied();
            match known.map_or_else(|| metric_of(&self.path(step)), |metric| Ok(Some(metric))) {
                Ok(metric) => found.whole.extend(metric.map(|metric| (step, metric))),
                Err(error) if error.downcast_ref::<TooNew>().is_some() => return Err(error),
                Err(error) if error.kind() == ErrorKind::Format || is_absent(&error) => {
                    _ = found.damaged.insert(step, error)
                }
                Err(error) => return Err(error),
            }
        }
        lock(&self.known).clone_from(&found.whole);
        Ok(found)
    }

    /// The steps that have a metric, the best first. Of equals, the earlier is better.
    fn by_merit(&self, found: &Found) -> Vec<u64> {
        let Some((_, better)) = self.best else { return Vec::new() };
        let sign = if better == Better::Lower { 1.0 } else { -1.0 };
        let costs = found.whole.iter().filter_map(|(&step, &metric)| Some((step, sign * metric?)));
        let mut costs: Vec<_> = costs.filter(|(_, cost)| !cost.is_nan()).collect();
        costs.sort_by(|a, b| a.1.total_cmp(&b.1));
        costs.into_iter().map(|(step, _)| step).collect()
    }

    fn prune(&self) -> Result<()> {
        let (found, folder) = (self.scan()?, GivenPath::new(&self.folder).connect()?);
        let best = self.by_merit(&found).into_iter().take(self.best.map_or(0, |(count, _)| count));
        let kept: BTreeSet<_> =
            found.whole.keys().rev().take(self.last).copied().chain(best).collect();
        let mut shards = found.orphans;
        for step in found.whole.keys().filter(|step| !kept.contains(step)) {
            let file = folder.join(format!("step-{step}.safetensors"));
            let index = file.with(Index::beside(file.as_path()));
            if index.is_file() {
                let listed = Index::read(&index.open()?)?.weight_map.into_values();
                shards.extend(
                    listed
                        .filter(|name| name.starts_with(&format!("step-{step}-")))
                        .collect::<BTreeSet<_>>(),
                );
                index.remove()?;
            }
            file.remove()?;
        }
        shards.retain(|name| metric_of(&self.folder.join(name)).is_ok_and(|it| it.is_some()));
        shards.iter().try_for_each(|name| folder.join(name).remove())
    }
}

/// `None` if no manager wrote the file.
fn metric_of(path: &Path) -> Result<Option<Option<f64>>> {
    let checkpoint = Checkpoint::open(path)?;
    let mark = checkpoint.metadata().get(MARK).and_then(|mark| mark.strip_prefix("metric="));
    Ok(mark.map(|metric| metric.parse().ok()))
}

impl fmt::Debug for CheckpointManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CheckpointManager").field(&GivenPath::new(&self.run.folder)).finish()
    }
}
