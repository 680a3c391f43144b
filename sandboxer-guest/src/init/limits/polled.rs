//! Limits on memory and processors where there is no cgroup to hold them.
//!
//! This reads what the workload's processes use. Past the memory it kills the largest, as the kernel would. Past
//! the processors' time it stops them all until that is made up for.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::memory::Memory;
use super::monitor::has_children;
use crate::cgroup::Limits;
use crate::init::processes::pause::{Gate, Stopped};
use crate::init::processes::procfs::{self, Process};

const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// A cgroup's period.
const MAX_INTERVAL: Duration = Duration::from_millis(100);
/// The bytes a second that a workload is taken to be able to fill.
const MAX_FILL_RATE: f64 = 4e9;
/// New commands and snapshots wait for a stop, so a longer one is served in parts.
const LONGEST_STOP: Duration = Duration::from_secs(1);

pub struct Polled {
    limits: Limits,
    started: Notify,
}

impl Polled {
    pub fn new(limits: Limits) -> Self {
        Self { limits, started: Notify::new() }
    }

    pub fn note_start(&self) {
        self.started.notify_one();
    }

    /// Polls whenever the workload has processes. It returns only if there is nothing to hold.
    pub async fn run(&self, gate: &Gate, memory: &Memory) {
        let mut budget = self.limits.millicpus.map(Budget::new);
        while self.limits.memory.is_some() || budget.is_some() {
            self.started.notified().await;
            let (mut interval, mut was_over) = (MIN_INTERVAL, false);
            loop {
                sleep(interval).await;
                let began = Instant::now();
                let mut processes = Vec::new();
                procfs::visit_all(|process| processes.push(process.clone()));
                let room = self
                    .limits
                    .memory
                    .map(|limit| hold_memory(limit, &processes, &mut was_over, memory));
                interval = room.map_or(MAX_INTERVAL, |room| {
                    Duration::from_secs_f64(room as f64 / MAX_FILL_RATE)
                });
                // Counting thousands of processes takes a while, on the thread that serves requests.
                interval = interval.clamp(MIN_INTERVAL, MAX_INTERVAL).max(4 * began.elapsed());

                if let Some(debt) = budget.as_mut().and_then(|budget| budget.debt(&processes)) {
                    // With a pass, no pause begins that would take these processes for stopped by their shell.
                    let _pass = gate.read().await;
                    let _stopped = Stopped::all().await;
                    sleep(debt.min(LONGEST_STOP)).await;
                    interval = if debt > LONGEST_STOP { MIN_INTERVAL } else { interval };
                }
                if !has_children() {
                    break;
                }
            }
        }
    }
}

/// Kills the largest process if all have more than `limit`. Gives how much more they may take.
///
/// That takes two looks in a row: until its `exec`, the child of a `vfork` shows its parent's memory as its own.
fn hold_memory(limit: u64, processes: &[Process], was_over: &mut bool, memory: &Memory) -> u64 {
    // What is resident counts a shared page once for each process, and so is only a quick upper bound.
    let resident: u64 = processes.iter().map(|process| process.resident).sum();
    let is_second_look = std::mem::take(was_over);
    if resident <= limit {
        return limit - resident;
    }
    let shares: Vec<(u64, Pid)> =
        processes.iter().map(|it| (it.share_of_memory(), it.pid)).collect();
    let total: u64 = shares.iter().map(|(bytes, _)| bytes).sum();
    if let Some((_, largest)) = shares
        .into_iter()
        .max_by_key(|(bytes, _)| *bytes)
        .filter(|_| total > limit && is_second_look)
    {
        memory.note_kill();
        let _ = kill_process(largest, Signal::KILL);
    }
    *was_over = total > limit && !is_second_look;
    limit.saturating_sub(total)
}

/// The processors' time that a workload has to its credit.
struct Budget {
    cpus: f64,
    /// In seconds of one processor.
    credit: f64,
    used: Duration,
    at: Instant,
}

impl Budget {
    fn new(millicpus: u64) -> Self {
        Self {
            cpus: millicpus as f64 / 1000.0,
            credit: 0.0,
            used: Duration::ZERO,
            at: Instant::now(),
        }
    }

    /// How long the workload has to stand still for what it has used.
    fn debt(&mut self, processes: &[Process]) -> Option<Duration> {
        let used = processes.iter().map(|process| process.cpu_time).sum::<Duration>()
            + procfs::reaped_cpu_time();
        let earned =
            std::mem::replace(&mut self.at, Instant::now()).elapsed().as_secs_f64() * self.cpus;
        // A child that is reaped during a look is missing from it, and is in its parent's time at the next.
        let used = used.max(self.used);
        let spent = (used - std::mem::replace(&mut self.used, used)).as_secs_f64();
        // As in a cgroup, time that was not used cannot be saved up.
        self.credit = (self.credit + earned - spent).min(self.cpus * MAX_INTERVAL.as_secs_f64());
        (self.credit < 0.0).then(|| Duration::from_secs_f64(-self.credit / self.cpus))
    }
}
