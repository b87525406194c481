//! A model in several GGUF files, named like `model-00001-of-00003.gguf`. The first has its values.

use crate::catalog::Catalog;
use crate::error::{Quoted, Result, bail, err};
use crate::format::{Budget, shards};
use crate::store::StorePath;
use crate::value::Plain;

/// The values that tie the parts together: which one this is, of how many, and their tensors in all.
pub(super) const KEYS: [&str; 3] = ["split.no", "split.count", "split.tensors.count"];

/// Whether a file is named like a part of a set, and not the first.
pub(in crate::format) fn is_later_part(name: &str) -> bool {
    let number = name.rsplit_once("-of-").and_then(|(front, _)| front.rsplit_once('-'));
    number.is_some_and(|(_, digits)| digits.len() == 5 && digits.parse().is_ok_and(|n: u32| n > 1))
}

fn place(part: &Catalog) -> [Option<i128>; 3] {
    KEYS.map(|wanted| {
        part.values.iter().find_map(|(key, value)| match value {
            &Plain::Int(number) if key == wanted => Some(number),
            _ => None,
        })
    })
}

/// The whole set, if the file at `path` is a part of one.
pub(super) fn complete(own: Catalog, path: Option<&StorePath>, budget: &Budget) -> Result<Catalog> {
    let [Some(number), Some(count @ 2..), tensors] = place(&own) else { return Ok(own) };
    if !(0..count).contains(&number) {
        bail!(Format, "`split.no` is {number}, and `split.count` {count}");
    }
    let ending = |part: i128| format!("-{:05}-of-{count:05}.gguf", part + 1);
    let stem =
        path.and_then(|path| path.as_path().file_name()?.to_str()?.strip_suffix(&ending(number)));
    let (path, stem) = path.zip(stem).ok_or_else(|| {
        let (part, ending) = (number + 1, ending(number));
        err!(Format, "this is part {part} of {count} of a split GGUF file; open it by a path that ends in `{ending}`, with the other parts beside it")
    })?;

    let (mut set, mut own) = (Catalog::default(), Some(own));
    for part in 0..count {
        let (mut catalog, input) = match own.take_if(|_| part == number) {
            Some(own) => (own, 0),
            None => {
                let name = format!("{stem}{}", ending(part));
                let input = path.sibling(&name).open()?;
                budget.add_file(input.len());
                let catalog = super::read_part(&input, budget).map_err(|it| it.at(&name))?;
                if place(&catalog) != [Some(part), Some(count), tensors] {
                    bail!(Format, "{} is not part {} of this set", Quoted(&name), part + 1);
                }
                set.inputs.push(input);
                (catalog, set.inputs.len())
            }
        };
        if part == 0 {
            (set.values, set.metadata) =
                (std::mem::take(&mut catalog.values), std::mem::take(&mut catalog.metadata));
        }
        shards::append(&mut set, catalog, |_| true);
        // A part has one blob.
        set.blobs[part as usize].input = input;
    }
    let found = (set.entries.len() + set.skipped.len()) as i128;
    if let Some(stated) = tensors.filter(|&stated| stated != found) {
        bail!(Format, "the parts hold {found} tensors, and say that they hold {stated}");
    }
    Ok(set)
}
