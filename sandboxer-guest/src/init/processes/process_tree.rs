//! Finding and killing all that a command started, and nothing else.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, Uid};

use super::clock::Clock;
use super::marks::{Marks, mark_of};
use super::procfs::{Process, Tasks, visit};

/// How long to wait for the killed to be gone. One that is stuck in the kernel goes later.
const LINGER: Duration = Duration::from_secs(2);

/// How long a command has, after `SIGTERM`, to remove its locks and temporary files.
const GRACE: Duration = Duration::from_secs(2);

const MAX_CHASE: usize = 100;

/// A command and what it started.
pub struct ProcessTree {
    pub leader: Pid,
    pub mark: u64,
    /// For a command of a kept shell: the shell is no part of it, and nor are the shell's session and group.
    pub spares_leader: bool,
}

impl ProcessTree {
    fn spared(&self) -> &[Pid] {
        if self.spares_leader { std::slice::from_ref(&self.leader) } else { &[] }
    }

    /// Kills the tree's processes, and waits until they are gone.
    pub async fn kill(&self, marks: &Marks) {
        kill_all(|process| self.has(process, marks), self.spared(), || self.stop_the_newest())
            .await;
    }

    /// Sends the tree `SIGTERM`, kills what is left after the grace, and waits until all are gone.
    pub async fn terminate(&self, marks: &Marks, clock: &Clock) {
        ask_to_end(|process| self.has(process, marks), self.spared(), GRACE, clock).await;
        self.kill(marks).await;
    }

    /// Whether any of its processes is at work, or may yet pass on what it reads from a pipe.
    pub fn may_write(&self) -> bool {
        let mut may_write = false;
        visit(
            |process| self.marks(process.pid),
            |process| may_write = may_write || process.is_busy() || process.is_filter(),
        );
        may_write
    }

    fn has(&self, process: &Process, marks: &Marks) -> bool {
        let is_ours = |mark| mark == self.mark || marks.is_lowered(mark);
        !self.spared().contains(&process.pid)
            && (!self.spares_leader && process.session == self.leader
                || mark_of(process.pid).is_some_and(is_ours))
    }

    fn marks(&self, pid: Pid) -> bool {
        !self.spared().contains(&pid) && mark_of(pid) == Some(self.mark)
    }

    /// A process that forks and exits, over and over, has moved on before a look at all of `/proc`
    /// reaches it. It is always the newest, though.
    fn stop_the_newest(&self) {
        let mut previous = None;
        for _ in 0..MAX_CHASE {
            let newest = Tasks::read().newest;
            let Some(pid) = newest.filter(|pid| newest != previous && self.marks(*pid)) else {
                return;
            };
            let _ = rustix::process::kill_process(pid, Signal::STOP);
            previous = newest;
        }
    }
}

/// Kills the processes whose mark `is_picked` or whose user is `uid`, and waits until they are gone.
pub async fn kill_marked(marks: &Marks, is_picked: impl Fn(u64) -> bool, uid: Option<Uid>) {
    let is_picked = |mark| is_picked(mark) || marks.is_lowered(mark);
    let belongs = |process: &Process| {
        mark_of(process.pid).is_some_and(is_picked) || uid.is_some() && process.uid() == uid
    };
    kill_all(belongs, &[], || ()).await;
}

/// As [`ProcessTree::terminate`], for those that have one of `marks`. Kept `shells` only drop their command.
pub async fn terminate_marked(marks: &[u64], shells: &[Pid], grace: Duration, clock: &Clock) {
    let is_marked = |pid| mark_of(pid).is_some_and(|it| marks.contains(&it));
    for shell in shells.iter().filter(|shell| is_marked(**shell)) {
        let _ = rustix::process::kill_process(*shell, Signal::URG);
    }
    let belongs = |process: &Process| !shells.contains(&process.pid) && is_marked(process.pid);
    ask_to_end(belongs, shells, grace, clock).await;
    kill_all(belongs, shells, || ()).await;
}

