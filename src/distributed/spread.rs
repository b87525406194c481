//! Which rank writes what in a group's save, and the checks that the parts make one model.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::Group;
use super::agree::hash_of;
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::dtype::Shape;
use crate::error::{Quoted, Result, bail};
use crate::format::Feed;
use crate::format::distributed::ranks::Place;
use crate::load::Sharding;

/// How one tensor is spread.
pub(super) struct Spread {
    axis: Option<usize>,
    /// The checksum of this rank's bytes, unless all its elements are the same.
    checksum: Option<u32>,
}

/// How each tensor is spread, and all that has to be the same on every rank.
pub(super) fn describe(
    group: &Group,
    contents: &Contents<'_>,
    source: &mut dyn TensorBytes,
    sharding: &Sharding,
) -> Result<(Vec<Spread>, Vec<String>)> {
    let (mut spreads, mut lines) = (Vec::new(), Vec::new());
    let axes = contents.tensors.iter().map(|tensor| sharding.axis(tensor.keys(), tensor.shape));
    let axes = axes.collect::<Result<Vec<_>>>()?;
    let is_compared =
        |&n: &usize| group.size() > 1 && !(axes[n].is_some() && sharding.allows_equal_parts);
    let compared = (0..axes.len()).filter(is_compared).collect();
    let mut feed = Feed::new(&contents.tensors, compared, source, &|_, _| Ok(()))?;
    for (n, (tensor, &axis)) in contents.tensors.iter().zip(&axes).enumerate() {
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
        let mut digest = Digest { element_len: tensor.dtype.size(), ..Digest::default() };
        if is_compared(&n) {
            feed.copy(1, &mut digest)?;
        }
        let checksum = digest.checksum.finalize();
        if axis.is_none() {
            line += &format!(", not split, with values that hash to {checksum:08x}");
        }
        spreads.push(Spread { axis, checksum: digest.is_varied.then_some(checksum) });
        lines.push(line);
    }
    sharding.check_used(spreads.iter().any(|spread| spread.axis.is_some()))?;
    let values = contents.values.iter().map(|(key, value)| (key, value.to_text()));
    lines.extend(values.map(|(key, text)| {
        format!("{} = {} ({:04x})", Quoted(key), Quoted(&text), hash_of(&text) as u16)
    }));
    Ok((spreads, lines))
}

/// What a pass over one tensor's bytes finds out.
#[derive(Default)]
struct Digest {
    checksum: crc32fast::Hasher,
    element_len: usize,
    first_element: Option<Vec<u8>>,
    is_varied: bool,
}

impl Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.checksum.update(bytes);
        if let Some((front, rest)) = bytes.split_at_checked(self.element_len) {
            let first = self.first_element.get_or_insert_with(|| front.into());
            self.is_varied = self.is_varied || front != first || !bytes.starts_with(rest);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The whole shape of each tensor, and the place of each that this rank writes.
pub(super) fn place(
    group: &Group,
    tensors: &[Stored<'_>],
    spreads: &[Spread],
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
    let checksums = of_all(&|n, _| spreads[n].checksum.map_or(0, |it| u64::from(it) + 1));
    let is_whole = |all: &[u64]| all.len() > 1 && all.iter().all(|&it| it != 0 && it == all[0]);
    let whole = split.iter().zip(&checksums).find(|(_, all)| is_whole(all));
    group.agree(whole.map_or(Ok(()), |(&(n, _), _)| {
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
