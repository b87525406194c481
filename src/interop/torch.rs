//! PyTorch's optimizer state, which numbers the parameters that we know by their paths.

use std::collections::{BTreeMap, HashMap, HashSet};

use ndarray::arr0;

use crate::error::{Quoted, Result, bail, err};
use crate::load::Load;
use crate::path::index;
use crate::state_dict::StateDict;
use crate::tensor::Role;
use crate::tree::{DeviceResident, Inventory};
use crate::value::{self, Container, Plain};

const GROUPS: &str = "param_groups";
const NAMES: &str = "param_names";
const STEP: &str = "step";

/// Which parameters a PyTorch optimizer was given, group by group and in its order. It turns that
/// optimizer's `state_dict()` into keys by path, and back.
///
/// | PyTorch | Here |
/// |---|---|
/// | `state[3]["exp_avg"]` | `exp_avg.head.weight`: a tree for each kind of state |
/// | `state[3]["step"]` | The value `step`. If the parameters' steps differ, `step.head.weight`. |
/// | `param_groups` | The value `param_groups`: a list of maps, less `params` and `param_names` |
///
/// ```
/// use std::collections::BTreeMap;
///
/// use paramtree::{DeviceResident, Param, ParamGroups, StateDict, ndarray::array};
///
/// #[derive(DeviceResident, Default)]
/// struct Sgd {
///     momentum_buffer: StateDict,
///     #[resident(persistent)]
///     param_groups: Vec<BTreeMap<String, f64>>,
/// }
///
/// let model = vec![Param::from(array![1.0_f32]); 2];
/// let param_groups = vec![[("lr".into(), 0.1)].into()];
/// let mut sgd = Sgd { momentum_buffer: model.zeros_like_parameters()?, param_groups };
///
/// let groups = ParamGroups::new().group(["1", "0"]);
/// let theirs = groups.to_torch(&sgd)?;
/// assert!(theirs.contains_key("state.0.momentum_buffer"));
/// sgd.load(groups.from_torch(theirs)?)?;
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct ParamGroups(Vec<Vec<String>>);

impl ParamGroups {
    /// No groups yet. [`from_torch`](Self::from_torch) then needs the file to have `param_names`, as
    /// it does if the optimizer was given `named_parameters()`. They stay in each of the `param_groups`,
    /// where [`to_torch`](Self::to_torch) finds them.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a group of the parameters at these paths.
    pub fn group(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.push(paths.into_iter().map(Into::into).collect());
        self
    }

    /// Adds a group of the parameters of a tree or a [`part`](DeviceResident::part), frozen ones too.
    ///
    /// With this you say that its fields are in the order of PyTorch's `parameters()`.
    pub fn group_of(self, tree: &impl DeviceResident) -> Result<Self> {
        let (_still, leaves) = Inventory::of_still_leaves(tree)?;
        Ok(self.group(
            leaves.iter().filter(|it| it.as_leaf().role() == Role::Parameter).map(|it| it.path()),
        ))
    }

