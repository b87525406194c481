//! An HDF5 file. In a fuzzing build, the library does not compare the checksums of its structures.
#![no_main]

use paramtree::{Checkpoint, StateDict};
use paramtree_fuzz::accepted;

/// Fill values let a few bytes describe a tensor of any size.
const READ_ELEMENTS: usize = 16 << 10;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Some(checkpoint) = accepted(Checkpoint::from_bytes(file.to_vec())) else { return };
    if paramtree_fuzz::read(&checkpoint).is_some() {
        return;
    }
    // One dataset that is large or cannot be read must not keep the fuzzer from the others.
    for (key, tensor) in StateDict::scan(&checkpoint).unwrap().iter().take(64) {
        if tensor.shape().iter().product::<usize>() <= READ_ELEMENTS {
            accepted(checkpoint.read(key));
        }
    }
});
