//! Many threads move, read, save and drop trees that share memory and nodes.

use std::sync::Mutex;
use std::thread;

use paramtree::{DeviceResident, Save, Tuning, get_device};

use crate::gpu::{Outcome, Setup};
use crate::random::{Random, for_seeds};
use crate::sample::{Recipe, Sample};
use crate::{HOST, HOST_AND_GPUS, MIB};

const THREADS: u64 = 8;
const STEPS: usize = 25;

/// A clone shares its tensors' memory and its `Shared` nodes with the one that stays on the shelf.
type Shelf = [Mutex<(Recipe, Sample)>; 3];

fn crowd(seed: u64, devices: &[&str]) -> Outcome {
    let stock = |n| {
        let recipe = Recipe { large: n == 0, ..Recipe::small(3 * seed + n) };
        Mutex::new((recipe, recipe.filled().unwrap()))
    };
    let (shelf, folder) = ([0, 1, 2].map(stock), tempfile::tempdir()?);
    thread::scope(|scope| {
        for thread in 0..THREADS {
            let (shelf, folder) = (&shelf, folder.path());
            let mut random = Random(seed * THREADS + thread);
            scope.spawn(move || {
                (0..STEPS).try_for_each(|_| step(shelf, &mut random, devices, folder)).unwrap();
            });
        }
    });
    Ok(())
}

fn step(shelf: &Shelf, random: &mut Random, devices: &[&str], folder: &std::path::Path) -> Outcome {
    let (place, device) = (random.below(shelf.len()), random.pick(devices));
    let (recipe, mut sample) = shelf[place].lock().unwrap().clone();
    match random.below(4) {
        0 => sample.tree = sample.tree.copy_to(device)?,
        1 => {
            // Any thread's save to this path holds the same values.
            let path = folder.join(format!("{place}.safetensors"));
            sample.tree.save(Save::new(&path).sync(false))?;
            sample = recipe.blank()?;
            sample.tree.to_device(device)?.load(&path)?;
        }
        _ => sample.tree.to_device(device).map(drop)?,
    }
    sample.assert_whole();
    // What was there is dropped by a thread that did not make it.
    let _earlier = std::mem::replace(&mut shelf[place].lock().unwrap().1, sample);
    Ok(())
}

#[test]
fn on_host_devices() -> Outcome {
    for_seeds(6, |seed| crowd(seed, HOST))
}

#[test]
fn on_gpus_with_fewer_ring_buffers_than_threads() {
    Setup::new().gpus(2).alone().run(|_| {
        Tuning::new().chunk_bytes(MIB).ring_buffers(2).apply();
        for_seeds(6, |seed| crowd(seed, HOST_AND_GPUS))?;
        for &name in HOST_AND_GPUS {
            assert_eq!(get_device(name)?.allocated_bytes(), 0, "on {name}");
        }
        Ok(())
    });
}
