//! Choices that follow from a seed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::gpu::Outcome;

/// Sets how many seeds each random trial runs.
const SEEDS: &str = "PARAMTREE_TEST_SEEDS";

/// Runs `trial` on `usual` seeds, and names the one that fails.
pub fn for_seeds(usual: u64, mut trial: impl FnMut(u64) -> Outcome) -> Outcome {
    let count = std::env::var(SEEDS).map_or(Ok(usual), |count| count.parse())?;
    (0..count).try_for_each(|seed| match catch_unwind(AssertUnwindSafe(|| trial(seed))) {
        Ok(outcome) => outcome.map_err(|error| format!("seed {seed}: {error}").into()),
        Err(_) => Err(format!("seed {seed} panicked").into()),
    })
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    pub fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Bytes within `mask`. They repeat, for speed, with a period that divides no chunk size.
    pub fn bytes(&mut self, len: usize, mask: u8) -> Vec<u8> {
        const PERIOD: usize = 1021;
        let period: Vec<_> = (0..PERIOD.min(len)).map(|_| self.next() as u8 & mask).collect();
        let mut bytes = period.repeat(len.div_ceil(PERIOD));
        bytes.truncate(len);
        bytes
    }
}
