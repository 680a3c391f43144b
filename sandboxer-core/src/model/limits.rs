//! Limits on resources: as a profile asks for them, and as they are found to hold.

use sandboxer_guest::cgroup;
use serde::{Deserialize, Serialize};

use super::value;
use crate::{Error, ErrorCode, Result};

/// The largest default for `limits.pids`, however large the host.
const MAX_DEFAULT_PIDS: u64 = 32_768;
/// The default on another host: a quarter of the least `kernel.pid_max` that Linux starts with.
pub(crate) const REMOTE_PIDS: u32 = 8192;
/// The largest default for `limits.min_free_disk`.
const MAX_DEFAULT_FREE_DISK: u64 = 2 << 30;

super::words! {
    /// A bound that a command can run into.
    Limit {
        /// A `max_output` that the caller did not choose.
        MaxOutput,
        /// The number of processes and threads.
        Pids,
        /// The size of `/dev/shm`.
        Shm,
        /// The room on the disk.
        Disk,
    }
}

impl Limit {
    /// What ran out, and what to do about it.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::MaxOutput => {
                "its output was cut: set max_output, to keep more or to accept a cut"
            }
            Self::Pids => "the sandbox ran out of processes: end some, or raise limits.pids",
            Self::Shm => "/dev/shm was full: remove files there, or raise limits.shm",
            Self::Disk => "the disk was full: remove files",
        }
    }
}

/// The processes and threads of a sandbox on this host whose profile names no number: a quarter of
/// what the kernel, and this user, may have.
pub(crate) fn default_pids() -> u32 {
    let sysctl = |name: &str| {
        std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
    };
    let own = rustix::process::getrlimit(rustix::process::Resource::Nproc).current;
    let bounds = [sysctl("pid_max"), sysctl("threads-max"), own].into_iter().flatten();
    // Where that is too little for a build, the user's own limit is what it runs into.
    (bounds.min().unwrap_or(u64::MAX) / 4).clamp(1024, MAX_DEFAULT_PIDS) as u32
}

/// Limits on the whole sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of memory.
    #[serde(deserialize_with = "value::deserialize", skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Processors' worth of time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// Processes and threads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,
    /// Bytes of disk.
    #[serde(deserialize_with = "value::deserialize", skip_serializing_if = "Option::is_none")]
    pub disk: Option<u64>,
    /// Bytes of `/dev/shm`, which are memory.
    #[serde(deserialize_with = "value::deserialize", skip_serializing_if = "Option::is_none")]
    pub shm: Option<u64>,
    /// Bytes of the host's disk that are kept free. A command that writes on into them is ended.
    #[serde(deserialize_with = "value::deserialize", skip_serializing_if = "Option::is_none")]
    pub min_free_disk: Option<u64>,
}

impl Limits {
    pub(crate) fn for_kernel(&self) -> cgroup::Limits {
        cgroup::Limits {
            memory: self.memory,
            millicpus: self.cpus.map(|cpus| (cpus * 1000.0).round() as u64),
            pids: self.pids.map(Into::into),
        }
    }

    /// The size of `/dev/shm` on this host: as asked, or else an eighth of the memory.
    pub(crate) fn shm_or_default(&self) -> u64 {
        let system = rustix::system::sysinfo();
        let memory = system.totalram * u64::from(system.mem_unit);
        self.shm.unwrap_or((memory / 8).max(64 << 20))
    }

    /// The size of a container's `/dev/shm`, if not the engine's own. No death but the guest's gives back
    /// what files in there take, so under `memory` it is half of that.
    pub(crate) fn container_shm(&self) -> Option<u64> {
        self.shm.or(self.memory.map(|bytes| bytes / 2))
    }

    /// What was found of each limit that is asked for, and of those that hold unasked. `disk` is the
    /// size of the filesystem that the sandbox writes to.
    pub(crate) fn as_found(&self, found: cgroup::Limits, disk: Option<u64>) -> Self {
        // Under a quota, that size is the quota's, and filling it harms nobody else.
        let shared_disk = disk.filter(|_| self.disk.is_none());
        let default_floor = shared_disk.map(|size| (size / 10).min(MAX_DEFAULT_FREE_DISK));
        Self {
            memory: self.memory.and(found.memory),
            cpus: self.cpus.and(found.millicpus).map(|millis| millis as f64 / 1000.0),
            pids: found.pids.and_then(|pids| pids.try_into().ok()),
            disk: self.disk.and(disk),
            shm: None,
            // The guest holds this one, wherever it runs.
            min_free_disk: self.min_free_disk.or(default_floor),
        }
    }

    /// Refuses if any of these limits is missing from `held`, or looser there.
    pub(crate) fn must_hold(&self, held: &Self) -> Result<()> {
        let (asked, found) = (self.for_kernel(), held.for_kernel());
        let pairs = [
            ("memory", asked.memory, found.memory),
            ("cpus", asked.millicpus, found.millicpus),
            ("pids", asked.pids, found.pids),
            ("disk", self.disk, held.disk),
            // The kernel rounds it up to whole pages.
            ("shm", self.shm.map(|bytes| bytes.saturating_add(64 << 10)), held.shm),
            ("min_free_disk", self.min_free_disk, held.min_free_disk),
        ];
        let unmet = pairs.iter().filter(|(_, asked, found)| {
            asked.is_some_and(|asked| found.is_none_or(|found| found > asked))
        });
        let keys: Vec<_> = unmet.map(|(key, ..)| format!("limits.{key}")).collect();
        if keys.is_empty() {
            return Ok(());
        }
        let message = format!(
            "{} cannot be enforced: the kernel shows no such limit on the sandbox",
            keys.join(", ")
        );
        Err(Error::new(ErrorCode::Unsupported, message))
    }
}
