//! Writing checkpoints.
//!
//! A save has three stages. The format decides every byte but the tensors', and refuses what it
//! cannot hold before the disk is touched. A [`Feed`] streams the tensors into those files.
//! [`replace`] puts them in the earlier checkpoint's place, once [`queue`] says that the saves
//! which started before this one have ended.

mod background;
mod cast;
mod convert;
mod copies;
mod dtypes;
mod options;
mod queue;
mod replace;
mod snapshot;
mod target;

use std::fs::File;
use std::path::Path;

use self::background::watching;
use self::cast::Cast;
pub use self::convert::convert;
use self::copies::Copies;
use self::dtypes::{Dtypes, Kept};
pub use self::options::{Save, SaveHandle};
pub(crate) use self::options::{save, save_in_background};
use self::queue::Ticket;
use self::replace::{Draft, Overwrite};
use self::target::Target;
use crate::catalog::{Contents, TensorBytes};
use crate::error::{Quoted, Result, bail};
use crate::format::{Feed, Format, Layout, denies_ties, shadowing, shards};
use crate::memory::Observer;
use crate::store::Output;

/// The options of [`Save`] that shape the files.
#[derive(Clone, Debug)]
struct Options {
    pub sync: bool,
    pub atomic: bool,
    pub overwrite: bool,
    pub max_shard_bytes: Option<u64>,
    pub dtypes: Dtypes,
    pub slash_names: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sync: true,
            atomic: true,
            overwrite: true,
            max_shard_bytes: None,
            dtypes: Dtypes::default(),
            slash_names: false,
        }
    }
}

/// Where a save goes, and its place in the order of this process's saves to there.
struct Destination {
    target: Target,
    ticket: Ticket,
}

impl Destination {
    pub fn reserve(path: &Path, options: &Options) -> Result<Self> {
        let target = Target::resolve(path, options)?;
        Ok(Self { ticket: Ticket::take(&target.file())?, target })
    }
}

/// Writes a checkpoint, and returns the tensors that its dtype did not narrow.
fn write<'a>(
    Destination { target, ticket }: Destination,
    options: &Options,
    mut contents: Contents<'a>,
    source: &mut dyn TensorBytes,
    observer: &Observer,
) -> Result<Kept<'a>> {
    ticket.begin_writing();
    if !options.atomic && source.needs_files_in(&target.folder) {
        bail!(
            InvalidInput,
            "`atomic(false)` could remove shards that are still to be read, since there are too \
             many to hold open; save to another folder"
        );
    }
    // The commit looks again. This spares writing what cannot be committed.
    replace::check_replaceable(&target)?;
    check_visible(&target, &ticket)?;
    let (dtypes, kept) = options.dtypes.choose(&contents.tensors, target.format)?;
    let mut cast = Cast::new(&mut contents, dtypes, source);
    let has_aliases = target.format == Format::Safetensors
        && contents.tensors.iter().any(|tensor| !tensor.aliases.is_empty());
    let mut folders = contents.origin.into_iter().chain([&*target.folder]);
    let source: &mut dyn TensorBytes = match has_aliases && folders.any(denies_ties) {
        true => &mut Copies::new(&mut contents, &mut cast),
        false => &mut cast,
    };
    contents.check()?;

    let parts = shards::write::split(&contents.tensors, options.max_shard_bytes);
    let layouts = target.format.lay_out(&contents, &parts, options.slash_names)?;
    let order = layouts.iter().flat_map(Layout::tensors).collect();
    let report = |done, total| watching(|| observer.report(done, total));
    let mut feed = Feed::new(&contents.tensors, order, source, &report)?;
    let mut fill = |file: &File, layout: &Layout| -> Result<()> {
        // Where no rename follows, a file that was cut off must not look whole.
        let reserve = if options.atomic { layout.least_len(&contents.tensors) } else { 0 };
        let mut output = Output::new(file, reserve, options.sync)?;
        layout.write(&mut feed, &mut output)?;
        Ok(output.finish()?)
    };

    let sharded = parts.len() > 1 || (target.named_by_index && !contents.tensors.is_empty());
    let index =
        |names: &[String]| shards::write::index(&contents.tensors, &parts, names, target.format);
    let changed_folders = target.create_folder()?;
    if options.sync {
        changed_folders.into_iter().try_for_each(replace::sync_folder)?;
    }
    if options.atomic {
        let mut draft = Draft::begin(&target, options.sync)?;
        for layout in &layouts {
            match sharded {
                true => fill(&draft.add_shard()?, layout)?,
                false => fill(draft.head(), layout)?,
            }
        }
        ticket.wait_for_earlier();
        check_visible(&target, &ticket)?;
        draft.commit(&index)?;
    } else {
        ticket.wait_for_earlier();
        let overwrite = Overwrite::begin(&target, if sharded { parts.len() } else { 0 })?;
        overwrite.write(|n, file| fill(file, &layouts[n]), &index, options.sync)?;
    }
    Ok(kept)
}

/// Fails if a load of the folder would take other weights than those that are about to be saved.
fn check_visible(target: &Target, ticket: &Ticket) -> Result<()> {
    let Some(other) = shadowing(&target.file(), |path| ticket.is_behind(path))? else {
        return Ok(());
    };
    let other = other.strip_prefix(&target.folder).unwrap_or(&other).to_string_lossy();
    bail!(
        InvalidInput,
        "a load of its folder would take {} instead; save to that name, remove those weights, or \
         choose another folder",
        Quoted(&other)
    )
}
