//! Expansion.
pub(super) fn expand(_: super::DType, _: &[u8], _: &mut [u8]) {}
