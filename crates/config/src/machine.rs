//! The host's cores and memory, within the process's cgroup limits.

use std::path::Path;

use cpu::Topology;
use ops::{Result, error};
use sysinfo::System;

const MAX_THREADS: usize = 1024;

/// `TOKENMILL_THREADS`, or the performance cores that the affinity mask and the cgroup's quota allow.
pub fn threads() -> Result<usize> {
    let text = std::env::var("TOKENMILL_THREADS").unwrap_or_default();
    if text.is_empty() {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        let useful = Topology::of_this_thread().useful_threads();
        return Ok(allowed.min(useful.unwrap_or(allowed)));
    }
    match text.parse() {
        Ok(count) if (1..=MAX_THREADS).contains(&count) => Ok(count),
        _ => Err(error!(
            "bad-flag",
            "TOKENMILL_THREADS is {text:?}, but must be a number from 1 to {MAX_THREADS}"
        )),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    pub total: u64,
    /// Includes page cache that can be reclaimed.
    pub available: u64,
}

impl HostMemory {
    pub fn measure() -> Self {
        let mut system = System::new();
        system.refresh_memory();
        let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self {
            total: system.total_memory(),
            available: system.available_memory(),
        }
        .within_cgroups(&memberships, Path::new("/sys/fs/cgroup"))
    }

    /// Applies the limit of the process's cgroup and of each above it. (`sysinfo` reads only the
    /// root's.)
    fn within_cgroups(mut self, memberships: &str, root: &Path) -> Self {
        for membership in memberships.lines() {
            let fields: Vec<_> = membership.splitn(3, ':').collect();
            let (version, path) = match fields[..] {
                [_, "", path] => (&CGROUP_V2, path),
                [_, "memory", path] => (&CGROUP_V1, path),
                _ => continue,
            };
            let mount = root.join(version.mount);
            for group in Path::new(path.trim_start_matches('/')).ancestors() {
                if let Some(cgroup) = version.memory(&mount.join(group)) {
                    self.total = self.total.min(cgroup.total);
                    self.available = self.available.min(cgroup.available);
                }
            }
        }
        self
    }
}

/// Where a version of cgroups keeps the memory controller's files.
struct CgroupVersion {
    mount: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    stat_prefix: &'static str,
}

const CGROUP_V1: CgroupVersion = CgroupVersion {
    mount: "memory",
    limit_file: "memory.limit_in_bytes",
    usage_file: "memory.usage_in_bytes",
    stat_prefix: "total_",
};

const CGROUP_V2: CgroupVersion = CgroupVersion {
    mount: "",
    limit_file: "memory.max",
    usage_file: "memory.current",
    stat_prefix: "",
};

impl CgroupVersion {
    /// `None` if the cgroup has no limit.
    fn memory(&self, group: &Path) -> Option<HostMemory> {
        let read = |file: &str| std::fs::read_to_string(group.join(file)).unwrap_or_default();
        let read_number = |file: &str| read(file).trim().parse::<u64>().ok();
        let limits = [self.limit_file, "memory.high"];
        let limit = limits.into_iter().filter_map(read_number).min()?;
        let stat = read("memory.stat");
        let stat_bytes = |key: &str| {
            let value = stat.lines().find_map(|line| {
                let value = line.strip_prefix(self.stat_prefix)?.strip_prefix(key)?;
                value.trim().parse::<u64>().ok()
            });
            value.unwrap_or(0)
        };
        let reclaimable = stat_bytes("active_file") + stat_bytes("inactive_file");
        let usage = read_number(self.usage_file).unwrap_or(0);
        let used = usage.saturating_sub(reclaimable);
        Some(HostMemory {
            total: limit,
            available: limit.saturating_sub(used),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(memberships: &str, files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        let memory = HostMemory {
            total: 9000,
            available: 8000,
        }
        .within_cgroups(memberships, root.path());
        (memory.total, memory.available)
    }

    #[test]
    fn the_tightest_cgroup_decides_and_its_page_cache_counts_as_free() {
        let stat = "anon 100\nactive_file 300\ninactive_file 500\n";
        let files = [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "1000\n"),
            ("a/memory.current", "900\n"),
            ("a/memory.stat", stat),
        ];
        assert_eq!(within("0::/a/b\n", &files), (1000, 900));
        assert_eq!(within("0::/elsewhere\n", &files), (9000, 8000));
        // In a container, the path is the host's and the mount is the container's own group.
        let stat = "inactive_file 1\ntotal_inactive_file 50\n";
        let files = [
            ("memory/memory.limit_in_bytes", "700"),
            ("memory/memory.usage_in_bytes", "250"),
            ("memory/memory.stat", stat),
        ];
        assert_eq!(
            within("5:cpu:/x\n4:memory:/docker/abc\n0::/\n", &files),
            (700, 500)
        );
    }
}
