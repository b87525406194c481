//! Describing devices.

use std::path::Path;

use super::registry::{self, Location};
use super::{cgroup, cuda, holes, is_pageable, ledger};
use crate::device::{Device, Vendor};
use crate::error::Result;

/// A device's name, maker and memory at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    device: Device,
    name: String,
    vendor: Option<Vendor>,
    total: Option<u64>,
    free: Option<u64>,
    software: bool,
}

/// Lists the CPU and then every accelerator. With no driver, that is the CPU alone.
///
/// ```
/// for info in paramtree::list_devices()? {
///     println!("{} {} {:?}", info.device(), info.name(), info.free_bytes());
/// }
/// # Ok::<(), paramtree::Error>(())
/// ```
pub fn list_devices() -> Result<Vec<DeviceInfo>> {
    [Device::CPU].into_iter().chain(registry::accelerators()).map(Device::info).collect()
}

impl Device {
    /// Describes this device. A [memory limit](Self::set_memory_limit) caps both of its sizes, and
    /// on the host so does a container's.
    pub fn info(self) -> Result<DeviceInfo> {
        let location = registry::locate(self)?;
        self.release_memory()?;
        let info = match &location {
            Location::Host | Location::Pinned => Ok(host_info(Path::new("/"))),
            Location::Cuda(ordinal) => cuda::info(*ordinal),
            Location::Backend(card) => card.info(),
        };
        let mut info = info.map_err(|error| error.context(format_args!("cannot query {self}")))?;
        info.device = self;
        info.software = location.is_software();
        info.vendor = self.vendor().ok().map(|(vendor, _)| vendor);
        Ok(ledger::limit_and_room(self).into_iter().fold(info, DeviceInfo::capped))
    }

    /// Gives the system all the memory that dropped tensors had on this device. It waits for the
    /// work that was queued on them.
    ///
    /// Without it, a GPU keeps up to 256 MiB for the next tensors, and `pinned` memory is freed a
    /// moment after the drop.
    pub fn release_memory(self) -> Result<()> {
        holes::release_pages(self.memory());
        let released = if is_pageable(self) { Ok(()) } else { cuda::release_all(self) };
        released.map_err(|error| error.context(format_args!("cannot release memory on {self}")))
    }
}

impl DeviceInfo {
    /// Starts a description, for [`Backend::info`](crate::backend::Backend::info). The library
    /// fills in the device and the vendor.
    pub fn new(name: impl Into<String>) -> Self {
        let (device, name) = (Device::CPU, name.into());
        Self { device, name, vendor: None, total: None, free: None, software: false }
    }

    /// Adds the size of the memory, and how much of it is free.
    #[must_use]
    pub fn with_memory(self, total_bytes: u64, free_bytes: u64) -> Self {
        Self { total: Some(total_bytes), free: Some(free_bytes), ..self }
    }

    /// The device described.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Who makes it. The host has none.
    pub fn vendor(&self) -> Option<Vendor> {
        self.vendor
    }

    /// Whether it is an accelerator that the CPU emulates, such as Mesa's lavapipe.
    pub fn is_software(&self) -> bool {
        self.software
    }

    /// The size of its memory, where the system tells.
    pub fn total_bytes(&self) -> Option<u64> {
        self.total
    }

    /// How much of its memory can still be allocated, where the system tells.
    pub fn free_bytes(&self) -> Option<u64> {
        self.free
    }

    fn capped(self, (limit, room): (u64, u64)) -> Self {
        let total = self.total.map_or(limit, |total| total.min(limit));
        let free = self.free.map_or(room, |free| free.min(room));
        self.with_memory(total, free)
    }
}

/// Linux tells these things in files. Elsewhere the files are absent, and the sizes stay unknown.
fn host_info(root: &Path) -> DeviceInfo {
    let field = |file: &str, name: &str| {
        let text = std::fs::read_to_string(root.join(file)).ok()?;
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let bytes = |name| {
        let kib: u64 = field("proc/meminfo", name)?.strip_suffix(" kB")?.parse().ok()?;
        kib.checked_mul(1024)
    };
    let name = field("proc/cpuinfo", "model name").unwrap_or_else(|| "CPU".into());
    let (total, free) = (bytes("MemTotal"), bytes("MemAvailable"));
    let machine = DeviceInfo { total, free, ..DeviceInfo::new(name) };
    cgroup::limits_and_room(root).into_iter().fold(machine, DeviceInfo::capped)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The total and the free bytes of a machine with 9000 KiB, 8000 of them free, and these files.
    fn sizes(groups: &str, files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("proc/meminfo".into(), "MemTotal: 9000 kB\nMemAvailable: 8000 kB");
        write("proc/self/cgroup".into(), groups);
        files.iter().for_each(|(path, text)| write(format!("sys/fs/cgroup/{path}"), text));
        let info = host_info(root.path());
        (info.total.unwrap(), info.free.unwrap())
    }

    #[test]
    fn a_container_caps_both_sizes_and_its_page_cache_is_free() {
        let stat = "anon 300\nfile 650\nshmem 50\ninactive_file 400\nactive_file 200";
        let v2 = [("memory.max", "1000"), ("memory.current", "950"), ("memory.stat", stat)];
        assert_eq!(sizes("0::/", &v2), (1000, 650));

        // Docker names the host's path, and mounts that group at the top.
        let v1 = [
            ("memory/memory.limit_in_bytes", "1000"),
            ("memory/memory.usage_in_bytes", "950"),
            ("memory/memory.stat", "active_file 1\ntotal_inactive_file 400\ntotal_active_file 200"),
        ];
        assert_eq!(sizes("5:cpu:/other\n4:blkio,memory:/docker/f00\n0::/", &v1), (1000, 650));
    }

    #[test]
    fn each_group_above_the_process_counts() {
        let files = [
            ("job/memory.max", "5000"),
            ("job/memory.current", "4900"),
            ("job/step:0/memory.max", "1000"),
            ("job/step:0/memory.current", "200"),
            ("job/step:0/task/memory.max", "max"),
            ("other/memory.max", "10"),
        ];
        assert_eq!(sizes("0::/job/step:0/task", &files), (1000, 100));
    }

    #[test]
    fn no_limit_leaves_the_machines_sizes() {
        let files =
            [("memory/memory.limit_in_bytes", "9223372036854771712"), ("memory.max", "max")];
        for groups in ["4:memory:/\n0::/", "", "nonsense"] {
            assert_eq!(sizes(groups, &files), (9000 << 10, 8000 << 10));
        }
    }
}
