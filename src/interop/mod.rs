//! Handing tensors to other libraries. Each has a feature, and its types appear nowhere else.

#[cfg(feature = "dlpack")]
pub mod dlpack;
pub(crate) mod torch;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;
