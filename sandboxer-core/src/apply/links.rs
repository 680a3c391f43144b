//! Links that came out of a sandbox must never steer a later call to another place on the host.
//!
//! Each is given one fixed time of modification. That mark needs no record, holds for every state
//! directory, and stays with a link that is moved or copied.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::tree::Mtime;

use crate::{Error, ErrorCode, Result};

/// 2000-01-01 00:00:42 UTC. The number of seconds is even, so that every filesystem can hold it.
pub const SANDBOX_MTIME: Mtime = Mtime { seconds: 946_684_842, nanos: 0 };

/// As many links as Linux follows in one path.
const MAX_LINKS: usize = 40;

/// Fails if `path`, or any step on the way to it, is a link that a sandbox made.
pub(crate) fn refuse_sandbox_links(path: &Path) -> Result<()> {
    let mut pending = vec![std::path::absolute(path).unwrap_or_else(|_| path.into())];
    for _ in 0..=MAX_LINKS {
        let Some(next) = pending.pop() else { break };
        let mut step = PathBuf::new();
        for part in next.components() {
            step.push(part);
            let Some(link) = step.symlink_metadata().ok().filter(|it| it.is_symlink()) else {
                continue;
            };
            if link.mtime() == SANDBOX_MTIME.seconds && link.mtime_nsec() == 0 {
                let message =
                    format!("{path:?} leads through {step:?}, a link that a sandbox made");
                return Err(Error::new(ErrorCode::PermissionDenied, message)
                    .with_hint("name the place that you mean, or adopt the link with `touch -h`"));
            }
            pending.extend(step.read_link().map(|target| step.with_file_name(target)));
        }
    }
    Ok(())
}

#[test]
fn only_a_marked_link_is_refused_however_it_is_reached() {
    use rustix::fs::{AtFlags, CWD};
    let scratch = tempfile::tempdir().unwrap();
    let at = |name| scratch.path().join(name);
    std::os::unix::fs::symlink("/", at("theirs")).unwrap();
    std::os::unix::fs::symlink("theirs/tmp", at("ours")).unwrap();
    assert!(refuse_sandbox_links(&at("ours/file")).is_ok());
    rustix::fs::utimensat(
        CWD,
        at("theirs"),
        &SANDBOX_MTIME.timestamps(),
        AtFlags::SYMLINK_NOFOLLOW,
    )
    .unwrap();
    for path in ["theirs", "theirs/file", "ours/file"] {
        assert!(refuse_sandbox_links(&at(path)).is_err(), "{path}");
    }
}
