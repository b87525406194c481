//! flax
use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Result, bail};
use crate::store::Input;
pub(super) fn starts(_head: &[u8]) -> bool {
    false
}
pub(super) fn read(_input: &Input, _budget: &Budget) -> Result<Catalog> {
    bail!(Format, "flax files cannot be read")
}
