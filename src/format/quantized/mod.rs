//! q
pub(super) fn describe(_: &mut crate::catalog::Catalog, _: &std::path::Path) -> crate::Result<()> {
    Ok(())
}
