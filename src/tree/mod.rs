//! Structure: what a tree is, and how it is walked.

mod by_leaf;
mod containers;
mod copy_check;
pub mod derive_support;
mod gate;
mod hold;
mod inventory;
mod leaf;
mod patch;
mod resident;
mod shared;
mod summary;
mod table;
mod tie;
mod value;
mod visitor;
mod walk;
mod walker;
mod walker_mut;
mod zip;

pub(crate) use by_leaf::ByLeaf;
pub(crate) use hold::{hold, try_hold};
pub(crate) use inventory::{Inventory, Item, Names, saved_keys};
pub(crate) use leaf::LeafId;
pub use leaf::{Leaf, LeafMut, TensorMut};
pub(crate) use patch::{Patch, commit, replaced_meanwhile};
pub use resident::DeviceResident;
pub use shared::{ReadGuard, Shared, WriteGuard};
pub use summary::Summary;
pub(crate) use table::write_table;
pub use value::{Value, ValueMut};
pub use visitor::{Flow, Visitor, VisitorMut};
pub use walker::Walker;
pub(crate) use walker::{find_leaf, plan};
pub use walker_mut::WalkerMut;
