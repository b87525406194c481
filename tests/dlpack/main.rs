//! DLPack, against a producer and a consumer that know only the C structs.
#![allow(unsafe_code)]

mod cuda;
mod export;
#[path = "../support/gpu.rs"]
mod gpu;
mod import;
mod peer;
#[path = "../support/spin.rs"]
mod spin;
