//! Dotted paths to the nodes of a tree, and patterns for them.

mod key_path;
pub mod layers;
mod pattern;

pub use key_path::KeyPath;
pub(crate) use key_path::Segment;
pub(crate) use pattern::{Pattern, below, index, joined, parent_and_name, prefixes};
