//! Transfers to and from a GPU: a bare pinned copy, cudarc tensor by tensor, PyTorch, and this library.
//!
//! `cargo bench --bench gpu_transfer [-- sweep]` prints Markdown. `sweep` also tries other thread
//! counts and chunk sizes. With no GPU it runs on the stand-in driver, and prints counts in place of
//! times.

// Pinned memory and file mappings are unsafe to make.
#![allow(unsafe_code)]

#[path = "../tests/support/gpu.rs"]
mod gpu;

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, PinnedHostSlice};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, Load, Save, Tensor, Tuning};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::gpu::{Counts, Gpu, Outcome};

const ROUNDS: usize = 7;
const CHUNK_MIB: [usize; 4] = [1, 2, 4, 8];

type Model = Vec<Tensor<u8, Ix1>>;

#[derive(Clone, Copy, Debug)]
enum Trip {
    Up,
    Down,
    PinnedUp,
    PinnedDown,
    Load,
    LoadInPlace,
    Save,
}

const TRIPS: [Trip; 7] = [
    Trip::Up,
    Trip::Down,
    Trip::PinnedUp,
    Trip::PinnedDown,
    Trip::Load,
    Trip::LoadInPlace,
    Trip::Save,
];

#[derive(Clone, Copy)]
enum Method {
    /// One copy between a pinned buffer and a device buffer that both exist already. For a save,
    /// one write of that pinned buffer.
    Limit,
    PerTensor,
    Ours,
}

/// What a trip ends with. It is checked and dropped after the clock stops.
enum Cargo {
    Nothing,
    Tensors(Model),
    Slices(Vec<CudaSlice<u8>>),
    Vectors(Vec<Vec<u8>>),
    Loaded,
    Saved,
}

/// The sizes in bytes of the 160 tensors in GPT-2's file.
fn gpt2() -> Vec<usize> {
    const W: usize = 768;
    let attention = [W, W, 1024 * 1024, W * 3 * W, 3 * W, W * W, W];
    let mlp = [W, W, W * 4 * W, 4 * W, 4 * W * W, W];
    let blocks = [&attention[..], &mlp].concat().repeat(12);
    [&[50257 * W, 1024 * W][..], &blocks, &[W, W]].concat().iter().map(|len| 4 * len).collect()
}

/// One input, in every place that a trip starts from.
struct Input {
    stream: Arc<CudaStream>,
    on_host: Model,
    on_gpu: Model,
    on_pinned: Model,
    lazy: Model,
    file: PathBuf,
    saved: PathBuf,
    _folder: tempfile::TempDir,
    pinned: PinnedHostSlice<u8>,
    flat: CudaSlice<u8>,
}

impl Input {
    fn new(stream: &Arc<CudaStream>, sizes: &[usize]) -> Outcome<Self> {
        let tensor = |(n, &len)| Array1::from_shape_fn(len, |i: usize| (i % 251 + n) as u8).into();
        let on_host: Model = sizes.iter().enumerate().map(tensor).collect();
        let folder = tempfile::tempdir()?;
        let [file, saved] =
            ["in", "out"].map(|name| folder.path().join(name).with_extension("safetensors"));
        on_host.save(Save::new(&file))?;
        let total = sizes.iter().sum();
        // SAFETY: it is filled before it is read.
        let mut pinned = unsafe { stream.context().alloc_pinned_with_flags(total, 0) }?;
        pinned.as_mut_slice()?.fill(1);
        Ok(Self {
            stream: stream.clone(),
            on_gpu: on_host.copy_to("cuda:0")?,
            on_pinned: on_host.copy_to("pinned")?,
            lazy: vec![Tensor::default(); sizes.len()].copy_to("cuda:0")?,
            flat: stream.alloc_zeros(total)?,
            on_host,
            file,
            saved,
            _folder: folder,
            pinned,
        })
    }

    fn carry(&mut self, trip: Trip, method: Method) -> Outcome<Cargo> {
        let cargo = match method {
            Method::Limit => self.bare(trip).map(|()| Cargo::Nothing)?,
            Method::PerTensor => self.per_tensor(trip)?,
            Method::Ours => return self.ours(trip),
        };
        self.stream.synchronize()?;
        Ok(cargo)
    }

    fn bare(&mut self, trip: Trip) -> Outcome {
        match trip {
            Trip::Down | Trip::PinnedDown => {
                self.stream.memcpy_dtoh(&self.flat, &mut self.pinned)?
            }
            Trip::Save => fs::write(&self.saved, self.pinned.as_slice()?)?,
            _ => self.stream.memcpy_htod(&self.pinned, &mut self.flat)?,
        }
        Ok(())
    }