    /// Reads an optimizer's state, such as `Load::new(path).select("optimizer")`, under our keys.
    ///
    /// It is an error if the groups' sizes, or the names that the file has, are not these.
    #[allow(clippy::wrong_self_convention, reason = "it mirrors `to_torch`")]
    pub fn from_torch(&self, from: impl Into<Load>) -> Result<StateDict> {
        let theirs = StateDict::read(from)?;
        let mut groups = groups_in(&theirs)?;
        let paths = self.pair(&mut groups)?;
        let path_of = |key: &str| {
            let (number, name) = key.strip_prefix("state.")?.split_once('.')?;
            Some((paths.get(&index(number)?)?, name.to_owned()))
        };
        let stray =
            |key: &str| err!(Mismatch, "{} is no state of a parameter in the groups", Quoted(key));

        let (mut ours, mut steps) = (StateDict::new(), BTreeMap::new());
        for (key, tensor) in &theirs {
            match path_of(key).ok_or_else(|| stray(key))? {
                (path, name) if name == STEP && tensor.len() == 1 => {
                    let step = Plain::from_element(tensor.dtype(), &tensor.to_bytes()?)?;
                    steps.insert(path, value::read::<f64>(&step)?);
                }
                (path, name) => _ = ours.insert(format!("{name}.{path}"), tensor),
            }
        }
        for (key, value) in theirs.plain_values().filter(|(key, _)| key.starts_with("state.")) {
            match path_of(key) {
                Some((path, name)) if name == STEP => _ = steps.insert(path, value::read(value)?),
                Some((path, name)) if *value != Plain::Null => {
                    ours.insert_value(format!("{name}.{path}"), value)?
                }
                _ => {}
            }
        }
        match steps.values().next() {
            Some(&step) if steps.values().any(|&other| other != step) => {
                ours.extend(
                    steps.iter().map(|(path, &step)| (format!("{STEP}.{path}"), arr0(step as f32))),
                );
            }
            step => ours.insert_value(STEP, step.map_or(0, |&step| step as u64))?,
        }
        let groups = groups.into_iter().map(Plain::Map).collect();
        ours.insert_value(GROUPS, Plain::Seq(groups))?;
        ours.has_python_values = true;
        Ok(ours)
    }

    /// The path of each number. It takes the numbers out of `groups`, and the names if it has its own.
    fn pair(&self, groups: &mut [Vec<(Plain, Plain)>]) -> Result<HashMap<u64, String>> {
        if !self.0.is_empty() && self.0.len() != groups.len() {
            bail!(
                Mismatch,
                "the optimizer has {} parameter groups, and {} are given",
                groups.len(),
                self.0.len()
            );
        }
        let mut paths = HashMap::new();
        for (n, group) in groups.iter_mut().enumerate() {
            let mut take =
                |name| group.extract_if(.., |(key, _)| *key == text(name)).next().map(|it| it.1);
            let numbers: Vec<u64> = value::read(&take("params").unwrap_or(Plain::Null))
                .map_err(|it| it.at("params"))?;
            let stored: Option<Vec<String>> = take(NAMES).map(|it| value::read(&it)).transpose()?;
            if let Some(stored) = stored.as_ref().filter(|_| self.0.is_empty()) {
                group.push((text(NAMES), Plain::from_serialize(stored)?));
            }
            let Some(names) = self.0.get(n).or(stored.as_ref()) else {
                bail!(
                    InvalidInput,
                    "the optimizer's parameters have no names; give their order with `ParamGroups::group`"
                );
            };
            if names.len() != numbers.len() {
                bail!(
                    Mismatch,
                    "the optimizer's group {n} has {} parameters, and {} are given",
                    numbers.len(),
                    names.len()
                );
            }
            // Under other names than ours, the user's word settles it.
            let ours: HashSet<_> = self.0.iter().flatten().collect();
            let mut pairs = names.iter().zip(stored.iter().flatten());
            if let Some((given, stored)) =
                pairs.find(|(given, stored)| given != stored && ours.contains(stored))
            {
                bail!(
                    Mismatch,
                    "the optimizer's group {n} has {} where {} is given",
                    Quoted(stored),
                    Quoted(given)
                );
            }
            paths.extend(numbers.into_iter().zip(names.iter().cloned()));
        }
        check_distinct(paths.values()).map(|()| paths)
    }

