//! The CPU topology from Linux's sysfs: NUMA nodes, SMT siblings and efficiency cores.

use std::collections::BTreeSet;
use std::path::PathBuf;

/// With no more CPUs than this, threads seldom wait for each other, so even a slow one helps.
const FEW_CPUS: usize = 4;

/// The part of the machine that a thread may use.
pub struct Topology {
    /// Where `/sys/devices` is.
    devices: PathBuf,
    allowed_cpus: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumaNode {
    pub id: usize,
    pub cpus: Vec<usize>,
}

impl Topology {
    pub fn of_this_thread() -> Self {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let allowed = status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Self {
            devices: "/sys/devices".into(),
            allowed_cpus: parse_list(allowed.unwrap_or_default()),
        }
    }

    /// The nodes that have an allowed CPU. Empty where the system does not say.
    pub fn numa_nodes(&self) -> Vec<NumaNode> {
        let mut nodes = Vec::new();
        for id in self.read_list("system/node/online") {
            let mut cpus = self.read_list(&format!("system/node/node{id}/cpulist"));
            cpus.retain(|cpu| self.allowed_cpus.contains(cpu));
            if !cpus.is_empty() {
                nodes.push(NumaNode { id, cpus });
            }
        }
        nodes
    }

    /// One thread for each performance core, since siblings share the vector units, and every
    /// parallel loop waits for its slowest thread. `None` where the system does not say.
    pub fn useful_threads(&self) -> Option<usize> {
        if self.allowed_cpus.len() <= FEW_CPUS {
            return Some(self.allowed_cpus.len()).filter(|&count| count > 0);
        }
        let performance_cores = self.count_cores(&self.performance_cpus());
        if performance_cores >= FEW_CPUS {
            Some(performance_cores)
        } else {
            Some(self.count_cores(&self.allowed_cpus).max(FEW_CPUS))
        }
    }

    /// Intel's hybrid CPUs list their efficiency cores. Others give each CPU a capacity.
    fn performance_cpus(&self) -> Vec<usize> {
        let efficiency_cpus = self.read_list("cpu_atom/cpus");
        let capacity = |cpu: &usize| -> usize {
            let text = self.read(&format!("system/cpu/cpu{cpu}/cpu_capacity"));
            text.trim().parse().unwrap_or(0)
        };
        let max_capacity = self.allowed_cpus.iter().map(capacity).max().unwrap_or(0);
        let mut cpus = self.allowed_cpus.clone();
        cpus.retain(|cpu| !efficiency_cpus.contains(cpu) && 2 * capacity(cpu) >= max_capacity);
        cpus
    }

    fn count_cores(&self, cpus: &[usize]) -> usize {
        let first_sibling = |&cpu: &usize| {
            let path = format!("system/cpu/cpu{cpu}/topology/thread_siblings_list");
            self.read_list(&path).first().copied().unwrap_or(cpu)
        };
        cpus.iter()
            .map(first_sibling)
            .collect::<BTreeSet<_>>()
            .len()
    }

    fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.devices.join(path)).unwrap_or_default()
    }

    fn read_list(&self, path: &str) -> Vec<usize> {
        parse_list(&self.read(path))
    }
}

/// Linux's lists, such as `0-3,8`.
fn parse_list(text: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct FakeSysfs(tempfile::TempDir);

    impl FakeSysfs {
        /// Each core is a list of siblings.
        fn new(cores: impl IntoIterator<Item = String>) -> Self {
            let sysfs = Self(tempfile::tempdir().unwrap());
            for siblings in cores {
                for cpu in parse_list(&siblings) {
                    let path = format!("system/cpu/cpu{cpu}/topology/thread_siblings_list");
                    sysfs.write(&path, &siblings);
                }
            }
            sysfs
        }

        fn write(&self, path: &str, line: &str) {
            let path = self.0.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{line}\n")).unwrap();
        }

        fn allowing(&self, cpus: &str) -> Topology {
            Topology {
                devices: self.0.path().into(),
                allowed_cpus: parse_list(cpus),
            }
        }

        fn threads(&self, cpus: &str) -> Option<usize> {
            self.allowing(cpus).useful_threads()
        }
    }

    #[test]
    fn smt_siblings_count_once_unless_there_are_few_cpus() {
        let server = FakeSysfs::new((0..16).map(|core| format!("{core},{}", core + 16)));
        assert_eq!(server.threads("\t0-31\n"), Some(16));
        assert_eq!(server.threads("16-23"), Some(8));
        assert_eq!(server.threads("0-5,16-19"), Some(6));
        assert_eq!(server.threads("0,16"), Some(2));
        assert_eq!(server.threads("0-2,16-18"), Some(4));
    }

    #[test]
    fn efficiency_cores_count_only_beside_few_performance_cores() {
        let performance = (0..8).map(|core| format!("{}-{}", 2 * core, 2 * core + 1));
        let intel = FakeSysfs::new(performance.chain((16..24).map(|cpu| cpu.to_string())));
        intel.write("cpu_atom/cpus", "16-23");
        assert_eq!(intel.threads("0-23"), Some(8));
        assert_eq!(intel.threads("0-3,16-23"), Some(10));
        assert_eq!(intel.threads("16-21"), Some(6));

        let arm = FakeSysfs::new((0..8).map(|cpu| cpu.to_string()));
        for (cpu, capacity) in [400, 400, 400, 870, 870, 870, 870, 1024].iter().enumerate() {
            arm.write(
                &format!("system/cpu/cpu{cpu}/cpu_capacity"),
                &capacity.to_string(),
            );
        }
        assert_eq!(arm.threads("0-7"), Some(5));
    }

    #[test]
    fn without_sysfs_every_allowed_cpu_counts() {
        let empty = FakeSysfs::new([]);
        assert_eq!(empty.threads("0-11"), Some(12));
        assert_eq!(empty.threads(""), None);
        assert_eq!(empty.allowing("0-11").numa_nodes(), []);
    }

    #[test]
    fn nodes_keep_their_ids_and_only_allowed_cpus() {
        let sysfs = FakeSysfs::new([]);
        sysfs.write("system/node/online", "0-2,4");
        for (node, cpus) in [(0, "0-3"), (1, ""), (2, "4-7"), (4, "8-9,12")] {
            sysfs.write(&format!("system/node/node{node}/cpulist"), cpus);
        }
        let node = |id, cpus: &[usize]| NumaNode {
            id,
            cpus: cpus.into(),
        };
        let expected = [node(0, &[2, 3]), node(4, &[9, 12])];
        assert_eq!(sysfs.allowing("2-3,9-15").numa_nodes(), expected);
    }
}
