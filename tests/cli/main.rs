//! The `paramtree` command, run as a user runs it.

mod common;
mod convert;
mod derive;
#[cfg(target_os = "linux")]
mod devices;
mod diff;
mod generated;
#[cfg(target_os = "linux")]
#[path = "../support/gpu.rs"]
mod gpu;
mod inspect;
mod manners;
mod plan;
mod quantized;
