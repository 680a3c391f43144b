//! Telling which command a process belongs to.
//!
//! A process group misses a child that calls `setsid`, and parentage misses one whose parent has
//! exited. A cgroup is not to be had in most sandboxes, and a subreaper for each command would die
//! of the first `kill -9 -1`. So each command carries a mark: a unique, enormous hard limit on file
//! locks. Linux has not enforced that limit since 2.4. It is inherited across `fork`, `exec`,
//! `setsid` and `su`, and an unprivileged process can only lower it.

use std::cell::Cell;
use std::fs;
use std::sync::LazyLock;

use rustix::process::{Pid, Resource, getrlimit, setrlimit};

use crate::sys;

/// The limit that holds the mark.
pub struct Carrier {
    pub resource: Resource,
    /// How its line of `/proc/PID/limits` starts.
    title: &'static str,
    /// The flag of `ulimit` for it: in most shells, and in Dash.
    flags: [char; 2],
    /// What `ulimit` multiplies its number by.
    unit: u64,
}

/// gVisor lets nobody set the limit on file locks. The one on resident memory is not enforced either, but more
/// scripts set it.
pub static CARRIER: LazyLock<Carrier> =
    LazyLock::new(|| match setrlimit(Resource::Locks, getrlimit(Resource::Locks)) {
        Ok(()) => Carrier {
            resource: Resource::Locks,
            title: "Max file locks",
            flags: ['x', 'w'],
            unit: 1,
        },
        Err(_) => Carrier {
            resource: Resource::Rss,
            title: "Max resident set",
            flags: ['m', 'm'],
            unit: 1024,
        },
    });

impl Carrier {
    /// The command with which a shell takes `mark`.
    pub fn command(&self, mark: u64) -> String {
        self.flags.map(|flag| format!("\\ulimit -{flag} {}", mark / self.unit)).join(" || ")
    }
}

/// Hands out marks, each lower than the last.
pub struct Marks(Cell<u64>);

impl Marks {
    pub fn new() -> rustix::io::Result<Self> {
        // A limit can only be lowered. The random start keeps a guest that runs inside another
        // sandbox off the marks of that one.
        let ceiling = getrlimit(CARRIER.resource).maximum.unwrap_or(1 << 62);
        let first = ceiling - sys::random()? % (ceiling / 2 + 1);
        Ok(Self(Cell::new(first - first % CARRIER.unit)))
    }

    /// Whether a process has lowered its mark below all that were handed out. Any kill takes it.
    pub fn is_lowered(&self, mark: u64) -> bool {
        mark < self.0.get()
    }

    pub fn next(&self) -> u64 {
        self.0.set(self.0.get().saturating_sub(CARRIER.unit));
        self.0.get()
    }
}

pub fn mark_of(pid: Pid) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid())).ok()?;
    let line = limits.lines().find_map(|line| line.strip_prefix(CARRIER.title))?;
    line.split_ascii_whitespace().nth(1)?.parse().ok()
}
