//! The header of an `.npy` file: a magic string, a version, a length and a Python dict literal.

use crate::dtype::Shape;
use crate::error::{Quoted, Result, bail, err};
use crate::format::sniff::NPY_MAGIC;
use crate::format::zip::Prefix;
use crate::limits;

#[derive(Debug, PartialEq)]
pub(super) struct Header {
    /// Where the elements start.
    pub len: u64,
    pub descr: String,
    pub fortran_order: bool,
    pub shape: Shape,
}

impl Header {
    pub fn read(prefix: &mut Prefix<'_>) -> Result<Self> {
        let (start, text_len) = match prefix.first(12)?.strip_prefix(NPY_MAGIC) {
            Some(&[1, 0, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
            Some(&[2 | 3, 0, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d])),
            Some([major, minor, ..]) => {
                bail!(Format, "version {major}.{minor} of the npy format is unknown")
            }
            _ => bail!(Format, "it does not start like a NumPy array"),
        };
        let len = start + u64::from(text_len);
        if len > limits::NPY_HEADER_BYTES {
            let limit = limits::NPY_HEADER_BYTES;
            bail!(Limit, "the npy header has {len} bytes, and the limit is {limit}");
        }
        // Versions 1 and 2 are Latin-1, but only the field names of a record dtype leave ASCII.
        let text = String::from_utf8_lossy(&prefix.first(len)?[start as usize..]);
        Self::parse(&text, len)
            .ok_or_else(|| err!(Format, "the npy header is invalid: {}", Quoted(text.trim_end())))
    }

    fn parse(text: &str, len: u64) -> Option<Self> {
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        for field in items(text, '{', '}')? {
            let (name, value) = field.split_once(':')?;
            let value = value.trim();
            let repeated = match unquote(name.trim())? {
                // A record dtype is a list. It stays as it is, to be named in a message.
                "descr" => descr.replace(unquote(value).unwrap_or(value)).is_some(),
                "fortran_order" => fortran_order.replace(boolean(value)?).is_some(),
                "shape" => shape.replace(axes(value)?).is_some(),
                _ => return None,
            };
            if repeated {
                return None;
            }
        }
        Some(Self { len, descr: descr?.into(), fortran_order: fortran_order?, shape: shape? })
    }
}

/// Splits what lies between two brackets at the commas outside other brackets and strings.
fn items(text: &str, open: char, close: char) -> Option<impl Iterator<Item = &str>> {
    let inside = text.trim().strip_prefix(open)?.strip_suffix(close)?.trim_end();
    let (mut depth, mut quote, mut escaped) = (0_i64, None, false);
    Some(inside.split_terminator(move |c| {
        match (quote, c) {
            _ if escaped => escaped = false,
            (Some(_), '\\') => escaped = true,
            (Some(open), _) if c == open => quote = None,
            (None, '\'' | '"') => quote = Some(c),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            (None, ',') => return depth == 0,
            _ => {}
        }
        false
    }))
}

fn unquote(text: &str) -> Option<&str> {
    ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn boolean(text: &str) -> Option<bool> {
    ["True", "False"].contains(&text).then_some(text == "True")
}

fn axes(text: &str) -> Option<Shape> {
    // Python 2 put an `L` after long integers.
    items(text, '(', ')')?.map(|axis| axis.trim().trim_end_matches('L').parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_of_the_dict_is_read() {
        let expected =
            Header { len: 0, descr: "<f4".into(), fortran_order: true, shape: [2, 3][..].into() };
        for text in [
            "{'descr': '<f4', 'fortran_order': True, 'shape': (2, 3), }    \n",
            "{\"shape\":(2,3,),\"fortran_order\":True,\"descr\":\"<f4\"}",
            "{'descr' : '<f4', 'fortran_order': True, 'shape': (2L, 3L)}",
        ] {
            assert_eq!(Header::parse(text, 0).as_ref(), Some(&expected), "{text}");
        }
    }

    #[test]
    fn a_record_dtype_is_kept_whole() {
        let descr = r"[('a\',)', '<f4'), ('b', '<i8', (2,))]";
        let text = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': ()}}");
        assert_eq!(Header::parse(&text, 0).unwrap().descr, descr);
    }

    #[test]
    fn each_malformed_dict_is_refused() {
        for fields in [
            "'fortran_order': False",
            "'fortran_order': 0, 'shape': ()",
            "'fortran_order': False, 'shape': (-1,)",
            "'fortran_order': False, 'shape': (,)",
            "'fortran_order': False, 'shape': (1,,2)",
            "'fortran_order': False, 'shape': (99999999999999999999,)",
            "'fortran_order': False, 'shape': 3",
            "'fortran_order': False, 'shape': (1,), 'shape': (2,)",
            "'fortran_order': False, 'shape': (), 'offset': 8",
        ] {
            assert_eq!(
                Header::parse(&format!("{{'descr': '<f4', {fields}}}"), 0),
                None,
                "{fields}"
            );
        }
    }
}
