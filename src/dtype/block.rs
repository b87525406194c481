//! Lengths in elements and in bytes, where an element need not have bytes of its own.

use crate::error::{Result, bail};

/// The smallest unit of a dtype that can be stored by itself: `elements` elements in `bytes` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub elements: usize,
    pub bytes: usize,
}

/// The size of an element that is a block by itself, and so can be reordered or byte-swapped.
#[derive(Clone, Copy)]
pub(crate) enum Width {
    One = 1,
    Two = 2,
    Four = 4,
    Eight = 8,
}

impl Block {
    /// The bytes of the blocks that hold `elements`, or `usize::MAX` if that is too many.
    #[inline]
    pub fn bytes_of(self, elements: usize) -> usize {
        elements.div_ceil(self.elements).saturating_mul(self.bytes)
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

    /// Fails for a block of several elements.
    pub fn width(self) -> Result<Width> {
        Ok(match (self.elements, self.bytes) {
            (1, 1) => Width::One,
            (1, 2) => Width::Two,
            (1, 4) => Width::Four,
            (1, 8) => Width::Eight,
            (count, bytes) => {
                bail!(Format, "blocks of {count} in {bytes} bytes cannot be reordered")
            }
        })
    }
}

#[test]
fn packed_elements_are_counted_in_whole_blocks() {
    let (packed, float) = (Block { elements: 32, bytes: 18 }, Block { elements: 1, bytes: 4 });
    assert_eq!((packed.bytes_of(64), packed.elements_in(40)), (36, 64));
    assert_eq!((packed.rescale(36, float), float.rescale(256, packed)), (256, 36));
    assert!(packed.width().is_err());
}
