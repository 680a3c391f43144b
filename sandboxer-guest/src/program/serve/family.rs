//! Finding and killing all that a command started, and nothing else.
//!
//! A process group misses a child that calls `setsid`, and parentage misses one whose parent has
//! exited. A cgroup is not to be had in most sandboxes, and a subreaper for each command would die
//! of the first `kill -9 -1`. So each command carries a mark: a unique, enormous hard limit on file
//! locks. Linux has not enforced that limit since 2.4. It is inherited across `fork`, `exec`,
//! `setsid` and `su`, and an unprivileged process cannot reset it.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Signal};

use crate::sys;

/// How long to wait for the killed to be gone. One that is stuck in the kernel will go later.
const LINGER: Duration = Duration::from_secs(2);

/// Hands out marks.
pub struct Marks(Cell<u64>);

impl Marks {
    pub fn new() -> rustix::io::Result<Self> {
        // A limit can only be lowered. The random start keeps a guest that runs inside another
        // sandbox off the marks of that one.
        let ceiling = rustix::process::getrlimit(Resource::Locks).maximum.unwrap_or(1 << 62);
        Ok(Self(Cell::new(ceiling - sys::random()? % (ceiling / 2 + 1))))
    }

    pub fn next(&self) -> u64 {
        self.0.set(self.0.get().saturating_sub(1));
        self.0.get()
    }
}

/// A command and what it started.
pub struct Family {
    pub leader: Pid,
    pub mark: u64,
}

impl Family {
    /// Kills them, and waits until they are gone.
    pub async fn kill(&self) {
        let killed = kill(|process| {
            process.session == self.leader || mark_of(process.pid) == Some(self.mark)
        });
        let started = Instant::now();
        while killed.iter().any(|pid| rustix::process::test_kill_process(*pid).is_ok())
            && started.elapsed() < LINGER
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

/// Kills every descendant of the guest, and waits until they are gone.
pub fn kill_everyone() {
    kill(|_| true);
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
///
/// They are stopped first, until a look finds no new one: the dead make room for more forks, and
/// leave children whose ancestry is lost.
fn kill(belongs: impl Fn(&Process) -> bool) -> HashSet<Pid> {
    let (mut found, started) = (HashSet::new(), Instant::now());
    loop {
        let known = found.len();
        visit(&belongs, |pid| {
            if found.insert(pid) {
                let _ = rustix::process::kill_process(pid, Signal::STOP);
            }
        });
        if found.len() == known || started.elapsed() > LINGER {
            break;
        }
    }
    for pid in &found {
        let _ = rustix::process::kill_process(*pid, Signal::KILL);
    }
    found
}

fn visit(belongs: impl Fn(&Process) -> bool, mut member: impl FnMut(Pid)) {
    let mut children = HashMap::<Pid, Vec<Process>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(process) = entry.file_name().to_str().and_then(Process::read) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut pending = vec![(rustix::process::getpid(), false)];
    while let Some((parent, parent_belongs)) = pending.pop() {
        for process in children.remove(&parent).unwrap_or_default() {
            let belongs = parent_belongs || belongs(&process);
            if belongs {
                member(process.pid);
            }
            pending.push((process.pid, belongs));
        }
    }
}

struct Process {
    pid: Pid,
    parent: Pid,
    session: Pid,
}

impl Process {
    fn read(name: &str) -> Option<Self> {
        let pid = |text: &str| Pid::from_raw(text.parse::<u32>().ok()?.try_into().ok()?);
        let own = pid(name)?;
        let stat = fs::read(format!("/proc/{name}/stat")).ok()?;
        // The process chooses its name, which may hold anything; the last `)` ends it.
        let fields = stat.rsplit(|byte| *byte == b')').next()?;
        let mut fields = std::str::from_utf8(fields).ok()?.split_ascii_whitespace();
        let (parent, session) = (pid(fields.nth(1)?)?, pid(fields.nth(1)?));
        // A session that began outside this pid namespace has no number in it.
        Some(Self { pid: own, parent, session: session.unwrap_or(Pid::INIT) })
    }
}

fn mark_of(pid: Pid) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid())).ok()?;
    let line = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
    line.split_ascii_whitespace().nth(1)?.parse().ok()
}
