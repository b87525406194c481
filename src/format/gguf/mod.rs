//! gguf
use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Result, bail};
use crate::store::Input;
pub(super) mod write {
    pub fn lay_out(_: &crate::catalog::Contents<'_>) -> crate::Result<crate::format::Layout> {
        crate::error::bail!(Format, "GGUF cannot be written")
    }
}
pub(super) fn read(
    _input: &Input,
    _path: Option<&std::path::Path>,
    _budget: &Budget,
) -> Result<Catalog> {
    bail!(Format, "gguf files cannot be read")
}
pub(super) fn is_later_part(_: &str) -> bool {
    false
}
