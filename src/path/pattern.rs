//! Patterns over keys and paths.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

/// What each `*` of a pattern stood for, from left to right.
pub(crate) type Captures<'a> = SmallVec<[&'a str; 4]>;

/// A pattern over a whole key, in which `*` stands for any text, dots included. A whole segment
/// may be a set of indices as errors print them, with both ends included: `{0..5,8}`.
///
/// Each `*` but the last takes as little as it can. That needs no backtracking, so matching is
/// linear in the key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    text: String,
    /// What lies before, between and after the `*`s.
    runs: Vec<Run>,
}

impl Pattern {
    pub fn new(text: impl Into<String>) -> Self {
        let text = text.into();
        let (mut runs, mut run, mut rest) = (Vec::new(), Run::default(), &*text);
        while let Some(next) = rest.chars().next() {
            let done = &text[..text.len() - rest.len()];
            if (done.is_empty() || done.ends_with('.'))
                && let Some((indices, after)) = Indices::parse(rest)
            {
                run.sets.push((indices, String::new()));
                rest = after;
                continue;
            }
            match next {
                '*' => runs.push(std::mem::take(&mut run)),
                _ => run.sets.last_mut().map_or(&mut run.start, |(_, text)| text).push(next),
            }
            rest = &rest[next.len_utf8()..];
        }
        runs.push(run);
        Self { text, runs }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn wildcards(&self) -> usize {
        self.runs.len() - 1
    }

    pub fn has_indices(&self) -> bool {
        self.runs.iter().any(|run| !run.sets.is_empty())
    }

    /// Whether it matches only its own text.
    pub fn is_exact(&self) -> bool {
        self.wildcards() == 0 && !self.has_indices()
    }

    /// The path at or below which all that it matches lies: `h` for `h.*.bias`.
    pub fn anchor(&self) -> &str {
        let Some((head, _)) = self.text.split_once(['*', '{']) else { return &self.text };
        head.rsplit_once('.').map_or("", |(path, _)| path)
    }

    pub fn matches(&self, key: &str) -> bool {
        self.captures(key).is_some()
    }

    pub fn captures<'a>(&self, key: &'a str) -> Option<Captures<'a>> {
        let mut captures = Captures::new();
        let mut runs = self.runs.iter();
        let rest = runs.next()?.strip_from_front(key)?;
        let Some(last) = runs.next_back() else {
            return rest.is_empty().then_some(captures);
        };
        let mut rest = last.strip_from_back(rest)?;
        for run in runs {
            let (captured, after) = run.split_once(rest)?;
            captures.push(captured);
            rest = after;
        }
        captures.push(rest);
        Some(captures)
    }

    /// The pattern with each `*` replaced by the next capture, or by nothing once they run out.
    pub fn fill(&self, captures: &[&str]) -> String {
        let fillers = [""].iter().chain(captures).chain(std::iter::repeat(&""));
        fillers.zip(self.text.split('*')).flat_map(|(&filler, literal)| [filler, literal]).collect()
    }
}

/// A part of a pattern that has no `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Run {
    start: String,
    /// Each with the text that follows it.
    sets: Vec<(Indices, String)>,
}

