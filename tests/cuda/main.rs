//! The CUDA path, through real cudarc. `docs/reference/cuda.md` tells how to run it on a real GPU.

// Raw driver calls take the place of a user's kernels.
#![allow(unsafe_code)]

#[path = "../support/gpu.rs"]
mod gpu;
#[path = "../support/spin.rs"]
mod spin;

mod model;
mod work;

mod absent;
mod checkpoints;
mod counts;
mod faults;
mod graphs;
mod guards;
mod holes;
mod lifetime;
mod moves;
mod overlap;
mod packed;
mod peer;
mod stand_in;
