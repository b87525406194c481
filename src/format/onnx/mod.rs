//! onnx
use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Result, bail};
use crate::store::Input;
pub(super) fn starts(head: &[u8]) -> bool {
    matches!(head, [0x08, 1..=31, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..])
}
pub(super) fn read(
    _input: &Input,
    _path: Option<&std::path::Path>,
    _budget: &Budget,
) -> Result<Catalog> {
    bail!(Format, "onnx files cannot be read")
}