    fn per_tensor(&self, trip: Trip) -> Outcome<Cargo> {
        let stream = &self.stream;
        let up = |model: &Model| {
            let each = model.iter().map(|tensor| Ok(stream.clone_htod(host_bytes(tensor)?)?));
            each.collect::<Outcome<_>>().map(Cargo::Slices)
        };
        let down = || {
            let each =
                self.on_gpu.iter().map(|tensor| Ok(stream.clone_dtoh(&tensor.cuda(stream)?)?));
            each.collect::<Outcome<Vec<_>>>()
        };
        match trip {
            Trip::Up => up(&self.on_host),
            Trip::PinnedUp => up(&self.on_pinned),
            Trip::Down | Trip::PinnedDown => down().map(Cargo::Vectors),
            Trip::Load | Trip::LoadInPlace => {
                // SAFETY: nothing changes the file.
                let mapping = unsafe { memmap2::Mmap::map(&File::open(&self.file)?) }?;
                let stored = SafeTensors::deserialize(&mapping)?;
                let up = |n: usize| Ok(stream.clone_htod(stored.tensor(&n.to_string())?.data())?);
                (0..stored.len()).map(up).collect::<Outcome<_>>().map(Cargo::Slices)
            }
            Trip::Save => {
                let vectors = down()?;
                let views = vectors.iter().enumerate().map(|(n, bytes)| {
                    Ok((n.to_string(), TensorView::new(Dtype::U8, vec![bytes.len()], bytes)?))
                });
                safetensors::serialize_to_file(
                    views.collect::<Outcome<Vec<_>>>()?,
                    None,
                    &self.saved,
                )?;
                Ok(Cargo::Saved)
            }
        }
    }

    fn ours(&mut self, trip: Trip) -> Outcome<Cargo> {
        Ok(match trip {
            Trip::Up => Cargo::Tensors(self.on_host.copy_to("cuda:0")?),
            Trip::Down => Cargo::Tensors(self.on_gpu.copy_to("cpu")?),
            Trip::PinnedUp => Cargo::Tensors(self.on_pinned.copy_to("cuda:0")?),
            Trip::PinnedDown => Cargo::Tensors(self.on_gpu.copy_to("pinned")?),
            Trip::Load => {
                let mut model = self.lazy.clone();
                model.load(&self.file).map(|_| Cargo::Tensors(model))?
            }
            Trip::LoadInPlace => {
                self.on_gpu.load(Load::new(&self.file).in_place()).map(|_| Cargo::Loaded)?
            }
            Trip::Save => {
                self.on_gpu.save(Save::new(&self.saved).sync(false)).map(|()| Cargo::Saved)?
            }
        })
    }

    fn check(&self, cargo: Cargo) -> Outcome {
        let adopt = |slice| Ok(Tensor::try_from(slice)?);
        let mut arrived: Model = match cargo {
            Cargo::Nothing => return Ok(()),
            Cargo::Tensors(tensors) => tensors,
            Cargo::Slices(slices) => slices.into_iter().map(adopt).collect::<Outcome<_>>()?,
            Cargo::Vectors(all) => {
                all.into_iter().map(|bytes| Array1::from(bytes).into()).collect()
            }
            Cargo::Loaded => self.on_gpu.clone(),
            Cargo::Saved => {
                let mut model = self.on_host.clone();
                model.load(&self.saved).map(|_| model)?
            }
        };
        for (n, (arrived, original)) in arrived.to_cpu()?.iter().zip(&self.on_host).enumerate() {
            if host_bytes(arrived)? != host_bytes(original)? {
                return Err(format!("tensor {n} arrived changed").into());
            }
        }
        Ok(())
    }

    /// The median milliseconds of each trip in PyTorch, if `python3` has it and safetensors.
    fn pytorch(&self) -> HashMap<String, f64> {
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("gpu_transfer.py"), &ROUNDS.to_string()]);
        let output = python.args([&self.file, &self.saved]).output().ok();
        let times = output.and_then(|output| serde_json::from_slice(&output.stdout).ok());
        times.unwrap_or_else(|| {
            eprintln!("`python3` cannot run PyTorch with safetensors on this GPU");
            HashMap::new()
        })
    }

    /// Measures the methods in turns, so that a slow spell hits them all.
    fn measure<const N: usize>(
        &mut self,
        gpu: &Gpu,
        trip: Trip,
        methods: [Method; N],
    ) -> Outcome<[Figure; N]> {
        let mut figures = methods.map(|_| Figure::Times(Vec::new()));
        // Round 0 warms up the ring and the page cache, and is the one whose bytes are checked.
        for round in 0..=if gpu.is_strict() { 1 } else { ROUNDS } {
            for turn in (0..N).map(|turn| (turn + round) % N) {
                // Frees that are still queued belong to the turn before.
                self.stream.context().synchronize()?;
                // Every method starts with no memory mapped, and with no file to replace.
                paramtree::get_device("cuda:0")?.release_memory()?;
                let _ = fs::remove_file(&self.saved);
                let start = Instant::now();
                let mut carry = || self.carry(trip, methods[turn]);
                let cargo = match &mut figures[turn] {
                    _ if round == 0 => carry(),
                    Figure::Times(times) if !gpu.is_strict() => {
                        carry().inspect(|_| times.push(start.elapsed()))
                    }
                    figure => {
                        let (cargo, counts) = gpu.counting(carry);
                        *figure = Figure::Counts(counts);
                        cargo
                    }
                };
                let cargo = cargo?;
                if round == 0 {
                    self.check(cargo)?;
                }
            }
        }
        Ok(figures)
    }
}

