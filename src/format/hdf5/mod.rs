//! HDF5 files, as Keras, Chainer and h5py write them. Each dataset's path is its key.
//!
//! The names of structures are those of the "HDF5 File Format Specification".

mod arrays;
mod attribute;
mod block;
mod btree;
mod checksum;
mod chunks;
mod dataset;
mod datatype;
mod file;
mod group;
mod header;
mod heap;
mod layout;

use std::collections::HashMap;

use self::dataset::{Content, Dataset};
use self::file::File;
use self::group::{Link, Target};
use self::header::{Header, Kind};
use self::heap::GlobalHeap;
use super::Budget;
use crate::catalog::{Blob, Catalog, Entry, Skipped, View};
use crate::error::{Quoted, Result, bail};
use crate::limits;
use crate::path::joined;
use crate::store::Input;

pub(super) fn is_hdf5(input: &Input, head: &[u8]) -> Result<bool> {
    // Half the magic is enough, so that a file that was cut there is called truncated.
    Ok(head.starts_with(&file::MAGIC[..4]) || file::find_superblock(input)?.is_some())
}

pub(super) fn read(input: &Input, budget: &Budget) -> Result<Catalog> {
    let file = File::open(input, budget)?;
    let mut walk = Walk {
        file: &file,
        heap: GlobalHeap::default(),
        catalog: Catalog::default(),
        open_groups: Vec::new(),
        entries: HashMap::new(),
        soft_links: Vec::new(),
    };
    walk.object("", file.root)?;
    Ok(walk.finish())
}

struct Walk<'a> {
    file: &'a File<'a>,
    heap: GlobalHeap,
    catalog: Catalog,
    /// The addresses of the groups around the current place.
    open_groups: Vec<u64>,
    /// The first entry of each dataset, by its address. Further links to it are ties.
    entries: HashMap<u64, usize>,
    /// The key of each, and the key that it leads to.
    soft_links: Vec<(String, String)>,
}

impl Walk<'_> {
    fn object(&mut self, key: &str, address: u64) -> Result<()> {
        if let Some(&first) = self.entries.get(&address) {
            self.catalog.push_alias(key.into(), first);
            return Ok(());
        }
        if self.open_groups.contains(&address) {
            self.skip(key, "link to a group that holds it".into(), false);
            return Ok(());
        }
        let header = Header::read(self.file, address)?;
        if group::is_group(&header) {
            self.group(key, address, group::links(self.file, &header)?)
        } else if header.has(Kind::Dataspace) || header.has(Kind::Layout) {
            self.dataset(key, address, &header)
        } else if header.has(Kind::Datatype) {
            self.skip(key, "named datatype".into(), false);
            Ok(())
        } else {
            bail!(Format, "the file is damaged: the object at byte {address} is of no known kind")
        }
    }

    fn group(&mut self, group_key: &str, address: u64, links: Vec<Link>) -> Result<()> {
        if self.open_groups.len() == limits::NESTING {
            bail!(Limit, "the groups are nested more than {} levels deep", limits::NESTING);
        }
        self.open_groups.push(address);
        for Link { name, target } in links {
            let key = joined(group_key, &name);
            self.file.budget.spend((size_of::<(Entry, Blob)>() + key.len()) as u64)?;
            match target {
                Target::Object(address) => self.object(&key, address).map_err(|it| it.at(&key))?,
                Target::Soft(path) => {
                    let from = if path.starts_with('/') { "" } else { group_key };
                    let parts = path.split('/').filter(|part| !["", "."].contains(part));
                    let target = joined(from, &parts.collect::<Vec<_>>().join(".")).into_owned();
                    self.file.budget.spend(target.len() as u64)?;
                    self.soft_links.push((key.into(), target));
                }
                Target::External => self.skip(&key, "link to another file".into(), true),
            }
        }
        self.open_groups.pop();
        Ok(())
    }

    fn dataset(&mut self, key: &str, address: u64, header: &Header) -> Result<()> {
        match (Dataset { file: self.file, header }).content(&mut self.heap)? {
            Content::Tensor(blob, view) => {
                self.file.input.require(blob.end())?;
                self.entries.insert(address, self.catalog.entries.len());
                self.catalog.push(key.into(), View { blob: self.catalog.blobs.len(), ..view });
                self.catalog.blobs.push(blob);
            }
            Content::Value(value) => self.catalog.values.push((key.into(), value)),
            Content::Unreadable { kind, is_tensor } => self.skip(key, kind, is_tensor),
        }
        Ok(())
    }

    fn skip(&mut self, key: &str, kind: String, is_tensor: bool) {
        self.catalog.skipped.push(Skipped { key: key.into(), kind, is_tensor });
    }

    /// Makes a tie of each soft link to a tensor. What any other leads to has a key of its own.
    fn finish(self) -> Catalog {
        let Self { mut catalog, soft_links, .. } = self;
        if soft_links.is_empty() {
            return catalog;
        }
        let tensors: HashMap<_, _> =
            catalog.entries.iter().map(|it| (&it.key, it.tensor)).collect();
        let found: Vec<_> = soft_links.iter().map(|(_, to)| tensors.get(to).copied()).collect();
        for ((key, target), tensor) in soft_links.into_iter().zip(found) {
            match tensor {
                Some(first) => catalog.push_alias(key, first),
                None => {
                    let kind = format!("soft link to {}", Quoted(&target));
                    catalog.skipped.push(Skipped { key, kind, is_tensor: false });
                }
            }
        }
        catalog
    }
}
