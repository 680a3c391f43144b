//! Watching what the workload uses up, for as long as it has any process.
//!
//! The kernel gives no notice of a disk that fills or of a fork that it refused, so this polls: often
//! while something moves, seldom while all sleep, and never in a sandbox with no process.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::disk::Disk;
use super::memory::Memory;
use crate::init::processes::clock::Clock;
use crate::init::processes::process_tree::{self, ProcessTree};
use crate::init::processes::procfs::{self, Tasks};
use crate::wire::{Claim, Reached};

const MIN_INTERVAL: Duration = Duration::from_millis(50);
const FORKING_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(10);

/// The time after `SIGTERM`: enough to remove a lock file, and too little to fill what is left of the disk.
const GRACE: Duration = Duration::from_millis(100);

pub struct Monitor {
    disks: Vec<Disk>,
    max_tasks: Option<u64>,
    started: Notify,
    /// When each resource was last seen to have run out.
    out_of_tasks: Cell<Option<Instant>>,
    out_of_shm: Cell<Option<Instant>>,
    out_of_disk: Cell<Option<Instant>>,
    /// The marks of the commands that were ended for the disk's sake.
    ended: RefCell<HashSet<u64>>,
    /// The kept shells, which outlast their commands.
    pub shells: RefCell<Vec<Pid>>,
}

impl Monitor {
    pub fn new(claim: &Claim) -> Self {
        Self {
            disks: Disk::all(claim.workdir.as_ref(), claim.min_free_disk.unwrap_or(0)),
            max_tasks: claim.limits.pids,
            started: Notify::new(),
            out_of_tasks: Cell::default(),
            out_of_shm: Cell::default(),
            out_of_disk: Cell::default(),
            ended: RefCell::default(),
            shells: RefCell::default(),
        }
    }

    pub fn note_start(&self) {
        self.started.notify_one();
    }

    /// Whether the monitor has ended this command for writing below the floor of free disk.
    pub fn has_ended(&self, process_tree: &ProcessTree) -> bool {
        self.ended.borrow_mut().remove(&process_tree.mark)
    }

    /// What has run out now, or was seen to have since `start`.
    pub fn reached_since(&self, start: Instant) -> Reached {
        self.sample(Tasks::read());
        let is_since = |seen: &Cell<Option<Instant>>| seen.get().is_some_and(|at| at >= start);
        Reached {
            pids: is_since(&self.out_of_tasks),
            shm: is_since(&self.out_of_shm),
            disk: is_since(&self.out_of_disk),
        }
    }

    /// Polls whenever the workload has processes. It never returns.
    pub async fn run(&self, clock: &Clock, memory: &Memory) {
        loop {
            self.started.notified().await;
            self.watch(clock, memory).await;
            memory.forget_host();
            self.disks.iter().for_each(Disk::forget);
        }
    }

    async fn watch(&self, clock: &Clock, memory: &Memory) {
        let mut interval = MIN_INTERVAL;
        let mut newest = None;
        let mut rest = MIN_INTERVAL;
        loop {
            // No start cuts this short, so a run of quick commands pays for few looks.
            sleep(rest).await;
            clock.running().await;
            if !has_children() {
                return;
            }
            let began = Instant::now();
            let tasks = Tasks::read();
            self.sample(tasks);
            memory.sample_host();
            // Counting thousands of processes takes a while, on the thread that serves requests.
            rest = MIN_INTERVAL.max(4 * began.elapsed());

            let has_forked = std::mem::replace(&mut newest, tasks.newest) != tasks.newest;
            interval = (2 * interval).min(if has_forked { FORKING_INTERVAL } else { MAX_INTERVAL });
            for disk in &self.disks {
                let verdict = disk.check();
                interval = interval.min(verdict.next_check.max(MIN_INTERVAL));
                if !verdict.writers.is_empty() {
                    self.ended.borrow_mut().extend(&verdict.writers);
                    let shells = self.shells.borrow().clone();
                    process_tree::terminate_marked(&verdict.writers, &shells, GRACE, clock).await;
                }
            }
            if interval > rest {
                tokio::select! {
                    () = sleep(interval - rest) => {}
                    () = self.started.notified() => interval = MIN_INTERVAL,
                }
            }
        }
    }

    fn sample(&self, tasks: Tasks) {
        let is_shm_full =
            rustix::fs::statvfs("/dev/shm").is_ok_and(|shm| shm.f_blocks > 0 && shm.f_bavail == 0);
        for (seen, is_out) in [
            (&self.out_of_tasks, self.max_tasks.is_some_and(|most| is_near(most, tasks))),
            (&self.out_of_shm, is_shm_full),
            (&self.out_of_disk, self.disks.iter().any(Disk::is_full)),
        ] {
            if is_out {
                seen.set(Some(Instant::now()));
            }
        }
    }
}

/// Whether the sandbox has about `most` processes and threads. The one that was refused a fork may
/// have ended since, with some of its children.
fn is_near(most: u64, tasks: Tasks) -> bool {
    let near = most - most / 10;
    if tasks.on_host < near {
        return false;
    }
    // The guest's own threads count too, and so did a command that has just exited.
    let mut count = 4;
    procfs::visit_all(|process| count += process.threads);
    count >= near
}

pub fn has_children() -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(rustix::process::waitid(WaitId::All, only_look), Err(Errno::CHILD))
}
