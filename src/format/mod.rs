//! The file formats, each with its reader beside its writer.
//!
//! A reader turns a file's headers into a [`Catalog`], and reads no tensor data. A writer turns
//! [`Contents`] into the [`Layout`] of its files, and does no I/O.

mod archive;
mod budget;
pub(crate) mod distributed;
mod feed;
mod flax;
mod folder;
mod gguf;
mod hdf5;
mod layout;
mod numpy;
mod onnx;
mod pickle;
mod quantized;
mod records;
mod safetensors;
mod scanner;
pub(crate) mod shards;
mod sniff;
mod torch;
mod zip;

use std::ops::Range;

use self::budget::Budget;
pub(crate) use self::feed::Feed;
#[cfg(feature = "mpi")]
pub(crate) use self::folder::weights;
pub(crate) use self::folder::{Companions, DeclaredTies, implied_ties, index_of_shard, shadowing};
pub(crate) use self::layout::Layout;
pub(crate) use self::records::TooNew;
use self::sniff::Content;
use crate::catalog::{Catalog, Contents, Stored};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Quoted, Result, bail};
use crate::limits;
use crate::store::{GivenPath, Index, Input, StorePath};

/// A checkpoint format that the library reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Hugging Face's safetensors.
    Safetensors,
    /// The zip archive that `torch.save` writes, or a TorchScript archive.
    Torch,
    /// What `torch.save` wrote before PyTorch 1.6.
    TorchLegacy,
    /// One NumPy array.
    Npy,
    /// A zip archive of NumPy arrays, as Chainer writes too.
    Npz,
    /// llama.cpp's GGUF: one file, or a split set.
    Gguf,
    /// HDF5, as Keras and Chainer write.
    Hdf5,
    /// The MessagePack that Flax writes.
    Flax,
    /// The initialisers of an ONNX model.
    Onnx,
    /// What Python's `pickle.dump` writes.
    Pickle,
    /// The folder that `torch.distributed.checkpoint` writes in its own format.
    Distributed,
}

impl Format {
    /// One file for each of `parts`, which are ranges of the tensors. With `slash_names`, an
    /// `.npz` file has `/` for `.` in its names.
    pub(crate) fn lay_out(
        self,
        contents: &Contents<'_>,
        parts: &[Range<usize>],
        slash_names: bool,
    ) -> Result<Vec<Layout>> {
        contents.tensors.iter().try_for_each(|tensor| self.check_dtype(tensor))?;
        match self {
            Self::Safetensors => safetensors::write::lay_out(contents, parts),
            Self::Torch => torch::write::lay_out(contents, parts),
            Self::Npz => Ok(vec![numpy::write::lay_out(contents, slash_names)?]),
            Self::Gguf => Ok(vec![gguf::write::lay_out(contents)?]),
            _ => bail!(Format, "{self:?} files cannot be written"),
        }
    }

    /// The other writers know their own types.
    fn check_dtype(self, &Stored { key, dtype, .. }: &Stored<'_>) -> Result<()> {
        let (format, name) = match self {
            Self::Safetensors => ("safetensors", dtype.safetensors_name()),
            Self::Torch => ("a PyTorch file", dtype.torch_name()),
            _ => return Ok(()),
        };
        let cure = match dtype {
            _ if name.is_some() => return Ok(()),
            DType::C128 => "save to .pt or .npz",
            _ if dtype.safetensors_name().is_some() => {
                "save to .safetensors, or cast it with `dtype`"
            }
            _ => "save to .gguf, or expand it with `dtype`",
        };
        bail!(Mismatch, "{} is {dtype}, which {format} cannot hold; {cure}", Quoted(key))
    }
}

/// What a user may say about how to open a checkpoint. See [`OpenOptions`](crate::OpenOptions).
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    pub variant: Option<String>,
    pub limit: Option<u64>,
    pub ranks: Option<usize>,
}

