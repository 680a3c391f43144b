//! Whether files may be written into a folder, decided before anything is.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::plan::apply::NewFile;
use sandboxer_guest::tree;
use sandboxer_guest::tree::bundle::is_reserved;
use sandboxer_guest::tree::inventory::{Info, Kind};

use super::git_dirs;
use super::journal::Purpose;
use crate::changes::{Known, RelPath, Version, View, to_path};
use crate::{Error, ErrorCode, Result, workspace};

const NAMED_CONFLICTS: usize = 10;

/// What a path of the folder is to hold.
pub struct Wanted {
    pub path: RelPath,
    /// `None` for nothing, or for a folder.
    pub new: Option<(NewFile, Version)>,
    /// What may be replaced. Anything else is the host's own work.
    pub accepts: Vec<Known>,
    /// For the journal.
    pub inside: Option<RelPath>,
    pub purpose: Purpose,
}

impl Wanted {
    pub fn version(&self) -> Option<Version> {
        self.new.as_ref().map(|(_, version)| *version)
    }

    /// Whether the sandbox has had the file both executable and not. If not, the host's choice stays.
    pub fn has_changed_kind(&self) -> bool {
        let kind = self.version().map(|version| version.kind);
        let is_other =
            |known: &Known| matches!(known, Known::Version(old) if Some(old.kind) != kind);
        self.accepts.iter().any(is_other) || self.accepts.iter().all(|it| *it == Known::Absent)
    }
}

/// What the check found at one path.
pub struct Found {
    pub info: Option<Info>,
    /// Set for a file or a link that can be read.
    pub version: Option<Version>,
    /// Whether it is not yet as it is to be.
    pub differs: bool,
    /// Whether it is someone else's work, or something is in the way.
    pub is_conflict: bool,
}

/// Refuses a path that leaves the folder, or lies in its git directory or in one of `state_dirs`.
pub fn paths<'a>(
    folder: &Path,
    paths: impl Iterator<Item = &'a RelPath>,
    state_dirs: &[PathBuf],
) -> Result<()> {
    let guarded = state_dirs.iter().cloned().chain([workspace::git_dir(folder)]);
    let guarded: Vec<_> = guarded.filter_map(|dir| dir.canonicalize().ok()).collect();
    let is_in_git_dir = git_dirs::is_in_git_dir(folder);
    for path in paths {
        let whole = folder.join(to_path(path));
        let is_plain =
            path.split(|byte| *byte == b'/').all(|name| tree::is_one_name(OsStr::from_bytes(name)));
        let is_guarded = is_in_git_dir
            || whole.iter().any(|name| is_reserved(name.as_bytes()))
            || guarded.iter().any(|dir| whole.starts_with(dir) || dir.starts_with(&whole));
        if !is_plain || is_guarded {
            return Err(Error::invalid(format!(
                "cannot write {whole:?}: it is outside the folder, or in a git directory or sandboxer's state"
            )));
        }
    }
    Ok(())
}

/// What is at each path of `wanted`, which is sorted. With `overwrite`, no file or link is a conflict.
pub fn contents(view: &mut View, wanted: &[Wanted], overwrite: bool) -> Result<Vec<Found>> {
    // This comes first. If a file changes after it, the step that writes will notice.
    let check = Check { infos: look(view, wanted)?, wanted };
    let paths: Vec<_> = wanted.iter().map(|wanted| wanted.path.clone()).collect();
    let versions = view.versions(&paths)?;

    let mut found = Vec::with_capacity(wanted.len());
    for (wanted, version) in wanted.iter().zip(versions) {
        let info = check.infos.get(&wanted.path).copied();
        let (differs, is_safe) = match (info.filter(|info| info.kind != Kind::Folder), version) {
            (None, _) if wanted.new.is_none() => (false, true),
            (None, _) => {
                let may_add = overwrite || wanted.accepts.contains(&Known::Absent);
                (true, may_add && check.will_be_free(view, &wanted.path)?)
            }
            (Some(info), Some(version)) => judge(wanted, &info, version, overwrite),
            // A pipe, a device, or a file that may not be read and so cannot be kept.
            (Some(_), None) => (true, false),
        };
        found.push(Found { info, version, differs, is_conflict: !is_safe });
    }
    Ok(found)
}

