//! The floor of free space on a disk that the sandbox shares with its host.
//!
//! No quota can be had without privilege, so the commands that write past the floor are found and
//! ended. It takes both free space that falls and a command that writes: one that only reads or
//! deletes is left alone, and so are all when it is another program that fills the disk.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use crate::init::processes::marks::mark_of;
use crate::init::processes::procfs::{self, Process};

/// The bytes a second that a workload is taken to be able to write.
const MAX_WRITE_RATE: f64 = 2e9;

/// How often space that is not falling is looked at, however little is left.
const STEADY_INTERVAL: Duration = Duration::from_secs(1);

/// Writing less than this is never held against a command, and a disk with less left is full.
const NEGLIGIBLE: u64 = 1 << 20;

/// These filesystems count each page that a process dirties. On others, all of its writes count.
const COUNTING_FILESYSTEMS: [rustix::fs::FsWord; 3] =
    [libc::EXT4_SUPER_MAGIC as _, libc::XFS_SUPER_MAGIC as _, libc::BTRFS_SUPER_MAGIC as _];

pub struct Disk {
    folder: OwnedFd,
    floor: u64,
    counts_pages: bool,
    last_free: Cell<u64>,
    /// What later checks compare with. It is only kept near or below the floor.
    baseline: RefCell<Option<Baseline>>,
}

struct Baseline {
    free: u64,
    /// What each command had written, by its mark.
    written: HashMap<u64, u64>,
}

/// What a look at a disk found.
pub struct Verdict {
    /// The marks of the commands to end.
    pub writers: Vec<u64>,
    pub next_check: Duration,
}

impl Disk {
    /// The disk of the workspace, and that of `/tmp` if it is another.
    pub fn all(workdir: &Path, floor: u64) -> Vec<Self> {
        let mut disks = Vec::new();
        let mut devices = Vec::new();
        for path in [workdir, Path::new("/tmp")] {
            let Ok(folder) = crate::sys::folder_handle(path) else { continue };
            let Ok(stat) = rustix::fs::fstat(&folder) else { continue };
            let Ok(system) = rustix::fs::fstatfs(&folder) else { continue };
            if system.f_blocks == 0 || devices.contains(&stat.st_dev) {
                continue;
            }
            devices.push(stat.st_dev);
            // The floor is not meant for a small filesystem, such as a container's tmpfs.
            let size = system.f_blocks * system.f_bsize as u64;
            disks.push(Self {
                folder,
                floor: if size > floor { floor } else { 0 },
                counts_pages: COUNTING_FILESYSTEMS.contains(&system.f_type),
                last_free: Cell::new(u64::MAX),
                baseline: RefCell::default(),
            });
        }
        disks
    }

    pub fn is_full(&self) -> bool {
        self.free() < NEGLIGIBLE
    }

    /// Drops the baseline once no process is left, so that the next is not blamed for what came before.
    pub fn forget(&self) {
        self.baseline.take();
    }

    pub fn check(&self) -> Verdict {
        if self.floor == 0 {
            return Verdict { writers: Vec::new(), next_check: Duration::MAX };
        }
        let free = self.free();
        let mut writers = Vec::new();
        let mut baseline = self.baseline.borrow_mut();
        match &*baseline {
            _ if free > self.floor.saturating_mul(2) => *baseline = None,
            Some(before) if free < self.threshold(before.free) => {
                let written = self.written();
                let share = NEGLIGIBLE.max((before.free - free) / 32);
                for (mark, bytes) in &written {
                    let earlier = before.written.get(mark).copied().unwrap_or(0);
                    if bytes.saturating_sub(earlier) >= share {
                        writers.push(*mark);
                    }
                }
                *baseline = Some(Baseline { free, written });
            }
            Some(before) if free <= before.free => {}
            _ => *baseline = Some(Baseline { free, written: self.written() }),
        }

        let line =
            baseline.as_ref().map_or(self.floor.saturating_mul(2), |it| self.threshold(it.free));
        let soonest = Duration::from_secs_f64(free.saturating_sub(line) as f64 / MAX_WRITE_RATE);
        let is_falling = free < self.last_free.replace(free);
        let next_check = if is_falling { soonest } else { soonest.max(STEADY_INTERVAL) };
        Verdict { writers, next_check }
    }

    /// How far space may fall from `free`: to the floor, but always by a quarter, so that small work
    /// can go on where little was left to begin with.
    fn threshold(&self, free: u64) -> u64 {
        self.floor.min(free.saturating_sub(NEGLIGIBLE.max(free / 4)))
    }

    fn free(&self) -> u64 {
        rustix::fs::fstatvfs(&self.folder)
            .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// The bytes written, by mark. The kernel adds a child's count to its parent's when it is reaped.
    fn written(&self) -> HashMap<u64, u64> {
        let mut written = HashMap::<u64, u64>::new();
        procfs::visit_all(|process| {
            if let Some(mark) = mark_of(process.pid) {
                *written.entry(mark).or_default() += self.written_by(process).unwrap_or(0);
            }
        });
        written
    }

    fn written_by(&self, process: &Process) -> Option<u64> {
        let io = process.io_counts()?;
        let field = |name: &str| -> Option<u64> {
            io.lines().find_map(|line| line.strip_prefix(name)?.parse().ok())
        };
        let pages = field("write_bytes: ");
        if self.counts_pages { pages } else { pages.max(field("wchar: ")) }
    }
}
