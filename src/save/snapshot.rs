//! What a save writes of a tree.

use std::collections::VecDeque;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::{mem, panic};

use crate::catalog::{Contents, Stored, TensorBytes};
use crate::dtype::{DType, normalise_bools};
use crate::engine::{self, Piece};
use crate::error::Result;
use crate::memory::cuda::PendingWork;
use crate::memory::{Buffer, LARGE, Tuning, grow_to};
use crate::tensor::Role;
use crate::tree::{DeviceResident, Inventory, Lifetime};
use crate::value::Plain;

/// A tree at one moment. It shares the tensors' memory, and whoever writes to one next copies it.
pub(crate) struct Snapshot {
    inventory: Inventory<Plain>,
    /// What had been queued at that moment. Later work of the same streams holds nothing up.
    writes: PendingWork,
}

impl Snapshot {
    pub fn take(tree: &(impl DeviceResident + ?Sized), lifetime: Lifetime) -> Result<Self> {
        let inventory = Inventory::for_saving(tree, lifetime)?;
        for (key, leaf) in inventory.tensor_keys() {
            inventory.leaves[leaf].tensor.buffer().map_err(|error| error.at(key))?;
        }
        let buffers = inventory.leaves.iter().filter_map(|leaf| leaf.tensor.buffer().ok());
        Ok(Self { writes: engine::writes_to(buffers)?, inventory })
    }

    /// Lends `write` all that is to be saved.
    pub fn write<T>(
        &self,
        write: impl FnOnce(Contents<'_>, &mut dyn TensorBytes) -> Result<T>,
    ) -> Result<T> {
        let Inventory { leaves, declared, .. } = &self.inventory;
        let describe = |n: usize| {
            let (leaf, role) = (&leaves[n], leaves[n].as_leaf().role());
            let role = (role == Role::Parameter || leaf.is_state()).then_some(role);
            (leaf.tensor.dtype(), leaf.tensor.shape(), role)
        };
        let contents = Contents {
            tensors: Stored::list(leaves.len(), self.inventory.tensor_keys(), describe),
            values: self.inventory.value_keys().collect(),
            settings: declared.settings.iter().map(|(key, setting)| (&**key, setting)).collect(),
            metadata: declared.metadata.iter().map(|(name, text)| (&**name, &**text)).collect(),
            nesting: declared.nesting.clone(),
            original: None,
        };
        let buffers = leaves.iter().map(|leaf| Ok((leaf.tensor.buffer()?, leaf.tensor.dtype())));
        let tensors = &buffers.collect::<Result<Vec<_>>>()?;
        thread::scope(|scope| {
            let (fetching, spare) = Default::default();
            let tensors = Tensors { tensors, writes: &self.writes };
            write(contents, &mut Fetcher { tensors, scope, fetching, spare })
        })
    }
}

#[derive(Clone, Copy)]
struct Tensors<'a> {
    tensors: &'a [(&'a Buffer, DType)],
    writes: &'a PendingWork,
}

impl Tensors<'_> {
    fn fetch(self, pieces: &[Piece], mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.writes.wait()?;
        let out = grow_to(&mut bytes, Piece::end_of(pieces))?;
        let parts: Vec<_> =
            pieces.iter().map(|&piece| (self.tensors[piece.item].0, piece)).collect();
        engine::gather_settled(&parts, out)?;
        for piece in pieces.iter().filter(|piece| self.tensors[piece.item].1 == DType::Bool) {
            normalise_bools(&mut out[piece.at..][..piece.len]);
        }
        Ok(bytes)
    }
}

/// Fetches each announced chunk on a thread of its own, while earlier ones are written.
struct Fetcher<'scope, 'env> {
    tensors: Tensors<'env>,
    scope: &'scope Scope<'scope, 'env>,
    /// `None` for a chunk that is left to [`read`](TensorBytes::read).
    fetching: VecDeque<Option<ScopedJoinHandle<'scope, Result<Vec<u8>>>>>,
    spare: Vec<Vec<u8>>,
}

impl TensorBytes for Fetcher<'_, '_> {
    fn host(&self, tensor: usize) -> Option<&[u8]> {
        self.tensors.tensors[tensor].0.host()
    }

    fn announce(&mut self, pieces: &[Piece]) {
        let pays = Piece::end_of(pieces) >= LARGE && Tuning::current().threads_for(2) > 1;
        let thread = pays.then(|| {
            let (tensors, pieces) = (self.tensors, pieces.to_vec());
            let bytes = self.spare.pop().unwrap_or_default();
            thread::Builder::new()
                .spawn_scoped(self.scope, move || tensors.fetch(&pieces, bytes))
                .ok()
        });
        self.fetching.push_back(thread.flatten());
    }

    fn read(&mut self, pieces: &[Piece], out: &mut Vec<u8>) -> Result<()> {
        *out = match self.fetching.pop_front().flatten() {
            Some(thread) => {
                self.spare.push(mem::take(out));
                thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
            }
            None => self.tensors.fetch(pieces, mem::take(out)),
        }?;
        Ok(())
    }
}
