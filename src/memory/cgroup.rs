//! The memory limits that Linux's control groups put on this process: a container's, a batch job's
//! or a service's. `/proc/meminfo` describes the whole machine, and knows nothing of them.

use std::fs;
use std::path::Path;

/// Where one version of control groups keeps its figures.
struct Version {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The rows of `memory.stat` that count cached files. They are part of the usage, but the kernel
    /// drops them to make room, and reading one checkpoint can fill a group with them.
    cache: [&'static str; 2],
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// Each limit on the process's own group or on one above it, and the room left under that limit.
pub(super) fn limits_and_room(root: &Path) -> Vec<(u64, u64)> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for (version, group) in groups.lines().filter_map(memory_group) {
        // A container may see its own group at the top, and no folder at the path that it is told.
        let folders = group.ancestors().map(|group| root.join(version.mount).join(group));
        limits.extend(folders.filter_map(|folder| version.limit_and_room(&folder)));
    }
    limits
}

/// Reads a line such as `0::/job/step` or `4:memory:/docker/f00`.
fn memory_group(line: &str) -> Option<(&'static Version, &Path)> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let version = match controllers {
        "" => &V2,
        _ if controllers.split(',').any(|name| name == "memory") => &V1,
        _ => return None,
    };
    Some((version, Path::new(path.trim_start_matches('/'))))
}

impl Version {
    fn limit_and_room(&self, folder: &Path) -> Option<(u64, u64)> {
        let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let number = |text: &str| text.trim().parse::<u64>().ok();
        // A group with no limit says `max`, or a number beyond any machine.
        let limit = number(&read(self.limit))?;
        let usage = number(&read(self.usage)).unwrap_or(0);
        let stat = read("memory.stat");
        let rows = stat.lines().filter_map(|line| line.split_once(' '));
        let cache = rows.filter(|(name, _)| self.cache.contains(name));
        let used = cache.filter_map(|(_, bytes)| number(bytes)).fold(usage, u64::saturating_sub);
        Some((limit, limit.saturating_sub(used)))
    }
}
