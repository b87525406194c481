//! Choosing which key of each tie gets a field. The others are declared as its aliases.

use std::collections::HashMap;

use crate::contents::Contents;

/// Takes the aliases out of `contents`, and returns each with the key that stays.
///
/// That is the first in the model's order, so an embedding owns what its head borrows.
pub fn take(contents: &mut Contents) -> Vec<(String, String)> {
    let (mut owners, mut ties) = (HashMap::new(), Vec::new());
    for stored in contents.outline().tensors() {
        let Some(tie) = stored.tie else { continue };
        let owner = *owners.entry(tie).or_insert(stored.key);
        if owner != stored.key {
            ties.push((stored.key.to_owned(), owner.to_owned()));
        }
    }
    for (alias, _) in &ties {
        contents.dict.remove(alias);
    }
    ties
}
