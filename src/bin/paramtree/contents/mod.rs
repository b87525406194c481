//! What a checkpoint holds, as the commands see it.

pub mod numbers;
pub mod outline;
pub mod stats;
pub mod value;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use paramtree::{
    AnyTensor, ByteSize, Checkpoint, Error, ErrorKind, Format, Load, OpenOptions, Plain, Result,
    StateDict,
};

use self::numbers::Chunk;
use self::outline::Node;
use crate::terminal::text;

/// The options that open a checkpoint and choose its keys. They apply in the order of the fields.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Choosing keys")]
pub struct Selection {
    /// Take only the subtree at PATH, as if it were the whole checkpoint
    #[arg(long, value_name = "PATH")]
    select: Option<String>,
    /// Take PREFIX, such as `module.`, off the keys that have it
    #[arg(long, value_name = "PREFIX")]
    strip_prefix: Option<String>,
    /// Keep only the keys that match; `*` is any text [repeatable]
    #[arg(long, value_name = "PATTERN")]
    only: Vec<String>,
    /// Leave out the keys that match [repeatable]
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
    /// Take a variant of a folder's weights, such as fp16
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Say that N ranks wrote a folder of PyTorch's safetensors parts
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// Let a file that you trust expand to SIZE, such as 20GB
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    limit: Option<ByteSize>,
}

impl Selection {
    pub fn open(&self, path: &Path) -> Result<Checkpoint> {
        let options = self.variant.iter().fold(Checkpoint::options(), OpenOptions::variant);
        let options = self.ranks.into_iter().fold(options, OpenOptions::ranks);
        self.limit.map(|it| it.bytes()).into_iter().fold(options, OpenOptions::limit).open(path)
    }

    pub fn apply(&self, from: impl Into<Load>) -> Load {
        let load = self.select.iter().fold(Load::new(from), Load::select);
        let load = self.strip_prefix.iter().fold(load, Load::strip_prefix);
        self.ignore.iter().fold(self.only.iter().fold(load, Load::only), Load::ignore)
    }

    /// The path of `--select`, if `checkpoint` has nothing there.
    pub fn absent_subtree(&self, checkpoint: &Checkpoint) -> Option<&str> {
        let path = self.select.as_deref()?;
        StateDict::scan(Load::new(checkpoint).select(path)).is_err().then_some(path)
    }

    /// The same options, without `--select`.
    pub fn whole(&self) -> Self {
        Self { select: None, ..self.clone() }
    }

    /// The calls that [`apply`](Self::apply) makes, as Rust.
    pub fn calls(&self) -> String {
        let calls = (self.variant.iter().map(|variant| ("variant", variant)))
            .chain(self.select.iter().map(|path| ("select", path)))
            .chain(self.strip_prefix.iter().map(|prefix| ("strip_prefix", prefix)))
            .chain(self.only.iter().map(|pattern| ("only", pattern)))
            .chain(self.ignore.iter().map(|pattern| ("ignore", pattern)));
        calls.map(|(method, argument)| format!(".{method}({argument:?})")).collect()
    }
}

/// An open checkpoint, of which only the headers have been read.
pub struct Contents {
    /// The path, fit to show.
    pub name: String,
    pub checkpoint: Checkpoint,
    /// The chosen keys, with lazy tensors.
    pub dict: StateDict,
    pub settings: BTreeMap<String, Plain>,
    /// The type of each chosen key that cannot be read. An object's plain attributes are a value too.
    pub skipped: BTreeMap<String, String>,
    /// Those of `skipped` that are or hold tensor data.
    pub unreadable: BTreeMap<String, String>,
    load: Load,
    /// The key in the file of each chosen tensor, if some option renames any.
    origins: Option<HashMap<String, String>>,
}

impl Contents {
    pub fn open(path: &Path, selection: &Selection) -> Result<Self> {
        Self::new(selection.open(path)?, selection)
    }

    pub fn new(checkpoint: Checkpoint, selection: &Selection) -> Result<Self> {
        let name = text::escape(&checkpoint.to_string());
        let load = selection.apply(&checkpoint);
        let dict = StateDict::scan(&load)?;
        let settings =
            dict.settings().map(|(key, it)| (key.into(), value::as_written(it))).collect();
        let renames = selection.select.is_some() || selection.strip_prefix.is_some();
        let origins = renames.then(|| origins(&load, Load::new(&checkpoint))).transpose()?;
        let chosen = |(key, kind): (&str, &str)| Some((load.key_for(key)?.into(), kind.into()));
        let skipped = checkpoint.skipped().filter_map(chosen).collect();
        let unreadable = checkpoint.unreadable().filter_map(chosen).collect();
        Ok(Self { name, checkpoint, dict, settings, skipped, unreadable, load, origins })
    }

