//! Facts about this host's system: where its programs are, and which ids a workload can be given.

use std::fs;
use std::os::unix::fs::MetadataExt;

use sandboxer_guest::plan::ids::is_mapped;

use crate::{Error, ErrorCode, Result};

/// Programs and libraries. On most systems all but the first are links into it.
pub(crate) const SYSTEM_PATHS: [&str; 7] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// In the range that neither distributions nor systemd hand out, so no file or process has it.
pub const UNUSED_ID: u32 = 1_900_000_000;

/// The overflow id, which the kernel shows for any id that is not mapped.
pub const NOBODY: u32 = 65_534;

/// For a root caller, the user and group id that the workload has on the host.
///
/// A user namespace alone does not do: a workload that is uid 1000 inside and uid 0 outside reads
/// root's private files, and writes to `/proc/sys`.
pub fn unprivileged_id() -> Result<Option<u32>> {
    if !rustix::process::geteuid().is_root() {
        return Ok(None);
    }
    match [UNUSED_ID, NOBODY].into_iter().find(|id| has_id(*id)) {
        Some(id) => Ok(Some(id)),
        // The machine's true root owns `/proc/sys`. If that is not us, we are root in name only.
        None if fs::metadata("/proc/sys").is_ok_and(|sys| sys.uid() != 0) => Ok(None),
        None => Err(Error::new(
            ErrorCode::BackendUnavailable,
            "the workload would be root on the host: this user namespace has no other id to give it",
        )
        .with_hint("run as an ordinary user, or map a range of ids that includes 65534")),
    }
}

/// Whether a user and a group with this id can exist in this process's user namespace.
pub fn has_id(id: u32) -> bool {
    let maps = ["uid_map", "gid_map"].map(|name| fs::read_to_string(format!("/proc/self/{name}")));
    maps.iter().all(|map| map.as_ref().map_or(true, |map| is_mapped(map, id)))
}
