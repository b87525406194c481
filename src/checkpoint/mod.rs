//! Checkpoints: reading them, fitting them to a tree, and writing them.

mod catalog;
mod convert;
mod format;
mod handle;
mod input;
mod load;
mod plain;
mod read;
mod save;
mod snapshot;
mod state_dict;
mod sys;
mod write;

pub use convert::convert;
pub use format::Format;
pub use handle::Checkpoint;
pub(crate) use load::read_deferred;
pub use load::{Load, LoadReport, Source};
pub use save::{Save, SaveHandle};
pub(crate) use save::{save, save_in_background};
pub use state_dict::{StateDict, StateDictIter};