/// Opens a file, a shard index or a model's folder.
pub(crate) fn open(given: &GivenPath, choices: &Choices) -> Result<(Format, Catalog)> {
    let path =
        given.connect().map_err(|error| error.context(format_args!("cannot open {given}")))?;
    path.confirm(open_settled(&path, choices)).map_err(|error| match is_like_a_hub_name(&path) {
        true => error.advising(format_args!("for a model on the Hub, write hf://{given}")),
        false => error,
    })
}

/// `org/name`, where no folder is called `org`.
fn is_like_a_hub_name(path: &StorePath) -> bool {
    let has_extension = path
        .as_path()
        .extension()
        .is_some_and(|it| it.as_encoded_bytes().iter().all(u8::is_ascii_lowercase));
    let has_two_parts = path.as_path().is_relative() && path.as_path().iter().count() == 2;
    path.is_local() && has_two_parts && !has_extension && !path.parent().is_present()
}

fn open_settled(path: &StorePath, choices: &Choices) -> Result<(Format, Catalog)> {
    // A save that commits meanwhile removes the earlier files, and the next may reuse their names.
    const ATTEMPTS: usize = 100;
    let variant = choices.variant.as_deref();
    for _ in 0..ATTEMPTS {
        let found = folder::resolve(path, variant)?;
        let before = found.stamp();
        let outcome = open_resolved(&found, choices);
        let is_one_file = outcome.as_ref().is_ok_and(|(_, catalog)| catalog.inputs.len() == 1);
        let is_same = || folder::resolve(path, variant).is_ok_and(|now| now == found);
        if is_one_file || (is_same() && found.stamp() == before) {
            let (format, catalog) = outcome?;
            return Ok((
                format,
                Catalog { name: path.to_string(), path: Some(path.clone()), ..catalog },
            ));
        }
    }
    bail!(Io, "cannot open {path}: it keeps being replaced")
}

fn open_resolved(path: &StorePath, choices: &Choices) -> Result<(Format, Catalog)> {
    let budget = Budget::new(choices.limit);
    let catalog = distributed::read(path, choices.ranks, &budget)
        .unwrap_or_else(|| read_file_or_index(path, &budget))?;
    let (format, mut catalog) = finish(catalog, &budget).map_err(|error| error.context(path))?;
    let may_have_config =
        matches!(format, Format::Safetensors | Format::Torch | Format::TorchLegacy);
    if may_have_config && !catalog.is_in_archive {
        quantized::describe(&mut catalog, path)?;
    }
    Ok((format, catalog))
}

fn read_file_or_index(path: &StorePath, budget: &Budget) -> Result<(Format, Catalog)> {
    let input = path.open()?;
    match sniff::content(&input) {
        Ok(Content::Json) => {
            budget.add_file(input.len());
            shards::read(&Index::read(&input)?, path, budget)
        }
        // A request has been tried often enough by now.
        Err(error) if error.kind() == ErrorKind::Io => Err(error),
        _ => read(input, Some(path), budget),
    }
}

/// Opens a single file that has no path.
pub(crate) fn open_input(input: Input, choices: &Choices) -> Result<(Format, Catalog)> {
    if choices.variant.is_some() {
        bail!(InvalidInput, "a variant is chosen in a folder, and {input} is none");
    }
    let (name, budget) = (input.to_string(), Budget::new(choices.limit));
    let listed = read(input, None, &budget)?;
    let (format, catalog) = finish(listed, &budget).map_err(|error| error.context(&name))?;
    Ok((format, Catalog { name, ..catalog }))
}

