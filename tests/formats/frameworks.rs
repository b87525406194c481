//! What the tests of HDF5, Flax and ONNX files have in common.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{env, fs, io, mem, panic};

use paramtree::{Checkpoint, ErrorKind, Load, ReadAt, Result, Source, StateDict};

use crate::assert_fails;
use crate::conformance::{Expected, cases_in, check};
use crate::heap::allocated;
use crate::mutation::Random;

/// The real files of a format, wherever they are kept.
fn cases(format: &str) -> Vec<(PathBuf, Expected)> {
    let all = ["checkpoints", "formats", "frameworks"].into_iter().flat_map(cases_in);
    let is_alone = |path: &PathBuf| path.is_file() && !path.ends_with("onnx-external/model.onnx");
    all.filter(|(path, expected)| expected.format == format && is_alone(path)).collect()
}

/// Each of the format's `count` files gives its expected result, by path, from bytes and in slices.
pub fn check_cases(format: &str, count: usize) {
    let cases = cases(format);
    assert_eq!(cases.len(), count);
    for (path, expected) in cases {
        println!("{}", path.display());
        check(Checkpoint::open(&path), &expected, "");
        check(Checkpoint::from_bytes(fs::read(&path).unwrap()), &expected, "");
        let checkpoint = Checkpoint::open(&path).unwrap();
        expected.tensors.keys().for_each(|key| check_parts(&checkpoint, key));
    }
}

/// Small pieces of a tensor, and a slice along each axis, agree with the whole.
fn check_parts(checkpoint: &Checkpoint, key: &str) {
    let tensor = checkpoint.read(key).unwrap();
    let (dtype, shape, whole) = (tensor.dtype(), tensor.shape(), tensor.to_bytes().unwrap());
    let pieces = checkpoint.chunks(key, dtype, whole.len() / 7 + 1).unwrap();
    let pieces: Vec<_> = pieces.map(|piece| piece.unwrap().to_bytes().unwrap()).collect();
    assert_eq!(pieces.concat(), whole, "{key}");

    for axis in (0..shape.len()).filter(|_| !whole.is_empty()) {
        let step = shape[axis + 1..].iter().product::<usize>() * dtype.size();
        let rest: Vec<_> = whole.chunks(shape[axis] * step).map(|run| &run[step..]).collect();
        let slice = checkpoint.read(Source::key(key).slice(axis, 1..)).unwrap();
        assert_eq!(slice.to_bytes().unwrap(), rest.concat(), "axis {axis} of {key}");
    }
}

/// The format's files with random bytes changed give tensors or an error, and never a panic.
/// `PARAMTREE_MUTATIONS` sets the number of mutants for each file.
pub fn check_mutants(format: &str) {
    let rounds = env::var("PARAMTREE_MUTATIONS").map_or(100, |text| text.parse().unwrap());
    let (mut read, mut refused) = (0, 0);
    for (path, _) in cases(format) {
        let original = fs::read(&path).unwrap();
        let mut random = Random(0x9e37_79b9_7f4a_7c15 ^ original.len() as u64);
        for round in 0..rounds {
            let mut bytes = original.clone();
            (0..=random.below(3)).for_each(|_| random.mutate(&mut bytes));
            let result = panic::catch_unwind(|| read_small_tensors(bytes));
            match result.unwrap_or_else(|_| panic!("mutant {round} of {}", path.display())) {
                Ok(()) => read += 1,
                Err(error) => {
                    let is_expected = matches!(error.kind(), ErrorKind::Format | ErrorKind::Limit);
                    assert!(is_expected, "mutant {round} of {}: {error}", path.display());
                    refused += 1;
                }
            }
        }
    }
    assert!(read > rounds / 10 && refused > rounds / 10, "{read} read, {refused} refused");
}

/// A changed shape can be sound and ask for gigabytes of fill values, which would only be slow.
fn read_small_tensors(file: Vec<u8>) -> Result<()> {
    let checkpoint = Checkpoint::from_bytes(file)?;
    for (key, tensor) in StateDict::scan(Load::new(&checkpoint))?.iter() {
        if tensor.shape().iter().product::<usize>() <= 10_000 {
            checkpoint.read(key)?;
        }
    }
    Ok(())
}

/// Opening `file` fails, having allocated at most `mib` in all.
#[track_caller]
pub fn assert_refused(file: Vec<u8>, kind: ErrorKind, part: &str, mib: usize) {
    let (opened, bytes) = allocated(|| Checkpoint::from_bytes(file));
    assert_fails(opened, kind, part);
    assert!(bytes <= mib << 20, "allocated {bytes} bytes");
}

/// The length of each read of a file.
#[derive(Clone, Default)]
pub struct Reads(Arc<Mutex<Vec<usize>>>);

impl Reads {
    /// Those since the last call.
    pub fn take(&self) -> Vec<usize> {
        mem::take(&mut self.0.lock().unwrap())
    }
}

pub fn counting_reads(file: Vec<u8>) -> (Checkpoint, Reads) {
    struct Counting(Vec<u8>, Reads);

    impl ReadAt for Counting {
        fn size(&self) -> io::Result<u64> {
            Ok(self.0.len() as u64)
        }

        fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
            self.1.0.lock().unwrap().push(out.len());
            out.copy_from_slice(&self.0[offset as usize..][..out.len()]);
            Ok(())
        }
    }

    let reads = Reads::default();
    (Checkpoint::from_reader("counted", Counting(file, reads.clone())).unwrap(), reads)
}
