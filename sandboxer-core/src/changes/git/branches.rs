//! The commits that were made inside: the refs that have moved, and the objects that they may need.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::tree::inventory::Kind;
use sandboxer_guest::tree::{Force, ancestors, is_one_name, join};
use serde::Serialize;

use super::reftable::{self, Value};
use super::{Refs, marks, repository};
use crate::changes::left_out::gitignore::below;
use crate::changes::view::{Place, View};
use crate::changes::{RelPath, to_path};
use crate::model::lossy;
use crate::workspace::git::borrowed::Borrowed;
use crate::workspace::git::object::{is_hex, is_id, to_hex};
use crate::workspace::git::repositories::{common_dir, git_dir_of, read_start};
use crate::{Result, workspace};

/// The size limit for the refs of one repository, stored and expanded.
const MAX_REFS: usize = 64 << 20;

/// A branch that was made or moved inside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Branch {
    /// Its name. A detached `HEAD` or `worktrees/NAME/HEAD`, the latest `stash`, each older one as
    /// `stashes/COMMIT`, `tags/NAME` and `notes/NAME` count as branches.
    pub name: String,
    /// The id of its last commit.
    pub commit: String,
    /// The top of its repository, relative to the workspace: `.`, unless it is a nested one.
    #[serde(serialize_with = "lossy::one")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub repository: PathBuf,
}

/// The refs of the repository at `top`.
pub fn read(view: &mut View, top: &[u8]) -> Result<Refs> {
    let git_dir = repository::git_dir(view, top)?;
    read_in(view, &git_dir)
}

/// The refs that a sync brings from the host's repository at `top`, with the mark [`marks::SOURCE_HEAD`]. `None`
/// if a copy of `root` does not get that repository. Both are real paths.
pub fn refs_on_host(top: &Path, root: &Path, unwanted: &AtomicBool) -> Result<Option<Refs>> {
    let Some(own) = git_dir_of(top) else { return Ok(None) };
    let common = common_dir(&own);
    // A linked worktree within `root` has the refs of another repository there.
    let is_copied = own == common && own.starts_with(root) || Borrowed::of(top, root).is_some();
    if !is_copied {
        return Ok(None);
    }
    let place = Place::Folder(common.clone(), Force::No);
    let mut refs = read_in(&mut View::new(&place, unwanted), b"")?;
    refs.retain(|name, _| !is_stash_or_work_tree(name));
    let head = read_start(&own.join("HEAD"), 4096);
    if own != common {
        refs.remove("HEAD");
        let commit = str::from_utf8(head.trim_ascii()).ok().filter(|id| is_id(id));
        refs.extend(commit.map(|id| ("HEAD".into(), id.into())));
    }
    refs.extend(marks::head(&head).map(|branch| (marks::SOURCE_HEAD.into(), branch)));
    Ok(Some(refs))
}

/// Whether `name` is that of a stash, or of another work tree's `HEAD`.
pub fn is_stash_or_work_tree(name: &str) -> bool {
    name == "stash"
        || name.strip_prefix("stashes/").is_some_and(is_id)
        || name.starts_with("worktrees/") && name.ends_with("/HEAD")
}

/// Whether one name lies below the other. Git cannot have both the refs `a` and `a/b`.
pub fn is_nested(one: &str, other: &str) -> bool {
    let is_below = |outer: &str, inner: &str| {
        inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('/'))
    };
    is_below(one, other) || is_below(other, one)
}

fn read_in(view: &mut View, git_dir: &[u8]) -> Result<Refs> {
    let in_git_dir = |name: &[u8]| join(git_dir, name);
    let mut budget = MAX_REFS;
    // By their full names. A later source overrides an earlier one, as in git.
    let mut found = BTreeMap::<Vec<u8>, Vec<u8>>::new();

    let lists = [&b"packed-refs"[..], b"reftable/tables.list", b"logs/refs/stash"].map(in_git_dir);
    let lists = view.read(&lists, &mut budget)?;
    for line in lists[0].split(|byte| *byte == b'\n') {
        if let Some(space) = line.iter().position(|byte| *byte == b' ') {
            found.insert(line[space + 1..].into(), line[..space].into());
        }
    }

    // Git has the older stashes in this log alone. The second word of each line is one.
    let stashes = lists[2].split(|byte| *byte == b'\n');
    for id in stashes.filter_map(|line| line.split(|byte| *byte == b' ').nth(1)).rev().skip(1) {
        found.insert([b"refs/stashes/", id].concat(), id.into());
    }

    let mut loose = Vec::from([&b"HEAD"[..], b"refs/stash"].map(in_git_dir));
    let folders = [&b"refs/heads"[..], b"refs/tags", b"refs/notes"].map(in_git_dir).into();
    loose.extend(view.leaves_below(folders, |_, _| true)?.into_iter().map(|(path, _)| path));
    for (path, text) in loose.iter().zip(view.read(&loose, &mut budget)?) {
        if !text.is_empty() {
            found.insert(below(git_dir, path).into(), text.trim_ascii().into());
        }
    }

    // Another work tree may have commits on a detached `HEAD` of its own.
    let work_trees = in_git_dir(b"worktrees");
    let is_near = |path: &[u8], _: &_| ancestors(path).next() == Some(&work_trees);
    let files = view.leaves_below(vec![work_trees.clone()], is_near)?.into_iter();
    let heads: Vec<_> = files.map(|(path, _)| path).filter(|it| it.ends_with(b"/HEAD")).collect();
    for (path, text) in heads.iter().zip(view.read(&heads, &mut budget)?) {
        found.insert(join(b"refs", below(git_dir, path)), text.trim_ascii().into());
    }

    let names = lists[1].split(|byte| *byte == b'\n');
    let names = names.filter(|name| is_one_name(to_path(name).as_os_str()));
    let tables: Vec<_> = names.map(|name| in_git_dir(&join(b"reftable", name))).collect();
    for table in view.read(&tables, &mut budget)? {
        reftable::read(&table, &mut budget, |name, value| match value {
            Value::Object(id) => _ = found.insert(name.into(), to_hex(&id).into()),
            Value::Deleted | Value::Symbolic => _ = found.remove(name),
        });
    }

    // In reverse, so that a branch has the last word on a name such as `stash`.
    let refs = found.iter().rev().filter(|(_, id)| is_hex(id, &[40, 64]));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(refs.filter_map(|(name, id)| Some((short_name(&text(name))?, text(id)))).collect())
}

