//! What a save writes of a tree.

use super::options::Started;
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::dtype::{DType, normalise_bools};
use crate::engine::{self, Piece};
use crate::error::Result;
use crate::memory::Buffer;
use crate::tensor::Role;
use crate::tree::{DeviceResident, Inventory};
use crate::value::Plain;

/// A tree at one moment. It shares the tensors' memory, and whoever writes to one next copies it.
pub(super) struct Snapshot(Inventory<Plain>);

impl Snapshot {
    pub fn take(tree: &(impl DeviceResident + ?Sized)) -> Result<Self> {
        let inventory = Inventory::for_saving(tree)?;
        for (key, leaf) in inventory.tensor_keys() {
            inventory.leaves[leaf].tensor.buffer().map_err(|error| error.at(key))?;
        }
        Ok(Self(inventory))
    }

    pub fn write(&self, save: Started) -> Result<()> {
        let Inventory { leaves, declared, .. } = &self.0;
        let describe = |n: usize| {
            let (leaf, role) = (&leaves[n], leaves[n].as_leaf().role());
            let role = (role == Role::Parameter || leaf.is_state()).then_some(role);
            (leaf.tensor.dtype(), leaf.tensor.shape(), role)
        };
        let contents = Contents {
            tensors: Stored::list(self.0.tensor_keys(), describe),
            values: self.0.value_keys().collect(),
            settings: declared.settings.iter().map(|(key, setting)| (&**key, setting)).collect(),
            metadata: declared.metadata.iter().map(|(name, text)| (&**name, &**text)).collect(),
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
        engine::gather(&parts, out)?;
        for (_, piece) in parts.iter().filter(|(_, piece)| self.0[piece.item].1 == DType::Bool) {
            normalise_bools(&mut out[piece.at..][..piece.len]);
        }
        Ok(())
    }
}
