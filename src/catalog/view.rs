//! How one tensor's elements lie in a blob.

use crate::dtype::{DType, Shape, byte_len};

/// How a tensor's elements lie in a blob.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub blob: usize,
    /// Bytes from the start of the blob to the first element.
    pub offset: u64,
    pub dtype: DType,
    pub shape: Shape,
    /// [Blocks](Self::blocks) between neighbours along each axis, or `None` for dense C order. Boxed, because
    /// most have none, and the page faults for a large catalog cost more than parsing it.
    pub strides: Option<Box<Shape>>,
    pub big_endian: bool,
}

impl View {
    /// A view in C order and little endian.
    pub fn dense(blob: usize, offset: u64, dtype: DType, shape: Shape) -> Self {
        Self { blob, offset, dtype, shape, strides: None, big_endian: false }
    }

    /// Its shape in its dtype's blocks, which lie along the last axis. Most dtypes have one element
    /// in a block.
    pub fn blocks(&self) -> Shape {
        let mut shape = Shape::from_slice(&self.shape);
        shape.last_mut().into_iter().for_each(|last| *last /= self.dtype.block_len());
        shape
    }

    /// Drops strides that only spell out C order, so that the tensor is read in one piece.
    pub fn simplified(mut self) -> Self {
        let Some(strides) = &self.strides else { return self };
        let blocks = self.blocks();
        let mut axes = blocks.iter().zip(&**strides).rev().filter(|&(&len, _)| len != 1);
        let dense = axes.try_fold(1_usize, |expected, (&len, &stride)| {
            (stride == expected).then(|| expected.saturating_mul(len))
        });
        if self.shape.contains(&0) {
            (self.offset, self.strides) = (0, None);
        } else if dense.is_some() {
            self.strides = None;
        }
        self
    }

    /// Bytes from its first element to the end of its last.
    pub fn span(&self) -> u64 {
        self.end(byte_len(self.dtype, &self.shape).unwrap_or(0)) - self.offset
    }

    /// Where in the blob its first element starts and its last ends.
    pub fn bytes(&self) -> std::ops::Range<u64> {
        self.offset..self.offset + self.span()
    }

    /// Whether some of those [`bytes`](Self::bytes) belong to none of its elements.
    pub fn has_gaps(&self) -> bool {
        let Some(strides) = &self.strides else { return false };
        let mut axes: Vec<_> =
            strides.iter().zip(self.blocks()).filter(|&(_, len)| len > 1).collect();
        axes.sort_unstable();
        let covered = axes.into_iter().try_fold(1_usize, |covered, (&stride, len)| {
            (stride <= covered).then(|| covered.saturating_add(stride.saturating_mul(len - 1)))
        });
        covered.is_none()
    }

    /// Where in the blob the last element ends, given the tensor's length in `bytes`.
    pub fn end(&self, bytes: usize) -> u64 {
        let span = match &self.strides {
            Some(strides) if bytes > 0 => (self.blocks().iter().zip(&**strides))
                .map(|(&len, &stride)| (len as u64 - 1).saturating_mul(stride as u64))
                .fold(1, u64::saturating_add)
                .saturating_mul(self.dtype.block().bytes as u64),
            _ => bytes as u64,
        };
        self.offset.saturating_add(span)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_strides_that_spell_c_order_are_dropped() {
        let keeps = |shape: &[usize], strides: &[usize]| {
            let dense = View::dense(0, 0, DType::F32, shape.into());
            View { strides: Some(Box::new(strides.into())), ..dense }.simplified().strides.is_some()
        };
        assert!(!keeps(&[2, 3], &[3, 1]) && !keeps(&[2, 1, 3], &[3, 99, 1]) && !keeps(&[0], &[5]));
        assert!(keeps(&[2, 3], &[1, 2]) && keeps(&[2, 3], &[4, 1]) && keeps(&[2], &[0]));
    }
}