/// Sends `SIGTERM` to those that `belongs` picks, and waits until they are gone or `grace` is over.
async fn ask_to_end(
    belongs: impl Fn(&Process) -> bool,
    spared: &[Pid],
    grace: Duration,
    clock: &Clock,
) {
    // They have to run in order to end, which a pause does not allow.
    clock.running().await;
    // All have the signal before any goes on, so none takes another's end for the end of its input.
    let Stopped { processes, groups } = stop(&belongs, spared, || ());
    for signal in [Signal::TERM, Signal::CONT] {
        for pid in &processes {
            let _ = rustix::process::kill_process(*pid, signal);
        }
    }
    for group in groups {
        let _ = rustix::process::kill_process_group(group, Signal::CONT);
    }

    let end = clock.now() + grace;
    let mut interval = Duration::from_millis(1);
    let mut is_any_left = !processes.is_empty();
    while is_any_left && clock.now() < end {
        clock.sleep(interval).await;
        interval = (2 * interval).min(Duration::from_millis(50));
        is_any_left = false;
        visit(&belongs, |_| is_any_left = true);
    }
}

/// Sends `SIGTERM` to every descendant of the guest, and waits until they are gone or the grace is over.
pub async fn ask_workload_to_end(clock: &Clock) {
    ask_to_end(|_| true, &[], GRACE, clock).await;
}

/// Kills every descendant of a guest that goes on, and waits until they are gone.
pub async fn kill_workload() {
    kill_all(|_| true, &[], || ()).await;
}

async fn kill_all(belongs: impl Fn(&Process) -> bool, spared: &[Pid], before_each_look: impl Fn()) {
    let started = Instant::now();
    // Until none is found: a fork that was under way when its process was stopped still ends.
    while !kill(&belongs, spared, &before_each_look).is_empty() && started.elapsed() < LINGER {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Kills every descendant of a guest that is ending.
pub fn kill_everyone() {
    if rustix::process::getpid().is_init() {
        // The kernel would at our exit, but a workload can hold a lock that our exit waits for.
        let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
        return;
    }
    kill(|_| true, &[], || ());
    let started = Instant::now();
    while started.elapsed() < LINGER {
        match rustix::process::wait(rustix::process::WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => std::thread::sleep(Duration::from_millis(1)),
            Err(_) => return,
        }
    }
}

/// Kills the guest's descendants that `belongs` picks, with their own descendants.
fn kill(
    belongs: impl Fn(&Process) -> bool,
    spared: &[Pid],
    before_each_look: impl Fn(),
) -> HashSet<Pid> {
    let Stopped { processes, groups } = stop(belongs, spared, before_each_look);
    for group in groups {
        let _ = rustix::process::kill_process_group(group, Signal::KILL);
    }
    for pid in &processes {
        let _ = rustix::process::kill_process(*pid, Signal::KILL);
    }
    processes
}

struct Stopped {
    processes: HashSet<Pid>,
    groups: HashSet<Pid>,
}

/// Stops the processes that `belongs` picks, until a look finds no new one. That comes before any is
/// ended: the dead make room for more forks, and leave children whose ancestry is lost. A signal to
/// a group also reaches a child being born, but the `spared` groups get none.
fn stop(
    belongs: impl Fn(&Process) -> bool,
    spared: &[Pid],
    before_each_look: impl Fn(),
) -> Stopped {
    let mut found = HashSet::new();
    let mut groups = HashSet::new();
    let started = Instant::now();
    loop {
        let known = found.len();
        before_each_look();
        visit(&belongs, |process| {
            if found.insert(process.pid) {
                let _ = rustix::process::kill_process(process.pid, Signal::STOP);
            }
            // Group 1 is the guest's, and as an argument to `kill` it would mean everyone.
            if !process.group.is_init()
                && !spared.contains(&process.group)
                && groups.insert(process.group)
            {
                let _ = rustix::process::kill_process_group(process.group, Signal::STOP);
            }
        });
        if found.len() == known || started.elapsed() > LINGER {
            return Stopped { processes: found, groups };
        }
    }
}
