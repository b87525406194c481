//! Writing checkpoints.
//!
//! A save has three stages. [`layout`] decides every byte but the tensors', and refuses what the
//! format cannot hold before the disk is touched. [`feed`] streams the tensors into those files.
//! [`replace`] puts them in the earlier checkpoint's place.

mod cast;
mod contents;
mod feed;
mod layout;
mod output;
mod replace;
mod shards;
mod target;

use std::fs::File;
use std::path::Path;

use self::cast::Cast;
pub(crate) use self::contents::{Contents, Source, Span, Stored};
use self::feed::Feed;
use self::layout::Layout;
use self::output::Output;
use self::replace::{Draft, Overwrite};
use self::target::{Kind, Target};
use crate::error::{Result, bail};
use crate::memory::Observer;
use crate::tensor::DType;

/// The options of [`Save`](super::Save) that shape the files.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub sync: bool,
    pub atomic: bool,
    pub overwrite: bool,
    pub max_shard_bytes: Option<u64>,
    pub dtype: Option<DType>,
    pub slash_names: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sync: true,
            atomic: true,
            overwrite: true,
            max_shard_bytes: None,
            dtype: None,
            slash_names: false,
        }
    }
}

/// Writes a checkpoint at `path`.
pub(crate) fn write(
    path: &Path,
    options: Options,
    mut contents: Contents<'_>,
    source: &mut dyn Source,
    observer: &Observer,
) -> Result<()> {
    let target = Target::resolve(path, options)?;
    if !options.atomic && source.needs_files_in(&target.folder) {
        bail!(
            InvalidInput,
            "`atomic(false)` could remove shards that are still to be read, since there are too \
             many to hold open; save to another folder"
        );
    }
    if !options.overwrite {
        target.check_vacant()?;
    }
    let mut source = Cast::new(&mut contents, options.dtype, source)?;
    contents.check()?;

    let parts = shards::split(&contents.tensors, options.max_shard_bytes);
    let layouts = match target.kind {
        Kind::Safetensors => layout::safetensors(&contents, &parts)?,
        Kind::Torch => layout::torch(&contents, &parts)?,
        Kind::Npz => vec![layout::npz(&contents, options.slash_names)?],
    };
    let order = layouts.iter().flat_map(Layout::tensors).collect();
    let mut feed = Feed::new(&contents.tensors, order, &mut source, observer)?;
    let mut fill = |file: &File, layout: &Layout| -> Result<()> {
        // Where no rename follows, a file that was cut off must not look whole.
        let reserve = if options.atomic { layout.least_len(&contents.tensors) } else { 0 };
        let mut output = Output::new(file, reserve, options.sync)?;
        layout.write(&mut feed, &mut output)?;
        Ok(output.finish()?)
    };

    let sharded = parts.len() > 1 || (target.named_by_index && !contents.tensors.is_empty());
    let index = |names: &[String]| shards::index(&contents.tensors, &parts, names, target.kind);
    target.create_folder()?;
    if options.atomic {
        let mut draft = Draft::begin(&target, options.sync)?;
        for layout in &layouts {
            match sharded {
                true => fill(&draft.add_shard()?, layout)?,
                false => fill(draft.head(), layout)?,
            }
        }
        draft.commit(&index)
    } else {
        let overwrite = Overwrite::begin(&target, if sharded { parts.len() } else { 0 })?;
        overwrite.write(|n, file| fill(file, &layouts[n]), &index, options.sync)
    }
}
