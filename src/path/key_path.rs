//! Paths to the nodes of a tree.

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

/// Where a node is in a tree, as PyTorch writes it: field names, indices and map keys joined by
/// dots, such as `h.0.weight`. The root's path is empty.
#[derive(Clone)]
pub struct KeyPath {
    /// The text, and then spare room. It never shrinks, so adding a name is one fixed-size copy.
    bytes: SmallVec<[u8; INLINE]>,
    len: usize,
}

const INLINE: usize = 128;

impl KeyPath {
    pub(crate) fn new(path: &str) -> Self {
        Self { bytes: path.as_bytes().into(), len: path.len() }
    }

    /// The path as text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len]).expect("only whole strings are pushed")
    }

    /// The part after the last dot: `weight`.
    pub fn name(&self) -> &str {
        self.as_str().rsplit('.').next().unwrap_or_default()
    }

    /// Whether this is `prefix` or lies below it. `h.1` is not a prefix of `h.10`, and the empty
    /// path is a prefix of all.
    pub fn starts_with(&self, prefix: &str) -> bool {
        super::below(self.as_str(), prefix).is_some()
    }

    /// Adds a segment, and returns the length to [`truncate`](Self::truncate) to afterwards.
    #[inline(always)]
    pub(crate) fn push(&mut self, segment: impl Segment) -> usize {
        let before = self.len;
        segment.write(self, before > 0);
        before
    }

    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = len;
    }

    /// Adds a dot if asked to, and the first `len` of `bytes`. It copies them all, with no branch,
    /// which takes a few instructions where their number is known at compile time.
    #[inline(always)]
    fn append(&mut self, dot: bool, bytes: &[u8], len: usize) {
        let (start, dot) = (self.len, usize::from(dot));
        let end = start + 1 + bytes.len();
        let spare = match self.bytes.get_mut(start..end) {
            Some(spare) => spare,
            None => &mut self.grow(end)[start..end],
        };
        spare[0] = b'.';
        spare[dot..][..bytes.len()].copy_from_slice(bytes);
        self.len = start + dot + len;
    }

    #[cold]
    fn grow(&mut self, len: usize) -> &mut [u8] {
        self.bytes.resize(2 * len, 0);
        &mut self.bytes
    }
}

pub(crate) trait Segment {
    fn write(self, path: &mut KeyPath, dot: bool);
}

impl Segment for &str {
    #[inline(always)]
    fn write(self, path: &mut KeyPath, dot: bool) {
        path.append(dot, self.as_bytes(), self.len());
    }
}

/// By hand, because the formatting machinery would be most of a walk's time.
impl Segment for usize {
    #[inline(always)]
    fn write(self, path: &mut KeyPath, dot: bool) {
        if self >= 100_000_000 {
            return Segment::write(&self as &dyn fmt::Display, path, dot);
        }
        // Halve the number three times in the lanes of one word, until each byte holds a digit.
        // The multiplications and shifts divide each lane by 100, and then by 10.
        let fours = (self as u64 / 10_000) | (self as u64 % 10_000) << 32;
        let high = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
        let twos = high | (fours - 100 * high) << 16;
        let high = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
        let digits = high | (twos - 10 * high) << 8;

        let zeros = (digits | 1 << 56).trailing_zeros() / 8;
        let text = (digits | u64::from_le_bytes(*b"00000000")) >> (8 * zeros);
        path.append(dot, &text.to_le_bytes(), 8 - zeros as usize);
    }
}

impl Segment for &dyn fmt::Display {
    fn write(self, path: &mut KeyPath, dot: bool) {
        struct Tail<'a>(&'a mut KeyPath);

        impl Write for Tail<'_> {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                text.write(self.0, false);
                Ok(())
            }
        }

        "".write(path, dot);
        // `Tail` cannot fail, so an error is the key's own, and leaves what it wrote.
        let _ = write!(Tail(path), "{self}");
    }
}

impl Default for KeyPath {
    fn default() -> Self {
        Self { bytes: SmallVec::from_buf([0; INLINE]), len: 0 }
    }
}

impl PartialEq for KeyPath {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for KeyPath {}

impl Hash for KeyPath {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl AsRef<str> for KeyPath {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl PartialEq<str> for KeyPath {
    fn eq(&self, text: &str) -> bool {
        self.as_str() == text
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_is_written_as_it_prints() {
        let edges = (4..=usize::MAX.ilog10()).flat_map(|n| [10_usize.pow(n) - 1, 10_usize.pow(n)]);
        // Each half of an eight-digit number takes every value.
        let halves = (0..10_000).flat_map(|n| [n, n * 10_000 + (9_999 - n)]);
        for index in halves.chain(edges).chain([usize::MAX]) {
            let mut path = KeyPath::default();
            path.push(index);
            path.push(index);
            assert_eq!(path.as_str(), format!("{index}.{index}"));
        }
    }

    #[test]
    fn a_path_grows_past_its_inline_room_at_any_length() {
        for len in 1..3 * INLINE {
            let (mut path, name) = (KeyPath::default(), "n".repeat(len));
            path.push(&*name);
            path.push(17);
            path.push(&'é' as &dyn fmt::Display);
            assert_eq!(path.as_str(), format!("{name}.17.é"));
        }
    }
}
