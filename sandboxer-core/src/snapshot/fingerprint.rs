//! Telling whether a repo is still as it was when it was frozen.

use std::os::unix::ffi::OsStrExt;

use sandboxer_guest::tree::inventory::{self, Info, Kind, Piece, Query};
use sandboxer_guest::tree::{Force, join};

use crate::Result;
use crate::workspace::Selection;

/// A name that stays the same for as long as no selected file changes, and that no label can be.
/// `None` if one has changed so lately that another change could go unseen.
pub(crate) fn fingerprint(files: &Selection) -> Result<Option<String>> {
    let (mut hasher, mut is_settled) = (blake3::Hasher::new(), true);
    hasher.update(files.root().as_os_str().as_bytes());
    // A frozen repo is not synced to disk, so none from before a restart is trusted.
    hasher.update(crate::state::pid_scope().unwrap_or_default().0.as_bytes());
    let mut git_dirs = Vec::new();
    let mut folders = vec![Vec::new()];
    while !folders.is_empty() {
        let (mut below, mut index) = (Vec::new(), 0);
        inventory::answer(files.root(), &Query::List(folders.clone()), Force::No, &mut |piece| {
            let Piece::Found { name, info: Info { kind, stamp, .. } } = piece else {
                index += 1;
                return Ok(());
            };
            let path = join(&folders[index], name);
            if files.keeps(std::ffi::OsStr::from_bytes(&path).as_ref(), kind == Kind::Folder) {
                is_settled &= stamp.is_some();
                hasher
                    .update(&[0])
                    .update(&path)
                    .update(&[0])
                    .update(serde_json::json!(stamp).to_string().as_bytes());
                if kind == Kind::Folder {
                    below.push(path);
                } else if let Some(borrowed) =
                    files.borrowed(std::ffi::OsStr::from_bytes(&path).as_ref())
                {
                    git_dirs.extend(borrowed.folders());
                }
            }
            Ok(())
        })?;
        folders = below;
    }
    for git_dir in git_dirs {
        let Some(name) = fingerprint(&Selection::all(&git_dir))? else { return Ok(None) };
        hasher.update(name.as_bytes());
    }
    if let Some(for_git) = files.for_git() {
        hasher.update(&for_git.fingerprint());
    }
    Ok(is_settled.then(|| format!(".{}", hasher.finalize().to_hex())))
}
