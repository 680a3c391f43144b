//! What a sandbox is shown in place of parts of a bound folder: nothing for its credentials, and a
//! read-only copy of what makes the host's git run a program.
//!
//! Each is a copy, and no mount of the real file, because another sandbox on the same folder could swap
//! that for a link to anywhere just before it is mounted.

mod placeholders;
mod search;

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::{Pack, Unpack, transfer};
use search::Found;
use serde::{Deserialize, Serialize};

use super::git::secrets::{self, GitFile};
use super::{Selection, bounded};
use crate::model::Listener;
use crate::state::{Folder, remove_tree};
use crate::{Error, ErrorCode, Result};

/// In the sandbox's folder: the copies, each under a number, and the two lists.
const STORE: &str = "covers";
const COVERS: &str = "covers.json";
const GIT_DIRS: &str = "git-dirs.json";

const MAX_HOOKS_BYTES: u64 = 256 << 20;

/// Something that is mounted over a path of the bound folder.
#[derive(Serialize, Deserialize)]
pub struct Cover {
    /// Relative to the bound folder.
    pub path: OsString,
    pub kind: CoverKind,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CoverKind {
    EmptyFolder,
    ReadOnly(usize),
    /// For a log that git must be able to add to.
    Writable(usize),
}

/// Where the copy of this number is, given the sandbox's folder.
pub fn copy_path(dir: &Path, number: usize) -> PathBuf {
    dir.join(STORE).join(number.to_string())
}

/// The covers that [`prepare`] chose, given the sandbox's folder.
pub fn covers(dir: &Path) -> Result<Vec<Cover>> {
    read_list(&dir.join(STORE).join(COVERS))
}

/// A workload that could change a state directory, or a link on the way to one, would choose which
/// program the next create runs.
pub fn check(folder: &Path, state_dirs: &[PathBuf]) -> Result<()> {
    let overlaps = |state: &&PathBuf| {
        state.canonicalize().is_ok_and(|state| folder.starts_with(state))
            || state
                .ancestors()
                .any(|step| step.canonicalize().is_ok_and(|step| step.starts_with(folder)))
    };
    state_dirs.iter().find(overlaps).map_or(Ok(()), |state| {
        let message =
            format!("{folder:?} cannot be bound: it overlaps the state directory {state:?}");
        Err(Error::new(ErrorCode::Unsupported, message)
            .with_hint("keep state outside it, or use workspace.mode = \"copy\""))
    })
}

/// Chooses the covers of a new sandbox, whose workload is `owner` on the host. Returns warnings.
pub fn prepare(
    files: &Selection,
    folder: &Folder,
    owner: Option<u32>,
    unwanted: &AtomicBool,
) -> Result<Vec<String>> {
    let store = folder.path().join(STORE);
    fs::create_dir(&store).context(|| format!("cannot make {store:?}"))?;
    let mut found = Found::in_tree(files, unwanted)?;
    // Noted first, so that a crash leaves no placeholder that `gc` would not find.
    let git_dirs: Vec<OsString> =
        found.git_dirs.iter().map(|git_dir| files.root().join(git_dir).into()).collect();
    write_list(&store.join(GIT_DIRS), &git_dirs)?;
    found.guard_git(files, folder.id())?;

    let mut plan = Plan { files, dir: folder.path(), owner, covers: Vec::new() };
    let is_hidden = |path: &Path| path.ancestors().any(|it| found.hidden.contains_key(it));
    let scrubbed = files.scrub_git_files()?;
    for path in &found.read_only {
        if !is_hidden(path) && !plan.covers(path) && !scrubbed.contains_key(path) {
            plan.add_copy(path, unwanted)?;
        }
    }
    for (path, is_folder) in &found.hidden {
        match is_folder {
            // The copy of a folder of hooks has left it out.
            _ if plan.covers(path) => {}
            true => plan.add(path, CoverKind::EmptyFolder),
            false => plan.add_file(path, b"", 0o644, CoverKind::ReadOnly)?,
        }
    }
    for (path, (kind, text)) in scrubbed.iter().filter(|(path, _)| !is_hidden(path)) {
        match kind {
            GitFile::Config => plan.add_file(path, text, 0o644, CoverKind::ReadOnly)?,
            GitFile::Text => plan.add_file(path, text, 0o755, CoverKind::ReadOnly)?,
            GitFile::Log => plan.add_file(path, text, 0o644, CoverKind::Writable)?,
        }
    }
    write_list(&store.join(COVERS), &plan.covers)?;
    Ok(found.warnings)
}

/// Undoes [`prepare`], once nothing runs in the sandbox.
pub fn release(folder: &Folder) -> Result<()> {
    let store = folder.path().join(STORE);
    if !store.exists() {
        return Ok(());
    }
    // A list that was cut short was never acted on.
    for git_dir in read_list::<OsString>(&store.join(GIT_DIRS)).unwrap_or_default() {
        placeholders::remove(git_dir.as_ref(), folder.id());
    }
    remove_tree(&store)
}

struct Plan<'a> {
    files: &'a Selection,
    dir: &'a Path,
    owner: Option<u32>,
    covers: Vec<Cover>,
}

impl Plan<'_> {
    fn covers(&self, path: &Path) -> bool {
        self.covers.iter().any(|cover| path.starts_with(&cover.path))
    }

    fn add(&mut self, path: &Path, kind: CoverKind) {
        self.covers.push(Cover { path: path.into(), kind });
    }

    fn add_file(
        &mut self,
        path: &Path,
        contents: &[u8],
        mode: u32,
        kind: fn(usize) -> CoverKind,
    ) -> Result<()> {
        let number = self.covers.len();
        let copy = copy_path(self.dir, number);
        let write = || {
            let mut file = File::create_new(&copy)?;
            file.write_all(contents)?;
            file.set_permissions(Permissions::from_mode(mode))?;
            fchown(&file, self.owner, self.owner)
        };
        write().context(|| format!("cannot write {copy:?}"))?;
        self.add(path, kind(number));
        Ok(())
    }

    fn add_copy(&mut self, path: &Path, unwanted: &AtomicBool) -> Result<()> {
        if let Some(file) = self.files.open(path)? {
            let contents = secrets::read(&file, path)?;
            return self.add_file(path, &contents, 0o644, CoverKind::ReadOnly);
        }
        let number = self.covers.len();
        let mut unpack = Unpack::new(&copy_path(self.dir, number))?;
        if let Some(id) = self.owner {
            unpack = unpack.owned_by(id, id);
        }
        let keeps = |below: &Path, is_folder| self.files.keeps(&path.join(below), is_folder);
        let mut pack = Pack::filtered(&self.files.root().join(path), keeps).linkless(true);
        let what = format!("the folder of hooks {path:?}");
        let listener = Listener::default();
        transfer(&mut pack, &mut unpack, bounded(&what, MAX_HOOKS_BYTES, &listener, unwanted))?;
        drop(pack);
        self.add(path, CoverKind::ReadOnly(number));
        Ok(())
    }
}

fn write_list(path: &Path, list: &[impl Serialize]) -> Result<()> {
    let written = fs::write(path, serde_json::json!(list).to_string());
    Ok(written.context(|| format!("cannot write {path:?}"))?)
}

fn read_list<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let json = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        json => json.context(|| format!("cannot read {path:?}"))?,
    };
    serde_json::from_slice(&json).map_err(|error| {
        Error::new(ErrorCode::StateCorrupt, format!("{path:?} is damaged: {error}"))
    })
}
