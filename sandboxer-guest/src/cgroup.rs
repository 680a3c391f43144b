//! Finding a process's cgroups, in version 1 or 2, and reading what the kernel holds it to.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The controllers that limits need, by the kernel's names.
pub const MEMORY: &str = "memory";
#[allow(missing_docs)]
pub const CPU: &str = "cpu";
#[allow(missing_docs)]
pub const PIDS: &str = "pids";

/// Version 1 shows no limit as the largest number of whole pages.
const UNLIMITED: u64 = 1 << 62;

/// Limits on a cgroup as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Bytes.
    pub memory: Option<u64>,
    /// Thousandths of a processor.
    pub millicpus: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u64>,
}

/// A cgroup, as a folder.
#[derive(Debug, PartialEq, Eq)]
pub struct Cgroup {
    /// The folder.
    pub dir: PathBuf,
    /// Where its hierarchy is mounted.
    pub mount: PathBuf,
    /// Whether the hierarchy is of version 2.
    pub unified: bool,
}

/// What `/proc` says of one process's cgroups, and of where this process can see them.
pub struct Membership {
    cgroups: String,
    mounts: String,
}

impl Membership {
    /// `process` is a pid, or `self`.
    pub fn of(process: impl std::fmt::Display) -> Self {
        let read = |path: &str| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into();
        Self {
            cgroups: read(&format!("/proc/{process}/cgroup")),
            mounts: read("/proc/self/mountinfo"),
        }
    }

    /// The cgroup of `controller`: in its version 1 hierarchy if it has one, or else in version 2.
    pub fn cgroup(&self, controller: &str) -> Option<Cgroup> {
        let has = |list: &str| list.split(',').any(|name| name == controller);
        let lines =
            || self.cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (names, path) = lines()
            .find(|(names, _)| has(names))
            .or_else(|| lines().find(|(names, _)| names.is_empty()))?;
        let unified = names.is_empty();
        self.mounts.lines().rev().find_map(|line| {
            let (place, source) = line.split_once(" - ")?;
            // ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS
            let mut place = place.split(' ').skip(3);
            let mut source = source.split(' ');
            let root = place.next()?;
            let mount = PathBuf::from(place.next()?);
            let fits = match source.next()? {
                "cgroup2" => unified,
                kind => kind == "cgroup" && !unified && has(source.nth(1)?),
            };
            let below = Path::new(path).strip_prefix(root).ok().filter(|_| fits)?;
            let dir = mount.components().chain(below.components()).collect();
            Some(Cgroup { dir, mount, unified })
        })
    }

    /// The limits on the process's own cgroups.
    pub fn limits(&self) -> Limits {
        let read = |controller, v1: &[&str], v2: &str| {
            let cgroup = self.cgroup(controller)?;
            let files = if cgroup.unified { &[v2] } else { v1 };
            let texts = files.iter().map(|file| fs::read_to_string(cgroup.dir.join(file)).ok());
            let text: String = texts.collect::<Option<_>>()?;
            // No limit is `max` or `-1`, neither of which parses.
            text.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<u64>>>()
        };
        let one = |numbers: Vec<u64>| numbers.first().copied().filter(|limit| *limit < UNLIMITED);
        let share = |numbers: Vec<u64>| (numbers.first()? * 1000).checked_div(*numbers.get(1)?);
        // Where there is swap, a limit that leaves it out only slows a workload down.
        let is_whole = |limit: &u64| {
            let number = |v1, v2| read(MEMORY, &[v1], v2).and_then(one);
            let with_swap = number("memory.memsw.limit_in_bytes", "memory.swap.max");
            !has_swap()
                || with_swap.is_some_and(|bytes| bytes == 0 || bytes == *limit)
                || number("memory.swappiness", "memory.swappiness") == Some(0)
        };
        Limits {
            memory: read(MEMORY, &["memory.limit_in_bytes"], "memory.max")
                .and_then(one)
                .filter(is_whole),
            millicpus: read(CPU, &["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
                .and_then(share),
            pids: read(PIDS, &["pids.max"], "pids.max").and_then(one),
        }
    }

    /// The file that counts the cgroup's OOM kills, for [`oom_kills`].
    pub(crate) fn oom_counter(&self) -> Option<File> {
        let Cgroup { dir, unified, .. } = self.cgroup(MEMORY)?;
        File::open(dir.join(if unified { "memory.events" } else { "memory.oom_control" })).ok()
    }
}

fn has_swap() -> bool {
    rustix::system::sysinfo().totalswap > 0
}

/// How many processes of a cgroup the kernel has killed for want of memory.
pub(crate) fn oom_kills(counter: &File) -> Option<u64> {
    let mut buffer = [0; 512];
    let length = counter.read_at(&mut buffer, 0).ok()?;
    let mut lines = std::str::from_utf8(&buffer[..length]).ok()?.lines();
    lines.find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
}

#[test]
fn each_controller_is_found_in_its_own_hierarchy() {
    let hybrid = Membership {
        cgroups: "4:cpu,cpuacct:/docker/a:b\n3:memory:/elsewhere\n0::/user.slice\n".into(),
        mounts: "1 0 0:1 /docker /sys/fs/cgroup/cpu,cpuacct ro shared:7 - cgroup cgroup rw,cpu,cpuacct\n\
                 2 0 0:2 /docker /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n\
                 3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
            .into(),
    };
    let found = |controller| hybrid.cgroup(controller).map(|it| (it.dir, it.unified));
    assert_eq!(found(CPU), Some(("/sys/fs/cgroup/cpu,cpuacct/a:b".into(), false)));
    assert_eq!(found(MEMORY), None, "its mount does not show that cgroup");
    assert_eq!(found(PIDS), Some(("/sys/fs/cgroup/unified/user.slice".into(), true)));
}
