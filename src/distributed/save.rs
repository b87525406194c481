//! A save in which each rank writes one file, and rank 0 then commits them all with the manifest.
//!
//! The files' names end in a token that no other save has, so the earlier ones stay whole until then.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::Group;
use super::agree::hash_of;
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::dtype::Shape;
use crate::engine::Piece;
use crate::error::{CheckpointLeft, Error, ErrorKind, Quoted, Result, bail};
use crate::format::distributed::ranks::{
    DCP_VERSION, MANIFEST, Manifest, PLACES, Place, RANK, rank_of,
};
use crate::format::{Companions, weights};
use crate::load::Sharding;
use crate::save::Save;
use crate::save::snapshot::Snapshot;
use crate::store::{GivenPath, StorePath, Target, random};
use crate::tree::{DeviceResident, Lifetime};

/// Bytes of each tensor that are compared between ranks.
const SAMPLE: usize = 1 << 10;

/// How one tensor is spread.
struct Spread {
    axis: Option<usize>,
    /// The hash of a sample, unless that has only one value.
    sample: Option<u64>,
}

pub(super) fn save(
    group: &Group,
    tree: &impl DeviceResident,
    to: &Save,
    sharding: &Sharding,
) -> Result<()> {
    let (snapshot, (folder, like)) = group
        .agree(Snapshot::take(tree, Lifetime::Borrow).and_then(|it| Ok((it, to.folder()?))))?;
    snapshot.write(|mut contents, source| {
        let described = describe(&contents, source, sharding);
        let spreads = group.agree_to("save", described).map_err(|error| match error.kind() {
            ErrorKind::Mismatch => error.advising("only what is split may differ between ranks"),
            _ => error,
        })?;
        let (shapes, places) = place(group, &contents.tensors, &spreads, sharding)?;
        let is_first = group.rank() == 0;
        let prepare = || {
            check_free(&folder, &like)?;
            to.companions((&folder, &like), &contents.tensors)
        };
        let companions = group.agree(is_first.then(prepare).transpose())?;

        let token = group.share(0, format!("{:08x}", random() as u32).into_bytes());
        let name = |rank: usize| {
            format!(
                "shard-{:05}-model-00001-of-00001-{}.safetensors",
                rank + 1,
                token.escape_ascii()
            )
        };
        let files: Vec<_> = (0..group.size()).map(name).collect();
        let keys = contents.tensors.iter().map(|tensor| tensor.key.to_owned());
        let manifest =
            Manifest { version: Manifest::VERSION, shapes: keys.zip(shapes).collect(), files };
        let file = folder.join(&manifest.files[group.rank()]);

        let by_key: BTreeMap<_, _> =
            places.iter().map(|(&n, place)| (contents.tensors[n].key, place)).collect();
        let by_key = serde_json::to_string(&by_key).unwrap_or_default();
        let metadata =
            [(PLACES, by_key), (DCP_VERSION, "1.0".into()), (RANK, group.rank().to_string())];
        if !is_first {
            (contents.values, contents.settings) = Default::default();
        }
        let own =
            Target { may_replace: true, atomic: like.atomic, sync: like.sync, ..Target::default() };
        let written = to.write_share(
            (contents, source),
            (places.into_keys().collect(), &metadata),
            (&file, &own),
        );
        group
            .agree(written)
            .inspect_err(|_| file.remove().unwrap_or_else(|error| log::warn!("{error}")))?;
        // After a failure of the commit the files stay, since the manifest may name them after all.
        let commit = |companions: Companions| {
            commit(&folder, &like, &manifest)?;
            companions.write(&like).map_err(|error| error.leaving(CheckpointLeft::New))
        };
        group.agree(companions.map_or(Ok(()), commit))
    })
}

pub(super) fn is_saved(group: &Group, folder: &Path) -> Result<bool> {
    let look = || {
        let folder = GivenPath::new(folder).connect()?;
        let is_saved = match folder.join(MANIFEST).kind() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true).map_err(|error| Error::from(error).context(&folder)),
        };
        folder.confirm(is_saved)
    };
    let found = (group.rank() == 0).then(look).transpose();
    let is_saved =
        group.agree_to("is_saved", found.map(|found| (found == Some(true), Vec::new())))?;
    Ok(group.any([is_saved].into_iter())[0])
}

