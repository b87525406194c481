//! What `torch.save` writes: a zip archive with a pickled dict and one member for each storage.

use std::mem;
use std::ops::Range;

use super::RECORDS_MEMBER;
use super::nest::{self, Item};
use super::pickler::Pickler;
use crate::catalog::Contents;
use crate::error::Result;
use crate::format::layout::{
    Layout, check_header_len, inline_records, settings_record, value_record,
};
use crate::format::pickle::op;
use crate::format::records;
use crate::format::zip::write::Member;
use crate::value::{Nesting, Plain};

/// One file for each part. The first carries the persistent values, the settings and the metadata.
pub fn lay_out(contents: &Contents<'_>, parts: &[Range<usize>]) -> Result<Vec<Layout>> {
    // An index knows only flat keys.
    let nesting = if parts.len() == 1 { &contents.nesting } else { &Nesting::default() };
    let (mut values, mut inexact) = (Vec::new(), Vec::new());
    for &(key, value) in &contents.values {
        match Pickler::of_value(key, value, nesting).filter(|_| !records::is_record(key)) {
            Some(bytes) => values.push((key, Item::Pickled(bytes))),
            None => {
                log::warn!(
                    "Python cannot hold {} exactly, so it is stored as JSON",
                    crate::error::Quoted(key)
                );
                inexact.push(value_record(key, value));
            }
        }
    }
    // Only values may be keys of the dict: `load_state_dict` refuses a key that it does not know.
    let (has_values, mut inside, mut beside) =
        (!inexact.is_empty(), Vec::new(), serde_json::Map::new());
    for (name, text) in inline_records(contents, inexact)? {
        if has_values && !name.starts_with(records::METADATA_PREFIX) {
            inside.push((
                Plain::Str(name),
                Item::Pickled(mem::take(&mut Pickler(Vec::new()).string(&text).0)),
            ));
        } else {
            beside.insert(name, text.into());
        }
    }
    beside.extend(settings_record(contents).map(|(name, text)| (name, text.into())));
    let mut beside = (!beside.is_empty()).then(|| serde_json::Value::Object(beside).to_string());

    let file = |part: &Range<usize>| {
        let (mut items, mut pickler) = (mem::take(&mut values), Pickler::new());
        for (storage, tensor) in contents.tensors[part.clone()].iter().enumerate() {
            items.extend(tensor.keys().map(|key| (key, Item::Tensor(tensor, storage))));
        }
        // The first key in a container gives that its place, and the tensors' order is the one to keep.
        if nesting.containers.keys().any(|path| !path.is_empty()) {
            items.sort_by_key(|(_, item)| matches!(item, Item::Pickled(_)));
        }
        nest::write(&mut pickler, items, mem::take(&mut inside), nesting);
        pickler.op(op::STOP);
        archive(pickler.0, part.clone(), beside.take())
    };
    parts.iter().map(file).collect()
}

fn archive(pickle: Vec<u8>, part: Range<usize>, records: Option<String>) -> Result<Layout> {
    let member = |name: &str, head, tensor| Member::new(format!("archive/{name}"), head, tensor);
    check_header_len(pickle.len())?;
    let mut members =
        vec![member("data.pkl", pickle, None)?, member("byteorder", "little".into(), None)?];
    for (storage, tensor) in part.enumerate() {
        members.push(member(&format!("data/{storage}"), Vec::new(), Some(tensor))?);
    }
    if let Some(records) = records {
        check_header_len(records.len())?;
        members.push(member(RECORDS_MEMBER, records.into(), None)?);
    }
    members.push(member("version", "3\n".into(), None)?);
    Ok(Layout::Zip { members, comment: String::new() })
}
