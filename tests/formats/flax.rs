//! flax