/// How each tensor is spread, and all that has to be the same on every rank.
fn describe(
    contents: &Contents<'_>,
    source: &mut dyn TensorBytes,
    sharding: &Sharding,
) -> Result<(Vec<Spread>, Vec<String>)> {
    let (mut spreads, mut lines) = (Vec::new(), Vec::new());
    for (tensor, sample) in contents.tensors.iter().zip(samples(&contents.tensors, source)?) {
        let axis = sharding.axis(tensor.keys(), tensor.shape)?;
        let lens = tensor
            .shape
            .iter()
            .enumerate()
            .map(|(n, len)| if Some(n) == axis { "_".into() } else { len.to_string() });
        let mut line = format!(
            "{} as {}[{}]",
            Quoted(tensor.key),
            tensor.dtype,
            lens.collect::<Vec<_>>().join(", ")
        );
        if axis.is_none() {
            line +=
                &format!(", not split, with values that hash to {:08x}", hash_of(&sample) as u32);
        }
        let mut elements = sample.chunks(tensor.dtype.size());
        let is_varied = elements.next().is_some_and(|first| elements.any(|other| other != first));
        spreads.push(Spread { axis, sample: is_varied.then(|| hash_of(&sample)) });
        lines.push(line);
    }
    sharding.check_used(spreads.iter().any(|spread| spread.axis.is_some()))?;
    let values = contents.values.iter().map(|(key, value)| (key, value.to_text()));
    lines.extend(values.map(|(key, text)| {
        format!("{} = {} ({:04x})", Quoted(key), Quoted(&text), hash_of(&text) as u16)
    }));
    Ok((spreads, lines))
}

