//! Bringing the files that git LFS has stored inside to a repository of the host.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, fchown};
use std::path::Path;

use sandboxer_guest::tree::bundle::Blob;

use super::write::umask;
use crate::workspace::git::object::Format;

/// Stores `blob` of `bundle` in `git_dir` as the object `id`, unless that is there. LFS trusts the name of
/// a file, so contents with another hash are passed over, as `false`.
pub fn store(
    git_dir: &Path,
    id: &str,
    blob: Blob,
    bundle: &File,
    owner: Option<[u32; 2]>,
) -> io::Result<bool> {
    let names = ["lfs", "objects", &id[..2], &id[2..4]];
    if git_dir.join(names.join("/")).join(id).exists() {
        return Ok(true);
    }
    if Format::Sha256.hash(blob.reader(bundle))? != id {
        return Ok(false);
    }
    let (uid, gid) = owner.map(|[uid, gid]| (uid, gid)).unzip();
    let mut folder = git_dir.to_owned();
    for name in names {
        folder.push(name);
        match fs::create_dir(&folder) {
            // Root must not be led elsewhere by a link of the repository's owner.
            Err(_) if folder.is_dir() && (owner.is_none() || !folder.is_symlink()) => {}
            made => made.and_then(|()| chown(&folder, uid, gid))?,
        }
    }
    let file = tempfile::NamedTempFile::new_in(&folder)?;
    blob.write_to(bundle, file.as_file())?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o666 & !umask()))?;
    fchown(file.as_file(), uid, gid)?;
    file.persist(folder.join(id))?;
    Ok(true)
}
