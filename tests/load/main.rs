//! Loading checkpoints into trees, state dicts, opened checkpoints and conversion.

#[path = "../support/gpu.rs"]
mod gpu;

mod atomic;
mod common;
mod computed;
mod convert;
mod cuda;
mod damage;
mod fitting;
mod handle;
mod keys;
mod mapped;
mod mismatch;
mod readers;
mod scale;
mod settings;
mod shards;
mod shared;
mod sources;
mod state_dict;
mod ties;
mod unreadable;
mod values;
