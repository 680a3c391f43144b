//! The repo that a sandbox is created on, and which of its files are copied.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ignore::gitignore::Gitignore;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::Pack;

use super::LeftOut;
use super::copied::{Copied, ForGit};
use super::git::borrowed::Borrowed;
use super::git::repositories::Repositories;
use super::git::secrets::GitFile;
use super::screen::Screen;
use crate::profile::excludes;
use crate::{Error, ErrorCode, Result};

/// The real path of the folder `repo`.
pub fn resolve(repo: &Path) -> Result<PathBuf> {
    let action = || format!("cannot use {repo:?} as the repo");
    let source = repo.canonicalize().context(action)?;
    if !source.is_dir() {
        return Err(Error::os(action(), Errno::NOTDIR));
    }
    if source.to_str().is_none() {
        return Err(Error::invalid(format!("{}: its path is not valid UTF-8", action())));
    }
    Ok(source)
}

/// Like [`resolve`], for a repo under one of `roots`. The error for any other reveals nothing about it.
pub fn resolve_within(repo: &Path, roots: &[PathBuf], state: &Path) -> Result<PathBuf> {
    if !repo.is_absolute() {
        return Err(Error::invalid(format!("the repo {repo:?} must be an absolute path")));
    }
    let is_under =
        |path: &Path, root: &Path| root.canonicalize().is_ok_and(|root| path.starts_with(root));
    let is_allowed = |path: &Path| {
        roots.iter().any(|root| is_under(path, root))
            && !crate::state::FOLDERS.iter().any(|name| is_under(path, &state.join(name)))
    };
    let resolved = resolve(repo);
    let nearest = || repo.ancestors().find_map(|known| known.canonicalize().ok());
    match resolved.as_ref().ok().cloned().or_else(nearest) {
        Some(path) if is_allowed(&path) => resolved,
        _ => Err(Error::new(
            ErrorCode::PermissionDenied,
            format!("the repo {repo:?} is not under an allowed root"),
        )),
    }
}

/// A file or tree of the host, less what must stay behind.
pub struct Selection {
    root: PathBuf,
    excludes: Gitignore,
    /// The credentials that are wanted all the same.
    includes: Gitignore,
    /// The caller's own state, relative to the root. No pattern includes it.
    own_state: Vec<PathBuf>,
    /// What would lead back to the source, relative to the root.
    unfit: Vec<PathBuf>,
    is_resolved: bool,
    /// Set if credentials stay behind.
    screen: Option<Mutex<Screen>>,
    repositories: Mutex<Repositories>,
    left_out: LeftOut,
    /// Set if this is the repo of a new sandbox.
    for_git: Option<ForGit>,
}

impl Selection {
    /// All of `root` but the state directory, which would otherwise be copied into itself.
    pub fn new(root: &Path, state: &Path) -> Self {
        let below = || {
            Some(
                state.canonicalize().ok()?.strip_prefix(root.canonicalize().ok()?).ok()?.to_owned(),
            )
        };
        let own_state = match below() {
            Some(below) if below.as_os_str().is_empty() => {
                crate::state::FOLDERS.map(Into::into).into()
            }
            below => below.into_iter().collect(),
        };
        Self { own_state, ..Self::all(root) }
    }

    pub fn all(root: &Path) -> Self {
        Self {
            root: root.into(),
            excludes: Gitignore::empty(),
            includes: Gitignore::empty(),
            own_state: Vec::new(),
            unfit: Vec::new(),
            is_resolved: false,
            screen: None,
            repositories: Mutex::default(),
            left_out: LeftOut::default(),
            for_git: None,
        }
    }

    /// Marks the root as a result of [`resolve`]: a link that has since appeared in its path is refused.
    pub fn resolved(self) -> Self {
        Self { is_resolved: true, ..self }
    }

    /// Leaves out the untracked credentials and the secrets in git's files, which [`Self::left_out`] names.
    pub fn without_credentials(self) -> Self {
        let screen = Screen::new(&self.root, self.includes.clone(), &mut lock(&self.repositories));
        Self { screen: Some(screen.into()), ..self }
    }

