//! Which files of a tree are credentials that stay behind.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ignore::gitignore::Gitignore;

use super::credentials::is_credential_in;
use super::git::repositories::{self, Repositories};
use super::git::secrets::GitFile;
use crate::{SandboxId, state};

/// The hidden entries of a home folder that belong to a project, if that is what it is.
const OF_A_PROJECT: [&str; 5] = [".git", ".gitattributes", ".gitignore", ".gitmodules", ".venv"];

/// Judges the paths of one tree, which are relative to its root. It looks at the disk only when a
/// name gives it cause.
pub struct Screen {
    /// Absolute, and with no links.
    root: PathBuf,
    /// The credentials that are copied all the same.
    includes: Gitignore,
    /// The caller's home folder, if it is in the tree.
    home: Option<PathBuf>,
    /// The files met so far that may hold secrets of git's.
    pub git_files: BTreeMap<PathBuf, GitFile>,
}

impl Screen {
    pub fn new(root: &Path, includes: Gitignore, repositories: &mut Repositories) -> Self {
        let root = root.canonicalize().unwrap_or_else(|_| root.into());
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let home = home.and_then(|home| Some(home.strip_prefix(&root).ok()?.into()));
        let mut screen = Self { root, includes, home, git_files: BTreeMap::new() };
        screen.note_included_configs(repositories);
        screen
    }

    /// The name to report, if `path` stays behind.
    pub fn withholds<'p>(
        &mut self,
        path: &'p Path,
        is_folder: bool,
        repositories: &mut Repositories,
    ) -> Option<&'p Path> {
        let name = if self.is_credential(path, is_folder) || self.is_hidden_in_home(path) {
            Some(path)
        } else {
            self.state_dir_of(path)
        };
        if name.is_some() && !self.is_wanted(path, is_folder, repositories) {
            return name;
        }
        if !is_folder && let Some(kind) = self.kind_of_git_file(path) {
            self.note_git_file(path, kind, repositories);
        }
        None
    }

    /// Some are told by the name of their folder, as `config/master.key` is, and that may be the root.
    fn is_credential(&self, path: &Path, is_folder: bool) -> bool {
        let root = self.root.file_name().and_then(|name| name.to_str());
        is_credential_in(root.unwrap_or_default(), path, is_folder)
    }

    /// Any program may keep a login in a home folder's hidden entries, so no list would do.
    fn is_hidden_in_home(&self, path: &Path) -> bool {
        let below = self.home.as_ref().and_then(|home| path.strip_prefix(home).ok());
        below.and_then(|below| below.iter().next()).is_some_and(|name| {
            name.as_encoded_bytes().starts_with(b".") && OF_A_PROJECT.iter().all(|it| name != *it)
        })
    }

    /// The state directory that `path` is one of the folders of. It holds profiles and others' work.
    fn state_dir_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let name = path.file_name()?;
        state::FOLDERS.iter().find(|folder| name == **folder)?;
        let parent = path.parent()?;
        let holds = |folder: &str, is_ours: fn(&str) -> bool| {
            let entries = fs::read_dir(self.root.join(parent).join(folder));
            entries.into_iter().flatten().flatten().any(|entry| {
                entry.file_name().to_str().is_some_and(is_ours)
                    && entry.path().join("record.json").exists()
            })
        };
        let is_state = holds(state::SANDBOXES, |name| name.parse::<SandboxId>().is_ok())
            || holds(state::SNAPSHOTS, crate::model::is_random);
        is_state.then_some(if parent.as_os_str().is_empty() { path } else { parent })
    }

    /// A folder is wanted if anything in it is. Its entries are then judged one by one.
    fn is_wanted(&self, path: &Path, is_folder: bool, repositories: &mut Repositories) -> bool {
        self.includes_any(path, is_folder) || repositories.holds(&self.root.join(path))
    }

    pub fn includes_any(&self, path: &Path, is_folder: bool) -> bool {
        if self.includes.is_empty() {
            return false;
        }
        let mut pending = vec![(path.to_owned(), is_folder)];
        while let Some((path, is_folder)) = pending.pop() {
            if self.includes.matched_path_or_any_parents(&path, is_folder).is_ignore() {
                return true;
            }
            let entries = is_folder.then(|| fs::read_dir(self.root.join(&path)).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
                pending.push((path.join(entry.file_name()), is_folder));
            }
        }
        false
    }

    fn kind_of_git_file(&self, path: &Path) -> Option<GitFile> {
        GitFile::of(path, |folder| repositories::is_git_dir(&self.root.join(folder)))
    }

    /// Notes the files that the configuration of the root's own repository includes, whatever their
    /// names.
    fn note_included_configs(&mut self, repositories: &mut Repositories) {
        let Some(git_dir) = repositories::git_dir_of(&self.root) else { return };
        for file in repositories::config_files(&git_dir) {
            if let Ok(path) = file.strip_prefix(&self.root) {
                self.note_git_file(path, GitFile::Config, repositories);
            }
        }
    }

    fn note_git_file(&mut self, path: &Path, kind: GitFile, repositories: &mut Repositories) {
        // Git tracks nothing in `.git`, so its index need not be read for that.
        let is_wanted = if path.iter().any(|name| name == ".git") {
            self.includes_any(path, false)
        } else {
            self.is_wanted(path, false, repositories)
        };
        if !is_wanted {
            self.git_files.insert(path.into(), kind);
        }
    }
}
