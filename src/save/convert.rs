//! Copying a checkpoint into another format, a piece at a time.

use std::path::Path;

use super::Save;
use crate::catalog::read::{Job, Reader, Session, total_bytes};
use crate::catalog::{Contents, Original, Stored, TensorBytes};
use crate::engine::{Observer, Piece};
use crate::error::Result;
use crate::load::{Listing, Load};
use crate::memory::grow_to;
use crate::store::StorePath;
use crate::tensor::Role;

/// Copies a checkpoint of any format into one that can be saved, with its ties, plain values,
/// settings and metadata.
///
/// A [`Load`] renames, filters, slices and transposes, and a [`Save`] casts and shards. Keys that a
/// [`source`](Load::source) reads are replaced by what it makes. Data passes through a few
/// megabytes of memory, except that a tensor which is transposed or not stored in C order is held
/// whole. As with any save, a failure leaves what was at the target, which may be the source.
///
/// From a folder to a folder, the [config and the tokenizer](Save::files_from) are copied too.
/// Quantised weights that the save casts are [expanded](Load::expand).
///
/// A tensor that cannot be read, such as a sparse one, is an error unless it is
/// [ignored](Load::ignore). Other Python objects are left out with a warning.
///
/// ```
/// use paramtree::{DType, DeviceResident, Load, Save, StateDict, Tensor};
///
/// # let folder = tempfile::tempdir()?;
/// # let (from, to) = (folder.path().join("model.pt"), folder.path().join("model.safetensors"));
/// # StateDict::from_iter([("module.bias", Tensor::<f32>::zeros(vec![8])?)]).save(&from)?;
/// paramtree::convert(Load::new(&from).strip_prefix("module."), Save::new(&to).dtype(DType::BF16))?;
/// assert_eq!(StateDict::scan(&to)?["bias"].dtype(), DType::BF16);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub fn convert(from: impl Into<Load>, to: impl Into<Save>) -> Result<()> {
    let (load, save) = (from.into(), to.into());
    let load = save.cast_keys().fold(load, Load::expand_matching);
    load.list(|listing| {
        listing.expect_readable()?;
        let mut source = Pieces {
            session: Session::new(listing.catalog, &listing.jobs)?,
            jobs: &listing.jobs,
            reader: None,
            scratch: Vec::new(),
            observer: &listing.download(&load.observer)?,
            done: 0,
            total: total_bytes(&listing.jobs)?,
        };
        save.write(contents(&listing), &mut source)
    })
}

fn contents<'a>(listing: &Listing<'a>) -> Contents<'a> {
    let describe = |job: usize| {
        let Job { dtype, recipe, .. } = listing.jobs[job];
        (dtype, recipe.shape(), listing.catalog.is_short_array(recipe).then_some(Role::Buffer))
    };
    let tensors = Stored::list(listing.jobs.len(), listing.keys(), describe);
    let metadata = listing.catalog.metadata.iter().map(|(k, v)| (&**k, &**v)).collect();
    let (values, settings) = (listing.values.clone(), listing.settings().collect());
    let is_named = listing.catalog.path.as_ref().is_some_and(StorePath::is_folder);
    let original = |folder| Original { folder, is_named, is_expanded: listing.is_expanded() };
    Contents {
        tensors,
        values,
        settings,
        metadata,
        nesting: listing.nesting(),
        original: listing.catalog.folder().map(original),
    }
}

struct Pieces<'a> {
    session: Session<'a>,
    jobs: &'a [Job<'a>],
    /// That of the tensor that is under way.
    reader: Option<Reader<'a>>,
    scratch: Vec<u8>,
    observer: &'a Observer,
    done: u64,
    total: u64,
}

impl TensorBytes for Pieces<'_> {
    fn needs_files_in(&self, folder: &Path) -> bool {
        self.session.catalog.inputs.iter().any(|input| input.is_closed_in(folder))
    }

    fn read(&mut self, pieces: &[Piece], out: &mut Vec<u8>) -> Result<()> {
        let out = grow_to(out, Piece::end_of(pieces))?;
        for &Piece { item, offset, at, len } in pieces {
            let Job { key, recipe, dtype, .. } = self.jobs[item];
            self.reader.take_if(|_| offset == 0);
            let reader =
                self.reader.get_or_insert_with(|| Reader::new(&self.session, recipe, dtype));
            let read = reader.read(offset, &mut out[at..][..len], &mut self.scratch);
            read.map_err(|error| error.at(key))?;
        }
        // A format without ties reads a tied tensor more than once.
        self.done = self.total.min(self.done + out.len() as u64);
        self.observer.report(self.done, self.total)
    }
}
