//! Comparing plain values, and writing them as JSON.

use paramtree::Plain;
use serde::{Serialize, Serializer};

use super::numbers::Number;

fn number(value: &Plain) -> Option<Number> {
    match *value {
        Plain::Int(n) => Some(Number::Integer(n)),
        Plain::F32(x) => Some(Number::Float(x.into())),
        Plain::F64(x) => Some(Number::Float(x)),
        _ => None,
    }
}

/// A setting with the digits that its user wrote. Files widen an `f32`, and 0.1 then has 17.
pub fn as_written(setting: &Plain) -> Plain {
    match *setting {
        Plain::F64(wide) if f64::from(wide as f32) == wide => {
            Plain::F64((wide as f32).to_string().parse().unwrap_or(wide))
        }
        _ => setting.clone(),
    }
}

/// Whether the two are the same, with numbers judged by `close` and maps in any order.
pub fn matches(a: &Plain, b: &Plain, close: &impl Fn(Number, Number) -> bool) -> bool {
    match (a, b) {
        (Plain::Seq(a), Plain::Seq(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| matches(a, b, close))
        }
        (Plain::Map(a), Plain::Map(b)) => {
            let mut pairs = sorted(a).into_iter().zip(sorted(b));
            a.len() == b.len() && pairs.all(|(a, b)| a.0 == b.0 && matches(a.1, b.1, close))
        }
        _ => number(a).zip(number(b)).map_or_else(|| a == b, |(a, b)| close(a, b)),
    }
}

fn sorted(entries: &[(Plain, Plain)]) -> Vec<(String, &Plain)> {
    let mut entries: Vec<_> = entries.iter().map(|(key, value)| (key.to_string(), value)).collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    entries
}

/// A value with text for what JSON lacks: NaN, infinities, and keys of other types.
#[derive(Clone, Copy)]
pub struct Json<'a>(pub &'a Plain);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.0, number(self.0)) {
            (_, Some(number)) => number.serialize(serializer),
            (Plain::Some(inner), _) => [Json(inner)].serialize(serializer),
            (Plain::Seq(items), _) => serializer.collect_seq(items.iter().map(Json)),
            (Plain::Map(entries), _) => {
                serializer.collect_map(entries.iter().map(|(key, value)| {
                    (
                        if let Plain::Str(text) = key { text.clone() } else { key.to_string() },
                        Json(value),
                    )
                }))
            }
            (other, _) => other.serialize(serializer),
        }
    }
}
