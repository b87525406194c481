//! How many bytes each device holds, and how many it may.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{holes, lock};
use crate::device::Device;
use crate::error::{Bytes, Result, bail};

static ACCOUNTS: Mutex<BTreeMap<Device, Account>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Account {
    used: u64,
    limit: Option<u64>,
}

fn with_account<T>(device: Device, use_it: impl FnOnce(&mut Account) -> T) -> T {
    use_it(lock(&ACCOUNTS).entry(device.memory()).or_default())
}

impl Device {
    /// The bytes that tensors hold in this device's memory, under any of its names.
    ///
    /// A tensor that the library allocated counts as its size rounded up to 256 bytes. Small ones
    /// that were moved or loaded together share a slab. The room that dropped ones leave there
    /// counts until it goes back to the system, or a later tensor takes it.
    pub fn allocated_bytes(self) -> u64 {
        holes::release_pages(self.memory());
        with_account(self, |account| account.used)
    }

    /// Caps [`allocated_bytes`](Self::allocated_bytes) for the whole process, or lifts the cap.
    ///
    /// An allocation past it is an [`OutOfMemory`](crate::ErrorKind::OutOfMemory) error, so
    /// `native:N` devices can rehearse a multi-GPU job on a laptop.
    pub fn set_memory_limit(self, limit: Option<u64>) {
        with_account(self, |account| account.limit = limit);
    }
}

/// The device's limit and the room left under it, if it has one.
pub(crate) fn limit_and_room(device: Device) -> Option<(u64, u64)> {
    with_account(device, |a| a.limit.map(|limit| (limit, limit.saturating_sub(a.used))))
}

/// Bytes on a device's account, given back when dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    device: Device,
    bytes: AtomicU64,
}

impl Charge {
    pub fn new(device: Device, bytes: u64) -> Result<Self> {
        with_account(device, |Account { used, limit }| {
            match (used.checked_add(bytes), *limit) {
                (Some(sum), Some(limit)) if sum > limit => bail!(
                    OutOfMemory,
                    "{} of its limit of {} is in use",
                    Bytes(*used),
                    Bytes(limit)
                ),
                (Some(sum), _) => *used = sum,
                (None, _) => bail!(OutOfMemory, "no device is that large"),
            }
            Ok(Self { device, bytes: bytes.into() })
        })
    }

    /// Counts memory whatever the limit, such as memory that exists already.
    pub fn unlimited(device: Device, bytes: u64) -> Self {
        with_account(device, |account| account.used += bytes);
        Self { device, bytes: bytes.into() }
    }

    /// Moves `bytes` of this charge to one of their own.
    pub fn split_off(&self, bytes: usize) -> Self {
        self.bytes.fetch_sub(bytes as u64, Relaxed);
        Self { device: self.device, bytes: AtomicU64::new(bytes as u64) }
    }

    pub fn give_back(&self, bytes: usize) {
        drop(self.split_off(bytes));
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The device's memory, under its one name.
    pub fn memory(&self) -> Device {
        self.device.memory()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        with_account(self.device, |account| account.used -= self.bytes());
    }
}
