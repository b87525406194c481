//! Seeds and initialisers, which fill lazy leaves on the devices where they are.
//!
//! Each call draws afresh. A leaf's values depend only on its device's seed, the number of calls
//! that have drawn from that seed, its path and the element's position. So they are the same on
//! every device, on every platform and with any number of threads, and adding a layer to a tree
//! changes no other. With no seed, each run picks its own, which [`seed()`] tells.
//!
//! ```
//! use paramtree::init::{self, Fan, Init, Nonlinearity};
//! use paramtree::ndarray::{Ix1, Ix2};
//! use paramtree::{DeviceResident, Param};
//!
//! #[derive(DeviceResident)]
//! struct Linear {
//!     weight: Param<f32, Ix2>,
//!     bias: Param<f32, Ix1>,
//! }
//!
//! let mut layer = Linear { weight: Param::lazy((64, 32)), bias: Param::lazy(64) };
//! layer.to_device("native:1")?; // or "cuda:0"; there is nothing to copy yet
//!
//! paramtree::manual_seed_all(7);
//! init::fill(&mut layer, |path, _| match path.name() {
//!     "bias" => Some(Init::constant(0.0)),
//!     _ => Some(Init::he_normal(Nonlinearity::Relu.gain(), Fan::In)),
//! })?;
//! assert!((layer.weight.view()?.std(0.0) - 0.25).abs() < 0.02);
//! # Ok::<(), paramtree::Error>(())
//! ```

mod fill;
mod random;
mod rule;
mod sampler;
mod scale;
pub(crate) mod seed;

pub use fill::{fill, refill};
pub use rule::Init;
pub use scale::{Fan, Nonlinearity};
pub use seed::seed;
