//! Whether files may be written into a folder, decided before anything is.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use rustix::fs::Stat;
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::apply::NewFile;
use sandboxer_guest::tree::bundle::is_reserved;
use sandboxer_guest::tree::inventory::Kind;
use sandboxer_guest::tree::{self, Cursor, Force};

use super::git_dirs;
use super::journal::Purpose;
use crate::changes::{Known, Place, RelPath, Version, View, to_path};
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
    pub stat: Option<Stat>,
    /// Whether it is not yet as it is to be.
    pub differs: bool,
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

/// What is at each path of `wanted`, which is sorted. It fails with `conflict` if any may not be replaced.
/// With `overwrite`, every file and link may.
pub fn contents(
    folder: &Path,
    wanted: &[Wanted],
    overwrite: bool,
    unwanted: &AtomicBool,
) -> Result<Vec<Found>> {
    let cursor = Cursor::new(folder).context(|| format!("cannot write in {folder:?}"))?;
    let mut check = Check { cursor, wanted };
    let cannot_look = |path| format!("cannot look at {:?}", folder.join(to_path(path)));
    // These come first. If a file changes after this, the role that writes will notice.
    let mut stats = Vec::with_capacity(wanted.len());
    for Wanted { path, .. } in wanted {
        stats.push(check.cursor.look(path).context(|| cannot_look(path))?);
    }
    let paths: Vec<_> = wanted.iter().map(|wanted| wanted.path.clone()).collect();
    let place = Place::Folder(folder.into(), Force::Yes);
    let versions = View::new(&place, unwanted).versions(&paths)?;

    let mut found = Vec::new();
    let mut conflicts = Vec::new();
    for ((wanted, stat), version) in wanted.iter().zip(stats).zip(versions) {
        let is_folder = stat.is_some_and(|stat| Kind::from(&stat) == Kind::Folder);
        let (differs, is_safe) = match (stat.filter(|_| !is_folder), version) {
            (None, _) if wanted.new.is_none() => (false, true),
            (None, _) => {
                let is_free = check.will_be_free(&wanted.path, is_folder);
                let is_free = is_free.context(|| cannot_look(&wanted.path))?;
                (true, is_free && (overwrite || wanted.accepts.contains(&Known::Absent)))
            }
            (Some(stat), Some(version)) => judge(wanted, &stat, version, overwrite),
            // A pipe, a device, or a file that may not be read and so cannot be kept.
            (Some(_), None) => (true, false),
        };
        if !is_safe {
            conflicts.push(to_path(&wanted.path));
        }
        found.push(Found { stat, differs });
    }
    if conflicts.is_empty() { Ok(found) } else { Err(conflict(folder, &conflicts)) }
}

/// Whether a file or a link differs from what is wanted, and whether it is safe to go on.
fn judge(wanted: &Wanted, stat: &Stat, found: Version, overwrite: bool) -> (bool, bool) {
    if let Some(new) = wanted.version().filter(|new| new.has_contents_of(&found)) {
        return (new.kind != found.kind && wanted.has_changed_kind(), true);
    }
    let listed = Known::Listed { size: stat.st_size as u64, modified: stat.into() };
    let matches = |known: &Known| match known {
        Known::Version(version) => version.has_contents_of(&found),
        other => *other == listed,
    };
    (true, overwrite || wanted.accepts.iter().any(matches))
}

pub fn conflict(folder: &Path, paths: &[&Path]) -> Error {
    let named = &paths[..paths.len().min(NAMED_CONFLICTS)];
    let more = match paths.len() - named.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let message = format!("nothing was written: {folder:?} has its own changes to {named:?}{more}");
    Error::new(ErrorCode::Conflict, message)
}

struct Check<'a> {
    cursor: Cursor,
    wanted: &'a [Wanted],
}

impl Check<'_> {
    /// Whether a file can be put at `path` once the deletions are made. It holds nothing, or a folder.
    fn will_be_free(&mut self, path: &[u8], is_folder: bool) -> io::Result<bool> {
        if is_folder {
            return self.will_be_empty(path);
        }
        for folder in tree::ancestors(path) {
            if let Some(stat) = self.cursor.look(folder)? {
                return Ok(Kind::from(&stat) == Kind::Folder || self.is_deleted(folder));
            }
        }
        Ok(true)
    }

    fn is_deleted(&self, path: &[u8]) -> bool {
        let found = self.wanted.binary_search_by(|wanted| wanted.path[..].cmp(path));
        found.is_ok_and(|index| self.wanted[index].new.is_none())
    }

    fn will_be_empty(&mut self, folder: &[u8]) -> io::Result<bool> {
        for name in tree::names(self.cursor.folder(folder)?)? {
            let path = tree::join(folder, name.as_bytes());
            let goes = match self.cursor.look(&path)?.as_ref().map(Kind::from) {
                Some(Kind::Folder) => self.will_be_empty(&path)?,
                _ => self.is_deleted(&path),
            };
            if !goes {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
