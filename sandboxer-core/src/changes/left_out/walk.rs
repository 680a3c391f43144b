//! Decides which paths a diff compares and which it leaves out, one level of folders at a time.

use std::collections::HashMap;

use sandboxer_guest::tree::bundle::is_reserved;
use sandboxer_guest::tree::inventory::{Info, Kind};
use sandboxer_guest::tree::{MAX_DEPTH, is_temporary, join};

use super::gitignore::{self, Rules};
use crate::changes::RelPath;
use crate::changes::git::repository::Indexes;
use crate::changes::node::Node;
use crate::changes::view::{Found, View};
use crate::{Error, ErrorCode, Result};

/// Git takes no longer path.
pub const MAX_PATH: usize = 4095;

/// What is at a path now.
#[derive(Clone, Copy)]
pub enum Seen {
    Folder {
        mode: u32,
    },
    /// A file or a link.
    Leaf(Info),
    Ignored(Info),
    /// No patch could hold it: a special file, or a name that git refuses.
    Unfit,
    /// It may not be read, or could not be when the base was taken.
    Unknown,
}

/// Every path but those in folders that do not count. What counted in the base still does; all else is
/// held against the rules, and against what git tracks.
pub fn walk(
    view: &mut View,
    base: &HashMap<RelPath, Node>,
    rules: &mut Rules,
    indexes: &mut Indexes,
) -> Result<Vec<(RelPath, Seen)>> {
    let mut seen = Vec::new();
    let mut level = vec![(RelPath::new(), 0)];
    for depth in 0.. {
        let (folders, modes): (Vec<_>, Vec<_>) = std::mem::take(&mut level).into_iter().unzip();
        if folders.is_empty() {
            break;
        }
        let mut placed = Vec::new();
        let mut new = Vec::new();
        for ((listing, folder), mode) in view.list(&folders)?.into_iter().zip(folders).zip(modes) {
            let Some(listing) = listing else {
                if depth == 0 {
                    let message = "the workspace may not be read";
                    return Err(Error::new(ErrorCode::PermissionDenied, message));
                }
                seen.push((folder, Seen::Unknown));
                continue;
            };
            for found in listing.into_iter().filter(|it| !is_temporary(&it.name)) {
                if found.name == b".git" {
                    rules.note_repository(&folder);
                    continue;
                }
                if found.name == gitignore::FILE {
                    rules.note(&folder);
                }
                let path = join(&folder, &found.name);
                match (base.get(&path), found.info.kind == Kind::Folder) {
                    (Some(Node::Unknown), _) => placed.push((path, Seen::Unknown)),
                    (Some(Node::Folder), true) | (Some(Node::Leaf(..)), false) => {
                        placed.push((path, by_kind(&found)));
                    }
                    _ => new.push((path, found)),
                }
            }
            if depth > 0 {
                seen.push((folder, Seen::Folder { mode }));
            }
        }
        rules.prepare(view, new.iter().map(|(path, _)| path))?;
        for (path, found) in new {
            let what = if rules.ignores(&path, found.info.kind == Kind::Folder)
                && !indexes.cover(view, rules.repository_of(&path), &path)?
            {
                Seen::Ignored(found.info)
            } else if is_reserved(&found.name) || path.len() > MAX_PATH {
                Seen::Unfit
            } else {
                by_kind(&found)
            };
            placed.push((path, what));
        }
        for (path, what) in placed {
            match what {
                Seen::Folder { mode } if depth + 1 < MAX_DEPTH => level.push((path, mode)),
                Seen::Folder { .. } => seen.push((path, Seen::Unknown)),
                _ => seen.push((path, what)),
            }
        }
    }
    Ok(seen)
}

fn by_kind(found: &Found) -> Seen {
    match found.info.kind {
        Kind::Folder => Seen::Folder { mode: found.info.mode },
        Kind::Special => Seen::Unfit,
        Kind::Link if found.name.eq_ignore_ascii_case(b".gitmodules") => Seen::Unfit,
        Kind::File | Kind::Executable | Kind::Link => Seen::Leaf(found.info),
    }
}
