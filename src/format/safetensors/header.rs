//! The JSON header, in any spelling, parsed straight into a catalog. A map would hide duplicate
//! keys, and any copy on the way would cost more than the parse.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use crate::catalog::{Catalog, Skipped, View};
use crate::dtype::{DType, Shape, byte_len};
use crate::error::{Error, Quoted, Result, bail};

/// The one key that names no tensor.
pub(super) const METADATA: &str = "__metadata__";

/// What is under [`METADATA`].
#[derive(Default)]
pub(super) struct Metadata(BTreeMap<String, String>);

/// What is under each other key.
#[derive(Deserialize)]
#[serde(expecting = "a tensor's dtype, shape and data_offsets")]
pub(super) struct Info<'a> {
    #[serde(borrow)]
    pub dtype: Cow<'a, str>,
    pub shape: Shape,
    pub data_offsets: [u64; 2],
}

impl Info<'_> {
    #[inline]
    fn view(self) -> Result<View> {
        let Self { dtype: name, shape, data_offsets: [start, end] } = self;
        let Some(&dtype) = DType::ALL.iter().find(|dtype| dtype.safetensors_name() == Some(&name))
        else {
            bail!(Format, "{} is not a safetensors dtype", Quoted(&name));
        };
        let (needed, len) = (byte_len(dtype, &shape)? as u64, end.saturating_sub(start));
        if needed != len {
            bail!(Format, "{dtype} {shape:?} takes {needed} bytes, but its offsets span {len}");
        }
        Ok(View::dense(0, start, dtype, shape))
    }
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub catalog: Catalog,
    spans: Vec<([u64; 2], Listed)>,
    /// It is reported only if the offsets are sound, because bad ones would explain it better.
    pub bad_view: Option<Error>,
    has_metadata: bool,
}

/// Where a key is in the catalog. The limit on the header's length keeps the index small.
#[derive(Clone, Copy, Debug)]
enum Listed {
    Entry(u32),
    Skipped(u32),
}

impl Header {
    /// Returns `false` if the header has given its metadata before.
    #[must_use]
    pub fn set_metadata(&mut self, metadata: Option<Metadata>) -> bool {
        self.catalog.metadata = metadata.unwrap_or_default().0;
        !std::mem::replace(&mut self.has_metadata, true)
    }

    #[inline]
    pub fn add(&mut self, key: String, info: Info<'_>) {
        let span = info.data_offsets;
        match info.view() {
            Ok(view) => {
                self.spans.push((span, Listed::Entry(self.catalog.entries.len() as u32)));
                return self.catalog.push(key, view);
            }
            Err(error) => self.bad_view.get_or_insert(error.at(&key)),
        };
        // The file will be refused. The key is kept for an error about the offsets.
        self.spans.push((span, Listed::Skipped(self.catalog.skipped.len() as u32)));
        self.catalog.skipped.push(Skipped { key, kind: String::new(), is_tensor: true });
    }

    /// The length of the data section, which the tensors must cover once and completely.
    pub fn data_len(&mut self) -> Result<u64> {
        let Self { catalog, spans, .. } = self;
        spans.sort_unstable_by_key(|&(span, _)| span);
        let (mut covered, mut previous) = (0, "");
        for &([start, end], listed) in &*spans {
            let key = match listed {
                Listed::Entry(index) => &catalog.entries[index as usize].key,
                Listed::Skipped(index) => &catalog.skipped[index as usize].key,
            };
            let quoted = Quoted(key);
            if end < start {
                bail!(Format, "{quoted} ends at byte {end}, before its start at {start}");
            } else if start < covered {
                bail!(Format, "{quoted} overlaps {}", Quoted(previous));
            } else if start > covered {
                bail!(Format, "there is a hole of {} bytes before {quoted}", start - covered);
            }
            (covered, previous) = (end, key);
        }
        Ok(covered)
    }
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key != METADATA {
                let named = |error| de::Error::custom(format_args!("{}: {error}", Quoted(&key)));
                let info = map.next_value().map_err(named)?;
                self.add(key, info);
            } else if !self.set_metadata(map.next_value()?) {
                return Err(de::Error::duplicate_field(METADATA));
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Metadata {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Metadata {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, text)) = map.next_entry::<String, _>()? {
            if self.0.contains_key(&name) {
                let name = Quoted(&name);
                return Err(de::Error::custom(format_args!(
                    "duplicate name {name} in the metadata"
                )));
            }
            self.0.insert(name, text);
        }
        Ok(self)
    }
}
