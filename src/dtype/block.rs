//! Lengths in elements and in bytes, where an element need not have bytes of its own.

use std::ops::Range;

/// The smallest unit of a dtype that can be stored by itself: `elements` elements in `bytes` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub elements: usize,
    pub bytes: usize,
}

impl Block {
    /// The bytes of the blocks that hold `elements`, or `usize::MAX` if that is too many.
    #[inline]
    pub fn bytes_of(self, elements: usize) -> usize {
        // A division for each leaf shows in the time of a walk.
        let blocks = if self.elements > 1 { elements.div_ceil(self.elements) } else { elements };
        blocks.saturating_mul(self.bytes)
    }

    /// The elements in the whole blocks of `bytes`.
    #[inline]
    pub fn elements_in(self, bytes: usize) -> usize {
        bytes / self.bytes * self.elements
    }

    /// The bytes in `other` of the elements that take `bytes` here.
    #[inline]
    pub fn rescale(self, bytes: usize, other: Self) -> usize {
        other.bytes_of(self.elements_in(bytes))
    }

    /// The bytes of the blocks that hold these elements, and how many others come first in them.
    #[inline]
    pub fn covering(self, elements: Range<usize>) -> (Range<usize>, usize) {
        let start = elements.start / self.elements * self.bytes;
        (start..self.bytes_of(elements.end), elements.start % self.elements)
    }
}

#[test]
fn packed_elements_are_counted_in_whole_blocks() {
    let (packed, float) = (Block { elements: 32, bytes: 18 }, Block { elements: 1, bytes: 4 });
    assert_eq!((packed.bytes_of(64), packed.elements_in(40)), (36, 64));
    assert_eq!((packed.rescale(36, float), float.rescale(256, packed)), (256, 36));
    assert_eq!(packed.covering(40..65), (18..54, 8));
}