/// Lists a file, which may name others beside its `path`. Aliases and our records stay in its
/// metadata, for they may span shards.
fn read(
    mut input: Input,
    mut path: Option<&StorePath>,
    budget: &Budget,
) -> Result<(Format, Catalog)> {
    budget.add_file(input.len());
    let (mut name, mut beside, mut is_in_archive) = (input.to_string(), Vec::new(), false);
    for _ in 0..=archive::LAYERS {
        let file_name = name.rsplit(std::path::is_separator).next().unwrap_or_default();
        let blame = |error: Error| error.context(&input);
        match parse(&input, file_name, path, budget).map_err(blame)? {
            Parsed::Checkpoint(format, mut catalog) => {
                catalog.skipped.append(&mut beside);
                catalog.is_in_archive = is_in_archive;
                // A reader numbers the further inputs that it adds from 1.
                catalog.inputs.insert(0, input);
                return Ok((format, *catalog));
            }
            Parsed::Archive(members) => {
                let member = archive::only_checkpoint(members, &mut beside).map_err(blame)?;
                input = archive::open(input, &member, budget)?;
                // The files beside an archive are not those beside its member.
                (name, path, is_in_archive) = (member.name, None, true);
            }
            Parsed::Gzip => input = archive::gunzip(&input, budget).map_err(blame)?,
        }
    }
    bail!(Limit, "{input}: archives are nested more than {} levels deep", archive::LAYERS)
}

/// A checkpoint, or what is wrapped around one.
enum Parsed {
    Checkpoint(Format, Box<Catalog>),
    Archive(Vec<zip::Member>),
    Gzip,
}

fn parse(input: &Input, name: &str, path: Option<&StorePath>, budget: &Budget) -> Result<Parsed> {
    if name.ends_with(".distcp") {
        return Err(distributed::refusal("this is"));
    }
    let (format, catalog) = match sniff::content(input)? {
        Content::Safetensors => (Format::Safetensors, safetensors::read(input)?),
        Content::Zip => {
            let members = zip::members(input)?;
            match torch::root(&members)? {
                Some(root) => (Format::Torch, torch::read_zip(input, &members, root, budget)?),
                None if numpy::is_npz(input, &members, budget) => {
                    (Format::Npz, numpy::read_npz(input, members, budget)?)
                }
                None => return Ok(Parsed::Archive(members)),
            }
        }
        Content::Tar => return archive::tar::members(input, budget).map(Parsed::Archive),
        Content::Gzip => return Ok(Parsed::Gzip),
        Content::Pickle => (Format::Pickle, torch::read_pickle(input, budget)?),
        Content::TorchLegacy => (Format::TorchLegacy, torch::read_legacy(input, budget)?),
        Content::Npy => (Format::Npy, numpy::read_npy(input, budget)?),
        Content::Gguf => (Format::Gguf, gguf::read(input, path, budget)?),
        Content::Hdf5 => (Format::Hdf5, hdf5::read(input, budget)?),
        Content::Flax => (Format::Flax, flax::read(input, budget)?),
        Content::Onnx => (Format::Onnx, onnx::read(input, path, budget)?),
        Content::Json => bail!(
            Format,
            "this is JSON and holds no tensors; a shard index is opened by its own path"
        ),
    };
    distributed::ranks::check_whole(&catalog, name)?;
    Ok(Parsed::Checkpoint(format, catalog.into()))
}

fn finish((format, mut catalog): (Format, Catalog), budget: &Budget) -> Result<(Format, Catalog)> {
    // Before the aliases are made: each takes far more memory than its line of metadata.
    if catalog.entries.len() + catalog.metadata.len() > limits::TENSORS {
        bail!(Limit, "it has more than the limit of {} keys", limits::TENSORS);
    }
    records::link_aliases(&mut catalog);
    records::unpack(&mut catalog, budget)?;
    budget.spend(catalog.values.iter().map(|(_, value)| value.reading_cost()).sum())?;
    catalog.validate()?;
    catalog.has_python_values = format != Format::Safetensors;
    catalog.limit = budget.user_limit;
    Ok((format, catalog))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_counts_towards_the_limit_on_keys() {
        let mut catalog = Catalog::default();
        let names = (0..=limits::TENSORS).map(|n| (format!("{n:07}"), String::new()));
        catalog.metadata = names.collect();
        let finished = finish((Format::Safetensors, catalog), &Budget::default());
        assert_eq!(finished.unwrap_err().kind(), ErrorKind::Limit);
    }
}
