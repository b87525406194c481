//! Typed data.

mod any;
mod element;
mod offloaded;
mod param;
mod role;
mod serde;
mod typed;

pub use any::AnyTensor;
pub use element::Element;
pub(crate) use element::{array_from_bytes, array_to_bytes};
pub(crate) use offloaded::{DiskSource, OnDisk};
pub(crate) use param::Gradient;
pub use param::Param;
pub use role::Role;
pub(crate) use role::is_optimizer_state_or_scale;
pub use typed::Tensor;
