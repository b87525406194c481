//! hdf5
use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Result, bail};
use crate::store::Input;
pub(super) fn is_hdf5(_input: &Input, head: &[u8]) -> Result<bool> {
    Ok(head.starts_with(b"\x89HDF"))
}
pub(super) fn read(_input: &Input, _budget: &Budget) -> Result<Catalog> {
    bail!(Format, "hdf5 files cannot be read")
}
