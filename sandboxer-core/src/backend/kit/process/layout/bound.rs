//! The mounts that keep parts of a bound folder from the workload.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use sandboxer_guest::plan::launch::{Access, Content, Layout, Mount};

use super::host;
use crate::Result;
use crate::backend::SandboxContext;
use crate::workspace::bound::{self, CoverKind};

/// Where the folder is mounted once more, out of sight.
const PINS: &str = "/run/sandboxer/pins";

/// Makes `read_only`, which are real paths, and the sandbox's covers hold wherever `folder` shows.
pub fn guard(
    layout: &mut Layout,
    context: &SandboxContext,
    folder: &Path,
    read_only: &[PathBuf],
) -> Result<()> {
    let read_only: Vec<_> = read_only.iter().filter(|path| path.starts_with(folder)).collect();
    let mut covers = BTreeMap::new();
    for cover in bound::covers(context.dir())? {
        let path = folder.join(&cover.path);
        // The host may have changed it since. A mount would make it anew, or follow a link.
        if path.canonicalize().is_ok_and(|real| real == path) {
            covers.insert(path, cover.kind);
        }
    }

    // By target, which puts a folder before what is in it.
    let mut added = BTreeMap::new();
    let mut folder_access = Access::Read;
    for mount in &layout.mounts {
        let Content::Host(source, access) = &mount.content else { continue };
        if !Path::new(source).starts_with(folder) {
            continue;
        }
        let target_of = |path: &Path| {
            let below = path.strip_prefix(source).ok()?;
            Some(Path::new(&mount.target).join(below).components().collect::<PathBuf>())
        };
        if *access != Access::Read {
            folder_access = *access;
            for path in &read_only {
                // What lies under a cover is read-only already, and may not be shown.
                let is_covered = covers.keys().any(|cover| path.starts_with(cover));
                if let Some(target) = target_of(path).filter(|_| !is_covered) {
                    added.insert(target, Content::Host(path.into(), Access::Read));
                }
            }
        }
        for (path, kind) in &covers {
            let Some(target) = target_of(path) else { continue };
            let copy = |number, access| {
                Content::Host(bound::copy_path(context.dir(), number).into(), access)
            };
            let may_write = !read_only.iter().any(|it| path.starts_with(it));
            let content = match *kind {
                CoverKind::EmptyFolder => Content::Mask,
                CoverKind::Writable(number) if may_write => copy(number, Access::Write),
                CoverKind::Writable(number) | CoverKind::ReadOnly(number) => {
                    copy(number, Access::Read)
                }
            };
            added.insert(target, content);
        }
    }
    for (target, content) in added {
        layout.mounts.push(Mount { target: target.into(), content });
    }
    let guarded = covers.keys().chain(read_only);
    pin(layout, folder, folder_access, guarded.filter_map(|path| path.strip_prefix(folder).ok()));
    Ok(())
}

/// Keeps the folders above each of `paths` from being renamed, after which another could take their place.
///
/// The kernel renames nothing that is a mount point anywhere in the caller's namespace. These mounts are
/// made in a hidden view of the folder, since in the workspace they would also stop `rename` and `link`
/// between a pinned folder and the rest.
fn pin<'a>(
    layout: &mut Layout,
    folder: &Path,
    access: Access,
    paths: impl Iterator<Item = &'a Path>,
) {
    let above: BTreeSet<_> = paths.flat_map(|path| path.ancestors().skip(1)).collect();
    if above.len() < 2 {
        return;
    }
    layout.mounts.push(host(PINS, folder, access));
    // The deepest first. The last is the view itself, which hides them all.
    for path in above.into_iter().rev() {
        let target: PathBuf = Path::new(PINS).join(path).components().collect();
        layout.mounts.push(Mount { target: target.into(), content: Content::Mask });
    }
}
