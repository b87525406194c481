//! A table of a tree's leaves.

use std::fmt;

use super::{DeviceResident, Inventory, Item, Leaf, write_table};
use crate::error::{Bytes, Result};
use crate::tensor::Role;

/// What a tree holds, with each tie counted once. It prints as a table.
///
/// ```
/// use paramtree::{DeviceResident, Param, Tensor};
///
/// let tree = (Param::<f32, _>::lazy((3, 4)), Tensor::<u8, _>::lazy(5));
/// let summary = tree.summary()?;
/// assert_eq!((summary.parameters(), summary.bytes()), (12, 53));
/// println!("{summary}");
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Debug)]
pub struct Summary(Vec<Item>);

impl Summary {
    pub(super) fn new(tree: &(impl DeviceResident + ?Sized)) -> Result<Self> {
        let (_still, mut leaves) = Inventory::of_still_leaves(tree)?;
        for item in &mut leaves {
            // A summary must not keep the data alive.
            if !item.tensor.is_lazy() {
                item.tensor = item.tensor.emptied();
            }
            item.grad = None;
        }
        Ok(Self(leaves))
    }

    /// The elements of all parameters.
    pub fn parameters(&self) -> u64 {
        self.sum(|leaf| if leaf.role() == Role::Parameter { leaf.len() } else { 0 })
    }

    /// The elements of the parameters that are not frozen.
    pub fn trainable_parameters(&self) -> u64 {
        self.sum(|leaf| if leaf.is_trainable() { leaf.len() } else { 0 })
    }

    /// The bytes of all parameters and buffers, lazy ones too, without gradients.
    pub fn bytes(&self) -> u64 {
        self.sum(|leaf| leaf.byte_len())
    }

    fn sum(&self, count: impl Fn(Leaf<'_>) -> usize) -> u64 {
        self.0.iter().fold(0, |sum, item| sum.saturating_add(count(item.as_leaf()) as u64))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["path", "dtype", "shape", "device", "size", "role"].map(String::from)];
        for item in &self.0 {
            let leaf = item.as_leaf();
            let role = match leaf.role() {
                Role::Parameter if leaf.is_trainable() => "parameter",
                Role::Parameter => "frozen parameter",
                Role::Buffer => "buffer",
            };
            let ties =
                item.names[1..].iter().map(|tie| format!(", also {}", tie.path.escape_debug()));
            rows.push([
                item.path().escape_debug().to_string(),
                leaf.dtype().to_string(),
                if leaf.has_shape() { format!("{:?}", leaf.shape()) } else { "?".into() },
                if leaf.is_offloaded() { "disk".into() } else { leaf.device().to_string() },
                Bytes(leaf.byte_len() as u64).to_string(),
                [role.to_owned()].into_iter().chain(ties).collect(),
            ]);
        }
        write_table(f, &rows, 4)?;
        let (all, trainable) = (self.parameters(), self.trainable_parameters());
        write!(f, "\n{all} parameters ({trainable} trainable), {} in all", Bytes(self.bytes()))
    }
}
