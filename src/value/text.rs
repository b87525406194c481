//! A [`Plain`] as text, for file headers: JSON where JSON is exact, and otherwise an object whose
//! one key is a tag.
//!
//! | Tag | Holds |
//! |---|---|
//! | `$f32`, `$f64` | the bits of a NaN or an infinity, in hexadecimal |
//! | `$int` | the digits of an integer beyond 64 bits |
//! | `$bytes` | bytes, in hexadecimal |
//! | `$some` | the content of a `Some` that would read as `None` |
//! | `$map` | keys and values in turn, if a key is not a string or starts with `$` |

use std::cell::Cell;
use std::fmt::{self, Write};

use super::capture::Capture;
use super::{Plain, too_deep};
use crate::error::{Result, err};

impl Plain {
    pub(crate) fn to_text(&self) -> String {
        Text(self).to_string()
    }

    /// About the most memory that [`from_text`](Self::from_text) can take beyond the text's length.
    pub(crate) fn parsing_cost(text: &str) -> u64 {
        /// What the allocator adds to a small block.
        const OVERHEAD: usize = 16;
        let items = text.bytes().filter(|byte| b"[{,:".contains(byte)).count();
        items as u64 * (size_of::<Self>() + OVERHEAD) as u64
    }

    pub(crate) fn from_text(text: &str) -> Result<Self> {
        let mut json = serde_json::Deserializer::from_str(text);
        // A `$map` takes two of JSON's levels for one of ours, so `Capture` does the counting.
        json.disable_recursion_limit();
        let is_too_deep = Cell::default();
        let parsed = Capture::new(true, &is_too_deep).run(&mut json);
        match parsed.and_then(|plain| json.end().map(|()| plain)) {
            Err(_) if is_too_deep.get() => Err(too_deep()),
            parsed => parsed.map_err(|error| err!(Format, "a stored value is damaged: {error}")),
        }
    }
}

struct Text<'a>(&'a Plain);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use serde_json::Value as Json;
        let is_name = |key: &Plain| matches!(key, Plain::Str(name) if !name.starts_with('$'));
        match self.0 {
            Plain::Null => f.write_str("null"),
            Plain::Bool(value) => write!(f, "{value}"),
            Plain::Int(n) if (i64::MIN.into()..=u64::MAX.into()).contains(n) => write!(f, "{n}"),
            Plain::Int(n) => write!(f, r#"{{"$int":"{n}"}}"#),
            Plain::Huge(n) => write!(f, r#"{{"$int":"{n}"}}"#),
            // Widened first, because an f32's own digits can round wrongly by way of f64.
            Plain::F32(x) if x.is_finite() => write!(f, "{}", Json::from(f64::from(*x))),
            Plain::F64(x) if x.is_finite() => write!(f, "{}", Json::from(*x)),
            Plain::F32(x) => write!(f, r#"{{"$f32":"{:08x}"}}"#, x.to_bits()),
            Plain::F64(x) => write!(f, r#"{{"$f64":"{:016x}"}}"#, x.to_bits()),
            Plain::Str(text) => write!(f, "{}", Json::from(text.as_str())),
            Plain::Bytes(bytes) => {
                f.write_str(r#"{"$bytes":""#)?;
                bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
                f.write_str(r#""}"#)
            }
            Plain::Some(inner) => write!(f, r#"{{"$some":{}}}"#, Text(inner)),
            Plain::Seq(items) => list(f, "[", items, |f, item| Text(item).fmt(f), "]"),
            Plain::Map(entries) if entries.iter().all(|(key, _)| is_name(key)) => {
                list(f, "{", entries, |f, (k, v)| write!(f, "{}:{}", Text(k), Text(v)), "}")
            }
            Plain::Map(entries) => {
                let open = r#"{"$map":["#;
                list(f, open, entries, |f, (k, v)| write!(f, "{},{}", Text(k), Text(v)), "]}")
            }
        }
    }
}

fn list<T>(
    f: &mut fmt::Formatter<'_>,
    open: &str,
    items: &[T],
    write: impl Fn(&mut fmt::Formatter<'_>, &T) -> fmt::Result,
    close: &str,
) -> fmt::Result {
    f.write_str(open)?;
    for (n, item) in items.iter().enumerate() {
        if n > 0 {
            f.write_char(',')?;
        }
        write(f, item)?;
    }
    f.write_str(close)
}

/// Gives the value that a tag and its content stand for.
pub(super) fn untag(tag: &str, content: Plain) -> Option<Plain> {
    Some(match (tag, content) {
        ("$f32", Plain::Str(hex)) => Plain::F32(f32::from_be_bytes(unhex(&hex)?.try_into().ok()?)),
        ("$f64", Plain::Str(hex)) => Plain::F64(f64::from_be_bytes(unhex(&hex)?.try_into().ok()?)),
        ("$int", Plain::Str(digits)) => {
            digits.parse().map(Plain::Int).or_else(|_| digits.parse().map(Plain::Huge)).ok()?
        }
        ("$bytes", Plain::Str(hex)) => Plain::Bytes(unhex(&hex)?),
        ("$some", inner) => Plain::Some(Box::new(inner)),
        ("$map", Plain::Seq(items)) if items.len() % 2 == 0 => {
            let mut items = items.into_iter();
            Plain::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect())
        }
        _ => return None,
    })
}

fn unhex(hex: &str) -> Option<Vec<u8>> {
    let (pairs, []) = hex.as_bytes().as_chunks() else { return None };
    let digit = |c: u8| char::from(c).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect()
}