    /// What PyTorch's `optimizer.load_state_dict` takes. It stays nested wherever it is saved to `.pt`.
    ///
    /// `optimizer` has our keys. Each of its `param_groups` needs all that PyTorch's has no default
    /// for: `lr`, `betas`, `eps` and `weight_decay` for Adam.
    pub fn to_torch(&self, optimizer: &impl DeviceResident) -> Result<StateDict> {
        let ours = optimizer.state_dict()?;
        let names_in = |group: &Vec<(Plain, Plain)>| {
            value::read(&group.iter().find(|(key, _)| *key == text(NAMES))?.1).ok()
        };
        let named = Self(groups_in(&ours)?.iter().map_while(names_in).collect());
        if self.0.is_empty() && !named.0.is_empty() {
            return named.to_torch(optimizer);
        }
        check_distinct(self.0.iter().flatten())?;
        let numbers: HashMap<&str, i128> =
            self.0.iter().flatten().map(|path| &**path).zip(0..).collect();
        let locate = |key: &'_ str| {
            let found = key
                .split_once('.')
                .and_then(|(name, path)| Some((*numbers.get(path)?, name.to_owned())));
            found.ok_or_else(|| {
                err!(Mismatch, "{} is no state of a parameter in the groups", Quoted(key))
            })
        };
        let mut states = BTreeMap::<_, Vec<_>>::new();
        for (key, tensor) in &ours {
            let (number, name) = locate(key)?;
            states.entry(number).or_default().push((name, tensor.clone()));
        }

        let (mut theirs, step) = (StateDict::new(), ours.value::<f64>(STEP)?);
        for (number, state) in states {
            let (path, step) = (
                format!("state.{number}"),
                step.map(|step| (STEP.into(), arr0(step as f32).into())),
            );
            theirs.extend(
                step.into_iter().chain(state).map(|(name, it)| (format!("{path}.{name}"), it)),
            );
        }
        for number in numbers.values() {
            let (path, name) = (format!("state.{number}"), Plain::Int(*number));
            theirs.nesting.names.insert(path.clone(), (name, number.to_string().len()));
            theirs.nesting.containers.insert(path, Container::Dict);
        }
        for (key, value) in ours.plain_values().filter(|(key, _)| ![STEP, GROUPS].contains(key)) {
            let (number, name) = locate(key)?;
            theirs.insert_value(format!("state.{number}.{name}"), value)?;
        }
        if theirs.is_empty() {
            theirs.insert_value("state", Plain::Map(Vec::new()))?;
        }
        theirs.nesting.containers.extend(["", "state"].map(|path| (path.into(), Container::Dict)));

        let groups = groups_in(&ours)?;
        if groups.len() != self.0.len() {
            bail!(
                Mismatch,
                "the optimizer has {} `{GROUPS}`, and {} are given",
                groups.len(),
                self.0.len()
            );
        }
        let groups = groups.into_iter().zip(&self.0).map(|(mut group, paths)| {
            group.retain(|(key, _)| *key != text("params") && *key != text(NAMES));
            group.push((
                text("params"),
                Plain::Seq(paths.iter().map(|it| Plain::Int(numbers[&**it])).collect()),
            ));
            group.push((text(NAMES), Plain::Seq(paths.iter().map(|path| text(path)).collect())));
            Plain::Map(group)
        });
        theirs.insert_value(GROUPS, Plain::Seq(groups.collect()))?;
        theirs
            .nesting
            .containers
            .extend((0..self.0.len()).map(|n| (format!("{GROUPS}.{n}.betas"), Container::Tuple)));
        Ok(theirs)
    }
}

fn text(text: &str) -> Plain {
    Plain::Str(text.into())
}

fn groups_in(dict: &StateDict) -> Result<Vec<Vec<(Plain, Plain)>>> {
    let fields =
        |group: &Plain| if let Plain::Map(fields) = group { Some(fields.clone()) } else { None };
    let groups = match dict.plain_values().find(|&(key, _)| key == GROUPS) {
        Some((_, Plain::Seq(groups))) => groups.iter().map(fields).collect(),
        _ => None,
    };
    groups
        .ok_or_else(|| err!(Mismatch, "there is no value `{GROUPS}` that is a list of plain maps"))
}

fn check_distinct<'a>(mut paths: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match paths.find(|path| !seen.insert(*path)) {
        Some(path) => bail!(InvalidInput, "{} is in the parameter groups twice", Quoted(path)),
        None => Ok(()),
    }
}
