//! Saving, through the public API.

#[path = "../support/gpu.rs"]
mod gpu;
#[path = "../support/warnings.rs"]
mod warnings;

mod atomic;
mod background;
mod common;
mod devices;
mod dtypes;
mod files;
mod fixtures;
mod folders;
mod formats;
#[cfg(target_os = "linux")]
mod hosts;
mod order;
#[cfg(unix)]
mod processes;
mod shards;
#[cfg(unix)]
mod unattended;
