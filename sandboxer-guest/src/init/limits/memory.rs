//! When memory runs out, the sandbox's or the host's, the kernel ends a command first, and its result
//! says so.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::cgroup::{Membership, oom_kills};
use crate::sys::Program;
use crate::wire::{Claim, Exit};

const SIGKILL: u8 = libc::SIGKILL as u8;
const MAX_OOM_SCORE: &[u8] = b"1000";
const ROOM_TO_START: u64 = 512 << 10;

/// How long a process that the kernel has killed may take to give back its memory and exit.
const TIME_TO_DIE: Duration = Duration::from_secs(10);

/// Steers and detects the kernel's OOM kills. The default value does neither.
#[derive(Default)]
pub struct Memory {
    is_limited: bool,
    /// Where the sandbox's cgroup counts its kills.
    counter: Option<File>,
    /// The guest's own kills, for a limit that it [polls](super::polled).
    own_kills: Cell<u64>,
    /// With no limit: the whole machine's count, as last read, and when that was last seen to rise.
    host_kills: Cell<Option<u64>>,
    last_host_kill: Cell<Option<Instant>>,
    /// The guest's `oom_score_adj`, and its value.
    score: Option<(File, Vec<u8>)>,
}

impl Memory {
    /// Call this while the guest is dumpable: afterwards the kernel gives its `/proc` files to root.
    pub fn new(counter: Option<OwnedFd>) -> Self {
        let score = File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok();
        let score = score.and_then(|file| {
            let mut value = [0; 8];
            let length = file.read_at(&mut value, 0).ok()?;
            Some((file, value[..length].into()))
        });
        Self { counter: counter.map(File::from), score, ..Self::default() }
    }

    pub fn configured_by(self, claim: &Claim) -> Self {
        if claim.limits.memory.is_none() || claim.polled.memory.is_some() {
            return Self { score: self.score.filter(|_| claim.expendable), ..Self::default() };
        }
        let counter = self.counter.or_else(|| Membership::of("self").oom_counter());
        Self { is_limited: true, counter, ..self }
    }

    /// Has the child of `spawn` inherit the highest score, so that the kernel takes any process of
    /// the workload, however small, before the guest and before the host's programs. Lowering the
    /// guest's own takes a capability.
    ///
    /// Until the child has put it back, the guest has that score too. So under a limit, any kill that
    /// it takes to make room for the child is brought about first.
    pub fn expendable<T>(&self, program: Program, spawn: impl FnOnce(&Program) -> T) -> T {
        let Some((score, own)) = &self.score else { return spawn(&program) };
        if self.is_limited {
            let _ = memfd_create(c"room", MemfdFlags::CLOEXEC)
                .and_then(|room| fallocate(room, FallocateFlags::empty(), 0, ROOM_TO_START));
        }
        let _ = score.write_at(MAX_OOM_SCORE, 0);
        let child = spawn(&Program { oom_score: Some((score.as_fd(), own)), ..program });
        let _ = score.write_at(own, 0);
        child
    }

    pub fn kills(&self) -> Option<u64> {
        self.counter.as_ref().map_or(Some(self.own_kills.get()), oom_kills)
    }

    pub fn note_kill(&self) {
        self.own_kills.update(|kills| kills + 1);
    }

    /// Reads the machine's count of kills, which is too slow to do at each command's start.
    pub fn sample_host(&self) {
        if self.is_limited {
            return;
        }
        let vmstat = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let kills = vmstat.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
        if self.host_kills.replace(kills).is_some_and(|before| kills > Some(before)) {
            self.last_host_kill.set(Some(Instant::now()));
        }
    }

    /// Kills that come while nothing is sampled are none of the sandbox's.
    pub fn forget_host(&self) {
        self.host_kills.set(None);
    }

    /// Tells an OOM kill from another `SIGKILL`. The kernel counts a kill before it sends the signal,
    /// so no exit can come before its count.
    pub fn explain(&self, exit: Exit, started: Instant, kills_at_start: Option<u64>) -> Exit {
        let was_child = exit == Exit::Code(128 + SIGKILL);
        let was_killed = was_child || exit == Exit::Signal(SIGKILL);
        let has_host_killed = || {
            self.sample_host();
            self.last_host_kill.get().is_some_and(|at| at > started && at.elapsed() < TIME_TO_DIE)
        };
        if was_killed && (self.kills() > kills_at_start || has_host_killed()) {
            Exit::OutOfMemory { was_child }
        } else {
            exit
        }
    }
}
