//! What the host's system would give away: the kernel's command line, and the caller's private files.

use std::collections::VecDeque;
use std::fs::{self, File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access as May;
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::{Access, Content, Mount};

use super::host;
use crate::Result;
use crate::backend::SandboxContext;
use crate::backend::kit::launcher;

/// A machine's provisioning passes passwords and tokens in these.
const BOOT_OPTIONS: [&str; 2] = ["/proc/cmdline", "/proc/bootconfig"];

/// The folders of settings under `/usr`. They are searched whole.
const SETTINGS: [&str; 2] = ["/usr/etc", "/usr/local/etc"];

/// Where a system-wide npm and pip keep their logins, which they leave readable to all.
const LOGINS: [&str; 4] =
    ["/usr/etc/npmrc", "/usr/local/etc/npmrc", "/usr/pip.conf", "/usr/local/pip.conf"];

/// How many entries of other folders are looked at, nearest the top first. All of `/usr` would take a
/// hundred times as long as a create.
const MAX_ENTRIES: usize = 2000;

/// An empty file over each of the kernel's options. Programs read them, and do not expect an error.
pub fn boot_options(context: &SandboxContext) -> Result<Vec<Mount>> {
    let empty = context.dir().join(launcher::EMPTY_FILE);
    if !empty.exists() {
        File::create(&empty)
            .and_then(|file| file.set_permissions(Permissions::from_mode(0o444)))
            .context(|| format!("cannot make {empty:?}"))?;
    }
    let present = BOOT_OPTIONS.into_iter().filter(|path| Path::new(path).exists());
    Ok(present.map(|path| host(path, &empty, Access::Read)).collect())
}

/// The same over each of the [`LOGINS`] that the `system` mounts show, unless it is under a path that is `wanted`.
pub fn logins(context: &SandboxContext, system: &[Mount], wanted: &[PathBuf]) -> Vec<Mount> {
    let is_masked = |path: &Path| {
        system.iter().any(|it| matches!(it.content, Content::Mask) && path.starts_with(&it.target))
    };
    let real = LOGINS.into_iter().filter_map(|path| fs::canonicalize(path).ok());
    real.filter(|path| path.starts_with("/usr") && path.is_file() && !is_masked(path))
        .filter(|path| !wanted.iter().any(|wanted| path.starts_with(wanted)))
        .map(|path| host(path, &context.dir().join(launcher::EMPTY_FILE), Access::Read))
        .collect()
}

/// Masks for what the `system` mounts show that the caller can read and other users cannot, but for what
/// is under a path that is `wanted`. An ordinary caller's workload is the caller on the host.
pub fn private_files(system: &[Mount], wanted: &[PathBuf]) -> Vec<Mount> {
    let us = rustix::process::geteuid().as_raw();
    // Each is a path of the host, and where that shows.
    let mut pending = VecDeque::new();
    for mount in system {
        if let Content::Host(source, _) = &mount.content {
            pending.push_back((PathBuf::from(source), PathBuf::from(&mount.target)));
        }
    }
    let mut masks = Vec::new();
    let mut entries_left = MAX_ENTRIES;
    while let Some((path, target)) = pending.pop_front() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if wanted.iter().any(|wanted| target.starts_with(wanted)) {
            continue;
        }
        let leads_to_wanted = wanted.iter().any(|wanted| wanted.starts_with(&target));
        if is_private(&path, &metadata, us) && !leads_to_wanted {
            masks.push(if metadata.is_dir() {
                Mount { target: target.into(), content: Content::Mask }
            } else {
                // No device opens on our mounts, so this is refused as the file is to other users.
                host(target, "/dev/null".as_ref(), Access::Read)
            });
            continue;
        }
        if !metadata.is_dir() {
            continue;
        }
        let is_whole =
            SETTINGS.iter().any(|it| target.starts_with(it) || Path::new(it).starts_with(&target));
        if !is_whole && (entries_left == 0 || !may_hold_ours(&path, &target, &metadata, us)) {
            continue;
        }
        for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                continue;
            }
            if !is_whole {
                let Some(left) = entries_left.checked_sub(1) else { break };
                entries_left = left;
            }
            pending.push_back((entry.path(), target.join(entry.file_name())));
        }
    }
    masks
}

fn is_private(path: &Path, metadata: &Metadata, us: u32) -> bool {
    let (for_others, need) =
        if metadata.is_dir() { (0o001, May::EXEC_OK) } else { (0o004, May::READ_OK) };
    metadata.mode() & for_others == 0
        && (metadata.uid() == us || rustix::fs::access(path, need).is_ok())
}

/// Whether the caller can write in a folder, or it is one that an administrator fills by hand.
fn may_hold_ours(path: &Path, target: &Path, metadata: &Metadata, us: u32) -> bool {
    metadata.uid() == us
        || target.parent() == Some("/usr/local".as_ref())
        || metadata.mode() & 0o022 != 0 && rustix::fs::access(path, May::WRITE_OK).is_ok()
}
