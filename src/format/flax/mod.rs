//! What `flax.serialization` writes: MessagePack maps, with arrays as an extension type.

mod msgpack;
mod tree;

use self::tree::{ARRAY, Node, Parser};
use super::Budget;
use super::scanner::Scanner;
use crate::catalog::{Blob, Catalog, Entry, Skipped};
use crate::error::{Result, bail};
use crate::path::joined;
use crate::store::Input;

/// MessagePack has no magic, so this looks for the start of a tree or of one bare array.
pub(super) fn starts(head: &[u8]) -> bool {
    match head {
        // A map of each size. Its first key is text, or a small number with a map or an array.
        [0x81..=0x8f, first @ ..] | [0xde, _, _, first @ ..] | [0xdf, _, _, _, _, first @ ..] => {
            matches!(first, [0xa0..=0xbf | 0xd9, ..] | [0..=0x1f, 0x80..=0x8f | 0xc7..=0xc9, ..])
        }
        // An extension of each size, which holds a list of three.
        [0xd8, ARRAY, 0x93, ..]
        | [0xc7, _, ARRAY, 0x93, ..]
        | [0xc8, _, _, ARRAY, 0x93, ..]
        | [0xc9, _, _, _, _, ARRAY, 0x93, ..] => true,
        _ => false,
    }
}

pub(super) fn read(input: &Input, budget: &Budget) -> Result<Catalog> {
    let mut scanner = Scanner::new(input, budget);
    let root = Parser::parse(&mut scanner, budget)?;
    let mut catalog = Catalog { blobs: vec![Blob::stored(0, input.len())], ..Catalog::default() };
    list(&mut catalog, String::new(), root, budget)?;

    let end = scanner.position;
    match &input.read_up_to(end, 16)?[..] {
        [] => {}
        next if starts(next) => catalog.skipped.push(Skipped::appended("Flax checkpoint")),
        _ => {
            bail!(Format, "the file is damaged: its MessagePack ends at byte {end}, before it does")
        }
    }
    Ok(catalog)
}

fn list(catalog: &mut Catalog, key: String, node: Node, budget: &Budget) -> Result<()> {
    budget.spend((size_of::<Entry>() + key.len()) as u64)?;
    match node {
        Node::Value(value) => catalog.values.push((key, value)),
        Node::Array(recipe) => {
            catalog.entries.push(Entry { key, recipe, tensor: catalog.entries.len() });
        }
        Node::Unreadable(kind) => catalog.skipped.push(Skipped { key, kind, is_tensor: true }),
        Node::Branch(items) => {
            for (name, item) in items {
                list(catalog, joined(&key, &name).into(), item, budget)?;
            }
        }
    }
    Ok(())
}
