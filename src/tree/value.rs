//! `persistent` fields as visitors see them.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserializer, Serialize, Serializer};

use super::walk::Scope;
use crate::error::{Result, err};

/// A serde value of any type.
pub(crate) trait Persistent {
    fn erased(&self) -> &dyn erased_serde::Serialize;

    fn check(&self, from: &mut dyn erased_serde::Deserializer<'_>) -> Result<()>;

    fn replace(&mut self, from: &mut dyn erased_serde::Deserializer<'_>) -> Result<()>;
}

impl<T: Serialize + DeserializeOwned> Persistent for T {
    fn erased(&self) -> &dyn erased_serde::Serialize {
        self
    }

    fn check(&self, from: &mut dyn erased_serde::Deserializer<'_>) -> Result<()> {
        read::<T>(from).map(drop)
    }

    fn replace(&mut self, from: &mut dyn erased_serde::Deserializer<'_>) -> Result<()> {
        *self = read(from)?;
        Ok(())
    }
}

fn read<T: DeserializeOwned>(from: &mut dyn erased_serde::Deserializer<'_>) -> Result<T> {
    erased_serde::deserialize(from).map_err(|error| err!(Mismatch, "{error}"))
}

/// A `persistent` field being read. Serialize it to see it.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub(super) field: &'a dyn Persistent,
    pub(super) scope: Scope,
}

impl Value<'_> {
    /// Whether the field could be set from `from`.
    pub(crate) fn check(&self, from: &mut dyn erased_serde::Deserializer<'_>) -> Result<()> {
        self.field.check(from)
    }
}

/// A `persistent` field being changed. It can be serialized too.
pub struct ValueMut<'a>(pub(super) &'a mut dyn Persistent);

impl ValueMut<'_> {
    /// Replaces the field with what `from` holds. After an error it is as it was.
    pub fn set<'de>(&mut self, from: impl Deserializer<'de>) -> Result<()> {
        self.0.replace(&mut <dyn erased_serde::Deserializer<'de>>::erase(from))
    }
}

impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.field.erased().serialize(serializer)
    }
}

impl Serialize for ValueMut<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.erased().serialize(serializer)
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Value").finish_non_exhaustive()
    }
}

impl fmt::Debug for ValueMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ValueMut").finish_non_exhaustive()
    }
}
