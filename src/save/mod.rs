//! Writing checkpoints.
//!
//! A save has three stages. The format decides every byte but the tensors', and refuses what it
//! cannot hold before the disk is touched. A [`Feed`] streams the tensors into those files.
//! The store puts them in the earlier checkpoint's place, once [`queue`] says that the saves
//! which started before this one have ended.

mod background;
mod cast;
mod convert;
mod copies;
mod dtypes;
mod handle;
mod manager;
mod options;
mod queue;
#[cfg(feature = "mpi")]
pub(crate) mod share;
pub(crate) mod snapshot;
mod target;

use self::cast::Cast;
pub use self::convert::convert;
use self::copies::Copies;
use self::dtypes::{Dtypes, Kept};
pub use self::handle::SaveHandle;
pub use self::manager::{Better, CheckpointManager};
pub use self::options::Save;
pub(crate) use self::options::{save, save_in_background, save_to};
use self::target::Destination;
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::engine::Observer;
use crate::error::{Quoted, Result, bail};
use crate::format::{Companions, DeclaredTies, Feed, Format, Layout, shadowing, shards};
use crate::store::{Files, GivenPath, StorePath};

/// The options of [`Save`] that shape the files.
#[derive(Clone, Debug)]
struct Options {
    pub sync: bool,
    pub atomic: bool,
    pub overwrite: bool,
    pub max_shard_bytes: Option<u64>,
    pub dtypes: Dtypes,
    pub slash_names: bool,
    pub nested: Vec<String>,
    pub files_from: Option<GivenPath>,
}

/// Writes a checkpoint, and returns the tensors that its dtype did not narrow.
fn write<'a>(
    to: Destination,
    options: &Options,
    contents: Contents<'a>,
    source: &mut dyn TensorBytes,
    observer: &Observer,
) -> Result<Kept<'a>> {
    let Destination { ref folder, ref target, format, ref ticket, .. } = to;
    ticket.begin_writing();
    if !options.atomic && source.needs_files_in(&target.folder) {
        bail!(
            InvalidInput,
            "`atomic(false)` could remove shards that are still to be read, since there are too \
             many to hold open; save to another folder"
        );
    }
    // This spares writing what cannot be committed.
    folder.store().check_replaceable(target)?;
    check_visible(&to)?;
    let model_folder = model_folder(&to, options, &contents)?;
    let declared = declared_ties(&to, model_folder.as_ref(), &contents)?;
    let is_expanded = contents.original.as_ref().is_some_and(|original| original.is_expanded);
    encode((format, declared), options, contents, source, observer, |tensors, files| {
        let gather = |from| Companions::gather(&from, (folder, target), tensors, is_expanded);
        let companions = folder.confirm(model_folder.map(gather).transpose())?.unwrap_or_default();
        let wait_for_turn = &|| {
            ticket.wait_for_earlier();
            check_visible(&to)
        };
        let Files { least_lens, sharded, write, index, .. } = files;
        let sharded = sharded || (target.index_name.is_some() && !tensors.is_empty());
        folder.store().write(target, Files { least_lens, sharded, write, index, wait_for_turn })?;
        companions.write(target)
    })
}

/// Decides all bytes but the tensors', and has `put` ask for the files.
fn encode<'a>(
    (format, declared): (Format, DeclaredTies),
    options: &Options,
    mut contents: Contents<'a>,
    source: &mut dyn TensorBytes,
    observer: &Observer,
    put: impl FnOnce(&[Stored<'_>], Files<'_>) -> Result<()>,
) -> Result<Kept<'a>> {
    let (dtypes, kept) = options.dtypes.choose(&contents.tensors, format)?;
    let mut cast = Cast::new(&mut contents, dtypes, source);
    let source: &mut dyn TensorBytes = match contents.tensors.iter().all(|it| declared.include(it))
    {
        true => &mut cast,
        false => &mut Copies::new(&mut contents, declared, &mut cast),
    };
    contents.check()?;
    let parts = shards::write::split(&contents.tensors, options.max_shard_bytes);
    for path in &options.nested {
        if format != Format::Torch || parts.len() > 1 {
            bail!(InvalidInput, "only a .pt file without shards can be nested");
        }
        contents.nest(path)?;
    }

    let layouts = format.lay_out(&contents, &parts, options.slash_names)?;
    let order = layouts.iter().flat_map(Layout::tensors).collect();
    let report = |done, total| observer.report(done, total);
    let mut feed = Feed::new(&contents.tensors, order, source, &report)?;
    let files = Files {
        least_lens: layouts.iter().map(|layout| layout.least_len(&contents.tensors)).collect(),
        sharded: parts.len() > 1,
        write: &mut |n, mut out| layouts[n].write(&mut feed, &mut out),
        index: &|names| shards::write::index(&contents.tensors, &parts, names, format),
        wait_for_turn: &|| Ok(()),
    };
    put(&contents.tensors, files).map(|()| kept)
}

/// The folder whose config and tokenizer go with the weights.
fn model_folder(
    to: &Destination,
    options: &Options,
    contents: &Contents<'_>,
) -> Result<Option<StorePath>> {
    if let Some(given) = &options.files_from {
        return given.connect().map(Some).map_err(|error| error.context(given));
    }
    let original = contents.original.as_ref().filter(|it| it.is_named && to.is_named_by_folder);
    Ok(original.map(|original| original.folder.clone()))
}

/// The ties that every config which may come to lie beside the weights declares.
fn declared_ties(
    to: &Destination,
    model_folder: Option<&StorePath>,
    contents: &Contents<'_>,
) -> Result<DeclaredTies> {
    if to.format != Format::Safetensors || contents.tensors.iter().all(|it| it.aliases.is_empty()) {
        return Ok(DeclaredTies::All);
    }
    let original = contents.original.as_ref().map(|original| &original.folder);
    let mut folders = [model_folder, original, Some(&to.folder)].into_iter().flatten();
    folders.try_fold(DeclaredTies::All, |least, folder| {
        Ok(least.min(folder.confirm(DeclaredTies::of(folder))?))
    })
}

/// Fails if a load of the folder would take other weights than those that are about to be saved.
fn check_visible(Destination { folder, target, ticket, .. }: &Destination) -> Result<()> {
    let Some(other) =
        folder.confirm(shadowing(&folder.join(&target.name), |path| ticket.is_behind(path)))?
    else {
        return Ok(());
    };
    let other =
        other.as_path().strip_prefix(&target.folder).unwrap_or(other.as_path()).to_string_lossy();
    bail!(
        InvalidInput,
        "a load of its folder would take {} instead; save to that name, remove those weights, or \
         choose another folder",
        Quoted(&other)
    )
}
