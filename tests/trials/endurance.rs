//! Memory stays flat over 10,000 round trips, for which `--nocapture` shows the figures, and over
//! many reads of which little is kept.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, Param, Save, Shared, StateDict, Tensor, Tuning, cudarc};

use crate::gpu::{Gpu, Outcome, Setup};
use crate::{KIB, MIB, NAMES, process};

const WARM_UP: u32 = 300;
const TRIPS: u32 = 10_000;

static HEAP: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        let start = unsafe { System.alloc(layout) };
        HEAP.fetch_add(if start.is_null() { 0 } else { layout.size() }, Relaxed);
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` had the pointer from `System`.
        unsafe { System.dealloc(start, layout) }
    }
}

#[derive(DeviceResident)]
struct Model {
    embed: Shared<Param<f32, Ix1>>,
    head: Shared<Param<f32, Ix1>>,
    buffer: Tensor<u8, Ix1>,
    #[resident(persistent)]
    trip: u32,
}

impl Model {
    fn with(embed: Param<f32, Ix1>, buffer: Tensor<u8, Ix1>, trip: u32) -> Self {
        let embed = Shared::new(embed);
        Self { head: embed.clone(), embed, buffer, trip }
    }
}

#[derive(Debug)]
struct Usage {
    heap: usize,
    resident: usize,
    /// Open files, and the driver's allocations, events and streams.
    handles: [u64; 4],
}

impl Usage {
    fn now(gpu: &Gpu) -> Self {
        let [allocations, events, streams] =
            ["live_allocations", "live_events", "live_streams"].map(|name| gpu.counter(name));
        let handles = [process::open_files() as u64, allocations, events, streams];
        Self { heap: HEAP.load(Relaxed), resident: process::size("VmRSS"), handles }
    }
}

#[test]
fn ten_thousand_round_trips_leave_memory_flat() {
    Setup::new().own_stand_in().alone().run(|gpu| {
        // A ring that may still grow would do so at a moment that depends on timing.
        Tuning::new().threads(2).ring_buffers(1).apply();
        let (folder, context) = (tempfile::tempdir()?, cudarc::driver::CudaContext::new(0)?);
        let trip = |trip: u32| -> Outcome {
            // Now and then a tensor is large enough for huge pages and threads.
            let len = if trip.is_multiple_of(100) { 3 * MIB } else { 300 };
            let (embed, buffer) = (Array1::from_elem(64, trip as f32), vec![trip as u8; len]);
            let mut model = Model::with(embed.into(), Array1::from(buffer.clone()).into(), trip);
            model.to_device("cuda:0")?.buffer.cuda(&context.new_stream()?)?;
            let path = folder.path().join(NAMES[trip as usize % NAMES.len()]);
            model.to_device("native:1")?.save(Save::new(&path).sync(false))?;

            let mut back = Model::with(Param::default(), Tensor::default(), 0);
            back.load(&path)?;
            assert!(back.trip == trip && back.buffer.to_bytes()? == buffer);
            assert_eq!(back.head.read().view()?[63], trip as f32);
            Ok(())
        };
        (0..WARM_UP).try_for_each(trip)?;
        let before = Usage::now(gpu);
        (WARM_UP..WARM_UP + TRIPS).try_for_each(trip)?;
        let after = Usage::now(gpu);
        println!("before: {before:?}\nafter:  {after:?}");

        assert_eq!(after.handles, before.handles);
        assert!(after.heap < before.heap + KIB, "{before:?} became {after:?}");
        // The system's allocator keeps some of what is freed. The large trips alone move 900 MiB.
        assert!(after.resident < before.resident + 16 * MIB, "{before:?} became {after:?}");
        Ok(())
    });
}

#[test]
fn resident_memory_follows_the_tensors_that_are_kept() {
    Setup::new().gpus(0).alone().run(|_| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("small.safetensors");
        let tensor = |n: usize| Tensor::from(Array1::from(vec![n as u8; 4000]));
        (0..1000).map(tensor).collect::<Vec<_>>().save(&path)?;
        let before = process::size("VmRSS");
        let mut kept = Vec::new();
        // Each read is dropped before the next, and then fifty are dropped with no call after them.
        for at_once in [[1; 200].as_slice(), &[50]].concat() {
            let reads = (0..at_once).map(|_| StateDict::read(&path));
            for read in reads.collect::<Result<Vec<_>, _>>()? {
                kept.push(read[(kept.len() * 3).to_string().as_str()].clone());
            }
            let held = process::size("VmRSS").saturating_sub(before);
            assert!(held < 48 * MIB, "{held} bytes for {} tensors", kept.len());
        }
        for (n, tensor) in kept.iter().enumerate() {
            assert!(tensor.to_bytes()? == [(n * 3) as u8; 4000], "tensor {n} changed");
        }
        Ok(())
    });
}
