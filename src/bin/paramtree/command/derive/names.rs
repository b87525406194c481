//! Making identifiers from keys.

use std::collections::{HashMap, HashSet};

use heck::{ToSnakeCase, ToUpperCamelCase};

/// Names are cut to this.
const LONGEST: usize = 36;

/// A variable may stand twice on a line, which should stay within rustfmt's width.
const LONGEST_VARIABLE: usize = 20;

const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else \
    enum extern false final fn for gen if impl in let loop macro match mod move mut override priv \
    pub ref return self static struct super trait true try type typeof unsafe unsized use virtual \
    where while yield";

/// What the printed code uses, what the derive takes for a setting, and the prelude's staples.
const RESERVED_TYPES: &str = "BTreeMap Box Clone Copy DType Debug Default Device DeviceResident \
    Drop Element Err F8E4M3 F8E5M2 Fn From Into Iterator Ix0 Ix1 Ix2 Ix3 Ix4 Ix5 Ix6 IxDyn Load None Ok \
    Option Param Result Self Send Sized Some StateDict String Sync T Tensor Vec";

pub fn is_reserved_type(name: &str) -> bool {
    RESERVED_TYPES.split(' ').any(|reserved| reserved == name)
}

/// Checks the name that the user chose.
pub fn chosen_type(name: &str) -> Result<String, &'static str> {
    let is_camel = name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.chars().all(|c| c.is_ascii_alphanumeric());
    match name {
        _ if !is_camel => Err("write a type's name, such as Gpt2"),
        _ if is_reserved_type(name) => Err("the printed code needs that name for another type"),
        _ => Ok(name.into()),
    }
}

/// The words of `text` in snake case, from the first ASCII letter on. It may have none.
pub fn words(text: &str) -> String {
    let ascii = text.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
    let ascii: String = ascii.skip_while(|c| !c.is_ascii_alphabetic()).take(LONGEST).collect();
    ascii.to_snake_case()
}

/// The name of a field.
pub fn snake(text: &str, fallback: &str) -> String {
    match words(text) {
        name if name.is_empty() => fallback.into(),
        name if KEYWORDS.split(' ').any(|keyword| keyword == name) => name + "_",
        name => name,
    }
}

/// The name of a variable: as many of the last words of `text` as are short enough.
pub fn variable(text: &str) -> String {
    let words = words(text);
    let mut tail = &*words;
    while let Some((_, rest)) = tail.split_once('_').filter(|_| tail.len() > LONGEST_VARIABLE) {
        tail = rest;
    }
    snake(tail, "part")
}

/// The name of a type, or a part of one.
pub fn camel(text: &str) -> String {
    words(text).to_upper_camel_case()
}

/// What one item of the list called `name` is called.
pub fn singular(name: &str) -> String {
    let name = words(name);
    match &*name {
        "h" | "blk" => "block".into(),
        "" => "layer".into(),
        _ if name.len() < 4 || ["ss", "us", "is", "bias"].iter().any(|end| name.ends_with(end)) => {
            name
        }
        _ if name.ends_with("ies") => format!("{}y", &name[..name.len() - 3]),
        _ if name.ends_with("ches") || name.ends_with("sses") => name[..name.len() - 2].into(),
        _ => name.strip_suffix('s').unwrap_or(&name).into(),
    }
}

/// Hands out each name once.
#[derive(Clone, Default)]
pub struct Scope {
    taken: HashSet<String>,
    /// The last number given to each name, so that many clashes do not take quadratic time.
    numbers: HashMap<String, usize>,
}

impl Scope {
    /// Takes `name` if it is free, and else the same with a number after `separator`.
    pub fn claim(&mut self, name: &str, separator: &str) -> String {
        let mut claimed = name.to_owned();
        while !self.taken.insert(claimed.clone()) {
            let number = self.numbers.entry(name.into()).or_insert(1);
            *number += 1;
            claimed = format!("{}{separator}{number}", name.trim_end_matches('_'));
        }
        claimed
    }
}
