//! What holds where the guest runs, on the kernel's word and not on an engine's.

use rustix::process::DumpableBehavior;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use crate::cgroup::Membership;
use crate::plan::launch::Confinement;
use crate::sys;
use crate::wire::Probe;

pub fn take(neighbour: Option<(u32, u32)>, max_processes: Option<u64>) -> Probe {
    let mounts = || std::fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let Confinement { shm, max_processes, is_protected } = confinement(max_processes);
    Probe {
        neighbour,
        hides_writes: is_gvisor()
            && mounts().lines().any(|line| line.starts_with("none / overlay ")),
        has_seccomp: rustix::thread::secure_computing_mode()
            == Ok(rustix::thread::SecureComputingMode::Filter),
        pid_scope: crate::plan::launch::pid_scope().ok(),
        is_offline: is_powerless()
            && capability_is_in_bounding_set(CapabilitySet::NET_ADMIN) == Ok(false)
            && sys::live_interfaces().is_ok_and(|live| live.is_empty()),
        limits: Membership::of("self").limits(),
        disk: rustix::fs::statvfs("/").map_or(u64::MAX, |disk| disk.f_blocks * disk.f_frsize),
        shm,
        max_processes,
        is_protected,
        now: std::time::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

/// The part that a launcher's caller cannot see from outside.
pub fn confinement(max_processes: Option<u64>) -> Confinement {
    // With this setting, acting as another user, which only root can, would make it dumpable again.
    let reopens = rustix::process::geteuid().is_root()
        && std::fs::read_to_string("/proc/sys/fs/suid_dumpable").is_ok_and(|it| it.trim() == "1");
    // gVisor lets any process open the descriptors of another.
    let stays_shut = !reopens
        && !is_gvisor()
        && rustix::process::dumpable_behavior() != Ok(DumpableBehavior::Dumpable);
    let shm = rustix::fs::statfs("/dev/shm").ok().filter(|shm| shm.f_type == libc::TMPFS_MAGIC);
    Confinement {
        shm: shm.map(|shm| shm.f_blocks * shm.f_bsize as u64),
        max_processes,
        is_protected: rustix::process::getpid().is_init() && is_powerless() && stays_shut,
    }
}

fn is_powerless() -> bool {
    let powers = [CapabilitySet::SYS_PTRACE, CapabilitySet::SYS_ADMIN];
    powers.iter().all(|power| capability_is_in_bounding_set(*power) == Ok(false))
}

/// It always gives this for its kernel's build.
fn is_gvisor() -> bool {
    rustix::system::uname().version() == c"#1 SMP Sun Jan 10 15:06:54 PST 2016"
}
