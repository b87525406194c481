//! A placement as Hugging Face's `device_map`: `{"wte": 0, "h.0": "cpu", "h.1": "disk"}`.

use std::fmt;

use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{GivenBy, Location, Placement};
use crate::device::{Device, DeviceType};
use crate::error::{Error, Quoted, Result, bail, err};

impl Placement {
    /// Reads a `device_map` that a person may have edited.
    ///
    /// Unlike plain serde, it takes a byte-order mark, a map inside a `device_map` or
    /// `hf_device_map` field of some larger configuration, and notes under keys that start with
    /// `_`, `$`, `#` or `//`.
    pub fn from_json(text: &str) -> Result<Self> {
        let parse = |text| {
            let Entries::<&RawValue>(entries) = serde_json::from_str(text)
                .map_err(|error| err!(Format, "the device map is not a JSON object: {error}"))?;
            Ok::<_, Error>(entries)
        };
        let mut entries = parse(text.trim_start_matches('\u{feff}'))?;
        let nested = entries.iter().find(|(key, value)| {
            matches!(key.as_str(), "device_map" | "hf_device_map") && value.get().starts_with('{')
        });
        if let Some(&(_, map)) = nested {
            entries = parse(map.get())?;
        }
        let mut placement = Self::new();
        for (prefix, value) in entries {
            let is_scalar = value.get().starts_with(|c| matches!(c, '"' | '-' | '0'..='9'));
            // `_orig_mod.h.0` is a path, and so may be a lone `_orig_mod`.
            let is_path = prefix.contains('.') && !prefix.starts_with(['$', '#', '/']);
            let is_note = prefix.starts_with(['_', '$', '#', '/']) && !is_path;
            let given_by = if is_note { GivenBy::Note } else { GivenBy::DeviceMap };
            match serde_json::from_str(value.get())
                .and_then(|value: Value| Location::deserialize(value))
            {
                Ok(location) => placement.add_entry(prefix, location, given_by)?,
                Err(_) if is_note => {}
                Err(_) if !is_scalar && !is_path => {
                    log::warn!("{} in the device map names no device", Quoted(&prefix));
                }
                Err(error) => bail!(Format, "{} in the device map: {error}", Quoted(&prefix)),
            }
        }
        Ok(placement)
    }

    fn add_entry(&mut self, prefix: String, location: Location, given_by: GivenBy) -> Result<()> {
        let earlier = self.rules.get(&prefix).map(|rule| rule.location);
        if let Some(earlier) = earlier.filter(|&at| at != location && given_by != GivenBy::Note) {
            bail!(Format, "the device map puts {} on {earlier} and on {location}", Quoted(&prefix));
        }
        self.add(prefix, location, given_by);
        Ok(())
    }
}

impl Serialize for Placement {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Placement {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut placement = Self::new();
        for (prefix, location) in Entries::deserialize(deserializer)?.0 {
            placement.add_entry(prefix, location, GivenBy::DeviceMap).map_err(de::Error::custom)?;
        }
        Ok(placement)
    }
}

/// In text formats a CUDA GPU is its index, which reads back as `cuda:N`.
impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.memory().and_then(Device::cuda_index) {
            Some(index) if serializer.is_human_readable() => serializer.serialize_u32(index),
            _ => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for Location {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match deserializer.is_human_readable() {
            true => match Value::deserialize(deserializer)? {
                Value::String(text) => text,
                other => other.to_string(),
            },
            false => String::deserialize(deserializer)?,
        };
        let location = match text.trim().parse() {
            Ok(index) => Device::new(DeviceType::Cuda, index).map(Self::Device),
            Err(_) if text.trim().eq_ignore_ascii_case("disk") => Ok(Self::Disk),
            Err(_) => text.parse().map(Self::Device),
        };
        location.map_err(|error| de::Error::custom(format_args!("not `disk`, and {error}")))
    }
}

/// A map's entries, in the order in which they were written.
struct Entries<V>(Vec<(String, V)>);

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Entries<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, V: Deserialize<'de>> de::Visitor<'de> for Entries<V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from path prefixes to devices")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
