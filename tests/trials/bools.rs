//! A file's `bool` byte above 1 never reaches a Rust `bool`, on any path or device.
//!
//! Other sources of such bytes are tested with serde, backends, CUDA guards and DLPack.

use std::fs;
use std::path::Path;

use paramtree::cudarc::driver::CudaContext;
use paramtree::{AnyTensor, Checkpoint, DType, DeviceResident, Load, Save, Source, StateDict};

use crate::NAMES;
use crate::gpu::{self, Outcome};

/// Symmetric, so that a transpose changes nothing.
const SHAPE: [usize; 2] = [4, 4];
const MENDED: [u8; 16] = [1, 0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1];
const STORED: [u8; 16] = [2, 0, 1, 255, 0, 128, 2, 0, 1, 2, 0, 3, 255, 0, 3, 254];

/// Saves two neighbouring tensors, and then puts [`STORED`] in the place of each.
fn write(path: &Path) -> Outcome {
    let mask = || AnyTensor::from_bytes(DType::Bool, &SHAPE, &MENDED);
    [mask()?, mask()?].save(Save::new(path).sync(false))?;
    let mut file = fs::read(path)?;
    let places = |file: &[u8], part: &[u8]| -> Vec<_> {
        (0..file.len()).filter(|&at| file[at..].starts_with(part)).collect()
    };
    let starts = places(&file, &MENDED);
    assert_eq!(starts.len(), 2);
    // A zip member's checksum covers NumPy's header too.
    let head = &file[places(&file, b"\x93NUMPY").first().map_or(starts[0], |&at| at)..starts[0]];
    let [old, new] = [MENDED, STORED].map(|data| crc32fast::hash(&[head, &data].concat()));
    for at in places(&file, &old.to_le_bytes()) {
        file[at..][..4].copy_from_slice(&new.to_le_bytes());
    }
    starts.into_iter().for_each(|at| file[at..][..STORED.len()].copy_from_slice(&STORED));
    Ok(fs::write(path, file)?)
}

/// The bytes behind a view. `to_bytes` would mend them.
fn viewed(tensor: &AnyTensor) -> Outcome<Vec<u8>> {
    Ok(tensor.view::<bool>()?.iter().map(|&flag| u8::from(flag)).collect())
}

#[test]
fn on_the_host() -> Outcome {
    let folder = tempfile::tempdir()?;
    for path in NAMES.map(|name| folder.path().join(name)) {
        write(&path)?;
        let checkpoint = Checkpoint::open(&path)?;
        let halves = [Source::key("0").slice(1, ..2), Source::key("1").slice(1, 2..)];
        for tensor in [
            StateDict::read(&path)?["1"].clone(),
            StateDict::read(Load::new(&path).transpose("*"))?["1"].clone(),
            checkpoint.read("0")?,
            checkpoint.read(Source::join(1, halves))?,
            checkpoint.chunks("0", DType::Bool, 16)?.next().unwrap()?,
        ] {
            assert_eq!(viewed(&tensor)?, MENDED, "{}", path.display());
        }
        let converted = folder.path().join("converted.safetensors");
        paramtree::convert(&path, Save::new(&converted).sync(false))?;
        assert!(fs::read(converted)?.ends_with(&MENDED.repeat(2)));
    }
    Ok(())
}

#[test]
fn on_a_gpu_where_cudarc_reads_them() {
    gpu::test(|_| {
        let (folder, stream) = (tempfile::tempdir()?, CudaContext::new(0)?.default_stream());
        for path in NAMES.map(|name| folder.path().join(name)) {
            write(&path)?;
            let mut masks = vec![AnyTensor::lazy(DType::Bool, &SHAPE); 2];
            masks.to_device("cuda:0")?.load(&path)?;
            let flags = stream.clone_dtoh(&masks[1].cuda::<bool>(&stream)?)?;
            assert!(flags.into_iter().map(u8::from).eq(MENDED), "{}", path.display());
        }
        Ok(())
    });
}
