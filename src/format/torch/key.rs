//! The text for a dict's key that is not a string.

use std::fmt::Write;

use crate::value::Plain;

/// Writes a dict's key much as Python's `str` would.
pub(super) fn spell(name: &Plain, key: &mut String) {
    // Writing to a string cannot fail.
    _ = match name {
        Plain::Str(text) => key.write_str(text),
        Plain::Bytes(bytes) => key.write_str(&String::from_utf8_lossy(bytes)),
        Plain::Int(number) => write!(key, "{number}"),
        Plain::F64(number) => key.write_str(&float(*number)),
        Plain::Bool(flag) => key.write_str(if *flag { "True" } else { "False" }),
        Plain::Null => key.write_str("None"),
        Plain::Seq(items) => {
            key.push('(');
            for (index, item) in items.iter().enumerate() {
                key.push_str(if index == 0 { "" } else { ", " });
                spell(item, key);
            }
            key.write_str(if items.len() == 1 { ",)" } else { ")" })
        }
        other => key.write_str(&other.to_text()),
    };
}

/// Rust and Python choose the same digits, but Python gives an exponent a sign and two places.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    let split = text.split_once('e').and_then(|(digits, n)| Some((digits, n.parse::<i32>().ok()?)));
    split.map(|(digits, exponent)| format!("{digits}e{exponent:+03}")).unwrap_or(text)
}
