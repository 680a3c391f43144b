//! Git directories, whatever they are called. The host's git obeys the config and the hooks of any that
//! it finds itself in, so no file of a sandbox's is written in one, or makes one.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use sandboxer_guest::tree::bundle::is_reserved;
use sandboxer_guest::tree::{ancestors, join, split};

use crate::changes::{RelPath, to_path};
use crate::{Error, Result};

/// Git takes a folder for a git directory if it has entries with these names.
fn is_git_dir(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("objects") || has("commondir"))
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether `folder` is the top of a work tree.
pub fn is_work_tree(folder: &Path) -> bool {
    exists(&folder.join(".git"))
}

/// Whether `path` is a git directory or lies in one. A work tree may lie in a bare repository.
pub fn is_in_git_dir(path: &Path) -> bool {
    let mut above = path.ancestors().take_while(|folder| !is_work_tree(folder));
    above.any(|folder| is_git_dir(|name| exists(&folder.join(name))))
}

/// The outermost git directories that `paths` would be written in or would make, relative to `folder`.
pub fn among(folder: &Path, paths: &[&RelPath]) -> Result<BTreeSet<RelPath>> {
    let folders: HashSet<_> = paths.iter().flat_map(|path| ancestors(path)).collect();
    let written: HashSet<_> = paths.iter().map(|path| &path[..]).chain(folders.clone()).collect();
    let will_be_git_dir = |dir: &[u8]| {
        is_git_dir(|name| {
            let entry = join(dir, name.as_bytes());
            written.contains(&entry[..]) || exists(&folder.join(to_path(&entry)))
        })
    };
    if !paths.is_empty() && !is_work_tree(folder) && will_be_git_dir(b"") {
        let message = format!("nothing was written: {folder:?} would become a git directory");
        return Err(Error::invalid(message).with_hint("pull it to a new folder"));
    }
    let named = written.iter().copied().filter(|path| is_reserved(split(path).1));
    let all: BTreeSet<_> =
        folders.into_iter().filter(|dir| will_be_git_dir(dir)).chain(named).collect();
    let outermost = all.iter().filter(|dir| !ancestors(dir).any(|outer| all.contains(outer)));
    Ok(outermost.map(|dir| dir.to_vec()).collect())
}

/// Whether `path` is one of `git_dirs`, or lies in one.
pub fn covers(git_dirs: &BTreeSet<RelPath>, path: &[u8]) -> bool {
    git_dirs.contains(path) || ancestors(path).any(|folder| git_dirs.contains(folder))
}
