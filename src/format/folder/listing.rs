//! For a folder with no file under a tool's usual name: its only checkpoint, or why there is none.

use std::collections::HashSet;

use super::{EXPORT_EXTENSIONS, index_of_shard, tools};
use crate::error::{Error, Quoted, Result, bail, err, first_few};
use crate::format::sniff::{self, Content};
use crate::format::{distributed, gguf};
use crate::store::{Index, StorePath};

const EXTENSIONS: [&str; 7] = ["safetensors", "bin", "pt", "pth", "ckpt", "npz", "npy"];

/// What transformers' `Trainer`, accelerate and Stable-Baselines3 save beside a model, less a number
/// such as `_1`.
const TRAINING_STATE: [&str; 12] = [
    "optim",
    "optimizer",
    "lr_scheduler",
    "scheduler",
    "scaler",
    "sampler",
    "training_args",
    "rng_state",
    "random_states",
    "dl_state_dict",
    "custom_checkpoint",
    "pytorch_variables",
];

/// Whether a file's name says that it is a checkpoint in a format that can be read.
pub(in crate::format) fn is_checkpoint_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    EXTENSIONS.contains(&extension(&name)) || name.ends_with(".pth.tar")
}

/// Whether a file's name says that it is a model in a format that models are exported to.
pub(in crate::format) fn is_export_name(name: &str) -> bool {
    EXPORT_EXTENSIONS.contains(&extension(&name.to_ascii_lowercase()))
}

/// Whether a file has no extension, as `step-200` or `loss-0.25`, and starts like a checkpoint.
fn is_bare_checkpoint(path: &StorePath) -> bool {
    extension(&path.name()).bytes().all(|byte| byte.is_ascii_digit())
        && (path.open().and_then(|input| sniff::content(&input))).is_ok_and(|content| {
            !matches!(content, Content::Json | Content::Pickle | Content::Tar | Content::Gzip)
        })
}

fn extension(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(_, extension)| extension)
}

pub(in crate::format) fn is_training_state(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default();
    TRAINING_STATE.contains(&stem.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
}

/// A folder's entries by kind, each kind in order.
#[derive(Default)]
struct Listing {
    indexes: Vec<StorePath>,
    files: Vec<StorePath>,
    training_state: Vec<StorePath>,
    exports: Vec<StorePath>,
    rank_files: Vec<StorePath>,
    subfolders: Vec<StorePath>,
}

impl Listing {
    fn read(folder: &StorePath) -> Result<Self> {
        let mut listing = Self::default();
        for path in folder.list()? {
            let name = path.name().to_ascii_lowercase();
            let is_index = extension(&name) == "json" && name.contains(".index.");
            let kind = match extension(&name) {
                _ if name.starts_with('.') => continue,
                _ if path.is_folder() => &mut listing.subfolders,
                _ if distributed::is_rank_file(&name) => &mut listing.rank_files,
                "gguf" if gguf::is_later_part(&name) => continue,
                other if EXPORT_EXTENSIONS.contains(&other) => &mut listing.exports,
                _ if !is_index && !is_checkpoint_name(&name) && !is_bare_checkpoint(&path) => {
                    continue;
                }
                _ if is_training_state(&name) => &mut listing.training_state,
                _ if is_index => &mut listing.indexes,
                _ => &mut listing.files,
            };
            kind.push(path);
        }
        Ok(listing)
    }

    /// One path for each checkpoint: the indexes, and the files that are not their shards.
    fn checkpoints(&self) -> Vec<StorePath> {
        let mut listed = HashSet::new();
        // With more indexes the folder is ambiguous whatever they list. A bad one fails on opening.
        if let [path] = &self.indexes[..]
            && let Ok(index) = path.open().and_then(|input| Index::read(&input))
        {
            listed.extend(index.weight_map.into_values());
        }
        let is_shard = |name: &str| {
            listed.contains(name) || !self.indexes.is_empty() && index_of_shard(name).is_some()
        };
        let files: Vec<_> = self.files.iter().filter(|path| !is_shard(&path.name())).collect();
        // While a save changes a checkpoint's form, the file and its index are both there.
        let replaced: HashSet<_> =
            files.iter().flat_map(|file| Index::names_for(file.as_path())).collect();
        let indexes = self.indexes.iter().filter(|index| !replaced.contains(index.as_path()));
        indexes.chain(files).cloned().collect()
    }

    /// Says what the folder holds in place of a checkpoint.
    fn no_checkpoint(&self, folder: &StorePath) -> Error {
        let is_unzipped = |folder: &StorePath| folder.join("data.pkl").is_present();
        if is_unzipped(folder) || self.subfolders.iter().any(is_unzipped) {
            return err!(
                Format,
                "this is an unzipped `torch.save` archive; open the original file, or zip the \
                 folder that holds `data.pkl` again"
            );
        }
        let mut message = "the folder holds no checkpoint and no shard index".to_owned();
        if !self.training_state.is_empty() {
            message += &format!(", but only training state: {}", named(&self.training_state));
        }
        if !self.subfolders.is_empty() {
            message += &format!("; name one of its subfolders: {}", named(&self.subfolders));
        }
        err!(Format, "{message}")
    }
}

pub(super) fn only_checkpoint(folder: &StorePath) -> Result<StorePath> {
    let listing = Listing::read(folder)?;
    let mut candidates = listing.checkpoints();
    if folder.join("model_index.json").is_present() {
        let parts = listing.subfolders.iter().filter(|part| part.join("config.json").is_present());
        candidates.splice(..0, parts.cloned());
        if !candidates.is_empty() {
            bail!(Format, "this is a diffusers pipeline; name one part: {}", named(&candidates));
        }
    }
    match listing.rank_files.first().map(StorePath::name) {
        Some(name) if name.ends_with(".distcp") => {
            bail!(Format, "`.metadata` is missing, so this distributed checkpoint is not whole")
        }
        Some(_) => return Ok(folder.join(distributed::ranks::MANIFEST)),
        None => {}
    }
    if candidates.is_empty() {
        candidates.clone_from(&listing.exports);
    } else {
        // Sharded saves make a folder for each step, where others make a file.
        let holds_weights = |part: &&StorePath| matches!(tools::weights(part), Ok(Some(_)));
        candidates.extend(listing.subfolders.iter().filter(holds_weights).cloned());
    }

    let names: Vec<_> = candidates.iter().map(StorePath::name).collect();
    let is_shard = |name: &String| {
        !["json", "gguf"].contains(&extension(name)) && index_of_shard(name).is_some()
    };
    match &names[..] {
        [] => Err(listing.no_checkpoint(folder)),
        names if names.iter().all(is_shard) => {
            bail!(Format, "the folder holds shards such as {}, but no index", Quoted(&names[0]))
        }
        [_] => Ok(candidates.remove(0)),
        names => tools::only_variant(folder, names).ok_or_else(|| {
            err!(Format, "the folder holds several checkpoints; name one: {}", named(&candidates))
        }),
    }
}

/// The weights of one variant, such as `fp16`.
pub(super) fn variant(folder: &StorePath, variant: &str) -> Result<StorePath> {
    if let Some(found) = tools::variant_weights(folder, variant)? {
        return Ok(found);
    }
    let Listing { indexes, files, subfolders, .. } = Listing::read(folder)?;
    let others = named(&[indexes, files, subfolders].concat());
    bail!(Format, "the folder has no weights of the variant {}, but: {others}", Quoted(variant))
}

/// The first few names, for a message.
fn named(paths: &[StorePath]) -> String {
    first_few(paths.iter().map(StorePath::name), 8)
}