/// Some bytes from the middle of each tensor. Those on devices come in one batch.
fn samples(tensors: &[Stored<'_>], source: &mut dyn TensorBytes) -> Result<Vec<Vec<u8>>> {
    let (mut pieces, mut absent, mut fetched) = (Vec::new(), Vec::new(), Vec::new());
    for (item, tensor) in tensors.iter().enumerate() {
        let (size, bytes) = (tensor.dtype.size(), tensor.byte_len());
        let len = bytes.min(SAMPLE.next_multiple_of(size));
        let piece = Piece {
            item,
            offset: (bytes - len) / 2 / size * size,
            at: Piece::end_of(&absent),
            len,
        };
        absent.extend((len > 0 && source.host(item).is_none()).then_some(piece));
        pieces.push(piece);
    }
    if !absent.is_empty() {
        source.read(&absent, &mut fetched)?;
    }
    let sample = |Piece { item, offset, at, len }| match source.host(item) {
        Some(bytes) => bytes[offset..][..len].to_vec(),
        None => fetched[at..][..len].to_vec(),
    };
    Ok(pieces.into_iter().map(sample).collect())
}

/// The whole shape of each tensor, and the place of each that this rank writes.
fn place(
    group: &Group,
    tensors: &[Stored<'_>],
    spreads: &[Spread],
    sharding: &Sharding,
) -> Result<(Vec<Shape>, BTreeMap<usize, Place>)> {
    let split: Vec<_> = (0..tensors.len()).filter_map(|n| Some((n, spreads[n].axis?))).collect();
    let of_all = |own: &dyn Fn(usize, usize) -> u64| {
        let all = group.gather(&Vec::from_iter(split.iter().map(|&(n, axis)| own(n, axis))));
        // For each split tensor, what each rank has.
        Vec::from_iter(
            (0..split.len()).map(|n| Vec::from_iter(all[n..].iter().copied().step_by(split.len()))),
        )
    };
    let lens = of_all(&|n, axis| tensors[n].shape[axis] as u64);
    let samples = of_all(&|n, _| spreads[n].sample.unwrap_or(0));
    let is_whole = |all: &[u64]| all.len() > 1 && all.iter().all(|&it| it != 0 && it == all[0]);
    let whole = split.iter().zip(&samples).find(|(_, all)| is_whole(all));
    group.agree(whole.filter(|_| !sharding.allows_equal_parts).map_or(Ok(()), |(&(n, _), _)| {
        bail!(
            Mismatch,
            "{} is the same on every rank, so each seems to hold the whole; do not split it, or call \
             `Sharding::allow_equal_parts`",
            Quoted(tensors[n].key)
        )
    }))?;

    let mut shapes: Vec<_> = tensors.iter().map(|tensor| Shape::from_slice(tensor.shape)).collect();
    let origin = |n: usize| Shape::from_elem(0, tensors[n].shape.len());
    let mut places = BTreeMap::new();
    for (&(n, axis), lens) in split.iter().zip(&lens) {
        let sum = |lens: &[u64]| lens.iter().sum::<u64>() as usize;
        let mut saved_offsets = origin(n);
        (shapes[n][axis], saved_offsets[axis]) = (sum(lens), sum(&lens[..group.rank()]));
        places.insert(n, Place { saved_offsets });
    }
    // The largest first, each to the rank that has the least to write so far.
    let mut bytes = group.gather(&[split.iter().map(|&(n, _)| tensors[n].byte_len() as u64).sum()]);
    let mut replicated: Vec<_> =
        (0..tensors.len()).filter(|&n| spreads[n].axis.is_none()).collect();
    replicated.sort_by_key(|&n| std::cmp::Reverse(tensors[n].byte_len()));
    for n in replicated {
        let rank = (0..bytes.len()).min_by_key(|&rank| bytes[rank]).unwrap_or(0);
        bytes[rank] += tensors[n].byte_len() as u64;
        places.extend((rank == group.rank()).then(|| (n, Place { saved_offsets: origin(n) })));
    }
    Ok((shapes, places))
}

fn is_a_groups(name: &str) -> bool {
    let token = name
        .strip_suffix(".safetensors")
        .and_then(|stem| stem.split_once("-model-00001-of-00001-"));
    rank_of(name).is_some()
        && token.is_some_and(|(_, it)| it.len() == 8 && u32::from_str_radix(it, 16).is_ok())
}

/// Fails if the folder has weights that may not be replaced, or that a reader would mix with ours.
fn check_free(folder: &StorePath, like: &Target) -> Result<()> {
    let manifest = folder.join(MANIFEST);
    if !like.may_replace && manifest.is_present() {
        return Err(
            io::Error::new(io::ErrorKind::AlreadyExists, format!("{manifest} exists")).into()
        );
    }
    let files = if folder.is_folder() { folder.list()? } else { Vec::new() };
    let mut names = files.iter().map(StorePath::name);
    let other = names.find(|name| name.ends_with(".safetensors") && !is_a_groups(name));
    match other.or(weights(folder)?.map(|it| it.name()).filter(|name| name != MANIFEST)) {
        Some(other) => bail!(
            InvalidInput,
            "the folder holds other weights, {}; choose another",
            Quoted(&other)
        ),
        None => folder.confirm(Ok(())),
    }
}

fn commit(folder: &StorePath, like: &Target, manifest: &Manifest) -> Result<()> {
    let present: Vec<_> = folder.list()?.iter().map(StorePath::name).collect();
    if let Some(rank) = manifest
        .files
        .iter()
        .position(|name| present.binary_search(name).is_err() && !folder.join(name).is_file())
    {
        bail!(Io, "the file of rank {rank} is not here; all ranks must save to one shared folder");
    }
    let text = serde_json::to_vec(manifest).map_err(Error::other)?;
    folder.join(MANIFEST).write(like, text.len() as u64, &mut |out| Ok(out.write_all(&text)?))?;
    // Those of the earlier checkpoint, and of saves that were killed.
    let unlisted =
        present.iter().filter(|name| is_a_groups(name) && !manifest.files.contains(name));
    unlisted
        .for_each(|name| folder.join(name).remove().unwrap_or_else(|error| log::warn!("{error}")));
    Ok(())
}
