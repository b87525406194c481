//! A random tree keeps every bit and tie through a random series of moves, copies and checkpoints.

use std::path::Path;

use paramtree::{AnyTensor, DeviceResident, Load, Save, StateDict, ToDeviceVisitor, Tuning};
use paramtree::{Prefetch, convert, get_device};

use crate::gpu::{Outcome, Setup};
use crate::random::{Random, for_seeds};
use crate::sample::{Recipe, Sample};
use crate::{HOST, HOST_AND_GPUS, MIB, NAMES};

const STEPS: usize = 8;

struct Journey<'a> {
    recipe: Recipe,
    sample: Sample,
    random: Random,
    devices: &'a [&'a str],
    folder: &'a Path,
}

fn travel(seed: u64, devices: &[&str]) -> Outcome {
    let (mut random, folder) = (Random(!seed), tempfile::tempdir()?);
    let recipe = Recipe { seed, for_numpy: random.one_in(2), large: true };
    let sample = recipe.filled()?;
    let mut journey = Journey { recipe, sample, random, devices, folder: folder.path() };
    for _ in 0..STEPS {
        journey.step()?;
        journey.sample.assert_whole();
    }
    Ok(())
}

impl Journey<'_> {
    fn step(&mut self) -> Outcome {
        let device = get_device(self.random.pick(self.devices))?;
        let tree = &mut self.sample.tree;
        match self.random.below(9) {
            0 => tree.to_device(device).map(drop)?,
            1 => tree.accept_mut(&mut ToDeviceVisitor::new(device)?.incremental())?,
            2 => *tree = (*tree).copy_to(device)?,
            3 => {
                for part in tree {
                    part.to_device(self.random.pick(self.devices))?;
                }
                return Ok(());
            }
            4 => {
                // Writes to a copy must not reach the original.
                let mut zeros = (*tree).deep_clone()?;
                zeros.for_each_leaf_mut(|_, mut leaf| {
                    leaf.assign(AnyTensor::zeros(leaf.dtype(), leaf.shape())?)
                })?;
                // A stream fills the memory of the value before.
                let layers = [&zeros, &self.sample.tree];
                let streamed = Prefetch::new(device)?.window(1).layers(layers)?.nth(1);
                self.sample.with_tree(streamed.unwrap()?).assert_whole();
                return Ok(());
            }
            kind => {
                let load = if kind == 5 { tree.state_dict()?.into() } else { self.save()? };
                self.sample = self.recipe.blank()?;
                let load = if self.random.one_in(4) { Load::in_place(load) } else { load };
                self.sample.tree.to_device(device)?.load(load.exact())?;
            }
        }
        self.sample.assert_on(device);
        Ok(())
    }

    /// Saves the tree, and gives one of the ways to get it back.
    fn save(&mut self) -> Outcome<Load> {
        let (path, save) = self.target();
        self.sample.tree.save(save)?;
        Ok(match self.random.below(4) {
            0 => StateDict::read(&path)?.into(),
            1 => {
                let (converted, save) = self.target();
                convert(&path, save.atomic(true))?;
                converted.into()
            }
            _ => path.into(),
        })
    }

    /// Paths repeat, so each layout comes to replace the others.
    fn target(&mut self) -> (std::path::PathBuf, Save) {
        let name = self.random.pick(&NAMES[..if self.recipe.for_numpy { 3 } else { 2 }]);
        let path = self.folder.join(name);
        let mut save = Save::new(&path).sync(false).atomic(!self.random.one_in(4));
        if !name.ends_with("npz") && self.random.one_in(2) {
            save = save.max_shard_bytes(self.random.pick(&[1, 500, MIB as u64]));
        }
        (path, save)
    }
}

#[test]
fn on_host_devices() -> Outcome {
    for_seeds(100, |seed| travel(seed, HOST))
}

#[test]
fn on_gpus_with_any_tuning() {
    for setup in [Setup::new().gpus(2).alone(), Setup::new().no_peer().no_pools()] {
        setup.run(|_| {
            for_seeds(50, |seed| {
                let mut random = Random(seed);
                let tuning = Tuning::new().chunk_bytes(random.pick(&[MIB, 4 * MIB]));
                tuning.threads(1 + random.below(4)).ring_buffers(1 + random.below(3)).apply();
                travel(seed, HOST_AND_GPUS)?;
                for &name in HOST_AND_GPUS {
                    assert_eq!(get_device(name)?.allocated_bytes(), 0, "on {name}");
                }
                Ok(())
            })
        });
    }
}
