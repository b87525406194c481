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

    /// Adds a dot if asked to, and `bytes`. It has no branch on the dot, and takes a few
    /// instructions for a name that is known at compile time.
    #[inline(always)]
    fn append(&mut self, dot: bool, bytes: &[u8]) {
        let (start, dot) = (self.len, usize::from(dot));
        let end = start + 1 + bytes.len();
        let spare = match self.bytes.get_mut(start..end) {
            Some(spare) => spare,
            None => &mut self.grow(end)[start..end],
        };
        spare[0] = b'.';
        spare[dot..][..bytes.len()].copy_from_slice(bytes);
        self.len = start + dot + bytes.len();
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
        path.append(dot, self.as_bytes());
    }
}

/// Not through `Display`, whose machinery would be most of a walk's time.
impl Segment for usize {
    #[inline(always)]
    fn write(self, path: &mut KeyPath, dot: bool) {
        itoa::Buffer::new().format(self).write(path, dot);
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
