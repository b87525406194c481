//! The one reading path of all formats: from a catalog's views to dense little-endian bytes.
//!
//! A [`Recipe`] says what to read. A [`Reader`] gives any range of its bytes, and [`read_all`]
//! runs many readers on all cores, straight into the memory of their devices.

mod batch;
mod blob;
mod checksum;
mod chunks;
mod compare;
mod computed;
mod download;
mod expansion;
mod filters;
mod held;
mod mapped;
mod reader;
mod strided;
mod tensors;
mod varints;

pub(crate) use batch::{Job, check_all, read_all, read_into, read_scalars, total_bytes};
pub(crate) use checksum::Verified;
pub(crate) use compare::are_equal;
pub(crate) use download::download;
pub(crate) use held::Held;
pub(crate) use mapped::{MayMap, map_or_read};
pub(crate) use reader::{Reader, Session};
use tensors::check_filled;
pub(crate) use varints::varint;

pub(crate) use super::recipe::Recipe;
use crate::store::BLOCK;
