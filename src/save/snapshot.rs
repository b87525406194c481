//! What a save writes of a tree.

use super::options::Started;
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::dtype::{DType, normalise_bools};
use crate::error::Result;
use crate::memory::{self, Buffer, Piece};
use crate::tensor::Role;
use crate::tree::{DeviceResident, Inventory, saved_keys};
use crate::value::Plain;

/// A tree at one moment. It shares the tensors' memory, and whoever writes to one next copies it.
pub(super) struct Snapshot(Inventory<Plain>);

impl Snapshot {
    pub fn take(tree: &(impl DeviceResident + ?Sized)) -> Result<Self> {
        let mut inventory = Inventory::take(tree, |_, value| Plain::from_serialize(&value))?;
        inventory.leaves.retain(|leaf| saved_keys(&leaf.names).next().is_some());
        for leaf in &mut inventory.leaves {
            // Holding a gradient would make the next backward pass copy it.
            leaf.grad = None;
            let key = saved_keys(&leaf.names).next().unwrap_or_default();
            leaf.tensor.buffer().map_err(|error| error.at(key))?;
        }
        inventory.settings = inventory.take_settings();
        Ok(Self(inventory))
    }

    pub fn write(&self, save: Started) -> Result<()> {
        let Inventory { leaves, values, settings, metadata, .. } = &self.0;
        let tensors = leaves.iter().map(|leaf| {
            let mut keys = saved_keys(&leaf.names);
            let key = keys.next().unwrap_or_default();
            let (dtype, shape) = (leaf.tensor.dtype(), leaf.tensor.shape());
            let role =
                Some(leaf.as_leaf().role()).filter(|&it| it == Role::Parameter || leaf.is_state());
            Stored { key, aliases: keys.collect(), dtype, shape, role }
        });
        let values =
            values.iter().flat_map(|(names, value)| saved_keys(names).map(move |k| (k, value)));
        let contents = Contents {
            tensors: tensors.collect(),
            values: values.collect(),
            settings: settings.iter().map(|(key, setting)| (&**key, setting)).collect(),
            metadata: metadata.iter().map(|(name, text)| (&**name, &**text)).collect(),
            origin: None,
        };
        let buffers = leaves.iter().map(|leaf| Ok((leaf.tensor.buffer()?, leaf.tensor.dtype())));
        save.write(contents, &mut Buffers(buffers.collect::<Result<_>>()?))
    }
}

struct Buffers<'a>(Vec<(&'a Buffer, DType)>);

impl TensorBytes for Buffers<'_> {
    fn host(&self, tensor: usize) -> Option<&[u8]> {
        self.0[tensor].0.host()
    }

    fn read(&mut self, pieces: &[Piece], out: &mut [u8]) -> Result<()> {
        let parts: Vec<_> = pieces.iter().map(|&piece| (self.0[piece.item].0, piece)).collect();
        memory::gather(&parts, out)?;
        for (_, piece) in parts.iter().filter(|(_, piece)| self.0[piece.item].1 == DType::Bool) {
            normalise_bools(&mut out[piece.at..][..piece.len]);
        }
        Ok(())
    }
}