impl Run {
    fn strip_from_front<'a>(&self, key: &'a str) -> Option<&'a str> {
        self.sets.iter().try_fold(key.strip_prefix(&self.start)?, |rest, (indices, text)| {
            let (segment, rest) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
            rest.strip_prefix(text).filter(|_| indices.contains(segment))
        })
    }

    fn strip_from_back<'a>(&self, key: &'a str) -> Option<&'a str> {
        if self.sets.is_empty() {
            return key.strip_suffix(&self.start);
        }
        self.places(key).find(|(_, after)| after.is_empty()).map(|(before, _)| before)
    }

    fn split_once<'a>(&self, key: &'a str) -> Option<(&'a str, &'a str)> {
        if self.sets.is_empty() { key.split_once(&self.start) } else { self.places(key).next() }
    }

    /// What lies before and after each match.
    fn places<'a>(&self, key: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let halves = key.char_indices().map(|(at, _)| key.split_at(at));
        halves.filter_map(|(before, rest)| Some((before, self.strip_from_front(rest)?)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Indices(Vec<RangeInclusive<u64>>);

impl Indices {
    /// The set that is the first segment of `text`, and what follows it.
    fn parse(text: &str) -> Option<(Self, &str)> {
        let text = text.strip_prefix('{')?;
        let (list, rest) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.' | ','))?);
        let rest =
            rest.strip_prefix('}').filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        let ranges = list.split(',').map(|range| {
            let (first, last) = range.split_once("..").unwrap_or((range, range));
            Some(index(first)?..=index(last)?)
        });
        Some((Self(ranges.collect::<Option<_>>()?), rest))
    }

    fn contains(&self, segment: &str) -> bool {
        index(segment).is_some_and(|index| self.0.iter().any(|range| range.contains(&index)))
    }
}

/// The number that `segment` is, if it is spelled as an index would be.
pub(crate) fn index(segment: &str) -> Option<u64> {
    let as_printed = segment == "0" || !segment.starts_with(['0', '+']);
    segment.parse().ok().filter(|_| as_printed)
}

/// What is left of `key` inside the node at `path`. `h.10` is not inside `h.1`.
pub(crate) fn below<'a>(key: &'a str, path: &str) -> Option<&'a str> {
    let rest = key.strip_prefix(path)?;
    if path.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

/// The paths from the root down to `path`: ``, `h`, `h.0`.
pub(crate) fn prefixes(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    let inner = path.match_indices('.').map(|(dot, _)| &path[..dot]);
    [""].into_iter().chain(inner).chain((!path.is_empty()).then_some(path))
}

/// `h.0` and `bias` for `h.0.bias`. A key without a dot has the root for its parent.
pub(crate) fn parent_and_name(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}

/// The reverse of [`below`].
pub(crate) fn joined<'a>(path: &str, rest: &'a str) -> Cow<'a, str> {
    match (path, rest) {
        ("", _) => rest.into(),
        (_, "") => path.to_owned().into(),
        _ => format!("{path}.{rest}").into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_keys() {
        for (pattern, key, matches) in [
            ("h.*.attn.bias", "h.0.attn.bias", true),
            ("h.*.attn.bias", "h.0.attn.c_attn.bias", false),
            ("h.*.attn.bias", "h.attn.bias", false),
            ("*.mask", "h.0.attn.mask", true),
            ("*.mask", "h.0.mask.weight", false),
            ("bias", "h.bias", false),
            ("bias", "bias.0", false),
            ("*", "", true),
            ("", "", true),
            ("é*é", "é", false),
            ("h.{6..11}.*", "h.11.w", true),
            ("h.{6..11}.*", "h.1.w", false),
            ("h.{6..11}.*", "h.110.w", false),
            ("h.{6..11}.*", "h.06.w", false),
            ("{0..1,8}.{2}", "8.2", true),
            ("{0..1,8}.{2}", "7.2", false),
            ("*.{1..3}", "é.1.2", true),
            ("*.{1..3}", "h.2.12", false),
            ("*.{1..3}.*", "h.9.2.w", true),
            ("h.{a}.{1", "h.{a}.{1", true),
        ] {
            assert_eq!(Pattern::new(pattern).matches(key), matches, "{pattern} on {key}");
            assert!(!matches || below(key, Pattern::new(pattern).anchor()).is_some());
        }
    }

    #[test]
    fn an_anchor_ends_at_a_whole_segment() {
        for (pattern, anchor) in [("a.b", "a.b"), ("a.b.*.c", "a.b"), ("a.b*", "a"), ("a*.b", "")] {
            assert_eq!(Pattern::new(pattern).anchor(), anchor);
        }
    }

    #[test]
    fn captures_fill_another_pattern_in_order() {
        let captures = Pattern::new("layer.*.*.gamma").captures("layer.3.attn.norm.gamma").unwrap();
        assert_eq!(*captures, ["3", "attn.norm"]);
        assert_eq!(Pattern::new("h.*.*.weight").fill(&captures), "h.3.attn.norm.weight");
    }

    #[test]
    fn many_wildcards_do_not_backtrack() {
        let pattern = Pattern::new("*a".repeat(200) + "*b*");
        assert!(!pattern.matches(&"a".repeat(100_000)));
    }
}
