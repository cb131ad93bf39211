//! What this machine offers the process.

use std::path::Path;

use ops::{Result, error};
use sysinfo::System;

const MAX_THREADS: usize = 1024;

/// `TOKENMILL_THREADS`, or the cores that the affinity mask and the cgroup's quota allow.
pub fn threads() -> Result<usize> {
    match std::env::var("TOKENMILL_THREADS")
        .ok()
        .filter(|text| !text.is_empty())
    {
        Some(text) => text
            .parse()
            .ok()
            .filter(|count| (1..=MAX_THREADS).contains(count))
            .ok_or_else(|| {
                error!(
                    "bad-flag",
                    "TOKENMILL_THREADS is {text:?}, but must be a number from 1 to {MAX_THREADS}"
                )
            }),
        None => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    pub total: u64,
    /// Counting page cache that can be reclaimed.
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
            let (mount, path, [limit, usage], prefix) =
                match membership.splitn(3, ':').collect::<Vec<_>>()[..] {
                    [_, "", path] => (root.into(), path, ["memory.max", "memory.current"], ""),
                    [_, "memory", path] => (
                        root.join("memory"),
                        path,
                        ["memory.limit_in_bytes", "memory.usage_in_bytes"],
                        "total_",
                    ),
                    _ => continue,
                };
            for group in Path::new(path.trim_start_matches('/')).ancestors() {
                let read = |file: &str| {
                    std::fs::read_to_string(mount.join(group).join(file)).unwrap_or_default()
                };
                let number = |file: &str| read(file).trim().parse::<u64>().ok();
                let Some(limit) = [number(limit), number("memory.high")]
                    .into_iter()
                    .flatten()
                    .min()
                else {
                    continue;
                };
                let stat = read("memory.stat");
                let pages = |kind: &str| {
                    stat.lines().find_map(|line| {
                        line.strip_prefix(prefix)?
                            .strip_prefix(kind)?
                            .trim()
                            .parse::<u64>()
                            .ok()
                    })
                };
                let reclaimable =
                    pages("active_file").unwrap_or(0) + pages("inactive_file").unwrap_or(0);
                let used = number(usage).unwrap_or(0).saturating_sub(reclaimable);
                self = Self {
                    total: self.total.min(limit),
                    available: self.available.min(limit.saturating_sub(used)),
                };
            }
        }
        self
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
