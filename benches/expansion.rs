//! Expanding GPT-2's 124 million weights from each GGUF block type to `f32`, beside ggml.
//!
//! `GGML_LIBRARY=path/to/libggml-base.so cargo bench --bench expansion [-- TYPE..]` prints Markdown.
//!
//! Both take the blocks from a file in the page cache, and fill new memory on every core. ggml maps
//! its file, as llama.cpp does. It is timed with ordinary pages, and with huge ones as paramtree has.

// Calling ggml is unsafe.
#![allow(unsafe_code)]

use std::error::Error;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

use libloading::Library;
use memmap2::{Mmap, MmapMut};
use paramtree::ndarray::Ix2;
use paramtree::{AnyTensor, DType, DeviceResident, Save, StateDict, Tensor};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// ggml's `dequantize_row_*`: the blocks, room for their values, and how many those are.
type Expand = unsafe extern "C" fn(*const u8, *mut f32, i64);

const ROUNDS: usize = 11;
const SAMPLES: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/formats/gguf-block-types.gguf");

/// The elements that a thread of ggml's takes at a time.
const PART: usize = 1 << 20;

/// GPT-2's matrices, made of the sample's blocks over and over.
fn gpt2(sample: &AnyTensor) -> Outcome<Vec<AnyTensor>> {
    let (dtype, blocks) = (sample.dtype(), sample.to_bytes()?);
    let rows = [[50257, 1024].as_slice(), &[2304, 768, 3072, 3072].repeat(12)].concat();
    let matrix = |rows: usize| {
        let len = rows * 768 / dtype.block_len() * dtype.size();
        Ok(AnyTensor::from_bytes(
            dtype,
            &[rows, 768],
            &blocks.repeat(len.div_ceil(blocks.len()))[..len],
        )?)
    };
    rows.into_iter().map(matrix).collect()
}

/// New memory for the values of `blocks`, which `fill` writes a part at a time.
fn on_all_cores(
    dtype: DType,
    blocks: &[u8],
    huge_pages: bool,
    fill: impl Fn(&[u8], &mut [u8]) + Sync,
) -> Outcome<MmapMut> {
    let mut values = MmapMut::map_anon(4 * (blocks.len() / dtype.size() * dtype.block_len()))?;
    if huge_pages {
        #[cfg(target_os = "linux")]
        values.advise(memmap2::Advice::HugePage)?;
    }
    let parts = blocks.chunks(PART / dtype.block_len() * dtype.size());
    let (parts, cores) =
        (Mutex::new(parts.zip(values.chunks_mut(4 * PART))), thread::available_parallelism()?);
    let next = || parts.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..cores.get() {
            scope.spawn(|| std::iter::from_fn(next).for_each(|(blocks, out)| fill(blocks, out)));
        }
    });
    Ok(values)
}

fn timed<T>(times: &mut Vec<f64>, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let start = Instant::now();
    work().inspect(|_| times.push(start.elapsed().as_secs_f64() * 1e3))
}

fn compare(sample: &AnyTensor, expand: Expand) -> Outcome {
    let (dtype, matrices, folder) = (sample.dtype(), gpt2(sample)?, tempfile::tempdir()?);
    let file = folder.path().join("model.gguf");
    matrices.save(Save::new(&file))?;
    let blocks = matrices.iter().map(AnyTensor::to_bytes).collect::<Result<Vec<_>, _>>()?.concat();
    let raw = folder.path().join("blocks");
    fs::write(&raw, &blocks)?;
    let ggml = |blocks: &[u8], out: &mut [u8]| {
        // SAFETY: `out` is aligned, and has room for the values of these whole blocks.
        unsafe { expand(blocks.as_ptr(), out.as_mut_ptr().cast(), out.len() as i64 / 4) }
    };

    // SAFETY: nothing changes the file.
    let mapped = || Outcome::Ok(unsafe { Mmap::map(&fs::File::open(&raw)?) }?);

    let [mut bare, mut plain, mut huge, mut ours] = [const { Vec::new() }; 4];
    for round in 0..ROUNDS {
        timed(&mut bare, || on_all_cores(dtype, &blocks, true, |_, out| out.fill(1)))?;
        timed(&mut plain, || on_all_cores(dtype, &mapped()?, false, ggml))?;
        let expected = timed(&mut huge, || on_all_cores(dtype, &mapped()?, true, ggml))?;
        let mut model = vec![Tensor::<f32, Ix2>::default(); matrices.len()];
        timed(&mut ours, || Ok(model.load(&file)?))?;
        if round == 0 {
            let mut rest = &expected[..];
            for matrix in &model {
                rest = rest.strip_prefix(&*matrix.to_bytes()?).ok_or("the values differ")?;
            }
        }
    }
    let [bare, plain, huge, ours] = [bare, plain, huge, ours].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    let ratios = format!("{:.2} | {:.2}", plain / ours, huge / ours);
    println!("| `{dtype}` | {bare:.0} | {plain:.0} | {huge:.0} | {ours:.0} | {ratios} |");
    Ok(())
}

fn main() -> Outcome {
    // `cargo test --all-targets` starts this too, without the flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let wanted: Vec<DType> = env::args().filter_map(|argument| argument.parse().ok()).collect();
    let path = env::var_os("GGML_LIBRARY").ok_or("set GGML_LIBRARY to libggml-base")?;
    // SAFETY: the user says that it is ggml.
    let ggml = unsafe { Library::new(path) }?;
    println!("Milliseconds, the median of {ROUNDS} rounds.\n");
    println!(
        "| Type | Bare fill | ggml | With huge pages | paramtree | Times ggml | With huge pages |"
    );
    println!("|---|{}", "--:|".repeat(6));
    for (_, sample) in &StateDict::read(SAMPLES)? {
        if wanted.is_empty() || wanted.contains(&sample.dtype()) {
            let name = format!("dequantize_row_{}", sample.dtype()).replace("_k", "_K");
            // SAFETY: that is the type of these functions.
            compare(sample, *unsafe { ggml.get::<Expand>(name) }?)?;
        }
    }
    Ok(())
}
