//! The one error that lists all that keeps a checkpoint from fitting, and what to do about it.

mod advice;
mod groups;
mod notes;
mod renames;
mod spare;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt::{self, Write};

use self::groups::Line;
use crate::catalog::Skipped;
use crate::dtype::Shape;
use crate::error::{Error, ErrorKind, Quoted, Result};

/// Lines of keys in one error. With the headings and the fixes, it fills at most a screen of 24.
const LINES: usize = 14;

/// Columns up to which several keys share a line.
const WIDTH: usize = 76;

/// A key, with its shape unless it is a value or a leaf that takes any.
#[derive(Clone)]
pub(super) struct Key {
    pub name: String,
    pub shape: Option<Shape>,
}

#[derive(Default)]
pub(super) struct Mismatch {
    pub missing: Vec<Key>,
    /// Paths that the checkpoint lacks, where that is allowed.
    pub optional: Vec<String>,
    /// The other paths of each missing or optional key that the model ties. Any of them would do.
    pub ties: HashMap<String, Vec<String>>,
    pub unused: Vec<Key>,
    /// Those of them whose leaves the model has, but never loads.
    pub transient: HashSet<String>,
    /// Keys, each with what is wrong with it.
    unfit: Vec<(String, String)>,
    /// Those of them that would fit if they were transposed.
    pub transposed: Vec<String>,
    /// Some of them would fit if casts were allowed.
    pub inexact: bool,
    /// The keys that the model does use. A fix must leave them alone.
    pub used: Vec<String>,
    /// The keys that were ignored.
    pub ignored: Vec<String>,
    /// The first key that differs from another key of its tie.
    disagreeing: Option<String>,
    /// Settings that were saved with another value.
    pub settings: Vec<String>,
    /// The key and the kind of tensor data that cannot be read, and that no option leaves out.
    pub lost: Vec<(String, String)>,
    /// The key and the kind of the first thing that cannot be read, and how many more there are.
    unreadable: Option<(String, String, usize)>,
    /// The name of the set's index, if the checkpoint is one of its shards.
    pub index: Option<String>,
}

impl Mismatch {
    pub fn unfit(&mut self, key: &str, reason: String) {
        self.unfit.push((key.into(), reason));
    }

    pub fn disagree(&mut self, key: &str, first: &str) {
        self.unfit(key, format!("differs from {}, to which the model ties it", Quoted(first)));
        self.disagreeing.get_or_insert(key.into());
    }

    /// Names the cause for each missing key that is, or would be inside, something unreadable.
    pub fn explain_missing(&mut self, skipped: &[(Cow<'_, str>, &Skipped)]) {
        let kinds: HashMap<_, _> = skipped.iter().map(|(key, item)| (&**key, &item.kind)).collect();
        let mut explained = Vec::new();
        for Key { name, .. } in &self.missing {
            let mut places = self.paths(name).flat_map(|path| {
                path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path, ""])
            });
            if let Some(kind) = places.find_map(|key| kinds.get(key)) {
                let reason = format!("its place holds a {}, which cannot be read", Quoted(kind));
                explained.push((name.clone(), reason));
            }
        }
        self.unfit.append(&mut explained);
        self.unreadable = (skipped.split_first())
            .map(|((key, first), others)| (key.to_string(), first.kind.clone(), others.len()));
    }

    /// Every path that would fill the missing key `name`.
    fn paths<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::once(name).chain(self.ties.get(name).into_iter().flatten().map(String::as_str))
    }

    pub fn is_empty(&self) -> bool {
        self.missing.is_empty()
            && self.unused.is_empty()
            && self.unfit.is_empty()
            && self.lost.is_empty()
    }

    /// The error, under `title`, if anything is wrong.
    pub fn into_result(mut self, title: fmt::Arguments<'_>) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        // A leaf whose source failed is missing too. It is listed only with the reason.
        let explained: HashSet<_> = self.unfit.iter().map(|(key, _)| key).collect();
        self.missing.retain(|key| !explained.contains(&key.name));

        let lost = self.lost.iter().filter(|(key, _)| !explained.contains(key));
        let lost: Vec<_> = lost.map(|(key, kind)| (key, format!("a {}", Quoted(kind)))).collect();

        fn bare(keys: &[Key]) -> Vec<Line> {
            lines(keys.iter().map(|key| (&*key.name, "")))
        }
        let sections = [
            ("missing from the checkpoint", bare(&self.missing)),
            ("unused by the model", bare(&self.unused)),
            ("mismatched", lines(self.unfit.iter().map(|(key, reason)| (&**key, &**reason)))),
            ("cannot be read", lines(lost.iter().map(|(key, kind)| (&***key, &**kind)))),
        ];
        // The longest sections are cut first.
        let total = |most: usize| sections.iter().map(|(_, l)| l.len().min(most)).sum::<usize>();
        let most = (1..=LINES).rfind(|&most| total(most) <= LINES).unwrap_or(1);

        let mut text = title.to_string();
        for (heading, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            let keys = |lines: &[Line]| lines.iter().map(|line| line.keys).sum::<usize>();
            let (shown, cut) =
                lines.split_at(if lines.len() > most { most - 1 } else { lines.len() });
            _ = write!(text, "\n  {heading} ({}):", keys(lines));
            text.extend(shown.iter().flat_map(|line| ["\n    ", &line.text]));
            if !cut.is_empty() {
                _ = write!(text, "\n    and {} more", keys(cut));
            }
        }
        Err(Error::new(ErrorKind::Mismatch, text + &advice::suggest(&self)))
    }
}

/// Lays out keys, each with a reason or `""`. A reason takes a line to itself.
fn lines<'a>(keys: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for (Line { text, keys }, reason) in groups::fold(keys) {
        match lines.last_mut() {
            _ if !reason.is_empty() => lines.push(Line { text: format!("{text}: {reason}"), keys }),
            Some(line) if line.text.len() + ", ".len() + text.len() <= WIDTH => {
                line.text.extend([", ", &text]);
                line.keys += keys;
            }
            _ => lines.push(Line { text, keys }),
        }
    }
    lines
}