    /// Like [`Self::without_credentials`], but keeps the credentials that match one of `patterns`.
    pub fn without_credentials_but(self, patterns: &[String]) -> Result<Self> {
        Ok(Self { includes: self.compile(patterns)?, ..self }.without_credentials())
    }

    /// Has [`Self::copied`] give a git directory to each work tree whose own lies outside, and add `for_git`.
    pub fn with_working_git(self, for_git: ForGit) -> Self {
        Self { for_git: Some(for_git), ..self }
    }

    pub fn for_git(&self) -> Option<&ForGit> {
        self.for_git.as_ref()
    }

    /// The git directory that takes the place of the file or link at `path`, if one does.
    pub fn borrowed(&self, path: &Path) -> Option<Borrowed> {
        let top = path.parent().filter(|_| self.for_git.is_some() && path.ends_with(".git"))?;
        Borrowed::of(&self.root.join(top), &self.root)
    }

    pub fn exclude(&mut self, patterns: &[String]) -> Result<()> {
        self.excludes = self.compile(patterns)?;
        Ok(())
    }

    /// A pattern that starts with the root's own path also matches what that path means.
    fn compile(&self, patterns: &[String]) -> Result<Gitignore> {
        let mut all = Vec::new();
        for pattern in patterns {
            all.push(pattern.clone());
            let below = self.root.to_str().and_then(|root| pattern.strip_prefix(root));
            all.extend(below.filter(|it| it.len() > 1 && it.starts_with('/')).map(String::from));
        }
        excludes(&all).map_err(|error| Error::invalid(error.to_string()))
    }

    pub(super) fn leave_out(&mut self, path: &str) {
        self.unfit.push(path.into());
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A handle on what the selection leaves out, which is complete once the tree has been read.
    pub fn left_out(&self) -> LeftOut {
        self.left_out.clone()
    }

    /// Whether `path` is selected, given that the folder which holds it is.
    pub fn keeps(&self, path: &Path, is_folder: bool) -> bool {
        if self.unfit.iter().any(|unfit| unfit == path) {
            return false;
        }
        if self.excludes.matched(path, is_folder).is_ignore() {
            if self.is_in_copied_history(path) {
                self.left_out.add_in_history(path);
            }
            return false;
        }
        let withheld = match &self.screen {
            _ if self.own_state.iter().any(|state| state == path) => Some(path),
            Some(screen) => lock(screen).withholds(path, is_folder, &mut lock(&self.repositories)),
            None => None,
        };
        if let Some(name) = withheld {
            self.left_out.add_credential(name);
        }
        withheld.is_none()
    }

    /// Whether a copy has the folder at `path`.
    pub fn copies_folder(&self, path: &Path) -> bool {
        let folders: Vec<_> = path.ancestors().filter(|it| *it != Path::new("")).collect();
        folders.iter().rev().all(|folder| self.keeps(folder, true))
    }

    /// Whether a copy has the file at `path`, with nothing taken out of it.
    pub fn copies_as_it_is(&self, path: &Path) -> bool {
        if !path.parent().is_none_or(|folder| self.copies_folder(folder))
            || !self.keeps(path, false)
        {
            return false;
        }
        let git_file =
            self.screen.as_ref().and_then(|screen| lock(screen).git_files.get(path).copied());
        let Some(kind) = git_file else { return true };
        match self.open(path) {
            Ok(Some(file)) => {
                self.scrub(kind, path, &file).is_ok_and(|scrubbed| scrubbed.is_none())
            }
            opened => opened.is_ok(),
        }
    }

    pub(super) fn is_tracked(&self, path: &Path) -> bool {
        !path.iter().any(|name| name == ".git")
            && lock(&self.repositories).tracking(&self.root.join(path)).is_some()
    }

    fn is_in_copied_history(&self, path: &Path) -> bool {
        let mut repositories = lock(&self.repositories);
        let Some(git_dir) = repositories.tracking(&self.root.join(path)) else { return false };
        let git_dir = match git_dir.strip_prefix(&self.root) {
            Ok(git_dir) => git_dir,
            Err(_) if self.gets_git_dir() => Path::new(".git"),
            Err(_) => return false,
        };
        !self.excludes.matched_path_or_any_parents(git_dir.join("objects"), true).is_ignore()
    }

    /// Whether the copy's top gets a git directory that the root does not hold.
    pub(super) fn gets_git_dir(&self) -> bool {
        self.for_git.as_ref().is_some_and(|git| git.repository.is_some())
            || self.borrowed(".git".as_ref()).is_some()
    }

    /// The selected files, and nothing else.
    pub fn pack(&self) -> Pack<'_> {
        let pack = Pack::filtered(&self.root, |path, is_folder| self.keeps(path, is_folder))
            .linkless(self.is_resolved);
        if self.screen.is_none() {
            return pack;
        }
        pack.rewriting(|path, file| self.scrubbed(path, file))
    }

