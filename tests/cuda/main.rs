//! The CUDA path, through real cudarc. `docs/cuda.md` tells how to run it on a real GPU.

// Raw driver calls take the place of a user's kernels.
#![allow(unsafe_code)]

#[path = "../support/gpu.rs"]
mod gpu;

mod model;
mod work;

mod absent;
mod checkpoints;
mod counts;
mod faults;
mod guards;
mod holes;
mod lifetime;
mod moves;
mod peer;
mod stand_in;
