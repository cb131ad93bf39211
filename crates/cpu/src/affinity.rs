//! CPU affinity and NUMA memory policy. A thread passes both on to those that it starts, and a
//! failure to set either costs only speed.

/// Confines this thread to these CPUs, unless there are none.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn pin_thread(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    if !cpus.is_empty() {
        let mask = bit_mask(cpus);
        // SAFETY: the call reads only the mask, whose size it is given.
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr().cast()) };
    }
}

/// Spreads the pages that this thread touches first over these nodes. With none, pages come from
/// the node that it runs on.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn interleave_memory(nodes: &[usize]) {
    #[cfg(target_os = "linux")]
    {
        let mode = if nodes.is_empty() {
            libc::MPOL_DEFAULT
        } else {
            libc::MPOL_INTERLEAVE
        };
        let mask = bit_mask(nodes);
        // SAFETY: the call reads only the mask, whose number of bits it is given.
        unsafe {
            libc::syscall(
                libc::SYS_set_mempolicy,
                mode,
                mask.as_ptr(),
                64 * mask.len(),
            )
        };
    }
}

/// Whether this thread has a memory policy, such as `numactl` sets.
pub fn has_memory_policy() -> bool {
    #[cfg(target_os = "linux")]
    {
        let mut mode = libc::MPOL_DEFAULT;
        // SAFETY: with no mask and no address, the call writes only `mode`.
        unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut mode,
                0usize,
                0usize,
                0usize,
                0usize,
            )
        };
        mode != libc::MPOL_DEFAULT
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// It ends in a spare word, since `set_mempolicy` ignores the last bit.
#[cfg(target_os = "linux")]
fn bit_mask(indices: &[usize]) -> Vec<u64> {
    let last = indices.iter().copied().max().unwrap_or(0);
    let mut mask = vec![0u64; (last / 64 + 2).max(16)];
    for index in indices {
        mask[index / 64] |= 1 << (index % 64);
    }
    mask
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::Topology;

    #[test]
    fn a_pinned_thread_and_its_children_see_only_their_cpus() {
        let cpus = || -> Vec<usize> {
            let nodes = Topology::of_this_thread().numa_nodes().into_iter();
            nodes.flat_map(|node| node.cpus).collect()
        };
        let Some(&cpu) = cpus().last() else {
            return;
        };
        pin_thread(&[cpu]);
        assert_eq!(std::thread::spawn(cpus).join().unwrap(), [cpu]);
    }

    #[test]
    fn children_inherit_interleaving_until_it_ends() {
        // SAFETY: with null pointers, the call writes nothing.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                0usize,
                0usize,
                0usize,
                0usize,
                0usize,
            )
        };
        let nodes = Topology::of_this_thread().numa_nodes();
        // Some containers forbid memory policies.
        if status != 0 || nodes.is_empty() {
            return;
        }
        interleave_memory(&Vec::from_iter(nodes.iter().map(|node| node.id)));
        assert!(std::thread::spawn(has_memory_policy).join().unwrap());
        interleave_memory(&[]);
        assert!(!has_memory_policy());
    }
}
