//! Pickles that have all their data inside: what `pickle.dump` writes, and NumPy for its objects.

use super::storage::Storages;
use super::{Origin, flatten};
use crate::catalog::{Blob, Catalog, Skipped};
use crate::error::{Result, bail};
use crate::format::pickle::Pickle;
use crate::format::zip::Prefix;
use crate::format::{Budget, sniff};
use crate::store::Input;

/// Reads a file that is one pickle.
pub(in crate::format) fn read_pickle(input: &Input, budget: &Budget) -> Result<Catalog> {
    let blob = Blob::stored(0, input.len());
    let bytes = Prefix::new(input, &blob, budget).into_all()?;
    let pickle = match Pickle::parse(&bytes, budget) {
        Ok(Some(pickle)) => pickle,
        // joblib writes each array's raw bytes between the opcodes.
        _ if sniff::contains(&bytes, b"joblib.numpy_pickle") => bail!(
            Format,
            "this is a joblib file; load it in Python and save its arrays with `numpy.savez`"
        ),
        Ok(None) => bail!(Format, "the file is truncated: it ends inside its pickle"),
        Err(error) => return Err(error),
    };
    let origin = Origin::of(&blob, &bytes);
    let mut catalog = flatten::catalog(input, &pickle, origin, Storages::default(), None)?;
    if pickle.len < bytes.len() {
        catalog.skipped.push(Skipped::appended("pickle or other data"));
    }
    Ok(catalog)
}

/// Adds what `pickle` holds to `catalog`, under `key`.
pub(in crate::format) fn add_pickle<'a>(
    catalog: &mut Catalog,
    key: &str,
    input: &Input,
    pickle: &Pickle<'a>,
    origin: Origin<'a>,
) -> Result<()> {
    let part = flatten::catalog(input, pickle, origin, Storages::default(), Some(key))?;
    super::append(catalog, part);
    Ok(())
}
