//! Safetensors: the length of a JSON header, the header, and then the tensors with no gaps.

mod compact;
mod header;
pub(super) mod write;

use std::ops::Range;

use self::header::Header;
use crate::catalog::{Blob, Catalog};
use crate::error::{Error, Result, bail, err};
use crate::limits;
use crate::store::Input;

pub(super) fn read(input: &Input) -> Result<Catalog> {
    let text = find_header(input)?;
    let start = text.end;
    let mut header = match compact::parse(input, text.clone())? {
        Some(header) => header,
        None => parse(input, text)?,
    };

    let len = header.data_len()?;
    input.require(start.saturating_add(len))?;
    if let extra @ 1.. = input.len() - start - len {
        bail!(Format, "{extra} bytes after the last tensor belong to none");
    }
    header.catalog.blobs.push(Blob::stored(start, len));
    header.bad_view.map_or(Ok(header.catalog), Err)
}

fn find_header(input: &Input) -> Result<Range<u64>> {
    let mut len = [0; 8];
    input.read_at(0, &mut len)?;
    let len = u64::from_le_bytes(len);
    if len > limits::HEADER_BYTES {
        let limit = limits::HEADER_BYTES;
        bail!(Limit, "the safetensors header claims {len} bytes, and the limit is {limit}");
    }
    input.require(8 + len)?;
    Ok(8..8 + len)
}

fn parse(input: &Input, text: Range<u64>) -> Result<Header> {
    fn invalid(error: impl std::fmt::Display) -> Error {
        err!(Format, "the safetensors header is invalid: {error}")
    }
    let bytes = input.read_up_to(text.start, text.end - text.start)?;
    serde_json::from_str(str::from_utf8(&bytes).map_err(invalid)?).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind::{self, Format, Limit};
    use crate::format::open_input;
    use crate::value::Plain;

    fn open(fields: &[&str], data: usize) -> Result<Catalog> {
        let header = format!("{{{}}}", fields.join(",")).replace('\'', "\"");
        let len = (header.len() as u64).to_le_bytes();
        let bytes = [&len, header.as_bytes(), &vec![0; data]].concat();
        Ok(open_input(Input::from_bytes(bytes), &Default::default())?.1)
    }

    fn tensor(key: &str, dtype: &str, shape: &str, start: u64, end: u64) -> String {
        format!("'{key}':{{'dtype':'{dtype}','shape':[{shape}],'data_offsets':[{start},{end}]}}")
    }

    fn bytes(key: &str, start: u64, end: u64) -> String {
        tensor(key, "U8", &end.abs_diff(start).to_string(), start, end)
    }

    #[test]
    fn each_malformed_header_names_its_fault() {
        let a = &bytes("a", 0, 4);
        let cases: &[(&[&str], usize, ErrorKind, &str)] = &[
            (&[a], 3, Format, "truncated"),
            (&[a], 6, Format, "2 bytes after the last tensor"),
            (&[a, &bytes("b", 2, 6)], 6, Format, "`b` overlaps `a`"),
            (&[a, &bytes("b", 0, 4)], 4, Format, "overlaps"),
            (&[a, &bytes("b", 5, 6)], 6, Format, "hole of 1 bytes before `b`"),
            (&[&bytes("a", 1, 4)], 4, Format, "hole"),
            (&[a, &bytes("b", 4, 2)], 4, Format, "before its start"),
            (&[a, &bytes("a", 4, 8)], 8, Format, "duplicate key"),
            (&[&bytes("a", 0, u64::MAX)], 4, Format, "truncated"),
            (&[&tensor("a", "F32", "2", 0, 4)], 4, Format, "`a`: f32 [2] takes 8 bytes"),
            (&[&tensor("a", "f32", "1", 0, 4)], 4, Format, "not a safetensors dtype"),
            (&[&tensor("a", "F32", "-1", 0, 4)], 4, Format, "`a`: invalid value"),
            (&[&tensor("a", "F32", "4294967296,4294967296,0", 0, 0)], 0, Limit, "too large"),
            (&[&tensor("a", "U8", &["1"; 65].join(","), 0, 1)], 1, Limit, "65 axes"),
            (&["'a':{'dtype':'U8','shape':[]}"], 1, Format, "missing field `data_offsets`"),
            (&["'a':3"], 0, Format, "`a`: invalid type"),
            (&["'a'"], 0, Format, "header is invalid"),
            (&["'__metadata__':{'step':1}"], 0, Format, "expected a string"),
            (&["'__metadata__':{'a':'1','a':'2'}"], 0, Format, "duplicate name `a`"),
            (&["'__metadata__':{}", "'__metadata__':{}"], 0, Format, "duplicate"),
            (&["'__metadata__':{'paramtree.version':'2'}"], 0, Format, "newer paramtree"),
            (&["'__metadata__':{'paramtree.value.step':'['}"], 0, Format, "value `step`"),
        ];
        for &(fields, data, kind, expected) in cases {
            let error = open(fields, data).unwrap_err();
            assert!(error.to_string().contains(expected), "{expected}: {error}");
            assert_eq!(error.kind(), kind, "{error}");
        }
    }

    #[test]
    fn a_header_length_is_checked_before_it_is_allocated() {
        let open = |len: u64| {
            open_input(
                Input::from_bytes([&len.to_le_bytes()[..], b"{}"].concat()),
                &Default::default(),
            )
        };
        assert_eq!(open(u64::MAX).unwrap_err().kind(), Limit);
        assert!(open(99_999_999).unwrap_err().to_string().contains("truncated"));
    }

    #[test]
    fn an_alias_names_a_stored_key_and_is_not_one() {
        let metadata = "'__metadata__':{'format':'pt','head':'pt','1':'pt','note':'head',\
                        'paramtree.version':'1','paramtree.value.step':'1'}";
        let catalog = open(&[metadata, &bytes("1", 0, 1), &bytes("pt", 1, 2)], 2).unwrap();
        let entries: Vec<_> = catalog.entries.iter().map(|e| (&*e.key, e.tensor)).collect();
        assert_eq!(entries, [("1", 0), ("pt", 1), ("head", 1)]);
        assert_eq!(catalog.metadata.keys().collect::<Vec<_>>(), ["1", "format", "note"]);
        assert_eq!(catalog.values, [("step".into(), Plain::Int(1))]);
    }

    #[test]
    fn metadata_may_be_null() {
        let fields = ["'__metadata__':null", &tensor("z", "C64", "1", 0, 8), &bytes("a", 8, 9)];
        assert_eq!(open(&fields, 9).unwrap().entries[1].recipe.first_view().offset, 8);
    }
}