fn host_bytes(tensor: &Tensor<u8, Ix1>) -> Outcome<&[u8]> {
    Ok(tensor.view()?.to_slice().ok_or("a tensor is contiguous")?)
}

/// A stand-in's times would say nothing about a GPU, so it gets counts.
enum Figure {
    Times(Vec<Duration>),
    Counts(Counts),
}

impl Figure {
    /// The lowest, the median and the highest time.
    fn milliseconds(&self) -> Option<[f64; 3]> {
        let Self::Times(times) = self else { return None };
        let mut times = times.clone();
        times.sort();
        Some([0, times.len() / 2, times.len() - 1].map(|n| times[n].as_secs_f64() * 1e3))
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.milliseconds()) {
            (Self::Counts(counts), _) => {
                write!(f, "{} / {} / {}", counts.allocs, counts.copies(), counts.waits)
            }
            (_, Some([low, median, high])) => write!(f, "{median:.1} ({low:.1} to {high:.1})"),
            (_, None) => Ok(()),
        }
    }
}

/// Prints each trip in full, and adds its line to `summary`.
fn compare(gpu: &Gpu, input: &mut Input, title: &str, summary: &mut String) -> Outcome {
    let pytorch = if gpu.is_strict() { HashMap::new() } else { input.pytorch() };
    println!("| Trip | Bare limit | cudarc per tensor | paramtree |\n|---|--:|--:|--:|");
    for trip in TRIPS {
        let figures = input.measure(gpu, trip, [Method::Limit, Method::PerTensor, Method::Ours])?;
        println!("| {trip:?} | {} | {} | {} |", figures[0], figures[1], figures[2]);
        if let [Some([_, limit, _]), Some([_, each, _]), Some([_, ours, _])] =
            figures.each_ref().map(Figure::milliseconds)
        {
            let (speed, share) = (input.flat.len() as f64 / ours / 1e6, 100.0 * limit / ours);
            let pytorch =
                pytorch.get(&format!("{trip:?}")).map(|time| format!("{:.1}", time / ours));
            write!(summary, "| {title} | {trip:?} | {ours:.1} | {speed:.1} | {share:.0}% |")?;
            writeln!(summary, " {:.1} | {} |", each / ours, pytorch.unwrap_or_default())?;
        }
    }
    Ok(())
}

fn sweep(gpu: &Gpu, input: &mut Input) -> Outcome {
    let cores = std::thread::available_parallelism()?.get();
    let mut threads = [4, 8, 16, 64].map(|threads| cores.min(threads)).to_vec();
    threads.dedup();
    println!(
        "\n| Trip | Threads |{}",
        CHUNK_MIB.map(|mib| format!(" {mib} MiB chunks |")).concat()
    );
    println!("|---|--:|{}", "--:|".repeat(CHUNK_MIB.len()));
    for trip in [Trip::Up, Trip::Down, Trip::Load] {
        for &threads in &threads {
            print!("| {trip:?} | {threads} |");
            for mib in CHUNK_MIB {
                Tuning::new().threads(threads).chunk_bytes(mib << 20).apply();
                print!(" {} |", input.measure(gpu, trip, [Method::Ours])?[0]);
            }
            println!();
        }
    }
    Tuning::new().apply();
    Ok(())
}

fn main() -> Outcome {
    let has = |wanted| std::env::args().any(|argument| argument == wanted);
    // `cargo test --all-targets` starts this too, without the flag.
    if !has("--bench") {
        return Ok(());
    }
    let gpu = Gpu::open_real_if_any();
    paramtree::get_device("cuda:0")?;
    let (stream, mut summary) = (CudaContext::new(0)?.default_stream(), String::new());
    match gpu.is_strict() {
        true => println!("This is a stand-in driver. Cells are allocations / copies / waits."),
        false => {
            println!("Cells are milliseconds: the median of {ROUNDS} rounds, and their range.")
        }
    }
    for (title, sizes) in [("GPT-2, 548 MB", gpt2()), ("10,000 of 4 KiB", vec![4096; 10_000])] {
        println!("\n## {title}\n");
        let mut input = Input::new(&stream, &sizes)?;
        compare(gpu, &mut input, title, &mut summary)?;
        if has("sweep") {
            sweep(gpu, &mut input)?;
        }
    }
    if !summary.is_empty() {
        println!("\n## {}\n", stream.context().name()?);
        println!("| Input | Trip | ms | GB/s | Of the limit | Times cudarc | Times PyTorch |");
        print!("|---|---|--:|--:|--:|--:|--:|\n{summary}");
    }
    Ok(())
}
