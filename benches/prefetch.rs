//! Prefetching against moving each layer when it is needed, with compute as long as the transfer.
//!
//! `cargo bench --bench prefetch [-- DEVICE [LAYER_SIZE]]`

use std::hint::black_box;
use std::time::Instant;

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{ByteSize, Device, DeviceResident, Prefetch, Result, Tensor, Tuning, get_device};

const LAYERS: usize = 32;
const ROUNDS: usize = 11;

type Layer = Tensor<u8, Ix1>;

/// A fixed amount of work for one core, which takes longer if a copy gets in its way.
#[inline(never)]
fn compute(steps: u64) {
    (0..steps).fold(1_u64, |x, step| black_box(x.wrapping_mul(31).wrapping_add(step)));
}

/// The seconds that `work` takes for each layer.
fn per_layer(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() / LAYERS as f64)
}

fn computing(steps: u64) -> Result<f64> {
    per_layer(|| {
        (0..LAYERS).for_each(|_| compute(steps));
        Ok(())
    })
}

/// The steps of compute that take `seconds`.
fn steps_for(seconds: f64) -> Result<u64> {
    const TRIAL: u64 = 1 << 20;
    Ok((seconds / computing(TRIAL)? * TRIAL as f64) as u64)
}

/// Touches and frees more memory than a pass will use. A virtual machine's host takes back pages
/// that lie free, and fetching them again costs ten times as much as copying to them.
fn warm_free_memory(layers: &[Layer]) -> Result<()> {
    Layer::zeros(3 * LAYERS * layers[0].len()).map(drop)
}

fn on_demand(layers: &[Layer], device: Device, steps: u64) -> Result<f64> {
    warm_free_memory(layers)?;
    per_layer(|| {
        layers.iter().try_for_each(|layer| layer.copy_to(device).map(|_in_use| compute(steps)))
    })
}

fn prefetched(layers: &[Layer], device: Device, steps: u64, window: usize) -> Result<f64> {
    warm_free_memory(layers)?;
    let mut stream = Prefetch::new(device)?.window(window).layers(layers)?;
    per_layer(|| stream.try_for_each(|layer| layer.map(|_in_use| compute(steps))))
}

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1).filter(|arg| !arg.starts_with("--"));
    let device = get_device(args.next().as_deref().unwrap_or("native:1"))?;
    let size: ByteSize = args.next().as_deref().unwrap_or("32MiB").parse()?;
    // One core computes and one copies, so both ways need the same work for a transfer.
    Tuning::new().threads(1).apply();
    let layer = |n| Array1::from_elem(size.bytes() as usize, n as u8 + 1).into();
    let layers: Vec<Layer> = (0..LAYERS).map(layer).collect();

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        // The machine's speed drifts, so each round matches the compute to its own transfers.
        let transfer = on_demand(&layers, device, 0)?;
        let steps = steps_for(transfer)?;
        let plain = on_demand(&layers, device, steps)?;
        let (two, three) =
            (prefetched(&layers, device, steps, 2)?, prefetched(&layers, device, steps, 3)?);

        // A window of 1 reuses memory too, and overlaps nothing.
        let reusing = prefetched(&layers, device, 0, 1)?;
        let fewer = steps_for(reusing)?;
        let overlap =
            prefetched(&layers, device, fewer, 1)? / prefetched(&layers, device, fewer, 2)?;
        let [transfer, compute, reusing] = [transfer, computing(steps)?, reusing].map(|s| s * 1e3);
        rounds.push([transfer, compute, plain * 1e3, plain / two, plain / three, reusing, overlap]);
    }

    println!("{LAYERS} layers of {size} to {device}; the median and range of {ROUNDS} rounds");
    let labels = [
        "transfer, ms",
        "compute, ms",
        "moved when needed, ms",
        "speed-up, window 2",
        "speed-up, window 3",
        "transfer, window 1, ms",
        "window 2 against 1",
    ];
    for (column, label) in labels.iter().enumerate() {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        let [least, median, most] = [0, ROUNDS / 2, ROUNDS - 1].map(|round| rounds[round][column]);
        println!("{label:22} {median:7.2}  ({least:.2} to {most:.2})");
    }
    Ok(())
}