/// What is at each wanted path, and at each folder above one.
fn look(view: &mut View, wanted: &[Wanted]) -> Result<HashMap<RelPath, Info>> {
    let needed: HashSet<&[u8]> =
        wanted.iter().flat_map(|it| tree::ancestors(&it.path).chain([&it.path[..]])).collect();
    let folders: BTreeSet<_> = needed.iter().map(|path| tree::split(path).0.to_vec()).collect();
    let folders = Vec::from_iter(folders);
    let mut infos = HashMap::new();
    for (folder, listing) in folders.iter().zip(view.list(&folders)?) {
        for entry in listing.ok_or_else(|| cannot_list(folder))? {
            let path = tree::join(folder, &entry.name);
            if needed.contains(&path[..]) {
                infos.insert(path, entry.info);
            }
        }
    }
    Ok(infos)
}

fn cannot_list(folder: &[u8]) -> Error {
    Error::new(
        ErrorCode::PermissionDenied,
        format!("nothing was written: cannot list {:?}", to_path(folder)),
    )
}

/// Whether a file or a link differs from what is wanted, and whether it is safe to go on.
fn judge(wanted: &Wanted, info: &Info, found: Version, overwrite: bool) -> (bool, bool) {
    if let Some(new) = wanted.version().filter(|new| new.has_contents_of(&found)) {
        return (new.kind != found.kind && wanted.has_changed_kind(), true);
    }
    let matches = |known: &Known| match known {
        Known::Version(version) => version.has_contents_of(&found),
        other => *other == Known::listed(info),
    };
    (true, overwrite || wanted.accepts.iter().any(matches))
}

/// The first few of `items`, for a message.
pub fn first_few(items: &[String]) -> String {
    let named = items[..items.len().min(NAMED_CONFLICTS)].join(", ");
    match items.len().saturating_sub(NAMED_CONFLICTS) {
        0 => format!("[{named}]"),
        more => format!("[{named}] and {more} more"),
    }
}

/// The refusal to write over what `owner`, a folder or a sandbox, has at these paths.
pub fn conflict(owner: &str, paths: &[&Path]) -> Error {
    let paths: Vec<_> = paths.iter().map(|path| format!("{path:?}")).collect();
    let message =
        format!("nothing was written: {owner} has its own changes to {}", first_few(&paths));
    Error::new(ErrorCode::Conflict, message)
}

struct Check<'a> {
    infos: HashMap<RelPath, Info>,
    wanted: &'a [Wanted],
}

impl Check<'_> {
    /// Whether a file can be put at `path` once the deletions are made. It holds nothing, or a folder.
    fn will_be_free(&self, view: &mut View, path: &[u8]) -> Result<bool> {
        if self.infos.contains_key(path) {
            return self.will_be_empty(view, path);
        }
        let nearest =
            tree::ancestors(path).find_map(|folder| Some((folder, self.infos.get(folder)?)));
        Ok(nearest
            .is_none_or(|(folder, info)| info.kind == Kind::Folder || self.is_deleted(folder)))
    }

    fn is_deleted(&self, path: &[u8]) -> bool {
        let found = self.wanted.binary_search_by(|wanted| wanted.path[..].cmp(path));
        found.is_ok_and(|index| self.wanted[index].new.is_none())
    }

    fn will_be_empty(&self, view: &mut View, folder: &[u8]) -> Result<bool> {
        let mut folders = vec![folder.to_vec()];
        while let Some(folder) = folders.pop() {
            let listing = view.list(std::slice::from_ref(&folder))?.pop().flatten();
            for entry in listing.ok_or_else(|| cannot_list(&folder))? {
                let path = tree::join(&folder, &entry.name);
                if entry.info.kind == Kind::Folder {
                    folders.push(path);
                } else if !self.is_deleted(&path) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
