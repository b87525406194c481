//! When the system refuses memory for a tensor, the call fails and the process lives.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::path::Path;

use paramtree::init::{self, Init};
use paramtree::ndarray::{Array1, Array2, Ix1, Ix2};
use paramtree::{AnyTensor, Checkpoint, DType, DeviceResident, ErrorKind, Load, Param, Prefetch};
use paramtree::{Result, Save, Source, StateDict, Tensor, concat_examples, convert};

use crate::gpu::{Outcome, Setup};
use crate::{KIB, MIB, NAMES, process};

/// A matrix of 4 MiB.
const SHAPE: [usize; 2] = [512, 2048];
const BYTES: usize = SHAPE[0] * SHAPE[1] * 4;

fn matrix() -> Tensor<f32, Ix2> {
    Array2::from_elem(SHAPE, 1.5).into()
}

/// Runs a trial in a process whose allocator keeps no large block in reserve.
fn alone(trial: impl FnOnce() -> Outcome) {
    let setup = Setup::new().strict().env("MALLOC_ARENA_MAX", "1");
    setup.env("MALLOC_MMAP_THRESHOLD_", "65536").run(|_| trial());
}

fn limit_address_space(bytes: Option<usize>) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call is given one `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_AS, &mut limit), 0);
        limit.rlim_cur = bytes.map_or(limit.rlim_max, |bytes| bytes as _);
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
    }
}

/// Gives `call` a MiB more each time until it succeeds, so that each of its allocations gets to
/// fail. Returns the errors.
#[track_caller]
fn starve_with<T, E>(mut call: impl FnMut() -> Result<T, E>) -> Vec<E> {
    /// Only tensors are promised an error. Bookkeeping, like any Rust value, aborts.
    const BOOKKEEPING: usize = 768 * KIB;

    // Takes up whatever freed memory the library keeps for later.
    limit_address_space(Some(process::size("VmSize") + BOOKKEEPING));
    let ballast = [BYTES, BYTES / 2, MIB].map(|len| {
        std::iter::from_fn(|| AnyTensor::zeros(DType::U8, &[len]).ok()).collect::<Vec<_>>()
    });
    let (base, mut errors) = (process::size("VmSize") + BOOKKEEPING, Vec::new());
    loop {
        limit_address_space(Some(base + errors.len() * MIB));
        let outcome = call();
        limit_address_space(None);
        match outcome {
            Ok(_) => break,
            Err(error) => errors.push(error),
        }
        assert!(errors.len() < 200, "it fails with any amount of memory");
    }
    drop(ballast);
    assert!(!errors.is_empty(), "it needed no memory");
    errors
}

#[track_caller]
fn starve<T>(call: impl FnMut() -> Result<T>) {
    for error in starve_with(call) {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    }
}

/// For calls whose error is another crate's.
#[track_caller]
fn starve_foreign<T, E: Display>(call: impl FnMut() -> Result<T, E>) {
    for error in starve_with(call) {
        assert!(error.to_string().contains("no room"), "{error}");
    }
}

#[test]
fn making_tensors() {
    alone(|| {
        let (bytes, mut tree) = (vec![1; BYTES], vec![Param::<f32, Ix2>::lazy(SHAPE)]);
        starve(|| Tensor::<f32, Ix2>::zeros(SHAPE));
        starve(|| AnyTensor::from_bytes(DType::F32, &SHAPE, &bytes));
        starve(|| Init::constant(1.0).tensor::<f32, Ix2>("w", SHAPE));
        starve(|| init::fill(&mut tree, |_, _| Some(Init::constant(1.0))));
        starve(|| tree.zeros_like_parameters());
        starve(|| concat_examples([&bytes, &bytes], "native:1"));
        Ok(())
    });
}

#[test]
fn copying_and_moving() {
    alone(|| {
        let (on_cpu, on_native) = (matrix(), matrix().copy_to("native:1")?);
        starve(|| on_cpu.to_array());
        starve(|| on_cpu.to_bytes());
        starve(|| on_cpu.clone().into_array());
        starve(|| on_cpu.clone().view_mut().map(drop));
        starve(|| on_cpu.deep_clone()?.view_mut().map(drop));
        starve(|| on_cpu.copy_to("native:1"));
        starve(|| on_cpu.clone().on_device("native:1", |_| ()));
        starve(|| Tensor::try_from(on_cpu.view()?.t()));
        starve(|| on_native.clone().assign(&on_cpu));
        starve(|| on_cpu.clone().assign(on_cpu.view()?));
        starve(|| Param::from(on_native.clone()).set_grad(&on_cpu));

        let mut tree = vec![matrix(), matrix()];
        starve(|| {
            let moved = tree.to_device("native:2").map(drop);
            assert_eq!(tree.devices()?.len(), 1);
            moved
        });
        let prefetch = Prefetch::new("native:1")?;
        let mut errors = starve_with(|| prefetch.layers(&tree)?.try_for_each(|l| l.map(drop)));
        // The first ones may be for want of a thread.
        assert_eq!(errors.pop().map(|error| error.kind()), Some(ErrorKind::OutOfMemory));
        Ok(())
    });
}

#[test]
fn leaving_a_gpu() {
    alone(|| {
        let (on_gpu, folder) = (matrix().copy_to("cuda:0")?, tempfile::tempdir()?);
        starve(|| on_gpu.to_array());
        starve(|| on_gpu.copy_to("cpu"));
        starve(|| on_gpu.copy_to("pinned"));
        starve(|| [&on_gpu].save(Save::new(&folder).sync(false)));
        starve(|| [&on_gpu].save(Save::new(&folder).sync(false).dtype(DType::BF16)));
        starve_foreign(|| serde_json::to_writer(std::io::sink(), &on_gpu));
        Ok(())
    });
}

fn starve_reads(path: &Path) -> Outcome {
    let checkpoint = Checkpoint::open(path)?;
    starve(|| StateDict::read(path));
    starve(|| checkpoint.read_as("0", DType::F64));
    starve(|| checkpoint.read(Source::key("0").transpose()));
    starve(|| checkpoint.read(Source::join(1, ["0", "0"])));
    starve(|| checkpoint.chunks("0", DType::F32, BYTES)?.try_for_each(|chunk| chunk.map(drop)));

    let mut tree = [Tensor::<f32, Ix2>::zeros(SHAPE)?];
    starve(|| {
        let loaded = tree.load(path);
        assert_eq!(tree[0].view()?[[0, 0]], if loaded.is_ok() { 1.5 } else { 0.0 });
        loaded
    });
    Ok(())
}

#[test]
fn loading_and_casting() {
    alone(|| {
        let folder = tempfile::tempdir()?;
        for path in NAMES.map(|name| folder.path().join(name)) {
            [matrix()].save(Save::new(&path).sync(false))?;
            starve_reads(&path)?;
        }
        let dict = [matrix()].state_dict()?;
        starve(|| [Tensor::<f64, Ix2>::lazy(SHAPE)].load(&dict));
        Ok(())
    });
}

#[test]
fn saving_and_converting() {
    alone(|| {
        let (tree, folder) = ([matrix()], tempfile::tempdir()?);
        let earlier = [Tensor::<u8, Ix1>::from(Array1::ones(3))];
        for path in NAMES.map(|name| folder.path().join(name)) {
            let save = Save::new(&path).sync(false);
            earlier.save(save.clone())?;
            starve(|| {
                let saved = tree.save(save.clone().dtype(DType::F64));
                assert_eq!(StateDict::scan(&path)?["0"].len() == 3, saved.is_err());
                saved
            });
            starve(|| convert(&path, save.clone().dtype(DType::F32)));
            starve(|| convert(Load::new(&path).transpose("0"), save.clone()));
        }
        Ok(())
    });
}

#[test]
fn deserialising() {
    alone(|| {
        let packed = rmp_serde::to_vec(&matrix())?;
        starve_foreign(|| rmp_serde::from_slice::<AnyTensor>(&packed));
        let (len, data) = (MIB / 8, ["0"].repeat(MIB / 8).join(","));
        let (head, data) = (format!(r#""v":1,"dim":[{len}]"#), format!(r#""data":[{data}]"#));
        for text in [format!("{{{head},{data}}}"), format!("{{{data},{head}}}")] {
            starve_foreign(|| serde_json::from_str::<Tensor<f64, Ix1>>(&text));
        }
        Ok(())
    });
}

#[test]
fn reading_a_long_header() {
    alone(|| {
        let file = tempfile::NamedTempFile::new()?;
        let header = "{}".to_owned() + &" ".repeat(BYTES);
        std::fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
        starve(|| Checkpoint::open(&file));
        Ok(())
    });
}
