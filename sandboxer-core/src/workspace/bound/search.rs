//! Finding what must be covered in a bound folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxer_guest::error::Context;

use super::placeholders;
use crate::workspace::Selection;
use crate::workspace::git::repositories;
use crate::{Error, ErrorCode, Result, SandboxId};

/// In a git directory: what names a program, and what says where git finds more of that.
const GUARDED: [&str; 5] = ["hooks", "config", "config.worktree", "commondir", "gitdir"];

/// Paths relative to the bound folder, with no link on the way to any.
#[derive(Default)]
pub struct Found {
    /// The paths to hide, each with whether it is a folder.
    pub hidden: BTreeMap<PathBuf, bool>,
    pub read_only: BTreeSet<PathBuf>,
    pub git_dirs: Vec<PathBuf>,
    pub warnings: Vec<String>,
    /// The folders that have a `.git`.
    tops: Vec<PathBuf>,
}

impl Found {
    pub fn in_tree(files: &Selection, unwanted: &AtomicBool) -> Result<Self> {
        let mut found = Self::default();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            if unwanted.load(Ordering::Relaxed) {
                return Err(Error::new(ErrorCode::Cancelled, "the create was cancelled"));
            }
            found.visit(files, &folder, &mut folders)?;
        }
        Ok(found)
    }

    fn visit(&mut self, files: &Selection, folder: &Path, below: &mut Vec<PathBuf>) -> Result<()> {
        let real = files.root().join(folder);
        let entries = match fs::read_dir(&real) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) =>
            {
                return Ok(());
            }
            entries => entries.context(|| format!("cannot read {real:?}"))?,
        };
        for entry in entries.flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            let name = entry.file_name();
            let path = folder.join(&name);
            if name == ".git" {
                self.tops.push(folder.into());
            }
            // One that is tracked is a project's test data.
            if name == "HEAD" && repositories::is_git_dir(&real) && !files.is_tracked(&path) {
                self.git_dirs.push(folder.into());
            }
            // A link holds no secret, and a mount on it would land on its target.
            if kind.is_symlink() {
                continue;
            }
            if !files.keeps(&path, kind.is_dir()) {
                self.hidden.insert(path, kind.is_dir());
            } else if kind.is_dir() && !path.ends_with(".git/objects") {
                below.push(path);
            }
        }
        Ok(())
    }

    /// Adds what makes the host's git run a program, with placeholders for what does not exist yet.
    pub fn guard_git(&mut self, files: &Selection, id: &SandboxId) -> Result<()> {
        let root = files.root();
        for git_dir in self.git_dirs.clone() {
            let real = root.join(&git_dir);
            let added = placeholders::add(&real, id);
            if added.context(|| format!("cannot guard the git directory {real:?}"))? {
                self.hidden.insert(git_dir.join(placeholders::USERS), true);
            }
            if git_dir.ends_with(".git") && !placeholders::can_have_commondir(&real) {
                self.warnings.push(format!(
                    "the workload can lead git to another configuration by making {:?}; \
                     add {real:?} to read_only, or use workspace.mode = \"copy\"",
                    git_dir.join("commondir")
                ));
            }
            for name in GUARDED {
                self.guard(root, &real.join(name));
            }
            for file in repositories::config_files(&real) {
                self.guard(root, &file);
            }
        }
        for top in std::mem::take(&mut self.tops) {
            let top = root.join(top);
            let dot_git = top.join(".git");
            if dot_git.is_symlink() {
                self.warn_of_link(&dot_git);
            } else if dot_git.is_file() {
                self.guard(root, &dot_git);
            }
            let Some(git_dir) = repositories::git_dir_of(&top) else { continue };
            for hooks in repositories::settings(&git_dir, "core", "hookspath") {
                self.guard(root, &top.join(hooks));
            }
        }
        Ok(())
    }

    /// Makes what the absolute `path` leads to read-only, if that is in the folder.
    fn guard(&mut self, root: &Path, path: &Path) {
        if path.starts_with(root) && path.is_symlink() {
            self.warn_of_link(path);
        }
        let Ok(real) = path.canonicalize() else { return };
        let Ok(below) = real.strip_prefix(root) else { return };
        // `core.hooksPath` can name the top of a work tree.
        let holds_the_work = below.as_os_str().is_empty() || real.join(".git").exists();
        if real.is_file() || real.is_dir() && !holds_the_work {
            self.read_only.insert(below.into());
        }
    }

    fn warn_of_link(&mut self, link: &Path) {
        self.warnings.push(format!(
            "the workload can replace the link {link:?}, and so choose what git runs on the host; \
             put the real thing in its place, or use workspace.mode = \"copy\""
        ));
    }
}
