//! Which of a pickle's values hold tensor data, however deep inside them.
//!
//! Only such objects are taken apart. The others may be large graphs that no model wants, such as
//! loggers and tokenizers.

use super::storage::Storage;
use crate::error::Result;
use crate::format::numpy;
use crate::format::pickle::Pickle;

/// For each [`Pickle::node`], whether a storage or an array can be reached from it.
///
/// Objects refer to each other in circles, so this goes backwards, from the data to its holders.
pub(super) fn find(pickle: &Pickle<'_>) -> Result<Vec<bool>> {
    let (mut seen, mut holds) = (vec![false; pickle.nodes()], vec![false; pickle.nodes()]);
    // Each link is a part, and then what it is a part of.
    let (mut links, mut found, mut pending) = (Vec::new(), Vec::new(), vec![pickle.root]);
    while let Some(value) = pending.pop() {
        let Some(node) = pickle.node(value).filter(|&node| !seen[node]) else { continue };
        seen[node] = true;
        if Storage::parse(pickle, value).is_some() || numpy::is_array(pickle, value) {
            found.push(node);
            continue;
        }
        for part in pickle.parts(value) {
            if let Some(inner) = pickle.node(part) {
                pickle.spend(size_of::<(usize, usize)>() + size_of_val(&part))?;
                links.push((inner, node));
                pending.push(part);
            }
        }
    }
    links.sort_unstable();
    while let Some(node) = found.pop() {
        if !std::mem::replace(&mut holds[node], true) {
            let own = &links[links.partition_point(|&(part, _)| part < node)..];
            found.extend(own.iter().take_while(|&&(part, _)| part == node).map(|&(_, it)| it));
        }
    }
    Ok(holds)
}
