//! CPU affinity: keeps a rank's threads, and so the memory that they first touch, on one NUMA node.

/// The CPUs that this thread may use, node by node. Empty where the system does not say.
pub fn numa_nodes() -> Vec<Vec<usize>> {
    let read_list = |path: &str| parse_list(&std::fs::read_to_string(path).unwrap_or_default());
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let allowed = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let allowed = parse_list(allowed.unwrap_or_default());
    let mut nodes = Vec::new();
    for node in read_list("/sys/devices/system/node/online") {
        let mut cpus = read_list(&format!("/sys/devices/system/node/node{node}/cpulist"));
        cpus.retain(|cpu| allowed.contains(cpu));
        if !cpus.is_empty() {
            nodes.push(cpus);
        }
    }
    nodes
}

/// Linux's lists, such as `0-3,8`.
fn parse_list(text: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

/// Confines this thread, and those that it starts, to these CPUs. Failure costs only speed.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn pin_thread(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    if let Some(last) = cpus.iter().max() {
        let mut mask = vec![0u64; (last / 64 + 1).max(16)];
        for cpu in cpus {
            mask[cpu / 64] |= 1 << (cpu % 64);
        }
        // SAFETY: the call reads only the mask, whose size it is given.
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr().cast()) };
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_thread_and_its_children_see_only_their_cpus() {
        assert_eq!(parse_list("\t0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        let Some(&cpu) = numa_nodes().concat().last() else {
            return;
        };
        pin_thread(&[cpu]);
        assert_eq!(std::thread::spawn(numa_nodes).join().unwrap(), [[cpu]]);
    }
}
