//! A checksum of a set of tensors, in any order. `peers.py` computes the same one.

use std::borrow::Cow;
use std::path::Path;

use anyhow::Result;
use half::{bf16, f16};
use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use crate::job::Work;
use crate::os;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn add(&mut self, key: &str, shape: &[usize], bytes: &[u8]) {
        let mut crc = crc32fast::Hasher::new();
        crc.update(format!("{key} {shape:?}").as_bytes());
        crc.update(bytes);
        self.0 += u64::from(crc.finalize());
    }

    /// What `work` must make of a safetensors file.
    pub fn of_file(path: &Path, work: Work) -> Result<Self> {
        let file = os::map(path)?;
        let mut fingerprint = Self::default();
        for (key, view) in SafeTensors::deserialize(&file)?.iter() {
            match (work, view.shape()) {
                (Work::Transposed, &[rows, columns]) if is_transposed(key, view.shape()) => {
                    let stored = view.data().as_chunks::<4>().0;
                    let element = |at| stored[at % rows * columns + at / rows];
                    let bytes: Vec<_> = (0..stored.len()).flat_map(element).collect();
                    fingerprint.add(key, &[columns, rows], &bytes);
                }
                (Work::Sharded, &[rows, ref rest @ ..]) => {
                    let bytes = &view.data()[..view.data().len() / rows * rows.div_ceil(2)];
                    fingerprint.add(key, &[&[rows.div_ceil(2)], rest].concat(), bytes);
                }
                (_, shape) => fingerprint.add(key, shape, &expected_bytes(view.data(), work)),
            }
        }
        Ok(fingerprint)
    }
}

/// Whether [`Work::Transposed`] turns this tensor.
pub fn is_transposed(key: &str, shape: &[usize]) -> bool {
    key.starts_with("h.") && shape.len() == 2
}

/// What `work` must make of these `f32`s, computed one number at a time.
pub fn expected_bytes(stored: &[u8], work: Work) -> Cow<'_, [u8]> {
    match work {
        Work::CastBf16 => floats(stored).flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
        Work::CastF16 => floats(stored).flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
        _ => Cow::Borrowed(stored),
    }
}

/// Reads `f32`s at any alignment: GPT-2's start at an odd offset in their file.
pub fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(tensors: &[(&str, &[usize], &[u8])]) -> Fingerprint {
        let mut fingerprint = Fingerprint::default();
        tensors.iter().for_each(|(key, shape, bytes)| fingerprint.add(key, shape, bytes));
        fingerprint
    }

    #[test]
    fn everything_counts_but_the_order() {
        let right = of(&[("a", &[2], &[1, 2]), ("b", &[2], &[3, 4])]);
        assert_eq!(right, of(&[("b", &[2], &[3, 4]), ("a", &[2], &[1, 2])]));
        assert_ne!(right, of(&[("a", &[2], &[1, 2])]));
        assert_ne!(right, of(&[("a", &[2], &[1, 2]), ("c", &[2], &[3, 4])]));
        assert_ne!(right, of(&[("a", &[2], &[1, 2]), ("b", &[1, 2], &[3, 4])]));
        assert_ne!(right, of(&[("a", &[2], &[1, 2]), ("b", &[2], &[3, 5])]));
    }
}
