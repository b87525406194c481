//! Real files with random bytes changed give tensors or an error, and never a panic.

use std::{env, fs, panic};

use paramtree::ErrorKind;

use crate::conformance::cases;
use crate::{data, read};

/// Marsaglia's xorshift.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 % bound as u64) as usize
    }

    pub fn mutate(&mut self, bytes: &mut [u8]) {
        // Headers lie at the front, and a zip archive's directory at the end.
        let near = self.below(bytes.len().min(1500));
        let at = [near, bytes.len() - 1 - near, self.below(bytes.len())][self.below(3)];
        let len = (1 + self.below(8)).min(bytes.len() - at);
        match self.below(5) {
            0 => bytes[at] ^= 1 << self.below(8),
            1 => bytes[at] = self.below(256) as u8,
            2 => bytes[at] = b'0' + self.below(10) as u8,
            3 => bytes[at..at + len].fill([0, 0x7f, 0xff][self.below(3)]),
            _ => {
                let from = self.below(bytes.len() - len + 1);
                bytes.copy_within(from..from + len, at);
            }
        }
    }
}

/// `PARAMTREE_MUTATIONS` sets the number of mutants for each file.
#[test]
fn no_mutant_panics() {
    let rounds = env::var("PARAMTREE_MUTATIONS").map_or(150, |text| text.parse().unwrap());
    let (mut read_whole, mut refused) = (0, 0);
    // Compression and checksums would hide most changes to the other cases' archives and objects.
    let others =
        ["reported/pt-in-tar.nemo", "reported/pt-in-zip.zip", "reported/pickle-of-module.pkl"];
    for path in cases().into_iter().map(|(path, _)| path).chain(others.map(data)) {
        let Some(original) = fs::read(&path).ok().filter(|bytes| !bytes.is_empty()) else {
            continue;
        };
        let mut random = Random(0x9e37_79b9_7f4a_7c15 ^ original.len() as u64);
        for round in 0..rounds {
            let mut bytes = original.clone();
            (0..=random.below(3)).for_each(|_| random.mutate(&mut bytes));
            let result = panic::catch_unwind(|| read(bytes).map(drop));
            match result.unwrap_or_else(|_| panic!("mutant {round} of {}", path.display())) {
                Ok(()) => read_whole += 1,
                Err(error) => {
                    let is_expected = matches!(error.kind(), ErrorKind::Format | ErrorKind::Limit);
                    assert!(is_expected, "mutant {round} of {}: {error}", path.display());
                    refused += 1;
                }
            }
        }
    }
    assert!(read_whole > rounds && refused > rounds, "{read_whole} read, {refused} refused");
}
