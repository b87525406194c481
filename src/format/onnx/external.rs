//! The files beside a model that hold its tensors' data.

use std::collections::HashMap;
use std::path::Path;

use crate::error::{Quoted, Result, bail};
use crate::store::index::check_relative;
use crate::store::{Input, StorePath};
use crate::sys;

/// Opens each file once, however many tensors and names it has.
pub(super) struct DataFiles<'a> {
    model: &'a StorePath,
    /// The place of each among the further inputs of the catalog.
    by_location: HashMap<String, usize>,
    by_identity: HashMap<String, usize>,
}

impl<'a> DataFiles<'a> {
    pub fn beside(model: &'a StorePath) -> Self {
        Self { model, by_location: HashMap::new(), by_identity: HashMap::new() }
    }

    /// The place in `inputs` of the file at `location`, which is added if it is new.
    pub fn open(&mut self, location: &str, inputs: &mut Vec<Input>) -> Result<usize> {
        let location = location.strip_prefix("./").unwrap_or(location);
        if let Some(&place) = self.by_location.get(location) {
            return Ok(place);
        }
        check_relative(self.model, location)?;
        let path = self.model.sibling(location);
        if path.is_link() && !stays_with(self.model.as_path(), path.as_path()) {
            bail!(Format, "{} is a link to no file in the model's folder", Quoted(location));
        }
        let mut input = path.open()?;
        // Each name of one file would raise the limits, which grow with the length of the files.
        let place = match path.identity() {
            Some(identity) => *self.by_identity.entry(identity).or_insert(inputs.len()),
            None => inputs.len(),
        };
        if place == inputs.len() {
            // A model may have a file for each tensor, and the program needs descriptors too.
            if place >= sys::open_file_limit() / 4 {
                input.close()?;
            }
            inputs.push(input);
        }
        self.by_location.insert(location.into(), place);
        Ok(place)
    }
}

/// Whether `link` leads into the model's folder, or to a neighbour of the file that the model itself
/// is a link to, as in the Hub's cache.
///
/// A shard may be a link to anywhere, since it has to parse. Any file at all passes for tensor data.
fn stays_with(model: &Path, link: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().ok();
    let Some(target) = real(link) else { return false };
    real(&model.with_file_name(".")).is_some_and(|folder| target.starts_with(folder))
        || real(model).is_some_and(|model| model.parent() == target.parent())
}
