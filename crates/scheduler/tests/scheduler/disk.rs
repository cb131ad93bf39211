//! What the scheduler saves to disk and restores from it.

use tokenmill_scheduler::{DiskWrite, Scheduler, SchedulerConfig, SchedulerRequest};

use crate::{Disk, TestHooks, config, request};

fn scheduler(windows: &[Option<usize>], num_blocks: usize) -> Scheduler<()> {
    Scheduler::new(SchedulerConfig {
        has_disk_cache: true,
        num_blocks,
        ..config(windows, 1000)
    })
}

/// Hooks for a disk on which an earlier start has left a prompt of this length.
fn after_prompt(windows: &[Option<usize>], len: u32) -> TestHooks {
    let mut scheduler = scheduler(windows, 100);
    scheduler.add_requests(vec![request(0, len)], 0);
    scheduler.schedule(1000, &mut TestHooks::default());
    let mut disk = Disk::new();
    while let Some(DiskWrite::Save { key, .. }) = scheduler.next_disk_write(1) {
        disk.insert(key, Vec::new());
    }
    TestHooks {
        disk: disk.into(),
        ..TestHooks::default()
    }
}

fn unrelated(id: u64, len: u32) -> SchedulerRequest<()> {
    SchedulerRequest {
        cache_salt: "other".into(),
        ..request(id, len)
    }
}

#[test]
fn a_shared_prefix_is_restored_once_and_only_within_its_windows() {
    let windows = [None, Some(40)];
    let mut hooks = after_prompt(&windows, 330);
    assert_eq!(hooks.disk.len(), 20);
    let mut scheduler = scheduler(&windows, 100);
    scheduler.add_requests(vec![request(0, 330), request(1, 325)], 0);

    let output = scheduler.schedule(1000, &mut hooks);
    assert!(output.requests.is_empty());
    assert_eq!(output.restores.len(), 10 + 2);
    for key in &output.restores {
        assert!(scheduler.finish_restore(key, true).is_some());
    }
    assert!(scheduler.next_disk_write(1).is_none());

    let output = scheduler.schedule(1000, &mut hooks);
    assert_eq!(output.batch.tokens.len(), 10 + 5);
    assert_eq!([0, 1].map(|id| scheduler.num_restored_tokens(id)), [320; 2]);
}

#[test]
fn others_pass_a_restore_but_leave_its_blocks() {
    let mut hooks = after_prompt(&[None], 330);
    let mut scheduler = scheduler(&[None], 14);
    for request in [request(0, 330), unrelated(1, 20), unrelated(2, 90)] {
        scheduler.add_requests(vec![request], 0);
    }
    let output = scheduler.schedule(1000, &mut hooks);
    let ids: Vec<_> = output.requests.iter().map(|request| request.id).collect();
    assert_eq!(ids, [1]);
}

#[test]
fn a_damaged_block_ends_the_hit_and_is_saved_again() {
    let mut hooks = after_prompt(&[None], 330);
    let mut scheduler = scheduler(&[None], 100);
    scheduler.add_requests(vec![request(0, 330)], 0);
    let restores = scheduler.schedule(1000, &mut hooks).restores;
    for (index, key) in restores.iter().enumerate() {
        scheduler.finish_restore(key, index != 3);
    }
    assert!(scheduler.schedule(1000, &mut hooks).restores.is_empty());
    assert_eq!(scheduler.num_cached_tokens(0), 96);
    let write = scheduler.next_disk_write(1);
    assert!(matches!(write, Some(DiskWrite::Save { key, .. }) if key == restores[3]));
}