    /// The selected files, with what [`Self::with_working_git`] adds.
    pub fn copied(&self) -> Copied<'_> {
        Copied::new(self)
    }

    /// The contents of `file` without its secrets, if it is one of git's and has any. [`Self::keeps`] must have
    /// seen its `path`.
    pub(super) fn scrubbed(&self, path: &Path, file: &File) -> Result<Option<Vec<u8>>, Fault> {
        let kind =
            self.screen.as_ref().and_then(|screen| lock(screen).git_files.get(path).copied());
        kind.map_or(Ok(None), |kind| self.scrub(kind, path, file))
    }

    /// Like [`Self::scrubbed`], for a file whose path does not tell its `kind`.
    pub(super) fn scrubbed_unless_included(
        &self,
        kind: GitFile,
        path: &Path,
        file: &File,
    ) -> Result<Option<Vec<u8>>, Fault> {
        match &self.screen {
            Some(screen) if !lock(screen).includes_any(path, false) => self.scrub(kind, path, file),
            _ => Ok(None),
        }
    }

    /// For a tree that was walked with [`Self::keeps`] and not packed: those of git's files that hold
    /// secrets, each without them.
    pub fn scrub_git_files(&self) -> Result<BTreeMap<PathBuf, (GitFile, Vec<u8>)>> {
        let mut scrubbed = BTreeMap::new();
        let Some(screen) = &self.screen else { return Ok(scrubbed) };
        let git_files = lock(screen).git_files.clone();
        for (path, kind) in git_files {
            if let Some(file) = self.open(&path)?
                && let Some(text) = self.scrub(kind, &path, &file)?
            {
                scrubbed.insert(path, (kind, text));
            }
        }
        Ok(scrubbed)
    }

    fn scrub(&self, kind: GitFile, path: &Path, file: &File) -> Result<Option<Vec<u8>>, Fault> {
        let scrubbed = kind.scrub(file, path)?;
        if scrubbed.is_some() {
            self.left_out.add_credential(path);
        }
        Ok(scrubbed)
    }

    /// The regular file at `path` under a resolved root, unless a link is on the way to it.
    pub(super) fn open(&self, path: &Path) -> Result<Option<File>> {
        let path = self.root.join(path);
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = match rustix::fs::openat2(
            CWD,
            &path,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ) {
            Err(Errno::NOENT | Errno::LOOP | Errno::NXIO) => return Ok(None),
            file => File::from(file.context(|| format!("cannot read {path:?}"))?),
        };
        Ok(file.metadata().is_ok_and(|it| it.is_file()).then_some(file))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn a_source_that_has_become_a_link_is_not_read() {
    use sandboxer_guest::tree::Source;
    let scratch = tempfile::tempdir().unwrap();
    let source = scratch.path().canonicalize().unwrap().join("repo");
    std::os::unix::fs::symlink("/etc", &source).unwrap();
    assert!(Selection::all(&source).pack().entry().is_ok());
    assert!(Selection::all(&source).resolved().pack().entry().is_err());
}
