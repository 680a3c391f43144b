//! Files that git would ignore. They are listed and not read, unless there is a reason to.

use std::collections::{HashMap, HashSet};

use sandboxer_guest::tree::bundle::{Blob, is_reserved};
use sandboxer_guest::tree::inventory::{Info, Kind, Stamp};
use sandboxer_guest::tree::{Mtime, is_temporary, split};

use super::walk;
use crate::Result;
use crate::changes::RelPath;
use crate::changes::base_contents::BaseContents;
use crate::changes::version::Known;
use crate::changes::view::View;

/// The ignored files of a base.
pub type Listing = HashMap<RelPath, Known>;

/// The files and links that are, or are in, these ignored paths.
pub fn list(view: &mut View, tops: &[(RelPath, Info)]) -> Result<Vec<(RelPath, Info)>> {
    let is_plain = |path: &[u8]| {
        let name = split(path).1;
        !is_reserved(name) && !is_temporary(name) && path.len() <= walk::MAX_PATH
    };
    let tops = tops.iter().filter(|(path, _)| is_plain(path)).cloned();
    let (folders, mut leaves): (Vec<_>, Vec<_>) = tops.partition(|(_, it)| it.kind == Kind::Folder);
    let folders = folders.into_iter().map(|(path, _)| path).collect();
    leaves.extend(view.leaves_below(folders, |path, _| is_plain(path))?);
    leaves.retain(|(path, info)| info.kind != Kind::Special && is_plain(path));
    Ok(leaves)
}

/// A file of the base that is no longer at its path.
pub struct Gone<'a> {
    pub path: &'a [u8],
    pub blob: Blob,
    pub stamp: Option<Stamp>,
}

/// Which of the `new` ignored files are files of the base that were moved there. Without them, an apply
/// would delete such a file and bring nothing in its place. `newest` is the latest time of any in the base.
pub fn moved(
    view: &mut View,
    gone: &[Gone],
    base: &BaseContents,
    newest: Mtime,
    new: &[(RelPath, Info)],
) -> Result<Vec<RelPath>> {
    let name = |path| split(path).1;
    // A file that was moved and edited keeps its inode. Inodes are reused, so the name must match too.
    let by_inode: HashMap<_, _> =
        new.iter().map(|(path, info)| ((info.inode, name(path)), path)).collect();
    let mut found = Vec::new();
    let mut unexplained = Vec::new();
    for gone in gone {
        match gone.stamp.and_then(|stamp| by_inode.get(&(stamp.inode(), name(gone.path)))) {
            Some(path) => found.push(path.to_vec()),
            None if gone.blob.length > 0 => unexplained.push(gone),
            None => {}
        }
    }

    // A move keeps the time, and a copy mostly keeps the name. Any other twin is there by chance.
    let sizes: HashSet<_> = unexplained.iter().map(|gone| gone.blob.length).collect();
    let names: HashSet<_> = unexplained.iter().map(|gone| name(gone.path)).collect();
    let could_be = |(path, info): &&(RelPath, Info)| {
        sizes.contains(&info.size) && (info.modified <= newest || names.contains(split(path).1))
    };
    let candidates: Vec<_> = new.iter().filter(could_be).map(|(path, _)| path.clone()).collect();
    let mut by_digest = HashMap::<_, Vec<_>>::new();
    for (version, path) in view.versions(&candidates)?.into_iter().zip(&candidates) {
        if let Some(version) = version {
            by_digest.entry(version.digest).or_default().push(path);
        }
    }
    // A fork or a rollback gives a file another inode. Once it is edited too, only its name is left.
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for (path, _) in new.iter().filter(|(path, _)| names.contains(name(path))) {
        by_name.entry(name(path)).or_default().push(path);
    }
    let namesake = |gone: &Gone| match by_name.get(split(gone.path).1)?[..] {
        [only] => Some(only.clone()),
        _ => None,
    };
    for gone in unexplained {
        if candidates.is_empty() {
            found.extend(namesake(gone));
            continue;
        }
        let version = base.version(gone.blob)?;
        let Some(twins) = by_digest.get_mut(&version.digest).filter(|it| !it.is_empty()) else {
            found.extend(namesake(gone));
            continue;
        };
        let best = twins.iter().position(|path| name(path) == name(gone.path)).unwrap_or(0);
        found.push(twins.swap_remove(best).clone());
    }
    Ok(found)
}
