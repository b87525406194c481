//! Noting the dicts, lists and tuples that a pickle's keys pass through.

use super::flatten::Walk;
use super::key::spell;
use crate::error::Result;
use crate::format::pickle::{Name, Value};
use crate::path::{joined, prefixes};
use crate::value::{Container, Plain};

/// Past this many containers, tuples are copied as lists. A long log may hold millions.
const TUPLES: usize = 1 << 16;

impl<'a> Walk<'_, 'a> {
    pub fn note_container(&mut self, container: Container) -> Result<()> {
        let is_spared =
            container == Container::Tuple && self.catalog.nesting.containers.len() > TUPLES;
        if !is_spared && let Some(path) = self.key_to_list(size_of::<(String, Container)>())? {
            self.catalog.nesting.containers.insert(path, container);
        }
        Ok(())
    }

    /// `unusual` are its names that are no strings. One of `pairs` may look as if it lay in a sibling.
    pub fn note_dict(
        &mut self,
        dict: Value<'a>,
        mut unusual: Vec<Plain>,
        pairs: &[[Value<'a>; 2]],
    ) -> Result<()> {
        let pickle = self.pickle;
        let container = match pickle.class(dict) {
            Some(Name("collections", "OrderedDict")) => {
                let attributes = pickle.pairs(pickle.state(dict)).unwrap_or_default();
                let metadata = attributes.iter().find(|[name, _]| *name == Value::Str("_metadata"));
                Container::OrderedDict(
                    metadata.map(|&[_, it]| self.as_plain(it)).transpose()?.flatten(),
                )
            }
            _ => Container::Dict,
        };
        self.note_container(container)?;

        for &[name, _] in pairs {
            let Value::Str(name) = name else { continue };
            let mut outer =
                prefixes(name).filter(|it| !it.is_empty() && it.len() < name.len()).take(8);
            if outer.any(|it| self.catalog.nesting.containers.contains_key(&*joined(&self.key, it)))
            {
                unusual.push(Plain::Str(name.into()));
            }
        }
        for name in unusual {
            let mut spelt = String::new();
            spell(&name, &mut spelt);
            if let Some(key) =
                self.under(&name, |walk| walk.key_to_list(size_of::<(String, Plain)>()))?
            {
                self.catalog.nesting.names.insert(key, (name, spelt.len()));
            }
        }
        Ok(())
    }
}