/// `None` for a ref that is no work of the workload's, or whose name git would refuse.
fn short_name(full: &str) -> Option<String> {
    let folders = ["refs/tags/", "refs/notes/", "refs/stashes/", "refs/worktrees/"];
    let keeps_its_folder = folders.iter().any(|it| full.starts_with(it));
    let name = match full {
        "HEAD" => full,
        _ if full == "refs/stash" || keeps_its_folder => &full["refs/".len()..],
        _ => full.strip_prefix("refs/heads/")?,
    };
    let is_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    let is_valid = name.split('/').all(is_part)
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && !["..", "@{"].iter().any(|bad| name.contains(bad))
        && !name.ends_with('.');
    is_valid.then(|| name.into())
}

/// The object files of the repository at `top` that its counterpart in `source` lacks. Each comes as its
/// path in the tree, and its path below `objects`.
pub fn new_objects(
    view: &mut View,
    top: &[u8],
    source: Option<&Path>,
) -> Result<Vec<(RelPath, String)>> {
    let folder = join(&repository::git_dir(view, top)?, b"objects");
    let source_objects = source.map(|source| git_dir_in(source, top).join("objects"));
    let is_near = |path: &[u8], _: &_| ancestors(path).next() == Some(&folder);
    let mut objects = Vec::new();
    for (path, info) in view.leaves_below(vec![folder.clone()], is_near)? {
        let name = String::from_utf8_lossy(&path[folder.len() + 1..]).into_owned();
        if info.kind != Kind::Link
            && is_object_file(&name)
            && !source_objects.as_ref().is_some_and(|objects| objects.join(&name).exists())
        {
            objects.push((path, name));
        }
    }
    Ok(objects)
}

/// The LFS objects of the repository at `top` that its counterpart in `source` lacks. Each comes as its path in
/// the tree, and its id.
pub fn new_lfs_objects(
    view: &mut View,
    top: &[u8],
    source: Option<&Path>,
) -> Result<Vec<(RelPath, String)>> {
    let folder = join(&repository::git_dir(view, top)?, b"lfs/objects");
    let source_objects = source.map(|source| git_dir_in(source, top).join("lfs/objects"));
    let mut objects = Vec::new();
    for (path, info) in view.leaves_below(vec![folder.clone()], |_, _| true)? {
        let name = to_path(below(&folder, &path));
        let id = name.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if info.kind != Kind::Link
            && is_hex(id.as_bytes(), &[64])
            && !source_objects.as_ref().is_some_and(|objects| objects.join(name).exists())
        {
            objects.push((path, id));
        }
    }
    Ok(objects)
}

/// The git directory of the host that has the objects of the repository at `top` in `source`.
pub fn git_dir_in(source: &Path, top: &[u8]) -> PathBuf {
    let enclosing = workspace::git::subfolder::top_of(source).filter(|_| top.is_empty());
    common_dir(&workspace::git_dir(&enclosing.unwrap_or(source).join(to_path(top))))
}

/// Nothing else of a git directory may reach the host's git: `info/alternates`, say, names other folders.
fn is_object_file(name: &str) -> bool {
    match name.split_once('/') {
        Some(("pack", file)) => {
            let stem = file.strip_suffix(".pack").or(file.strip_suffix(".idx"));
            stem.is_some_and(|stem| stem.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-'))
        }
        Some((folder, file)) => {
            is_hex(folder.as_bytes(), &[2]) && is_hex(file.as_bytes(), &[38, 62])
        }
        None => false,
    }
}