    /// Lists each weight that is stored as codes and scales as one tensor of its real values.
    pub fn expand(&mut self) -> Result<()> {
        let mut dict = StateDict::scan(self.load.clone().expand())?;
        // A block type holds its own scales, and says more than `f32` would.
        for (key, stored) in self.dict.iter().filter(|(_, it)| it.dtype().block_len() > 1) {
            dict.insert(key, stored.clone());
        }
        if let Some(known) = &mut self.origins {
            *known = origins(&self.load, Load::new(&self.checkpoint).expand())?;
        }
        self.dict = dict;
        Ok(())
    }

    /// Adds the keys that transformers leaves out of a file, as aliases.
    pub fn tie_head(&mut self) -> Result<()> {
        for (alias, key) in self.checkpoint.implied_ties()? {
            if let (Some(alias), Some(key)) = (self.load.key_for(&alias), self.load.key_for(&key))
                && self.dict.contains_key(&key)
                && !self.dict.contains_key(&alias)
            {
                self.dict.tie(alias, &key)?;
            }
        }
        Ok(())
    }

    /// Fails if any of the chosen tensor data cannot be read, for a command whose answer needs all.
    pub fn check_readable(&self) -> Result<()> {
        describe_skipped(&self.unreadable).map_or(Ok(()), |unreadable| {
            let message = format!("{}: {unreadable}. --ignore leaves keys out", self.name);
            Err(Error::new(ErrorKind::Format, message))
        })
    }

    /// Fails if the chosen tensors together pass the limit. The library sees them one at a time.
    pub fn check_limit(&self) -> Result<()> {
        let aliases: HashSet<_> = self.dict.ties().map(|(alias, _)| alias).collect();
        let distinct = self.dict.iter().filter(|(key, _)| !aliases.contains(key));
        let bytes = distinct.map(|(_, it)| it.byte_len() as u64).fold(0, u64::saturating_add);
        if bytes <= self.checkpoint.limit() {
            return Ok(());
        }
        let (bytes, limit) = (text::bytes(bytes), text::bytes(self.checkpoint.limit()));
        let message = format!(
            "{}: its tensors expand to {bytes}, and the limit is {limit}; if you trust the file, \
             raise the limit with --limit",
            self.name
        );
        Err(Error::new(ErrorKind::Limit, message))
    }

    pub fn outline(&self) -> Node<'_> {
        self.outline_with(|_, _| true)
    }

    /// The tree of the tensors, and of those plain values that `keep` accepts.
    pub fn outline_with(&self, mut keep: impl FnMut(&str, &Plain) -> bool) -> Node<'_> {
        let values = self.dict.plain_values();
        // Other formats keep the order in which the model declared its parts.
        let guess_order = self.checkpoint.format() == Format::Safetensors;
        Node::new(&self.dict, values.filter(|(key, value)| keep(key, value)), guess_order)
    }

    /// The elements of `tensor`, which is the one at `key`, a part at a time.
    pub fn chunks<'a>(
        &'a self,
        key: &'a str,
        tensor: &AnyTensor,
    ) -> Result<impl Iterator<Item = Result<Chunk>> + use<'a>> {
        let stored = self.origins.as_ref().and_then(|it| it.get(key)).map_or(key, String::as_str);
        numbers::chunks(&self.checkpoint, stored, tensor.dtype())
    }
}

/// The keys of `whole`, by the names that `load` gives them.
fn origins(load: &Load, whole: Load) -> Result<HashMap<String, String>> {
    let renamed = |key: &str| Some((load.key_for(key)?.into(), key.into()));
    Ok(StateDict::scan(whole)?.keys().filter_map(renamed).collect())
}

/// Says how many keys cannot be read, and which is the first.
pub fn describe_skipped(
    skipped: &BTreeMap<impl AsRef<str> + Ord, impl AsRef<str>>,
) -> Option<String> {
    let (key, kind) = skipped.first_key_value().map(|(key, kind)| (key.as_ref(), kind.as_ref()))?;
    let (keys, key, kind) =
        (text::count(skipped.len() as u64, "key"), text::key(key), text::key(kind));
    Some(format!("{keys} cannot be read: first `{key}`, a {kind}"))
}
