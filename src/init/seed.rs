//! Each device's seed, and how many calls have drawn from it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, Mutex};

use super::random::key_of_call;
use crate::device::Device;
use crate::memory::lock;

/// `RandomState` takes its keys from the operating system, so each run starts with another seed.
static SEEDS: LazyLock<Mutex<Seeds>> =
    LazyLock::new(|| Mutex::new(Seeds::everywhere(RandomState::new().hash_one(0))));

#[derive(Clone, Copy, PartialEq)]
struct Generator {
    seed: u64,
    calls: u64,
}

#[derive(Clone, PartialEq)]
struct Seeds {
    /// One for all devices. With a count for each, two layers on two GPUs would be the same.
    common: Generator,
    /// The memories that were seeded one by one since.
    own: BTreeMap<Device, Generator>,
}

impl Seeds {
    fn everywhere(seed: u64) -> Self {
        Self { common: Generator { seed, calls: 0 }, own: BTreeMap::new() }
    }

    fn of(&self, device: Device) -> Generator {
        self.own.get(&device.memory()).copied().unwrap_or(self.common)
    }
}

/// One call's share of the generators. It keeps to them, whatever other threads seed meanwhile.
pub(super) struct Draw {
    before: Seeds,
    after: Seeds,
}

impl Draw {
    /// Counts one call on each generator that serves any of `devices`.
    pub(super) fn take(devices: impl Iterator<Item = Device>) -> Self {
        let mut seeds = lock(&SEEDS);
        let before = seeds.clone();
        for device in devices {
            let Seeds { common, own } = &mut *seeds;
            own.get_mut(&device.memory()).unwrap_or(common).calls = before.of(device).calls + 1;
        }
        Self { before, after: seeds.clone() }
    }

    /// The key of the random numbers for `device`.
    pub(super) fn key(&self, device: Device) -> u64 {
        let Generator { seed, calls } = self.before.of(device);
        key_of_call(seed, calls)
    }

    /// Takes a failed call back, so that a retry draws the same. After another thread's call or
    /// seed it is too late for that.
    pub(super) fn undo(self) {
        let mut seeds = lock(&SEEDS);
        if *seeds == self.after {
            *seeds = self.before;
        }
    }
}

/// Seeds the [ambient](Device::ambient) device, for all threads. It starts no driver.
///
/// Names of one memory, such as `cuda:1` and `@cupy:1`, have one seed.
pub fn manual_seed(seed: u64) {
    lock(&SEEDS).own.insert(Device::ambient().memory(), Generator { seed, calls: 0 });
}

/// Seeds every device, whether or not it is in use yet. It starts no driver.
///
/// ```
/// use paramtree::{Device, init, manual_seed, manual_seed_all};
///
/// manual_seed_all(1);
/// manual_seed(2);
/// assert_eq!(init::seed(Device::CPU), 2);
/// assert_eq!(init::seed("cuda:3".parse()?), 1);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub fn manual_seed_all(seed: u64) {
    *lock(&SEEDS) = Seeds::everywhere(seed);
}

/// The seed of the latest call that covered `device`.
///
/// Until there is one, all devices have a seed that is new in each run. Log it, and
/// [`manual_seed_all`] with that number repeats the run.
pub fn seed(device: Device) -> u64 {
    lock(&SEEDS).of(device).seed
}
