//! The library under random use, little memory, bad disks, many threads and panics.
//!
//! Saves that are killed, or that race in several processes, are in `tests/save/processes.rs`.

#[path = "../support/gpu.rs"]
mod gpu;

mod random;
mod sample;

mod bools;
mod changing_files;
#[cfg(target_os = "linux")]
mod disk;
#[cfg(target_os = "linux")]
mod endurance;
mod forgetting;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod no_memory;
mod panics;
#[cfg(target_os = "linux")]
mod process;
mod round_trips;
mod threads;

/// A file name for each format that can be written.
const NAMES: [&str; 3] = ["model.safetensors", "model.pt", "model.npz"];

const HOST: &[&str] = &["cpu", "native:0", "native:1", "native:2", "@intel64"];
const HOST_AND_GPUS: &[&str] = &["cpu", "native:1", "pinned", "cuda:0", "cuda:1", "@cupy:1"];

#[cfg(target_os = "linux")]
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
